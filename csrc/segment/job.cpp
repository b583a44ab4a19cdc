#include "segment/job.h"

namespace baracuda {

void require_segments(const Call& call, int64_t segments) {
  if (segments < 0) fail(call.op, "num_segments must not be negative, got ", segments);
  checked_elements(call.op, {segments});
}

SegmentJob::SegmentJob(const Call& call, SegmentOp op, Operand source, int64_t dim, Operand ids,
                       std::optional<int64_t> segments, const std::optional<Tensor>& grouping)
    : call_(call),
      source_(std::move(source)),
      ids_(std::move(ids)),
      dim_(call.checked_dim(source_, dim)) {
  const int64_t columns = source_.elements_before(dim_) * source_.elements_after(dim_);
  problem = {op, ids_.numel, columns, segments.value_or(source_.size(dim_)), source_.dtype};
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
  problem.rows_adjacent =
      is_gather(op) ? problem.along_last_dim : matrix && source_.strides[dim_] == 1;
  if (grouping) {
    grouping_ = call.operand("grouping", *grouping, DTypes::kIndices);
    call.require_shape(*grouping_, {2, problem.rows});
    // The kernels' index width follows the problem; a grouping of the other width is redone.
    problem.has_grouping =
        (grouping_->dtype == DType::kInt64) == needs_wide_grouping(problem.rows, problem.segments);
  }
}

Shape SegmentJob::out_shape() const {
  const bool keeps_shape = problem.op == SegmentOp::kSoftmax ||
                           (is_gather(problem.op) && source_.rank == 0 && problem.rows == 1);
  if (keeps_shape) return source_.shape();
  return source_.shape_with(dim_, is_gather(problem.op) ? problem.rows : problem.segments);
}

void SegmentJob::require_writable(const Operand& out) const {
  call_.require_writable(out, {&source_, &ids_, grouping_ ? &*grouping_ : nullptr});
}

void SegmentJob::launch(const Plan& plan, const Scratch& scratch, const Operand& out,
                        int64_t* positions) {
  if (writes_nothing(problem)) return;
  const std::optional<Matrix> out_matrix = out.matrix(dim_, out.write());
  if (!out_matrix) {
    const Operand packed = call_.copy_of(out);
    launch(plan, scratch, packed, positions);
    return call_.copy(out, packed);
  }
  ids_ = call_.contiguous(ids_);
  SegmentArgs args{call_.input_matrix(source_, dim_),
                   *out_matrix,
                   ids_.indices(),
                   {},
                   positions,
                   alpha,
                   empty_position};
  if (problem.has_grouping) {
    grouping_ = call_.contiguous(*grouping_);
    const Indices ids = grouping_->indices();
    args.grouping = {ids, ids.from(problem.rows)};
  }
  if (!call_.stream.target.cuda) {
    return (is_gather(problem.op) ? cpu::gather : cpu::reduce)(problem, args, scratch.data());
  }
  if constexpr (kHasCuda) {
    if (is_gather(problem.op)) {
      return gpu::gather(call_.stream, plan.variant, problem, args, scratch.data());
    }
    const auto reduce = plan.variant == Variant::kAtomic ? gpu::reduce_atomic : gpu::reduce_grouped;
    reduce(call_.stream, problem, args, scratch.data());
  }
}

void SegmentJob::run(bool deterministic, const Operand& out, int64_t* positions) {
  if (writes_nothing(problem)) return;
  const Plan plan = choose(call_.op, candidates(), {deterministic});
  launch(plan, call_.allocate_workspace(plan.workspace_bytes), out, positions);
}

}  // namespace baracuda
