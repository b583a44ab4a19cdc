// A stable counting sort of a small graph's edges inside one block. Each warp takes a stripe of the
// edges, and walks it twice: to count the keys that the block owns, and then to place them.
#pragma once

#include "common/launch.cuh"

namespace baracuda::gpu {

constexpr int kStripes = 32, kStripeThreads = 32 * kStripes;
constexpr int kMaxStripedEdges = UINT16_MAX;  // Counters and places have 16 bits.

// Calls `visit(edge, load(edge), is_present)` in all lanes, for 32 edges at a time, in order.
template <class Load, class Visit>
__device__ __forceinline__ void walk_stripe(int edges, const Load& load, const Visit& visit) {
  constexpr int kLoads = 4;  // that a lane has in flight
  const int length = (edges + kStripeThreads - 1) / kStripeThreads * 32, lane = threadIdx.x % 32;
  const int begin = threadIdx.x / 32 * length, end = min(begin + length, edges);
  for (int first = begin; first < end; first += 32 * kLoads) {
    decltype(load(0)) loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) loaded[i] = load(min(first + 32 * i + lane, end - 1));
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int edge = first + 32 * i + lane;
      if (first + 32 * i < end) visit(edge, loaded[i], edge < end);
    }
  }
}

// In shared memory, a counter for each stripe and key. The block synchronises between the steps.
template <int kKeys>
struct StripeCounts {
  static constexpr int kCounters = kStripes * kKeys;

  __device__ void clear() {
    for (int i = threadIdx.x; i < kCounters / 2; i += kStripeThreads) pairs_[i] = 0;
  }

  __device__ uint16_t& counter(int i) { return reinterpret_cast<uint16_t*>(pairs_)[i]; }
  __device__ void raise(unsigned i) { atomicAdd(&pairs_[i / 2], 1u << (i % 2 * 16)); }
  __device__ void count(int key) { raise(own(key)); }

  __device__ int total(int key) {
    int sum = 0;
    for (int stripe = 0; stripe < kStripes; ++stripe) sum += counter(stripe * kKeys + key);
    return sum;
  }

  // Turns each count of `key` into the place of that stripe's first edge with it.
  __device__ void start_at(int key, int place) {
    for (int stripe = 0; stripe < kStripes; ++stripe) {
      const int count = counter(stripe * kKeys + key);
      counter(stripe * kKeys + key) = place;
      place += count;
    }
  }

  // The place of this lane's edge, if it `is_own`. All lanes call it.
  __device__ int take_place(bool is_own, int key) {
    const unsigned owners = __ballot_sync(kWholeWarp, is_own);
    int place = 0;
    if (is_own) {
      const unsigned peers = __match_any_sync(owners, key);
      const int rank = __popc(peers & ((1u << threadIdx.x % 32) - 1));
      place = counter(own(key)) + rank;
      __syncwarp(owners);
      if (rank == 0) counter(own(key)) = place + __popc(peers);
    }
    __syncwarp();
    return place;
  }

 private:
  __device__ static unsigned own(int key) { return threadIdx.x / 32 * kKeys + key; }

  uint32_t pairs_[kCounters / 2];  // An atomic takes two counters.
};

}  // namespace baracuda::gpu
