// topk, kthvalue, the medians and the quantiles.
#include "binding/plan_call.h"
#include "select/outputs.h"
#include "select/plan.h"
#include "select/zeros.h"

namespace baracuda {
namespace {

void launch_select(const Call& call, const Operand& x, int64_t dim, const PickedOutputs& out,
                   bool descending = false, bool sorted = true) {
  if (out.values.numel == 0) return;
  const SelectProblem problem{x.lines(dim), out.picked.picks, sorted};
  const Operand input = call.contiguous(x);
  const Plan plan = choose(call.op, plan_select(problem, call.stream.target));
  const Scratch scratch = call.allocate_workspace(plan.workspace_bytes);
  if (call.stream.target.cuda) {
    if constexpr (kHasCuda) {
      gpu::select(call.stream, plan.variant, problem, {input.read(), out.picked, descending},
                  scratch.data());
    }
  } else if (is_whole_sort(problem)) {
    cpu::sort(problem, {input.read(), out.picked.values, out.picked.indices, descending},
              scratch.data());
  } else {
    cpu::select(spans_of(problem, input.read()), out.picked, descending, scratch.data());
  }
}

void require_elements(const Call& call, const Operand& x, int64_t dim) {
  if (x.size(dim) == 0)
    fail(call.op, "dim ", dim, " must not be empty, got shape ", to_string(x.shape()));
}

void require_rank(const Call& call, int64_t k, int64_t least, int64_t length) {
  if (k < least || k > length) {
    fail(call.op, "k must be in [", least, ", ", length, "], the length of a row, got ", k);
  }
}

std::tuple<Tensor, Tensor> topk(Tensor tensor, int64_t k, int64_t dim, bool largest, bool sorted,
                                ScalarType index_type) {
  const Call call("topk", tensor);
  const Operand x = call.operand("x", tensor, DTypes::kAll);
  const DType index_dtype =
      checked_dtype(call.op, "the indices (index_dtype)", index_type, DTypes::kIndices);
  dim = call.checked_dim(x, dim);
  require_rank(call, k, 0, x.size(dim));
  call.require_positions_fit(index_dtype, x.size(dim));
  const Shape shape = x.rank == 0 && k == 1 ? Shape{} : x.shape_with(dim, k);
  const PickedOutputs out(call, Picks::ranks(0, k), shape, x.elements_after(dim), x.dtype,
                          index_dtype);
  launch_select(call, x, dim, out, largest, sorted);
  return out.pair();
}

// The sorted top-k, but for the zeros that PyTorch picks on a GPU: see zeros.h.
std::tuple<Tensor, Tensor> topk_by_signs(Tensor tensor, int64_t k, int64_t dim, bool largest) {
  const Call call("topk", tensor);
  if (!call.stream.target.cuda) fail(call.op, "zeros are ranked by sign only on a GPU");
  const Operand x = call.contiguous(call.operand("x", tensor, DTypes::kFloats));
  dim = call.checked_dim(x, dim);
  require_rank(call, k, 1, x.size(dim));
  const PickedOutputs out(call, Picks::ranks(0, k), x.shape_with(dim, k), x.elements_after(dim),
                          x.dtype);
  launch_select(call, x, dim, out, largest);
  if constexpr (kHasCuda) {
    const Lines lines = x.lines(dim);
    const Scratch scratch = call.allocate_workspace(bytes_for<ZeroTiles>(lines));
    gpu::rank_zeros_by_sign(call.stream, lines, {x.read(), out.picked, largest}, scratch.data());
  }
  return out.pair();
}

std::tuple<Tensor, Tensor> select_one(const Call& call, const Operand& x, int64_t dim, bool keepdim,
                                      const Picks& picks) {
  Shape shape = x.shape_with(dim, 1);
  if (!keepdim || x.rank == 0) shape.erase(shape.begin() + dim);
  const PickedOutputs out(call, picks, shape, x.elements_after(dim), x.dtype);
  launch_select(call, x, dim, out);
  return out.pair();
}

std::tuple<Tensor, Tensor> kthvalue(Tensor tensor, int64_t k, int64_t dim, bool keepdim) {
  const Call call("kthvalue", tensor);
  const Operand x = call.operand("x", tensor, DTypes::kAll);
  dim = call.checked_dim(x, dim);
  require_rank(call, k, 1, x.size(dim));
  return select_one(call, x, dim, keepdim, Picks::ranks(k - 1, 1));
}

template <bool kSkipsNan>
std::tuple<Tensor, Tensor> median(Tensor tensor, int64_t dim, bool keepdim) {
  const Call call(kSkipsNan ? "nanmedian" : "median", tensor);
  const Operand x = call.operand("x", tensor, DTypes::kAll);
  dim = call.checked_dim(x, dim);
  require_elements(call, x, dim);
  return select_one(call, x, dim, keepdim, {Picks::Kind::kMedian, 0, 1, kSkipsNan});
}

// Along `dim` there is one result for each quantile, and two positions and weights.
std::tuple<Tensor, Tensor, Tensor> find_quantiles(const Call& call, const Tensor& tensor,
                                                  int64_t dim, const Picks& picks) {
  const Operand x = call.operand("x", tensor, DTypes::kAll);
  dim = call.checked_dim(x, dim);
  require_elements(call, x, dim);
  const PickedOutputs out(call, picks, x.shape_with(dim, picks.count), x.elements_after(dim),
                          x.dtype);
  launch_select(call, x, dim, out);
  return out.quantiles(call, x.shape_with(dim, picks.count / 2));
}

std::tuple<Tensor, Tensor, Tensor> quantile(Tensor tensor, double q, int64_t dim,
                                            int64_t interpolation, bool skips_nan) {
  const Call call(skips_nan ? "nanquantile" : "quantile", tensor);
  return find_quantiles(call, tensor, dim, checked_quantile(call, q, interpolation, skips_nan));
}

std::tuple<Tensor, Tensor, Tensor> quantiles(Tensor tensor, Tensor qs, int64_t dim,
                                             int64_t interpolation, bool skips_nan) {
  const Call call(skips_nan ? "nanquantile" : "quantile", tensor);
  const Operand list = call.contiguous(call.operand("q", qs, DTypes::kFloats));
  if (list.dtype != DType::kFloat64)
    fail(call.op, "the dtype of q must be float64, got ", name_of(list.dtype));
  Picks picks = checked_quantile(call, 0, interpolation, skips_nan);
  picks.qs = static_cast<const double*>(list.read());
  picks.count = 2 * list.numel;
  return find_quantiles(call, tensor, dim, picks);
}

// Tells tests and benchmarks which variant a shape takes. The sizes are those of the lines, then
// the first rank and the number of ranks, which is 0 for a median.
struct SelectFamily {
  static constexpr const char* kOp = "topk";
  static constexpr size_t kSizes = 5;
  static constexpr DTypes kDTypes = DTypes::kAll;

