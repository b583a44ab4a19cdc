// index_select and the mean's backward.
#include "binding/plan_call.h"
#include "gather/cpu/plan.h"
#include "gather/cuda/plan.h"
#include "grouping/paired_rows.h"

namespace baracuda {
namespace {

Candidates plan_gather(const GatherProblem& p, const Target& target) {
  if (target.cuda) return gpu::plan_gather(p, target);
  return Plan{Variant::kDirect, p.rows * p.columns == 0 ? 0 : bytes_for<cpu::GatherBuffers>(p)};
}

void launch(PairedRows& rows, const GatherProblem& p, Variant variant, const Scratch& scratch,
            const Operand& out) {
  const Stream& stream = rows.call.stream;
  rows.launch(out, [&](const RowArgs& args, Grouping grouping) {
    if (!stream.target.cuda) return cpu::gather(p, {args, grouping}, scratch.data());
    if constexpr (kHasCuda) gpu::gather(stream, variant, p, {args, grouping}, scratch.data());
  });
}

Tensor gather(PairedRows& rows, bool divides) {
  const Call& call = rows.call;
  const GatherProblem problem{rows.problem, divides};
  const Operand out = call.allocate(rows.rows_shape(), problem.dtype);
  const Plan plan = out.numel ? choose(call.op, plan_gather(problem, call.stream.target)) : Plan{};
  launch(rows, problem, plan.variant, call.allocate_workspace(plan.workspace_bytes), out);
  return out.tensor;
}

PairedRows selection(const Call& call, const Tensor& x, int64_t dim, const Tensor& index,
                     const std::optional<Tensor>& grouping) {
  return {call,         call.operand("x", x, DTypes::kBytes),
          dim,          call.id_list("index", index),
          std::nullopt, grouping};
}

// The last argument, `deterministic`, is for the backward pass: a gather has no order to vary.
Tensor index_select(Tensor x, int64_t dim, Tensor index, std::optional<Tensor> grouping, bool) {
  const Call call("index_select", x);
  PairedRows rows = selection(call, x, dim, index, grouping);
  return gather(rows, false);
}

Tensor checked_select(Tensor x, int64_t dim, Tensor index, bool wraps) {
  const Call call("index_select", x);
  PairedRows rows = selection(call, x, dim, index, std::nullopt);
  rows.rule = wraps ? IdRule::kWrap : IdRule::kStrict;
  return gather(rows, false);
}

struct MeanBackwardFamily {
  static constexpr const char* kOp = "segment_mean_backward";
  static constexpr size_t kSizes = 3;
  static constexpr DTypes kDTypes = DTypes::kFloats;

  static Candidates candidates(const Shape& sizes, DType dtype, const Target& target) {
    return plan_gather({checked_row_problem(kOp, sizes[0], sizes[1], sizes[2], dtype), true},
                       target);
  }
  static Widening widening(DType dtype) { return widening_of_sum(dtype); }
};

Tensor mean_backward(Tensor grad, Tensor ids, int64_t dim, std::optional<Tensor> grouping, bool) {
  const Call call(MeanBackwardFamily::kOp, grad);
  PairedRows rows{call,         call.operand("grad", grad, DTypes::kFloats),
                  dim,          call.id_list("segment_ids", ids),
                  std::nullopt, grouping};
  return gather(rows, true);
}

void mean_backward_run(Tensor dy_tensor, Tensor id_tensor, Tensor dx_tensor,
                       std::optional<Tensor> workspace, int64_t variant, bool launches) {
  const PlanCall call(MeanBackwardFamily::kOp, dy_tensor, workspace, variant, launches);
  const Operand dy = call.buffer("dy", dy_tensor, DTypes::kFloats);
  const Operand ids = call.buffer("segment_ids", id_tensor, DTypes::kIndices);
  const Operand dx = call.buffer("dx", dx_tensor, DTypes::kFloats);
  PairedRows rows(call, dy, 0, call.id_list(ids.name, id_tensor), std::nullopt, std::nullopt);
  call.require_same_dtype(dy, dx);
  call.require_shape(dx, rows.rows_shape());
  rows.require_writable(dx);
  const GatherProblem problem{rows.problem, true};
  if (const auto plan = call.plan_to_launch(plan_gather(problem, call.stream.target))) {
    launch(rows, problem, plan->variant, call.scratch, dx);
  }
}

void add_kernels(Library& m) {
  m.impl("_index_select", TORCH_BOX(&index_select));
  m.impl("_checked_select", TORCH_BOX(&checked_select));
  m.impl("_segment_mean_backward", TORCH_BOX(&mean_backward));
  m.impl("_segment_mean_backward_run", TORCH_BOX(&mean_backward_run));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def(
      "_index_select(Tensor x, int dim, Tensor index, Tensor? grouping, bool deterministic) -> "
      "Tensor");
  m.def("_checked_select(Tensor x, int dim, Tensor index, bool wraps) -> Tensor");
  m.def(
      "_segment_mean_backward(Tensor grad, Tensor segment_ids, int dim, Tensor? grouping, bool "
      "deterministic) -> Tensor");
  m.def(BARACUDA_PLAN_SCHEMA("segment_mean_backward"));
  m.def(
      BARACUDA_RUN_SCHEMA("segment_mean_backward", "Tensor dy, Tensor segment_ids, Tensor(a!) dx"));
}

STABLE_TORCH_LIBRARY_IMPL(baracuda, CompositeExplicitAutograd, m) {
  m.impl("_segment_mean_backward_plan", TORCH_BOX(&select_plan<MeanBackwardFamily>));
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
