// index_add: a segment sum into an existing table.
#include "binding/plan_call.h"
#include "binding/scalar.h"
#include "segment/job.h"

namespace baracuda {
namespace {

Alpha checked_alpha(const Call& call, const Scalar& alpha, DType dtype) {
  if (is_float(dtype)) {
    const DType wide = accumulator_of(dtype);
    if (alpha.overflows(wide))
      fail(call.op, "alpha must be one that ", name_of(wide), " can hold, got ", alpha);
    return {alpha.real, 0};
  }
  const std::optional<int64_t> integer = alpha.integer_in(dtype);
  if (!integer || alpha.real != std::trunc(alpha.real)) {
    fail(call.op, "alpha must be a whole number that ", name_of(dtype), " can hold, got ", alpha);
  }
  return {alpha.real, *integer};
}

ReduceJob addition(const Call& call, const Operand& dst, int64_t dim, const Operand& index,
                   const Operand& src, const std::optional<Tensor>& grouping, const Scalar& alpha) {
  dim = call.checked_dim(dst, dim);
  const bool widens = dst.dtype == DType::kFloat32 && is_half(src.dtype);
  if (!widens) call.require_same_dtype(dst, src);
  call.require_same_columns(dst, src, dim);
  ReduceJob job(kSummationKernels, widens ? Ending::kAddWidened : Ending::kAdd,
                {call, src, dim, index, dst.size(dim), grouping});
  job.options.alpha = checked_alpha(call, alpha, dst.dtype);
  return job;
}

template <bool kInPlace>
auto index_add(Tensor dst_tensor, int64_t dim, Tensor index, Tensor src,
               std::optional<Tensor> grouping, double alpha, std::optional<int64_t> exact_alpha,
               bool deterministic) -> std::conditional_t<kInPlace, void, Tensor> {
  const Call call(kInPlace ? "index_add_" : "index_add", dst_tensor);
  const Operand dst = call.operand("dst", dst_tensor, DTypes::kNumbers);
  ReduceJob job =
      addition(call, dst, dim, call.id_list("index", index),
               call.operand("src", src, DTypes::kNumbers), grouping, {alpha, exact_alpha});
  if constexpr (kInPlace) {
    job.rows.require_writable(dst);
    job.run(deterministic, dst);
  } else {
    const Operand out = call.copy_of(dst);
    job.run(deterministic, out);
    return out.tensor;
  }
}

void checked_add(Tensor dst_tensor, int64_t dim, Tensor index, Tensor src, double alpha,
                 bool deterministic, bool wraps) {
  const Call call("index_add_", dst_tensor);
  const Operand dst = call.operand("dst", dst_tensor, DTypes::kNumbers);
  ReduceJob job =
      addition(call, dst, dim, call.id_list("index", index),
               call.operand("src", src, DTypes::kNumbers), std::nullopt, {alpha, std::nullopt});
  job.rows.rule = wraps ? IdRule::kWrap : IdRule::kStrict;
  job.rows.require_writable(dst);
  job.run(deterministic, dst);
}

struct IndexAddFamily {
  static constexpr const char* kOp = "index_add_";
  static constexpr size_t kSizes = 4;
  static constexpr DTypes kDTypes = DTypes::kNumbers;

  static Candidates candidates(const Shape& sizes, DType dtype, const Target& target) {
    const int64_t outer = sizes[0], rows = sizes[1], inner = sizes[2], segments = sizes[3];
    checked_elements(kOp, {outer, rows, inner});
    checked_elements(kOp, {outer, segments, inner});
    RowProblem problem{rows, outer * inner, segments, dtype};
    problem.rows_adjacent = problem.along_last_dim = outer > 1 && rows > 1 && inner == 1;
    return plan_reduction(reduce_problem(kSummationKernels, Ending::kAdd, problem), target);
  }
  static Widening widening(DType dtype) { return widening_of_sum(dtype); }
};

void index_add_run(Tensor src_tensor, Tensor idx_tensor, Tensor dst_tensor, int64_t dim,
                   std::optional<Tensor> workspace, int64_t variant, bool launch) {
  const PlanCall call(IndexAddFamily::kOp, src_tensor, workspace, variant, launch);
  const Operand src = call.buffer("src", src_tensor, DTypes::kNumbers);
  const Operand idx = call.buffer("idx", idx_tensor, DTypes::kIndices);
  const Operand dst = call.buffer("dst", dst_tensor, DTypes::kNumbers);
  ReduceJob job =
      addition(call, dst, dim, call.id_list(idx.name, idx_tensor), src, std::nullopt, {0, 1});
  job.rows.require_writable(dst);
  if (const auto plan = call.plan_to_launch(job.candidates())) job.launch(*plan, call.scratch, dst);
}

void add_kernels(Library& m) {
  m.impl("_index_add", TORCH_BOX(&index_add<false>));
  m.impl("_index_add_", TORCH_BOX(&index_add<true>));
  m.impl("_checked_add_", TORCH_BOX(&checked_add));
  m.impl("_index_add_run", TORCH_BOX(&index_add_run));
}

}  // namespace

#define ADDITION                                                                            \
  "int dim, Tensor index, Tensor src, Tensor? grouping, float alpha, SymInt? exact_alpha, " \
  "bool deterministic"

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def("_index_add(Tensor dst, " ADDITION ") -> Tensor");
  m.def("_index_add_(Tensor(a!) dst, " ADDITION ") -> ()");
  m.def(
      "_checked_add_(Tensor(a!) dst, int dim, Tensor index, Tensor src, float alpha, bool "
      "deterministic, bool wraps) -> ()");
  m.def(BARACUDA_PLAN_SCHEMA("index_add"));
  m.def(BARACUDA_RUN_SCHEMA("index_add", "Tensor src, Tensor idx, Tensor(a!) dst, int dim"));
}

STABLE_TORCH_LIBRARY_IMPL(baracuda, CompositeExplicitAutograd, m) {
  m.impl("_index_add_plan", TORCH_BOX(&select_plan<IndexAddFamily>));
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