  static Candidates candidates(const Shape& sizes, DType dtype, const Target& target) {
    if (checked_elements(kOp, {sizes[0], sizes[1], sizes[2]}) == 0 ||
        !in_range(sizes[3], sizes[1]) || !in_range(sizes[4], sizes[1] - sizes[3] + 1)) {
      fail(kOp, "a plan needs rows that hold the ranks, got ", to_string(sizes));
    }
    const Picks picks =
        sizes[4] ? Picks::ranks(sizes[3], sizes[4]) : Picks{Picks::Kind::kMedian, 0, 1};
    return plan_select({{sizes[0], sizes[1], sizes[2], dtype}, picks}, target);
  }
  static Widening widening(DType) { return Widening::kNone; }
};

void add_kernels(Library& m) {
  m.impl("topk", TORCH_BOX(&topk));
  m.impl("_topk_by_signs", TORCH_BOX(&topk_by_signs));
  m.impl("kthvalue", TORCH_BOX(&kthvalue));
  m.impl("median", TORCH_BOX(&median<false>));
  m.impl("nanmedian", TORCH_BOX(&median<true>));
  m.impl("_quantile", TORCH_BOX(&quantile));
  m.impl("_quantiles", TORCH_BOX(&quantiles));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def(
      "topk(Tensor x, SymInt k, int dim=-1, bool largest=True, bool sorted=True, *, "
      "ScalarType index_dtype=long) -> (Tensor values, Tensor indices)");
  m.def("_topk_by_signs(Tensor x, int k, int dim, bool largest) -> (Tensor, Tensor)");
  m.def(
      "kthvalue(Tensor x, SymInt k, int dim=-1, bool keepdim=False) -> (Tensor values, Tensor "
      "indices)");
  m.def("median(Tensor x, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)");
  m.def("nanmedian(Tensor x, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)");
  m.def(
      "_quantile(Tensor x, float q, int dim, int interpolation, bool skips_nan) -> (Tensor values, "
      "Tensor positions, Tensor weights)");
  m.def(
      "_quantiles(Tensor x, Tensor q, int dim, int interpolation, bool skips_nan) -> (Tensor "
      "values, Tensor positions, Tensor weights)");
  m.def(BARACUDA_PLAN_SCHEMA("select"));
}

STABLE_TORCH_LIBRARY_IMPL(baracuda, CompositeExplicitAutograd, m) {
  m.impl("_select_plan", TORCH_BOX(&select_plan<SelectFamily>));
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
