#include "gather/cuda/shares.cuh"
#include "primitives/reducers.h"

namespace baracuda::gpu {
namespace {

template <class T, int kWidth>
struct DivideByCount : Copy<T, kWidth> {
  using Result = Vector<T, kWidth>;
  struct Fetched {
    Result values;
    uint32_t count_low, count_high;
  };

  Indices counts;

  __device__ Fetched fetch(const T* column, int64_t id, int64_t row) const {
    const auto* count = static_cast<const uint32_t*>(counts.from(id).data);
    return {Copy<T, kWidth>::fetch(column, id, row), count[0], counts.wide ? count[1] : 0};
  }
  __device__ Result finish(const Fetched& fetched) const {
    const int64_t count = int64_t{fetched.count_high} << 32 | fetched.count_low;
    return Result::of(
        [&](int i) { return average(static_cast<Accumulator<T>>(fetched.values[i]), count); });
  }
};

}  // namespace

void gather_shares(const Stream& stream, const GatherParams& params, const Matrix& table,
                   Indices counts) {
  switch_float(params.problem.dtype, [&](auto zero) {
    launch_gather<DivideByCount, decltype(zero)>(stream, params, table, counts);
  });
}

}  // namespace baracuda::gpu
