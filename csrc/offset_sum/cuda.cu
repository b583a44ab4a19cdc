// A block takes a tile, and each of its rows of threads walks a stretch of that.
#include "common/vector.cuh"
#include "offset_sum/plan.h"
#include "primitives/cuda/row_block.cuh"
#include "primitives/cuda/scan.cuh"

namespace baracuda::gpu {
namespace {

using Tuning = OffsetSumTuning;

// A warp probes many stops at once, since every round waits for memory. The result
// never falls as the step rises, so each stop belongs to one tile even if the offsets do fall.
__device__ __forceinline__ int64_t stops_before(const OffsetPath& path, int64_t step) {
  int64_t low = 0, high = path.stops();
  while (low < high) {
    const int64_t stride = (high - low + 63) >> 6;
    const int64_t first = low + (threadIdx.x % 32 + 1) * stride - 1, second = first + 32 * stride;
    const int64_t steps[] = {path.step_of(min(first, high - 1)),
                             path.step_of(min(second, high - 1))};
    low += stride * (__popc(__ballot_sync(kWholeWarp, first < high && steps[0] < step)) +
                     __popc(__ballot_sync(kWholeWarp, second < high && steps[1] < step)));
    high = min(low + stride - 1, high);
  }
  return low;
}

// A tile's stops in shared memory. `marks` has a bit for each step.
struct TileStops {
  static constexpr int kWords = Tuning::kMaxTileSteps / 32;
  static_assert(kWords == 2 * 32, "a lane counts two words");

  uint32_t marks[kWords];
  int16_t steps[Tuning::kMaxTileSteps];     // from the tile's start
  int16_t segments[Tuning::kMaxTileSteps];  // from the tile's first; -1 for skipped rows

  // False if the offsets fall, so that a stop lies outside the tile or on another.
  __device__ bool load(const OffsetPath& path, int64_t start, int length, int64_t first,
                       int64_t count) {
    if (count > length) return false;
    const int64_t first_segment = path.segments_before(first);
    bool is_misplaced = false;
#pragma unroll 1
    for (int i = threadIdx.x; i < static_cast<int>(count); i += blockDim.x) {
      const int64_t step = path.step_of(first + i) - start;
      const uint32_t mark = 1u << (step & 31);
      steps[i] = step;
      segments[i] = max(path.segment_of(first + i) - first_segment, int64_t{-1});
      is_misplaced |= !in_range(step, length) || atomicOr(marks + (step >> 5), mark) & mark;
    }
    return !__syncthreads_or(is_misplaced);
  }

  __device__ void clear() {
    if (threadIdx.x < kWords) marks[threadIdx.x] = 0;
    __syncthreads();
  }

