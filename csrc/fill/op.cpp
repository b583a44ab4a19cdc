// fill_ and full.
#include <algorithm>

#include "binding/plan_call.h"
#include "binding/scalar.h"
#include "fill/kernels.h"

namespace baracuda {
namespace {

// The element that torch.full would store.
uint64_t element_bits(const char* op, const Scalar& value, DType dtype) {
  if (dtype == DType::kBool) return value.real != 0;
  if (!is_float(dtype)) {
    if (const auto integer = value.integer_in(dtype)) return *integer;
  } else if (!value.overflows(dtype)) {
    if (dtype == DType::kFloat64) return bit_cast<uint64_t>(value.real);
    const float single = value.exact ? static_cast<float>(*value.exact) : value.real;
    if (dtype == DType::kFloat32) return bit_cast<uint32_t>(single);
    return dtype == DType::kFloat16 ? Float16(single).bits : BFloat16(single).bits;
  }
  fail(op, "value must be one that ", name_of(dtype), " can hold, got ", value);
}

// The order of elements does not matter, so dims are taken by stride: any dense layout is one run.
void fill_elements(const Call& call, const Operand& x, uint64_t bits) {
  if (x.numel == 0) return;
  FillArgs args{x.write(), size_of(x.dtype), x.numel, {}, bits};
  std::vector<std::pair<int64_t, int64_t>> dims;
  for (int64_t d = 0; d < x.rank; ++d) dims.emplace_back(x.strides[d], x.sizes[d]);
  std::sort(dims.begin(), dims.end());
  for (const auto& [stride, size] : dims) {
    if (args.offsets.append(size, stride)) continue;
    const Operand packed = call.allocate(x.shape(), x.dtype);
    fill_elements(call, packed, bits);
    return call.copy(x, packed);
  }
  launch_fill(call.stream, args);
}

void fill_(Tensor tensor, double value, std::optional<int64_t> exact) {
  const Call call("fill_", tensor);
  const Operand x = call.operand("x", tensor, DTypes::kAll);
  const uint64_t bits = element_bits(call.op, {value, exact}, x.dtype);
  call.require_writable(x, {});
  fill_elements(call, x, bits);
}

Tensor full(Tensor like, Shape size, double value, std::optional<int64_t> exact) {
  const Call call("full", like);
  const DType dtype = call.operand("the result", like, DTypes::kAll).dtype;
  const uint64_t bits = element_bits(call.op, {value, exact}, dtype);
  const Operand out = call.allocate(size, dtype);
  fill_elements(call, out, bits);
  return out.tensor;
}

struct FillFamily {
  static constexpr const char* kOp = "fill_";
  static constexpr size_t kSizes = 1;
  static constexpr DTypes kDTypes = DTypes::kAll;

  static Candidates candidates(const Shape& sizes, DType, const Target& target) {
    checked_elements(kOp, sizes);
    return only_plan();
  }
  static Widening widening(DType) { return Widening::kNone; }
};

void fill_run(Tensor output, double value, std::optional<int64_t> exact,
              std::optional<Tensor> workspace, int64_t variant, bool launch) {
  const PlanCall call(FillFamily::kOp, output, workspace, variant, launch);
  const Operand out = call.buffer("output", output, DTypes::kAll);
  const uint64_t bits = element_bits(call.op, {value, exact}, out.dtype);
  if (call.plan_to_launch(only_plan()) && out.numel > 0) {
    launch_fill(call.stream, FillArgs::dense(out.write(), size_of(out.dtype), out.numel, bits));
  }
}

void add_kernels(Library& m) {
  m.impl("_fill_", TORCH_BOX(&fill_));
  m.impl("_full", TORCH_BOX(&full));
  m.impl("_fill_run", TORCH_BOX(&fill_run));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def("_fill_(Tensor(a!) x, float value, SymInt? exact_value) -> ()");
  m.def("_full(Tensor like, SymInt[] size, float value, SymInt? exact_value) -> Tensor");
  m.def(BARACUDA_PLAN_SCHEMA("fill"));
  m.def(BARACUDA_RUN_SCHEMA("fill", "Tensor(a!) output, float value, SymInt? exact_value"));
}

STABLE_TORCH_LIBRARY_IMPL(baracuda, CompositeExplicitAutograd, m) {
  m.impl("_fill_plan", TORCH_BOX(&select_plan<FillFamily>));
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
