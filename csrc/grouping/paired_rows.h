// The checks and the arguments that gathers and segment reductions share.
#pragma once

#include "binding/call.h"
#include "grouping/kernels.h"

namespace baracuda {

void require_segments(const Call& call, int64_t segments);
// The problem that a plan's sizes describe.
RowProblem checked_row_problem(const char* op, int64_t rows, int64_t columns, int64_t segments,
                               DType dtype);

class PairedRows {
 public:
  // `segments` is the length of the table along `dim`. Without it, `source` is the table.
  PairedRows(const Call& call, Operand source, int64_t dim, Operand ids,
             std::optional<int64_t> segments, const std::optional<Tensor>& grouping);

  const Call& call;
  RowProblem problem;
  // Ids that come with a grouping met the rule when that was made.
  IdRule rule;

  Shape rows_shape() const;
  Shape table_shape() const { return source_.shape_with(dim_, problem.segments); }
  void pack_source() { source_ = call.copy_of(source_); }
  void require_writable(const Operand& out) const;

  // Applies the rule, and calls `body(args, grouping)` unless `out` is empty.
  template <class Body>
  void launch(const Operand& out, const Body& body) {
    const Ids ids = call.ids_under(rule, ids_, problem.segments);
    if (out.numel == 0) return;
    const auto into = [&](const Matrix& matrix) {
      body(RowArgs{call.input_matrix(source_, dim_), matrix, ids}, grouping());
    };
    if (const auto matrix = out.matrix(dim_, out.write())) return into(*matrix);
    const Operand packed = call.copy_of(out);
    into(*packed.matrix(dim_, packed.write()));
    call.copy(out, packed);
  }

 private:
  Grouping grouping();

  Operand source_, ids_;
  std::optional<Operand> grouping_;
  int64_t dim_;
};

}  // namespace baracuda
