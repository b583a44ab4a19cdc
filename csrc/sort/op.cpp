// msort.
#include "binding/plan_call.h"
#include "sort/plan.h"

namespace baracuda {
namespace {

void launch_sort(const Call& call, const Plan& plan, const SortProblem& problem,
                 const SortArgs& args, const Scratch& scratch) {
  if (problem.elements() == 0) return;
  if (!call.stream.target.cuda) return cpu::sort(problem, args, scratch.data());
  if constexpr (kHasCuda) gpu::sort(call.stream, plan.variant, problem, args, scratch.data());
}

std::tuple<Tensor, Tensor> msort(Tensor tensor, int64_t dim, bool descending,
                                 ScalarType index_type) {
  const Call call("msort", tensor);
  const Operand x = call.operand("x", tensor, DTypes::kAll);
  const DType index_dtype =
      checked_dtype(call.op, "the indices (index_dtype)", index_type, DTypes::kIndices);
  const SortProblem problem = x.lines(call.checked_dim(x, dim));
  call.require_positions_fit(index_dtype, problem.length);
  const Shape shape = x.shape();
  const Operand values = call.allocate(shape, x.dtype), indices = call.allocate(shape, index_dtype);
  const Operand input = call.contiguous(x);
  const Plan plan = choose(call.op, plan_sort(problem, call.stream.target));
  launch_sort(call, plan, problem,
              {input.read(), values.write(), indices.mutable_indices(), descending},
              call.allocate_workspace(plan.workspace_bytes));
  return {values.tensor, indices.tensor};
}

struct MsortFamily {
  static constexpr const char* kOp = "msort";
  static constexpr size_t kSizes = 2;
  static constexpr DTypes kDTypes = DTypes::kAll;

  static Candidates candidates(const Shape& sizes, DType dtype, const Target& target) {
    checked_elements(kOp, sizes);
    return plan_sort({sizes[0], sizes[1], 1, dtype}, target);
  }
  static Widening widening(DType) { return Widening::kNone; }
};

void msort_run(Tensor input_tensor, Tensor value_tensor, Tensor index_tensor, bool descending,
               std::optional<Tensor> workspace, int64_t variant, bool launch) {
  const PlanCall call(MsortFamily::kOp, input_tensor, workspace, variant, launch);
  const Operand input = call.buffer("input", input_tensor, DTypes::kAll);
  const Operand values = call.buffer("values", value_tensor, DTypes::kAll);
  const Operand indices = call.buffer("indices", index_tensor, DTypes::kIndices);
  const SortProblem problem = call.checked_lines(input, values, indices);
  call.require_writable(indices, {&input});
  if (const auto plan = call.plan_to_launch(plan_sort(problem, call.stream.target))) {
    launch_sort(call, *plan, problem,
                {input.read(), values.write(), indices.mutable_indices(), descending},
                call.scratch);
  }
}

void add_kernels(Library& m) {
  m.impl("msort", TORCH_BOX(&msort));
  m.impl("_msort_run", TORCH_BOX(&msort_run));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def(
      "msort(Tensor x, int dim=-1, bool descending=False, *, ScalarType index_dtype=long) -> "
      "(Tensor values, Tensor indices)");
  m.def(BARACUDA_PLAN_SCHEMA("msort"));
  m.def(BARACUDA_RUN_SCHEMA(
      "msort", "Tensor input, Tensor(a!) values, Tensor(b!) indices, bool descending"));
}

STABLE_TORCH_LIBRARY_IMPL(baracuda, CompositeExplicitAutograd, m) {
  m.impl("_msort_plan", TORCH_BOX(&select_plan<MsortFamily>));
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
