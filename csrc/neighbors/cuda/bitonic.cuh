// A bitonic sort in memory, of any length and for any order: where no key can be made of 32 bits.
#pragma once

#include "common/launch.cuh"

namespace baracuda::gpu {

// `threads` threads call it together, and `sync()` is their barrier. Every comparator puts the
// lesser item first, so those that reach past the end can be left out.
template <class Item, class Count, class Less, class Sync>
__device__ __forceinline__ void bitonic_sort(Item* items, Count count, int thread, int threads,
                                             const Less& less, const Sync& sync) {
  for (Count half = 1; half < count; half *= 2) {
#pragma unroll 1
    for (Count stride = half; stride > 0; stride /= 2) {
      sync();
#pragma unroll 1
      for (Count pair = thread, low; (low = pair + (pair & -stride)) < count; pair += threads) {
        // The first step of a merge mirrors the second run.
        const Count high = low ^ (stride == half ? 2 * half - 1 : stride);
        if (high >= count) continue;
        const Item first = items[low], second = items[high];
        if (less(second, first)) items[low] = second, items[high] = first;
      }
    }
  }
  sync();
}

}  // namespace baracuda::gpu
