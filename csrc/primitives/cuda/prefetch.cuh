// Lets a block that waits long for its first loads start those of a later block.
#pragma once

#include "common/basics.h"

namespace baracuda::gpu {

// Asks for up to `count` elements from `first` on, of the array's `size`, to be brought into L2.
// One thread calls it. Cards before sm_90 have no such instruction, and do without.
template <class T>
__device__ __forceinline__ void prefetch(const T* array, int64_t size, int64_t first, int count) {
#if __CUDA_ARCH__ >= 900
  const uint64_t address = __cvta_generic_to_global(array);
  const uint64_t begin = (address + first * sizeof(T) + 15) / 16 * 16;
  const uint64_t end = (address + min(first + count, size) * sizeof(T)) / 16 * 16;
  if (begin >= end) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(begin),
               "r"(static_cast<uint32_t>(end - begin)));
#endif
}

}  // namespace baracuda::gpu
