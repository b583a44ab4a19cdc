// Prefix sums across a warp, and across a block of kWarps warps.
#pragma once

#include "common/launch.cuh"

namespace baracuda::gpu {

// The sum of `value` over this lane and the lower ones.
template <class T>
__device__ __forceinline__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int d = 1; d < 32; d *= 2) {
    const T lower = __shfl_up_sync(kWholeWarp, value, d);
    if (threadIdx.x % 32 >= d) value += lower;
  }
  return value;
}

// The sum of `value` over the lower threads. Each call needs `totals` of its own.
template <class T, int kWarps>
__device__ __forceinline__ T exclusive_sum(T value, T (&totals)[kWarps]) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  T sum = warp_inclusive_sum(value);
  if (lane == 31) totals[warp] = sum;
  __syncthreads();
#pragma unroll
  for (int w = 0; w < kWarps - 1; ++w) sum += w < warp ? totals[w] : 0;
  return sum - value;
}

}  // namespace baracuda::gpu
