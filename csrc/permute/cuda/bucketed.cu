// Undoes a permutation too long for shared memory. A scattered write costs DRAM a whole sector
// read and written, so the elements are first dealt into buckets by destination, and each bucket is
// then scattered in shared memory. A permutation fills every bucket exactly, so nothing is counted
// beforehand; whatever other indices would put past a bucket's end is dropped. A very long row is
// first dealt into large buckets, each of which is then a shorter permutation.
#include "common/vector.cuh"
#include "fill/kernels.h"
#include "permute/plan.h"
#include "primitives/cuda/scan.cuh"

namespace baracuda::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kBucketsPerThread = PermuteTuning::kMaxBuckets / kThreads;

struct Params {
  MoveArgs args;
  BucketBuffers buffers;
  uint32_t length, buckets, tiles;  // of a row
  int log_size;
};

template <class Bits>
struct Tile {
  static constexpr int kItems = sizeof(Bits) == 8 ? 8 : 12, kSize = kItems * kThreads;

  Bits values[kSize];
  uint32_t indices[kSize];
  uint32_t starts[PermuteTuning::kMaxBuckets];
  uint32_t totals[kThreads / 32];
};

// A block sorts its tile by bucket, in no particular order, and appends each run to its bucket.
template <class Bits, class Place>
__global__ __launch_bounds__(kThreads, 2) void deal(const __grid_constant__ Params p) {
  await_earlier_kernels();
  constexpr int kItems = Tile<Bits>::kItems;
  extern __shared__ uint4 shared[];
  Tile<Bits>& tile = *reinterpret_cast<Tile<Bits>*>(shared);
  const int64_t row = blockIdx.x / p.tiles, start = row * p.length;
  const uint32_t first = blockIdx.x % p.tiles * Tile<Bits>::kSize + threadIdx.x;
  const auto at = [&](int k) { return start + min(first + k * kThreads, p.length - 1); };

  Bits values[kItems];
  uint32_t indices[kItems], ranks[kItems];
#pragma unroll
  for (int k = 0; k < kItems; ++k)
    values[k] = load_once(static_cast<const Bits*>(p.args.source) + at(k));
  with_type(p.args.indices, [&](const auto* typed) {
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      const int64_t index = load_once(typed + at(k));
      indices[k] = in_range(index, p.length) & (first + k * kThreads < p.length) ? index : p.length;
    }
  });
  for (uint32_t bucket = threadIdx.x; bucket < p.buckets; bucket += kThreads)
    tile.starts[bucket] = 0;
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    if (indices[k] < p.length) ranks[k] = atomicAdd(&tile.starts[indices[k] >> p.log_size], 1u);
  }
  __syncthreads();

  uint32_t counts[kBucketsPerThread], claimed[kBucketsPerThread], own = 0;
#pragma unroll
  for (int k = 0; k < kBucketsPerThread; ++k) {
    const uint32_t bucket = threadIdx.x + k * kThreads;
    own += counts[k] = bucket < p.buckets ? tile.starts[bucket] : 0;
    if (counts[k]) claimed[k] = atomicAdd(p.buffers.filled + row * p.buckets + bucket, counts[k]);
  }
  const uint32_t own_start = exclusive_sum(own, tile.totals);
  const auto set_starts = [&](const auto& value) {
    uint32_t rank = own_start;
#pragma unroll
    for (int k = 0; k < kBucketsPerThread; ++k) {
      if (counts[k]) tile.starts[threadIdx.x + k * kThreads] = value(k, rank);
      rank += counts[k];
    }
    __syncthreads();
  };
  set_starts([](int, uint32_t rank) { return rank; });
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    if (indices[k] >= p.length) continue;
    const uint32_t rank = tile.starts[indices[k] >> p.log_size] + ranks[k];
    tile.values[rank] = values[k];
    tile.indices[rank] = indices[k];
  }
  __syncthreads();
  // From a rank in the tile to a place in the bucket.
  set_starts([&](int k, uint32_t rank) { return claimed[k] - rank; });

  uint32_t count = 0;
  for (const uint32_t total : tile.totals) count += total;
