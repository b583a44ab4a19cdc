// One step of a radix select: which digit a rank has, given how many keys have each.
#pragma once

#include "common/vector.cuh"
#include "primitives/cuda/scan.cuh"
#include "select/tuning.h"

namespace baracuda::gpu {

struct alignas(16) Bins {
  static constexpr int kCount = 1 << SelectTuning::kLogBins;

  // `count` keys have this digit, and `below` a smaller one.
  struct Found {
    uint32_t digit, below, count;
  };

  // The last bin takes the keys that are out of the running, which is cheaper than a branch.
  uint32_t counts[kCount + 1];

  __device__ __forceinline__ void add(uint32_t digit) { atomicAdd(&counts[digit], 1u); }

  // One whole warp calls these two. find() leaves the bins empty.
  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < kOwn; i += 4)
      vector_at<4>(own() + i) = Vector<uint32_t, 4>::of([](int) { return 0; });
  }

  __device__ __forceinline__ Found find(uint32_t rank) {
    const Vector<uint32_t, kOwn> held = vector_at<kOwn>(own());
    clear();
    uint32_t sum = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) sum += held[i];
    const uint32_t end = warp_inclusive_sum(sum);
    const uint32_t lane = __popc(__ballot_sync(kWholeWarp, end <= rank));
    Found found{0, end - sum, held[0]};
#pragma unroll
    for (int i = 1; i < kOwn; ++i) {
      if (found.below + found.count <= rank)
        found = {uint32_t(i), found.below + found.count, held[i]};
    }
    return {lane * kOwn + __shfl_sync(kWholeWarp, found.digit, lane),
            __shfl_sync(kWholeWarp, found.below, lane), __shfl_sync(kWholeWarp, found.count, lane)};
  }

 private:
  static constexpr int kOwn = kCount / 32;

  __device__ __forceinline__ uint32_t* own() { return counts + threadIdx.x % 32 * kOwn; }
};

}  // namespace baracuda::gpu
