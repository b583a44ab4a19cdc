// 16-bit counters in shared memory, two to a word, and the sums across a block that they need.
#pragma once

#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include "primitives/cuda/scan.cuh"

namespace baracuda::gpu {

namespace cg = cooperative_groups;

template <class T, class Combine>
__device__ __forceinline__ T across_warp(T value, Combine combine) {
  return cg::reduce(cg::tiled_partition<32>(cg::this_thread_block()), value, combine);
}

// Combines every thread's value. `by_warp` must not be in use until the next barrier.
template <class T, class Combine>
__device__ __forceinline__ T across_block(T value, T neutral, T* by_warp, Combine combine) {
  value = across_warp(value, combine);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return across_warp(threadIdx.x % 32 < blockDim.x / 32 ? by_warp[threadIdx.x % 32] : neutral,
                     combine);
}

struct Counters {
  uint32_t* words;
  uint32_t size;  // in words

  __device__ uint16_t& operator[](int i) const { return reinterpret_cast<uint16_t*>(words)[i]; }

  __device__ void clear() const {
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < size; i += blockDim.x) words[i] = 0;
  }

  // Returns the count before.
  __device__ uint32_t increment(uint32_t i) const {
    const uint32_t shift = i % 2 * 16;
    return atomicAdd(words + i / 2, 1u << shift) >> shift & 0xffff;
  }

  // Replaces each word by rewrite(the sum of the earlier counters, word), between two barriers.
  template <class Rewrite>
  __device__ __forceinline__ void scan(uint32_t* by_warp, const Rewrite& rewrite) const {
    const auto total = [](uint32_t word) { return (word & 0xffff) + (word >> 16); };
    const uint32_t share = (size + blockDim.x - 1) / blockDim.x | 1;  // odd, to spread over banks
    const uint32_t begin = threadIdx.x * share, end = min(begin + share, size);
    const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    __syncthreads();
    uint32_t own = 0;
    for (uint32_t i = begin; i < end; ++i) own += total(words[i]);
    uint32_t sum = warp_inclusive_sum(own);
    if (lane == 31) by_warp[warp] = sum;
    __syncthreads();
    sum += across_warp(lane < warp ? by_warp[lane] : 0, cg::plus<uint32_t>{}) - own;
    for (uint32_t i = begin; i < end; ++i) {
      const uint32_t word = words[i];
      words[i] = rewrite(sum, word);
      sum += total(word);
    }
    __syncthreads();
  }

  // The rewrite that turns counts into where they start.
  __device__ static uint32_t starts(uint32_t sum, uint32_t word) {
    return sum * 0x10001 + (word << 16);
  }
};

}  // namespace baracuda::gpu
