#include "grouping/paired_rows.h"

namespace baracuda {

void require_segments(const Call& call, int64_t segments) {
  if (segments < 0) fail(call.op, "num_segments must not be negative, got ", segments);
  checked_elements(call.op, {segments});
}

RowProblem checked_row_problem(const char* op, int64_t rows, int64_t columns, int64_t segments,
                               DType dtype) {
  checked_elements(op, {rows, columns});
  checked_elements(op, {segments, columns});
  return {rows, columns, segments, dtype};
}

PairedRows::PairedRows(const Call& call, Operand source, int64_t dim, Operand ids,
                       std::optional<int64_t> segments, const std::optional<Tensor>& grouping)
    : call(call),
      rule(grouping ? IdRule::kSkip : id_rule()),
      source_(std::move(source)),
      ids_(std::move(ids)),
      dim_(call.checked_dim(source_, dim)) {
  const int64_t columns = source_.elements_before(dim_) * source_.elements_after(dim_);
  problem = {ids_.numel, columns, segments.value_or(source_.size(dim_)), source_.dtype};
  if (segments) {
    require_segments(call, *segments);
    checked_elements(call.op, {*segments, columns});
    if (ids_.numel != source_.size(dim_)) {
      fail(call.op, ids_.name, " must have one id for each of the ", source_.size(dim_),
           " rows of ", source_.name, " along dim ", dim_, ", got ", ids_.numel);
    }
  }
  // The side with the ids decides: a reduction's source, or a gather's contiguous output.
  const bool matrix = columns > 1 && problem.rows > 1;
  problem.along_last_dim = matrix && source_.elements_after(dim_) == 1;
  problem.has_outer_dims = source_.elements_before(dim_) > 1;
  const bool adjacent =
      matrix && source_.strides[dim_] == 1 && source_.strides[source_.rank - 1] != 0;
  problem.rows_adjacent = segments ? adjacent : problem.along_last_dim;
  if (grouping) {
    grouping_ = call.operand("grouping", *grouping, DTypes::kIndices);
    call.require_shape(*grouping_, {2, problem.rows});
    // The kernels' index width follows the problem; a grouping of the other width is redone.
    problem.has_grouping =
        (grouping_->dtype == DType::kInt64) == needs_wide_grouping(problem.rows, problem.segments);
  }
}

Shape PairedRows::rows_shape() const {
  if (source_.rank == 0 && problem.rows == 1) return {};
  return source_.shape_with(dim_, problem.rows);
}

void PairedRows::require_writable(const Operand& out) const {
  call.require_writable(out, {&source_, &ids_, grouping_ ? &*grouping_ : nullptr});
}

Grouping PairedRows::grouping() {
  if (!problem.has_grouping) return {};
  grouping_ = call.contiguous(*grouping_);
  const Indices ids = grouping_->indices();
  return {ids, ids.from(problem.rows)};
}

}  // namespace baracuda