#pragma unroll 4
  for (uint32_t rank = threadIdx.x; rank < count; rank += kThreads) {
    const uint32_t index = tile.indices[rank], bucket = index >> p.log_size;
    const uint32_t place = tile.starts[bucket] + rank, to = (bucket << p.log_size) + place;
    if (place >> p.log_size || to >= p.length) continue;
    static_cast<Bits*>(p.buffers.values)[start + to] = tile.values[rank];
    static_cast<Place*>(p.buffers.places)[start + to] = index - (bucket << p.log_size);
  }
}

template <class Bits>
__global__ __launch_bounds__(1024) void unpack_staged(const __grid_constant__ Params p) {
  await_earlier_kernels();
  constexpr int kBatch = 8;
  extern __shared__ uint4 shared[];
  Bits* const window = reinterpret_cast<Bits*>(shared);
  const uint32_t offset = blockIdx.x % p.buckets << p.log_size;
  const int64_t start = int64_t{blockIdx.x / p.buckets} * p.length + offset;
  const uint32_t size = min(p.length - offset, 1u << p.log_size);
  const uint32_t count = min(p.buffers.filled[blockIdx.x], size);
  for (uint32_t base = threadIdx.x; base < count; base += kBatch * blockDim.x) {
    Bits values[kBatch];
    uint16_t places[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int64_t at = start + min(base + k * blockDim.x, count - 1);
      values[k] = load_once(static_cast<const Bits*>(p.buffers.values) + at);
      places[k] = load_once(static_cast<const uint16_t*>(p.buffers.places) + at);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (base + k * blockDim.x < count) window[places[k]] = values[k];
    }
  }
  __syncthreads();
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < size; i += blockDim.x)
    static_cast<Bits*>(p.args.out)[start + i] = window[i];
}

}  // namespace

void put_bucketed(const Stream& stream, const MoveProblem& problem, const MoveArgs& args,
                  void* scratch) {
  const BucketShape shape(problem, stream.target);
  Workspace workspace(scratch);
  BucketBuffers buffers(workspace, problem, stream.target);
  if (!shape.staged) buffers.values = args.out;
  const int64_t buckets = problem.outer * shape.per_row;
  clear(stream, buffers.filled, buckets * sizeof(uint32_t));
  switch_float(problem.dtype, [&](auto zero) {
    using Bits = Builtin<sizeof(zero)>;
    const Params params{args,
                        buffers,
                        static_cast<uint32_t>(problem.length),
                        static_cast<uint32_t>(shape.per_row),
                        static_cast<uint32_t>(ceil_div(problem.length, Tile<Bits>::kSize)),
                        shape.log_size};
    launch(stream, shape.staged ? deal<Bits, uint16_t> : deal<Bits, uint32_t>,
           problem.outer * params.tiles, kThreads, sizeof(Tile<Bits>), params);
    if (!shape.staged) return;
    launch(stream, unpack_staged<Bits>, buckets,
           std::clamp(1 << (shape.log_size - 4), kThreads, 1024), sizeof(Bits) << shape.log_size,
           params);
  });
  // Each large bucket now holds a permutation of its own part of the output.
  for (int64_t bucket = 0; bucket < buckets && !shape.staged; ++bucket) {
    const int64_t offset = bucket % shape.per_row << shape.log_size;
    const int64_t start = bucket / shape.per_row * problem.length + offset;
    void* const part = static_cast<char*>(args.out) + start * size_of(problem.dtype);
    put_bucketed(stream, shape.part(problem, offset),
                 {part, Indices{buffers.places, false}.from(start), part}, buffers.part_scratch);
  }
}

}  // namespace baracuda::gpu
