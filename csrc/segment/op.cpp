// The body of every segment reduction's operator, and the mean's plan.
#include "binding/plan_call.h"
#include "segment/operators.h"

namespace baracuda {
namespace {

ReduceJob job_of(const SegmentOperator& op, const Call& call, const Tensor& data, const Tensor& ids,
                 int64_t segments, int64_t dim, const std::optional<Tensor>& grouping) {
  const bool integers = op.kernels.takes_integers && op.ending != Ending::kAverage;
  ReduceJob job(op.kernels, op.ending,
                {call, call.operand("data", data, integers ? DTypes::kNumbers : DTypes::kFloats),
                 dim, call.id_list("segment_ids", ids), segments, grouping});
  job.options.smallest = op.smallest;
  return job;
}

struct MeanFamily {
  static constexpr const char* kOp = "segment_mean";
  static constexpr size_t kSizes = 3;
  static constexpr DTypes kDTypes = DTypes::kFloats;

  static Candidates candidates(const Shape& sizes, DType dtype, const Target& target) {
    const RowProblem rows = checked_row_problem(kOp, sizes[0], sizes[1], sizes[2], dtype);
    return plan_reduction(reduce_problem(kSummationKernels, Ending::kAverage, rows), target);
  }
  static Widening widening(DType dtype) { return widening_of_sum(dtype); }
};

void mean_run(Tensor input_tensor, Tensor id_tensor, Tensor output_tensor,
              std::optional<Tensor> workspace, int64_t variant, bool launch) {
  const PlanCall call(MeanFamily::kOp, input_tensor, workspace, variant, launch);
  const Operand input = call.buffer("input", input_tensor, DTypes::kFloats);
  const Operand ids = call.buffer("segment_ids", id_tensor, DTypes::kIndices);
  const Operand output = call.buffer("output", output_tensor, DTypes::kFloats);
  ReduceJob job(kSummationKernels, Ending::kAverage,
                {call, input, 0, call.id_list(ids.name, id_tensor), output.size(0), std::nullopt});
  call.require_same_dtype(input, output);
  call.require_shape(output, job.rows.table_shape());
  job.rows.require_writable(output);
  if (const auto plan = call.plan_to_launch(job.candidates()))
    job.launch(*plan, call.scratch, output);
}

void add_kernels(Library& m) { m.impl("_segment_mean_run", TORCH_BOX(&mean_run)); }

}  // namespace

Tensor SegmentOperator::reduce(const Tensor& data, const Tensor& ids, int64_t segments, int64_t dim,
                               const std::optional<Tensor>& grouping, bool deterministic) const {
  const Call call(name, data);
  ReduceJob job = job_of(*this, call, data, ids, segments, dim, grouping);
  const Operand out = call.allocate(
      job.problem.normalises() ? job.rows.rows_shape() : job.rows.table_shape(), job.problem.dtype);
  job.run(deterministic, out);
  return out.tensor;
}

std::tuple<Tensor, Tensor> SegmentOperator::reduce_with_rows(const Tensor& data, const Tensor& ids,
                                                             int64_t segments, int64_t dim,
                                                             const std::optional<Tensor>& grouping,
                                                             int64_t empty_position) const {
  const Call call(name, data);
  ReduceJob job = job_of(*this, call, data, ids, segments, dim, grouping);
  const Operand values = call.allocate(job.rows.table_shape(), job.problem.dtype);
  const Operand positions = call.allocate(job.rows.table_shape(), DType::kInt64);
  job.problem.has_positions = true;
  job.options.positions = static_cast<int64_t*>(positions.write());
  job.options.empty_position = empty_position;
  job.run(true, values);
  return {values.tensor, positions.tensor};
}

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def(BARACUDA_PLAN_SCHEMA("segment_mean"));
  m.def(BARACUDA_RUN_SCHEMA("segment_mean", "Tensor input, Tensor segment_ids, Tensor(a!) output"));
}

STABLE_TORCH_LIBRARY_IMPL(baracuda, CompositeExplicitAutograd, m) {
  m.impl("_segment_mean_plan", TORCH_BOX(&select_plan<MeanFamily>));
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
