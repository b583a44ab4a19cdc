// Gathers whose table and output have rows without gaps, as they do along dim 0.
#pragma once

#include "common/launch.cuh"
#include "primitives/cuda/row_reader.cuh"
#include "primitives/cuda/scan.cuh"
#include "primitives/row_plan.h"

namespace baracuda::gpu {

struct PackedGather {
  Ids ids;
  int64_t rows, segments;
  void* out;
  Divisor units;  // vectors in a row
};

// A thread takes a few of the output's vectors, wherever its rows begin. Blocks this short write it
// almost in order, which DRAM rewards.
template <class Reader, int kBatch>
__global__ __launch_bounds__(kBlockThreads) void gather_flat(
    const __grid_constant__ PackedGather p, uint32_t count, const __grid_constant__ Reader reader) {
  await_earlier_kernels();
  using Result = typename Reader::Result;
  const uint32_t first = blockIdx.x * (kBatch * kBlockThreads) + threadIdx.x;
  const auto at = [&](int k) { return min(first + k * kBlockThreads, count - 1); };
  int64_t ids[kBatch];
  with_type(p.ids, [&](const auto* typed) {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) ids[k] = load_once(typed + p.units.divide(at(k)));
  });
  Fetched<Reader> fetched[kBatch] = {};
  bool strays = false;
#pragma unroll
  for (int k = 0; k < kBatch; ++k) {
    const uint32_t row = p.units.divide(at(k)), unit = at(k) - row * p.units.value;
    ids[k] = p.ids.wrapped(ids[k], p.segments);
    strays |= !in_range(ids[k], p.segments);
    if (in_range(ids[k], p.segments))
      fetched[k] = reader.fetch(reader.packed_column(unit * kReaderWidth<Reader>), ids[k], row);
  }
  Result* const out = static_cast<Result*>(p.out) + first;
#pragma unroll
  for (int k = 0; k < kBatch; ++k) {
    if (first + k * kBlockThreads >= count) break;
    store_once(out + k * kBlockThreads,
               in_range(ids[k], p.segments) ? reader.finish(fetched[k]) : Result{});
  }
  p.ids.check(strays);
}

// A block's ids in shared memory, with `segments` for those to skip, and their places by bucket.
struct SweepOrder {
  static constexpr int kThreads = SweepShape::kThreads;

  __device__ SweepOrder(void* memory, const SweepShape& shape)
      : scan(*static_cast<SweepShape::Scan*>(memory)),
        ids(reinterpret_cast<uint32_t*>(&scan + 1)),
        places(reinterpret_cast<uint16_t*>(ids + shape.share)) {}

  // A counting sort, in no order within a bucket.
  __device__ __forceinline__ void sort(Ids list, uint32_t count, uint32_t segments,
                                       int log_bucket) const {
    constexpr int kBatch = 8;
    scan.starts[threadIdx.x] = 0;
    __syncthreads();
    for (uint32_t base = threadIdx.x; base < count; base += kBatch * kThreads) {
      int64_t loaded[kBatch];
      with_type(list, [&](const auto* typed) {
#pragma unroll
        for (int k = 0; k < kBatch; ++k)
          loaded[k] = load_once(typed + min(base + k * kThreads, count - 1));
      });
#pragma unroll
      for (int k = 0; k < kBatch && base + k * kThreads < count; ++k) {
        const uint32_t id = min(static_cast<uint32_t>(list.resolve(loaded[k], segments)), segments);
        ids[base + k * kThreads] = id;
        atomicAdd(&scan.starts[id >> log_bucket], 1u);
      }
    }
    __syncthreads();
    scan.starts[threadIdx.x] = exclusive_sum(scan.starts[threadIdx.x], scan.totals);
    __syncthreads();
    const uint32_t lane = threadIdx.x % 32;
    for (uint32_t i = threadIdx.x; i - lane < count; i += kThreads) {
      // Atomics on one address take turns, so a warp within one bucket sends only one.
      const uint32_t bucket = i < count ? ids[i] >> log_bucket : kThreads;
      if (__all_sync(kWholeWarp, bucket == __shfl_sync(kWholeWarp, bucket, 0))) {
        const uint32_t start = lane == 0 ? atomicAdd(&scan.starts[bucket], 32u) : 0;
        places[__shfl_sync(kWholeWarp, start, 0) + lane] = i;
      } else if (i < count) {
        places[atomicAdd(&scan.starts[bucket], 1u)] = i;
      }
    }
    __syncthreads();
  }

  SweepShape::Scan& scan;
  uint32_t* ids;
  uint16_t* places;
};

// Each multiprocessor takes its share of the rows roughly in order of id. All of them then pass
// down the table together, and the part that they are reading stays in L2.
template <class Reader>
__global__ __launch_bounds__(SweepShape::kThreads) void gather_swept(
    const __grid_constant__ PackedGather p, SweepShape shape,
    const __grid_constant__ Reader reader) {
  await_earlier_kernels();
  using Result = typename Reader::Result;
  constexpr int kThreads = SweepShape::kThreads, kBatch = 4;
  extern __shared__ uint4 shared[];
  const SweepOrder order(shared, shape);
  const int64_t first = blockIdx.x * shape.share;
  const uint32_t rows = min(p.rows - first, shape.share), segments = p.segments;
  order.sort(p.ids.from(first), rows, segments, shape.log_bucket);

  Result* const out = static_cast<Result*>(p.out) + first * p.units.value;
  const uint32_t count = rows * p.units.value;
  for (uint32_t base = threadIdx.x; base < count; base += kBatch * kThreads) {
    Fetched<Reader> fetched[kBatch] = {};
    bool found[kBatch];
    uint32_t to[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const uint32_t at = min(base + k * kThreads, count - 1), rank = p.units.divide(at);
      const uint32_t unit = at - rank * p.units.value, row = order.places[rank];
      const uint32_t id = order.ids[row];
      found[k] = id < segments;
      to[k] = row * p.units.value + unit;
      if (found[k])
        fetched[k] =
            reader.fetch(reader.packed_column(unit * kReaderWidth<Reader>), id, first + row);
    }
#pragma unroll
    for (int k = 0; k < kBatch && base + k * kThreads < count; ++k)
      store_once(out + to[k], found[k] ? reader.finish(fetched[k]) : Result{});
  }
}

}  // namespace baracuda::gpu