  __device__ int before(uint32_t step) const {
    const uint32_t lane = threadIdx.x % 32, word = step / 32;
    const uint32_t own = __popc(marks[2 * lane]) + __popc(marks[2 * lane + 1]);
    return __shfl_sync(kWholeWarp, warp_inclusive_sum(own) - own, word / 2) +
           (word % 2 ? __popc(marks[word - 1]) : 0) + __popc(marks[word] & ((1u << step % 32) - 1));
  }
};

template <class T, int kWidth>
__device__ __forceinline__ void sum_tile(const OffsetSumJob& job, const OffsetBlock& shape,
                                         const OffsetTiles& tiles, const RowBlockPlace& place,
                                         int64_t tile, int64_t first_stop, const TileStops& stops,
                                         bool is_skipped) {
  using Sums = Vector<Accumulator<T>, kWidth>;
  constexpr int kBatch = Tuning::kBatch;
  __shared__ Sums tails[Tuning::kThreads];
  const OffsetPath& path = job.path;
  const int64_t columns = path.shape.inner, column = place.unit * kWidth;
  const int lanes = shape.block.lanes;
  const int steps = place.row < shape.block.rows && column < columns ? 1 << shape.log_steps : 0;
  const uint32_t begin = steps ? place.row << shape.log_steps : 0;
  const int own_stop = stops.before(begin);
  const uint32_t are_stops = stops.marks[begin / 32] >> begin % 32;

  const auto plus = [](const Sums& a, const auto& b) {
    return Sums::of([&](int i) { return add(a[i], static_cast<Accumulator<T>>(b[i])); });
  };
  T* const out = static_cast<T*>(job.out) + path.segments_before(first_stop) * columns + column;
  const auto write = [&](int stop, const Sums& sums) {
    const int rows = job.mean ? stops.steps[stop] - stops.steps[stop - 1] - 1 : 1;
    if (stops.segments[stop] < 0) return;
    vector_at<kWidth>(out + stops.segments[stop] * columns) =
        Vector<T, kWidth>::of([&](int i) { return job.finish<T>(sums[i], rows); });
  };
  const int64_t first_row = tile * tiles.steps + begin - first_stop - own_stop;
  int rows_left = !is_skipped && in_range(first_row, path.rows())
                      ? min(path.rows() - first_row, int64_t{32})
                      : 0;
  const T* source = static_cast<const T*>(job.data) + first_row * columns + column;
  int stop = own_stop;
  Sums head{}, sums{};
#pragma unroll 1
  for (int base = 0; base < steps; base += kBatch) {
    uint32_t marks = are_stops >> base & ((1 << kBatch) - 1);
    Vector<T, kWidth> values[kBatch] = {};
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const bool is_row = !(marks >> j & 1) && rows_left > 0;
      if (!is_row) continue;
      // A narrow row shares its sector with the next, so that must stay in the cache.
      values[j] = kWidth > 1 ? load_once(&vector_at<kWidth>(source)) : vector_at<kWidth>(source);
      source += columns, --rows_left;
    }
    // A round for each stop, not each step: at most steps, some thread of a warp has a stop.
#pragma unroll 1
    for (uint32_t done = 0;; marks &= marks - 1, sums = {}, ++stop) {
      const uint32_t up_to_stop = marks ^ (marks - 1), piece = up_to_stop & ~done;
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (piece >> j & 1) sums = plus(sums, values[j]);
      }
      if (!marks) break;
      done = up_to_stop;
      if (stop == own_stop) {
        head = sums;
      } else {
        write(stop, sums);
      }
    }
  }

  // Each thread's tail takes in those of the threads before it in the same segment.
  const int opened_at = stop > 0 ? stops.steps[stop - 1] >> shape.log_steps : 0;
  const int reach = steps ? place.row - opened_at : 0;
  tails[threadIdx.x] = sums;
#pragma unroll 1
  for (int distance = 1; __syncthreads_or(distance <= reach); distance *= 2) {
    if (distance <= reach) sums = plus(tails[threadIdx.x - distance * lanes], sums);
    __syncthreads();
    tails[threadIdx.x] = sums;
  }
  const auto leave = [&](void* list, const Sums& partial) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      static_cast<LongSum<T>*>(list)[(column + i) * tiles.count + tile] = partial[i];
  };
  if (stop > own_stop) {
    if (place.row > 0) head = plus(tails[threadIdx.x - lanes], head);
    own_stop == 0 ? leave(tiles.heads, head) : write(own_stop, head);
  }
  if (steps > 0 && place.row == shape.block.rows - 1) {
    leave(tiles.tails, sums);
    if (column == 0) tiles.first_stops[tile] = stop > 0 ? first_stop : -1;
  }
}

// Gives the segments of stops that are out of order some value, and the same one on every run.
template <class T, int kWidth>
__device__ __forceinline__ void write_zeros(const OffsetSumJob& job, const OffsetBlock& shape,
                                            const RowBlockPlace& place, int64_t begin,
                                            int64_t end) {
  const int64_t columns = job.path.shape.inner, column = place.unit * kWidth;
  if (place.row >= shape.block.rows || column >= columns) return;
  const int64_t last = job.path.segments_before(end);
#pragma unroll 1
  for (int64_t i = job.path.segments_before(begin) + place.row; i < last; i += shape.block.rows)
    vector_at<kWidth>(static_cast<T*>(job.out) + i * columns + column) = {};
}

template <class T, int kWidth>
constexpr int kBlocks = resident_blocks(Tuning::blocks_for(kWidth * sizeof(Accumulator<T>)));

