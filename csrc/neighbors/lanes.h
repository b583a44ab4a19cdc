// Steps over 32 lanes, so that a search is written once. A GPU runs a step as a warp, and the CPU
// as a loop that its compiler turns into vector instructions. Code between steps is the same in
// every lane.
#pragma once

#include "common/basics.h"

#ifdef __CUDACC__
#include "common/launch.cuh"
#define BARACUDA_LANES __device__ __forceinline__
#else
#define BARACUDA_LANES BARACUDA_INLINE
#endif

namespace baracuda::neighbors {

constexpr int kLaneBits = 5, kLanes = 1 << kLaneBits;

using LaneMask = uint32_t;

BARACUDA_LANES bool has_lane(LaneMask mask, int lane) { return mask >> lane & 1; }

#ifdef __CUDACC__

using gpu::kWholeWarp;

BARACUDA_LANES int own_lane() { return threadIdx.x % kLanes; }
// Lets each lane read what the others wrote.
BARACUDA_LANES void sync_lanes() { __syncwarp(); }
BARACUDA_LANES int lane_count(LaneMask mask) { return __popc(mask); }
BARACUDA_LANES int first_lane(LaneMask mask) { return __ffs(mask) - 1; }
BARACUDA_LANES int bit_width(uint32_t bits) { return 32 - __clz(bits); }

// This warp's number in the launch. The shuffle tells the compiler that all lanes agree on it, and
// so on all that follows from it, which then needs fewer registers and no tests for divergence.
BARACUDA_LANES uint32_t own_warp() {
  return __shfl_sync(kWholeWarp, blockIdx.x * (blockDim.x / kLanes) + threadIdx.x / kLanes, 0);
}

template <class T>
struct PerLane {
  T own;

  BARACUDA_LANES T& operator[](int) { return own; }
  BARACUDA_LANES const T& operator[](int) const { return own; }
  BARACUDA_LANES T of(int lane) const { return __shfl_sync(kWholeWarp, own, lane); }
  BARACUDA_LANES void set(int lane, T value) {
    if (lane == own_lane()) own = value;
  }
};

template <class Body>
BARACUDA_LANES void each_lane(const Body& body) {
  body(own_lane());
}

// Calls `body(lane, rank)` for the lanes of `mask`, where `rank` counts those before it.
template <class Body>
BARACUDA_LANES void each_lane_of(LaneMask mask, const Body& body) {
  if (has_lane(mask, own_lane())) body(own_lane(), __popc(mask & ((1u << own_lane()) - 1)));
}

// Calls `body(i)` for each i in [begin, end).
template <class Body>
BARACUDA_LANES void share_out(int64_t begin, int64_t end, const Body& body) {
#pragma unroll 1
  for (int64_t i = begin + own_lane(); i < end; i += kLanes) body(i);
}

template <class Test>
BARACUDA_LANES LaneMask lanes_where(const Test& test) {
  return __ballot_sync(kWholeWarp, test(own_lane()));
}

// Whether a step has set a flag in any lane. On the CPU, all lanes share the one flag.
BARACUDA_LANES bool in_any_lane(bool flag) { return __any_sync(kWholeWarp, flag); }

// For a test that is slow, or safe only in the lanes of `mask`.
template <class Test>
BARACUDA_LANES LaneMask lanes_among(LaneMask mask, const Test& test) {
  return __ballot_sync(kWholeWarp, has_lane(mask, own_lane()) && test(own_lane()));
}

template <class T>
BARACUDA_LANES T least_of(const PerLane<T>& values) {
  T value = values.own;
#pragma unroll
  for (int d = kLanes / 2; d > 0; d /= 2) value = min(value, __shfl_xor_sync(kWholeWarp, value, d));
  return value;
}

#if __CUDA_ARCH__ >= 800
BARACUDA_LANES uint32_t least_of(const PerLane<uint32_t>& values) {
  return __reduce_min_sync(kWholeWarp, values.own);
}
#endif

// A lane of `mask` whose value, which is not negative, is about the least. Ties go to the first.
template <class T>
BARACUDA_LANES int least_lane(LaneMask mask, const PerLane<T>& values) {
  const uint32_t word =
      (__float_as_uint(static_cast<float>(values.own)) & ~(kLanes - 1u)) | own_lane();
  return least_of(PerLane<uint32_t>{has_lane(mask, own_lane()) ? word : UINT32_MAX}) % kLanes;
}

// Returns the earlier value.
BARACUDA_LANES uint64_t add_atomically(uint64_t* total, uint64_t value) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(total), value);
}
BARACUDA_LANES void raise_atomically(uint64_t* most, uint64_t value) {
  atomicMax(reinterpret_cast<unsigned long long*>(most), value);
}

