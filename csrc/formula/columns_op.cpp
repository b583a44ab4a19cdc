#include "formula/columns.h"
#include "formula/kernels.h"

namespace baracuda {

void sum_rows(const Call& call, const Operand& rows, const Operand& out) {
  const RowSum sum{rows.read(), out.write(), rows.numel / out.numel,
                   out.numel,   rows.dtype,  out.dtype};
  if (!call.stream.target.cuda) return cpu::sum_rows(sum);
  if constexpr (kHasCuda) {
    gpu::sum_rows(call.stream, sum, call.allocate_workspace(gpu::row_sum_bytes(sum)).data());
  }
}

namespace {

// The sum over the first `dims` dims. If they are long, PyTorch's takes several times as long.
Tensor column_sums(Tensor tensor, int64_t dims, bool keepdim) {
  const Call call("column_sums", tensor);
  const Operand x = call.contiguous(call.operand("x", tensor, DTypes::kFloats));
  if (dims < 1 || dims > x.rank || x.numel == 0) {
    fail(call.op, "x must have elements, and dims be from 1 to its rank, got shape ",
         to_string(x.shape()), " and ", dims);
  }
  Shape shape(x.sizes + dims, x.sizes + x.rank);
  shape.insert(shape.begin(), keepdim ? dims : 0, 1);
  const Operand out = call.allocate(shape, x.dtype);
  sum_rows(call, x, out);
  return out.tensor;
}

void add_kernels(Library& m) { m.impl("_column_sums", TORCH_BOX(&column_sums)); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def("_column_sums(Tensor x, int dims, bool keepdim) -> Tensor");
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
