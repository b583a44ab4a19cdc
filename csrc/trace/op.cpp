// trace and its backward.
#include <algorithm>

#include "binding/plan_call.h"
#include "fill/kernels.h"
#include "trace/kernels.h"

namespace baracuda {
namespace {

DType trace_dtype(DType dtype) { return is_float(dtype) ? dtype : DType::kInt64; }

Shape batch_shape(const Call& call, const Operand& x) {
  if (x.rank < 2) fail(call.op, "x must have at least 2 dims, got shape ", to_string(x.shape()));
  return Shape(x.sizes, x.sizes + x.rank - 2);
}

void launch_trace(const Call& call, const Operand& x, const Operand& out) {
  if (out.numel == 0) return;
  const int64_t row = x.rank - 2, column = x.rank - 1;
  TraceArgs args{{const_cast<void*>(x.read()), x.dtype, x.strides[row] + x.strides[column], {}},
                 std::min(x.sizes[row], x.sizes[column]),
                 out.numel,
                 out.write()};
  for (int64_t d = row - 1; d >= 0 && x.numel > 0; --d) {
    if (!args.diagonals.column_offsets.append(x.sizes[d], x.strides[d])) {
      return launch_trace(call, call.copy_of(x), out);
    }
  }
  if (!call.stream.target.cuda) return cpu::trace(args);
  if constexpr (kHasCuda) gpu::trace(call.stream, args);
}

Tensor trace(Tensor tensor) {
  const Call call("trace", tensor);
  const Operand x = call.operand("x", tensor, DTypes::kNumbers);
  const Operand out = call.allocate(batch_shape(call, x), trace_dtype(x.dtype));
  launch_trace(call, x, out);
  return out.tensor;
}

Tensor trace_backward(Tensor tensor, int64_t rows, int64_t columns) {
  const Call call("trace", tensor);
  const Operand grad = call.contiguous(call.operand("grad", tensor, DTypes::kFloats));
  Shape shape = grad.shape();
  shape.insert(shape.end(), {rows, columns});
  const Operand out = call.allocate(shape, grad.dtype);
  if (out.numel == 0) return out.tensor;
  const DiagonalArgs args{grad.read(), size_of(grad.dtype), grad.numel, rows, columns, out.write()};
  launch_fill(call.stream, FillArgs::dense(args.out, args.element_size, out.numel, 0));
  if (!call.stream.target.cuda) {
    cpu::fill_diagonals(args);
  } else if constexpr (kHasCuda) {
    gpu::fill_diagonals(call.stream, args);
  }
  return out.tensor;
}

struct TraceFamily {
  static constexpr const char* kOp = "trace";
  static constexpr size_t kSizes = 1;
  static constexpr DTypes kDTypes = DTypes::kNumbers;

  static Candidates candidates(const Shape& sizes, DType, const Target& target) {
    checked_elements(kOp, {sizes[0], sizes[0]});
    return only_plan();
  }
  static Widening widening(DType dtype) {
    return is_float(dtype) ? widening_of_sum(dtype) : Widening::kInt64;
  }
};

void trace_run(Tensor input, Tensor output, std::optional<Tensor> workspace, int64_t variant,
               bool launch) {
  const PlanCall call(TraceFamily::kOp, input, workspace, variant, launch);
  const Operand x = call.buffer("x", input, DTypes::kNumbers);
  const Operand y = call.buffer("y", output, DTypes::kNumbers);
  call.require_shape(y, batch_shape(call, x));
  if (y.dtype != trace_dtype(x.dtype)) {
    fail(call.op, "the dtype of y must be ", name_of(trace_dtype(x.dtype)), ", got ",
         name_of(y.dtype));
  }
  call.require_writable(y, {&x});
  if (call.plan_to_launch(only_plan())) launch_trace(call, x, y);
}

void add_kernels(Library& m) {
  m.impl("trace", TORCH_BOX(&trace));
  m.impl("_trace_backward", TORCH_BOX(&trace_backward));
  m.impl("_trace_run", TORCH_BOX(&trace_run));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def("trace(Tensor x) -> Tensor");
  m.def("_trace_backward(Tensor grad, SymInt rows, SymInt columns) -> Tensor");
  m.def(BARACUDA_PLAN_SCHEMA("trace"));
  m.def(BARACUDA_RUN_SCHEMA("trace", "Tensor x, Tensor(a!) y"));
}

STABLE_TORCH_LIBRARY_IMPL(baracuda, CompositeExplicitAutograd, m) {
  m.impl("_trace_plan", TORCH_BOX(&select_plan<TraceFamily>));
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