#else

BARACUDA_LANES void sync_lanes() {}
BARACUDA_LANES int lane_count(LaneMask mask) { return __builtin_popcount(mask); }
BARACUDA_LANES int first_lane(LaneMask mask) { return __builtin_ctz(mask); }
BARACUDA_LANES int bit_width(uint32_t bits) { return bits ? 32 - __builtin_clz(bits) : 0; }

template <class T>
struct PerLane {
  T values[kLanes];

  BARACUDA_LANES T& operator[](int lane) { return values[lane]; }
  BARACUDA_LANES const T& operator[](int lane) const { return values[lane]; }
  BARACUDA_LANES T of(int lane) const { return values[lane]; }
  BARACUDA_LANES void set(int lane, T value) { values[lane] = value; }
};

template <class Body>
BARACUDA_LANES void each_lane(const Body& body) {
  for (int lane = 0; lane < kLanes; ++lane) body(lane);
}

template <class Body>
BARACUDA_LANES void each_lane_of(LaneMask mask, const Body& body) {
  for (int rank = 0; mask; mask &= mask - 1) body(first_lane(mask), rank++);
}

template <class Body>
BARACUDA_LANES void share_out(int64_t begin, int64_t end, const Body& body) {
  for (int64_t i = begin; i < end; ++i) body(i);
}

template <class Test>
BARACUDA_LANES LaneMask lanes_where(const Test& test) {
  LaneMask mask = 0;
  for (int lane = 0; lane < kLanes; ++lane) mask |= static_cast<LaneMask>(test(lane)) << lane;
  return mask;
}

BARACUDA_LANES bool in_any_lane(bool flag) { return flag; }

template <class Test>
BARACUDA_LANES LaneMask lanes_among(LaneMask mask, const Test& test) {
  LaneMask passed = 0;
  each_lane_of(mask, [&](int lane, int) { passed |= static_cast<LaneMask>(test(lane)) << lane; });
  return passed;
}

template <class T>
BARACUDA_LANES T least_of(const PerLane<T>& values) {
  T least = values[0];
  each_lane([&](int lane) { least = values[lane] < least ? values[lane] : least; });
  return least;
}

template <class T>
BARACUDA_LANES int least_lane(LaneMask mask, const PerLane<T>& values) {
  uint32_t least = UINT32_MAX;
  each_lane([&](int lane) {
    const uint32_t word =
        (bit_cast<uint32_t>(static_cast<float>(values[lane])) & ~(kLanes - 1u)) | lane;
    const uint32_t masked = word | ((mask >> lane & 1) - 1);
    least = masked < least ? masked : least;
  });
  return least % kLanes;
}

BARACUDA_LANES uint64_t add_atomically(uint64_t* total, uint64_t value) {
  return __atomic_fetch_add(total, value, __ATOMIC_RELAXED);
}
BARACUDA_LANES void raise_atomically(uint64_t* most, uint64_t value) {
  uint64_t seen = 0;
  while (seen < value && !__atomic_compare_exchange_n(most, &seen, value, false, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
}

#endif

// Runs `body()` in one lane.
template <class Body>
BARACUDA_LANES void once(const Body& body) {
  each_lane_of(1, [&](int, int) { body(); });
}

// Adds to a total once for all lanes, and gives each the earlier value.
BARACUDA_LANES uint64_t claim(uint64_t* total, uint64_t amount) {
  PerLane<uint64_t> earlier;
  earlier[0] = 0;
  once([&] { earlier[0] = add_atomically(total, amount); });
  return earlier.of(0);
}

}  // namespace baracuda::neighbors
