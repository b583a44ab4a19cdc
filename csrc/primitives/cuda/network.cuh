// A sorting network on 32-bit words. A row of 2^k threads holds kItems words each in registers, and
// ends with thread t holding ranks t * kItems and up. kItems is any even number.
#pragma once

#include "common/launch.cuh"
#include "common/vector.cuh"
#include "primitives/network_plan.h"

namespace baracuda::gpu {

// A row's slots in shared memory, one padded chunk for each thread.
template <class T, int kItems>
struct SharedRow {
  static constexpr int kChunkBytes = padded_chunk_bytes(kItems, sizeof(T));
  static constexpr int kWidth = chunk_vector_bytes(kItems, sizeof(T)) / sizeof(T);

  char* start;

  __device__ T* chunk(int thread) const {
    return reinterpret_cast<T*>(start + thread * kChunkBytes);
  }
  __device__ T& operator[](uint32_t slot) const {
    constexpr uint32_t kPadding = kChunkBytes - kItems * sizeof(T);
    return *reinterpret_cast<T*>(start + (slot * uint32_t{sizeof(T)} + slot / kItems * kPadding));
  }

  __device__ void load(int thread, T (&items)[kItems]) const {
#pragma unroll
    for (int i = 0; i < kItems; i += kWidth) {
      const Vector<T, kWidth> part = vector_at<kWidth>(chunk(thread) + i);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) items[i + j] = part[j];
    }
  }
  __device__ void store(int thread, const T (&items)[kItems]) const {
#pragma unroll
    for (int i = 0; i < kItems; i += kWidth) {
      vector_at<kWidth>(chunk(thread) + i) =
          Vector<T, kWidth>::of([&](int j) { return items[i + j]; });
    }
  }
};

// Every thread of the block must call sort() together.
template <int kItems>
struct Network {
  using Words = uint32_t[kItems];

  int thread, row_threads;
  SharedRow<uint32_t, kItems> exchange;
  uint32_t one;  // 1, hidden from the compiler; see order()

  __device__ __forceinline__ void sort(Words& words) const {
    sort_runs<kItems>(words);
#pragma unroll 1
    for (int span = 2; span <= row_threads; span *= 2) {
      int stride = span / 4;
      if (span > 32) {
        meet<true, true>(words, span - 1, thread & span / 2);
#pragma unroll 1
        for (; stride >= 32; stride /= 2) meet<false, true>(words, stride, thread & stride);
      } else {
        meet<true, false>(words, span - 1, thread & span / 2);
      }
#pragma unroll 1
      for (; stride > 0; stride /= 2) meet<false, false>(words, stride, thread & stride);
      merge_own(words);
    }
  }

 private:
  // min and max share a pipe that bounds the whole sort. Every other comparator therefore finds the
  // larger word as a + b - smaller, with two multiply-adds on the pipe that would otherwise idle.
  __device__ __forceinline__ void order(uint32_t& a, uint32_t& b, int turn) const {
    const uint32_t smaller = min(a, b);
    b = turn % 2 ? smaller * -one + (a * one + b) : max(a, b);
    a = smaller;
  }

  // Sorts each kRun of the thread's words by Batcher's odd-even merge sort, which has a fifth fewer
  // comparators than a bitonic sort. Those that reach past the run's end are left out.
  template <int kRun>
  __device__ __forceinline__ void sort_runs(Words& words) const {
    constexpr int kLevels = ceil_log2(kRun);
    int turn = 0;
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
#pragma unroll
      for (int step = kLevels - 1; step >= 0; --step) {
#pragma unroll
        for (int i = 0; i < kItems; ++i) {
          const int a = i % kRun, b = a + (1 << step);
          if (step <= level && b < kRun && a >> (level + 1) == b >> (level + 1) &&
              (a >> step & 1) == (step != level)) {
            order(words[i], words[i + (1 << step)], turn++);
          }
        }
      }
    }
  }

  // Halves the thread's bitonic words into bitonic runs until those are of odd length.
  __device__ __forceinline__ void merge_own(Words& words) const {
    constexpr int kOdd = kItems / (kItems & -kItems);
    int turn = 0;
#pragma unroll
    for (int step = ceil_log2(kItems / kOdd) - 1; step >= 0; --step) {
#pragma unroll
      for (int a = 0; a < kItems; ++a) {
        if (!(a / kOdd >> step & 1)) order(words[a], words[a + (kOdd << step)], turn++);
      }
    }
    if constexpr (kOdd > 1) sort_runs<kOdd>(words);
  }

  // One bitonic stage against thread ^ `distance`. The first stage of a merge mirrors the partner's
  // words, so that every run ascends.
  template <bool kMirror, bool kAcrossWarps>
  __device__ __forceinline__ void meet(Words& words, int distance, uint32_t upper) const {
    if constexpr (kAcrossWarps) {
      Words other;
      __syncthreads();
      exchange.store(thread, words);
      __syncthreads();
      exchange.load(thread ^ distance, other);
#pragma unroll
      for (int i = 0; i < kItems; ++i) keep(words[i], other[kMirror ? kItems - 1 - i : i], upper);
    } else {
#pragma unroll
      for (int i = 0; i < kItems / 2; ++i) {
        const int j = kItems - 1 - i;
        const uint32_t low = __shfl_xor_sync(kWholeWarp, words[i], distance);
        const uint32_t high = __shfl_xor_sync(kWholeWarp, words[j], distance);
        keep(words[i], kMirror ? high : low, upper);
        keep(words[j], kMirror ? low : high, upper);
      }
    }
  }

  // word = upper ? max : min, as one comparison and one multiplication; see order().
  __device__ __forceinline__ void keep(uint32_t& word, uint32_t partner, uint32_t upper) const {
    asm("{ .reg .pred upper, take;"
        "  setp.ne.u32 upper, %2, 0;"
        "  setp.lt.xor.u32 take, %1, %0, upper;"
        "  @take mul.lo.u32 %0, %1, %3; }"
        : "+r"(word)
        : "r"(partner), "r"(upper), "r"(one));
  }
};

}  // namespace baracuda::gpu
