// A float32 sum with an id for each element. The atomic kernel finds each element's place in the
// table while it waits for L2, whereas a list of the places would take a pass of its own.
#include "fill/kernels.h"
#include "primitives/cuda/atomic_reduce.cuh"
#include "segment/kernels.h"

namespace baracuda::gpu {
namespace {

struct ElementPlaces {
  static constexpr bool kAppliesRule = false;

  uint32_t size;
  Divisor inner, length;

  __device__ int64_t operator()(const IdWindow&, int64_t id, uint32_t element, bool&) const {
    const uint32_t row = inner.divide(element);
    const uint32_t table_row = length.divide(row) * size + static_cast<uint32_t>(id);
    return in_range(id, size) ? element + (table_row - row) * inner.value : kNoId;
  }
};

}  // namespace

void sum_elements(const Stream& stream, const RowProblem& p, const RowArgs& args,
                  const ElementIds& ids) {
  const AtomicShape shape(p, stream.target, 1, sizeof(float));
  clear(stream, args.out.data, table_bytes(p));
  launch(stream, accumulate<float, SumCells<float>, 1, ElementPlaces>, shape.chunks,
         shape.block.threads(), shape.shared_bytes,
         AtomicParams{p, shape, args.source, args.out, {args.ids, p.segments}}, SumCells<float>{1},
         ElementPlaces{static_cast<uint32_t>(ids.size), Divisor(ids.shape.inner),
                       Divisor(ids.shape.length)});
}

}  // namespace baracuda::gpu