// A block takes `turns` tiles one after another, so that its warps search for all at once.
template <class T, int kWidth>
__global__ __launch_bounds__(Tuning::kThreads, (kBlocks<T, kWidth>)) void sum_tiles(
    const __grid_constant__ OffsetSumJob job, OffsetBlock shape, OffsetTiles tiles, uint32_t chunks,
    int turns) {
  await_earlier_kernels();
  __shared__ int64_t borders[Tuning::kMaxTurns + 1];
  __shared__ TileStops stops;
  const RowBlockPlace place(shape.block, chunks);
  const int64_t first = int64_t{place.chunk} * turns;
  turns = min(int64_t{turns}, tiles.count - first);
  for (int border = threadIdx.x / 32; border <= turns; border += blockDim.x / 32) {
    const int64_t found = stops_before(job.path, (first + border) * tiles.steps);
    if (threadIdx.x % 32 == 0) borders[border] = found;
  }
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
    stops.clear();
    const int64_t tile = first + turn, begin = borders[turn], end = borders[turn + 1];
    if (!stops.load(job.path, tile * tiles.steps, tiles.steps, begin, end - begin)) {
      write_zeros<T, kWidth>(job, shape, place, begin, end);
      stops.clear();
    }
    const bool is_skipped = begin == end && job.path.skips_rows_before(end);
    sum_tile<T, kWidth>(job, shape, tiles, place, tile, begin, stops, is_skipped);
  }
}

// A thread finishes one column of the segment that ends first in a tile. A warp's threads have
// different tiles, so few of them need its help.
template <class T>
__global__ void join_tiles(const __grid_constant__ OffsetSumJob job, OffsetTiles tiles) {
  await_earlier_kernels();
  using Sum = LongSum<T>;
  const OffsetPath& path = job.path;
  const int64_t at = global_thread(), column = at / tiles.count, tile = at - column * tiles.count;
  const int64_t stop = column < path.shape.inner ? tiles.first_stops[tile] : -1;
  const int64_t segment = stop < 0 ? -1 : path.segment_of(stop);
  const Sum* const tails = static_cast<const Sum*>(tiles.tails);
  Sum sum = 0, nearest[Tuning::kMaxSerialTiles];
#pragma unroll
  for (int i = 0; i < Tuning::kMaxSerialTiles; ++i)
    nearest[i] = stop >= 0 && i < tile ? tails[at - 1 - i] : 0;
  int64_t rows = 0, earlier_tiles = 0;
  if (segment >= 0) {
    const int64_t start = path.step_of(stop - 1) + 1;
    sum = static_cast<const Sum*>(tiles.heads)[at];
    rows = path.step_of(stop) - start;
    earlier_tiles = tile - start / tiles.steps;
  }
  const bool is_long = earlier_tiles > Tuning::kMaxSerialTiles;
#pragma unroll
  for (int i = 0; i < Tuning::kMaxSerialTiles; ++i)
    sum = add<Sum>(sum, !is_long && i < earlier_tiles ? nearest[i] : 0);
  const int lane = threadIdx.x % 32;
  for (uint32_t waiting = __ballot_sync(kWholeWarp, is_long); waiting; waiting &= waiting - 1) {
    const int owner = __ffs(waiting) - 1;
    const int64_t end = at - lane + owner;
    Sum part = 0;
#pragma unroll 8
    for (int64_t i = end - __shfl_sync(kWholeWarp, earlier_tiles, owner) + lane; i < end; i += 32)
      part = add(part, tails[i]);
    for (int d = 16; d > 0; d /= 2) part = add(part, __shfl_xor_sync(kWholeWarp, part, d));
    if (lane == owner) sum = add(sum, part);
  }
  if (segment >= 0)
    static_cast<T*>(job.out)[segment * path.shape.inner + column] = job.finish<T>(sum, rows);
}

}  // namespace

void offset_sum(const Stream& stream, const OffsetSumJob& job, void* scratch) {
  Workspace workspace(scratch);
  const OffsetTiles tiles(workspace, job.path, stream.target);
  const OffsetBlock shape(job.path);
  const int64_t wanted_blocks = Tuning::kBlocksPerMultiprocessor * stream.target.multiprocessors;
  const int turns = std::clamp<int64_t>(tiles.count * shape.block.column_blocks / wanted_blocks, 1,
                                        Tuning::kMaxTurns);
  const uint32_t chunks = ceil_div(tiles.count, turns);
  switch_number(job.path.shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch(stream, shape.width > 1 ? sum_tiles<T, kVectorWidth<T>> : sum_tiles<T, 1>,
           chunks * shape.block.column_blocks, shape.block.threads(), 0, job, shape, tiles, chunks,
           turns);
    launch_threads(stream, join_tiles<T>, tiles.count * job.path.shape.inner, job, tiles);
  });
}

}  // namespace baracuda::gpu
