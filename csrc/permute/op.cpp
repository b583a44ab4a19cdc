// The sort's backward, and the moves along a dim that derivatives are made of.
#include "binding/plan_call.h"
#include "permute/plan.h"

namespace baracuda {
namespace {

void launch_put(const Call& call, const Plan& plan, const MoveProblem& problem,
                const Operand& source, const Operand& indices, const Operand& out,
                const Scratch& scratch) {
  if (out.numel == 0) return;
  const MoveArgs args{source.read(), indices.indices(), out.write()};
  if (!call.stream.target.cuda) return cpu::put_along(problem, args);
  if constexpr (kHasCuda) {
    if (plan.variant == Variant::kBucketed)
      return gpu::put_bucketed(call.stream, problem, args, scratch.data());
    gpu::put_along(call.stream, plan.variant, problem, args);
  }
}

// Without a `size`, the indices are a permutation.
Tensor put(const char* op, const char* name, const Tensor& source_tensor,
           const Tensor& index_tensor, int64_t dim, std::optional<int64_t> size) {
  const Call call(op, source_tensor);
  const Operand source = call.operand(name, source_tensor, size ? DTypes::kAll : DTypes::kFloats);
  const Operand indices = call.operand("indices", index_tensor, DTypes::kIndices);
  dim = call.checked_dim(source, dim);
  call.require_shape(indices, source.shape());
  const MoveProblem problem{source.lines(dim), size.value_or(source.size(dim)), size.has_value()};
  if (!size) call.require_positions_fit(indices.dtype, problem.length);
  const Operand out =
      call.allocate(size ? source.shape_with(dim, *size) : source.shape(), source.dtype);
  const Plan plan = choose(op, plan_put(problem, call.stream.target));
  launch_put(call, plan, problem, call.contiguous(source), call.contiguous(indices), out,
             call.allocate_workspace(plan.workspace_bytes));
  return out.tensor;
}

Tensor msort_backward(Tensor grad, Tensor indices, int64_t dim) {
  return put("msort_backward", "grad", grad, indices, dim, std::nullopt);
}

Tensor put_along(Tensor x, Tensor indices, int64_t dim, int64_t size) {
  return put("_put_along", "x", x, indices, dim, size);
}

Tensor take_along(Tensor table_tensor, Tensor index_tensor, int64_t dim) {
  const Call call("_take_along", table_tensor);
  const Operand x = call.operand("x", table_tensor, DTypes::kAll);
  const Operand indices = call.operand("indices", index_tensor, DTypes::kIndices);
  dim = call.checked_dim(x, dim);
  call.require_same_columns(x, indices, dim);
  const Operand out = call.allocate(indices.shape(), x.dtype);
  if (out.numel == 0) return out.tensor;
  const Operand table = call.contiguous(x), packed_indices = call.contiguous(indices);
  const MoveProblem problem{out.lines(dim), x.size(dim), false};
  const MoveArgs args{table.read(), packed_indices.indices(), out.write()};
  if (!call.stream.target.cuda) {
    cpu::take_along(problem, args);
  } else if constexpr (kHasCuda) {
    gpu::take_along(call.stream, problem, args);
  }
  return out.tensor;
}

struct MsortBackwardFamily {
  static constexpr const char* kOp = "msort_backward";
  static constexpr size_t kSizes = 2;
  static constexpr DTypes kDTypes = DTypes::kFloats;

  static Candidates candidates(const Shape& sizes, DType dtype, const Target& target) {
    checked_elements(kOp, sizes);
    return plan_put({{sizes[0], sizes[1], 1, dtype}, sizes[1], false}, target);
  }
  static Widening widening(DType) { return Widening::kNone; }
};

void msort_backward_run(Tensor dy_tensor, Tensor index_tensor, Tensor dx_tensor,
                        std::optional<Tensor> workspace, int64_t variant, bool launch) {
  const PlanCall call(MsortBackwardFamily::kOp, dy_tensor, workspace, variant, launch);
  const Operand dy = call.buffer("dy", dy_tensor, DTypes::kFloats);
  const Operand indices = call.buffer("indices", index_tensor, DTypes::kIndices);
  const Operand dx = call.buffer("dx", dx_tensor, DTypes::kFloats);
  const Lines rows = call.checked_lines(dy, dx, indices);
  const MoveProblem problem{rows, rows.length, false};
  if (const auto plan = call.plan_to_launch(plan_put(problem, call.stream.target))) {
    launch_put(call, *plan, problem, dy, indices, dx, call.scratch);
  }
}

void add_kernels(Library& m) {
  m.impl("msort_backward", TORCH_BOX(&msort_backward));
  m.impl("_put_along", TORCH_BOX(&put_along));
  m.impl("_take_along", TORCH_BOX(&take_along));
  m.impl("_msort_backward_run", TORCH_BOX(&msort_backward_run));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def("msort_backward(Tensor grad, Tensor indices, int dim=-1) -> Tensor");
  m.def("_put_along(Tensor x, Tensor indices, int dim, SymInt size) -> Tensor");
  m.def("_take_along(Tensor x, Tensor indices, int dim) -> Tensor");
  m.def(BARACUDA_PLAN_SCHEMA("msort_backward"));
  m.def(BARACUDA_RUN_SCHEMA("msort_backward", "Tensor dy, Tensor indices, Tensor(a!) dx"));
}

STABLE_TORCH_LIBRARY_IMPL(baracuda, CompositeExplicitAutograd, m) {
  m.impl("_msort_backward_plan", TORCH_BOX(&select_plan<MsortBackwardFamily>));
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
