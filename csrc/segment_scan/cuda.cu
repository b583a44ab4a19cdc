// Running sums in one pass. A block scans a tile of the grouped order, whatever its segments. What
// its first segment brings from earlier tiles comes from a tree of their sums, whose shape follows
// from the sizes alone: results repeat, and rounding errors grow with the logarithm of the length.
#include "common/launch.cuh"
#include "fill/kernels.h"
#include "segment_scan/plan.h"

namespace baracuda::gpu {
namespace {

using Tuning = ScanTuning;
constexpr int kItems = Tuning::kItems, kWarps = Tuning::kThreads / 32;
constexpr uint32_t kFanIn = 1 << Tuning::kLogFanIn;

// A node holds the sum of the last segment in its tiles. Each word carries a flag of its own, so
// that no fence is needed.
template <class Sum>
struct Tree {
  static constexpr int kWords = sizeof(Sum) / 4;
  using Raw = std::conditional_t<kWords == 1, uint32_t, uint64_t>;

  volatile uint64_t* column;
  int log_columns;

  __device__ volatile uint64_t* at(int64_t node) const {
    return column + (node << log_columns) * kWords;
  }

  __device__ void publish(int64_t node, Sum sum) const {
    const uint64_t raw = bit_cast<Raw>(sum);
#pragma unroll
    for (int i = 0; i < kWords; ++i) at(node)[i] = uint64_t{1} << 32 | uint32_t(raw >> 32 * i);
  }

  // Blocks start in order, so the one that publishes an earlier node is running or has run.
  __device__ Sum await(int64_t node) const {
    uint64_t raw = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      uint64_t word;
      while ((word = at(node)[i]) == 0) {
      }
      raw |= (word & UINT32_MAX) << 32 * i;
    }
    return bit_cast<Sum>(static_cast<Raw>(raw));
  }
};

// One warp publishes the tile's nodes, and returns the sum of the tile's first segment so far.
// `tail` is the sum of its last segment, which `is_open` says is also the first.
template <class Sum>
__device__ __forceinline__ Sum carry_into(const ScanJob& job, const ScanBuffers& shape,
                                          const Tree<Sum>& tree, uint32_t tile, Sum tail,
                                          bool is_open) {
  const uint32_t lane_row = threadIdx.x >> shape.log_columns, lane_rows = 32 >> shape.log_columns;
  const auto id_at = [&](int64_t step) { return job.spans.ids[job.place(step)]; };
  const int64_t id = id_at(int64_t{tile} << shape.log_rows);
  Sum carry = 0;
  bool is_last_of_node = true, reaches_back = true;
  int64_t level_start = 0;
  int log_rows = shape.log_rows;
#pragma unroll 1
  for (uint32_t node = tile, last = shape.tiles - 1; last > 0 && (reaches_back || is_last_of_node);
       level_start += last + 1, node /= kFanIn, last /= kFanIn, log_rows += Tuning::kLogFanIn) {
    if (is_last_of_node && lane_row == 0)
      tree.publish(level_start + node, is_open ? carry + tail : tail);
    is_last_of_node = is_last_of_node && node % kFanIn == kFanIn - 1;
    Sum sum = 0;
#pragma unroll 1
    for (uint32_t back = lane_row; reaches_back && back < node % kFanIn; back += lane_rows) {
      reaches_back = id_at((int64_t{node - back} << log_rows) - 1) == id;
      if (reaches_back) sum += tree.await(level_start + node - back - 1);
    }
    reaches_back = __all_sync(kWholeWarp, reaches_back);
#pragma unroll 1
    for (int distance = 1 << shape.log_columns; distance < 32; distance *= 2)
      sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    carry += sum;
  }
  return carry;
}

// A warp owns consecutive steps. Its lanes lie over columns first, so accesses coalesce for any
// width, and it scans one item of all lanes at a time.
template <class T>
__global__ __launch_bounds__(Tuning::kThreads, sizeof(T) == 8 ? 3 : 4) void scan_tiles(
    const __grid_constant__ ScanJob job, const __grid_constant__ ScanBuffers shape) {
  await_earlier_kernels();
  using Sum = RunningSum<T, float>;
  __shared__ Sum tails[kWarps][32], carries[32];
  __shared__ bool are_open[kWarps];
  const Spans& spans = job.spans;
  const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32, columns = 1 << shape.log_columns;
  const uint32_t lane_rows = 32 >> shape.log_columns, own_column = lane & (columns - 1);
  const uint32_t slabs = shape.slabs, tiles = shape.tiles, last = spans.length - 1;
  const uint32_t slab = blockIdx.x % slabs, tile = blockIdx.x / slabs % tiles;
  const int64_t matrix = blockIdx.x / slabs / tiles, column = int64_t{slab} * columns + own_column;
  const int64_t origin = matrix * spans.length * spans.inner + min(column, spans.inner - 1);
  const uint32_t first =
      (tile << shape.log_rows) + warp * kItems * lane_rows + (lane >> shape.log_columns);
  const auto place = [&](uint32_t step) {
    return job.reverse ? last - min(step, last) : min(step, last);
  };
  // The low half of an id is enough, as in Spans::row().
  const auto id_at = [&](uint32_t step) {
    return static_cast<const uint32_t*>(spans.ids.data)[int64_t{place(step)} << spans.ids.wide];
  };

  uint32_t rows[kItems], ids[kItems];
  T values[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) rows[i] = spans.row(place(first + i * lane_rows));
#pragma unroll
  for (int i = 0; i < kItems; ++i) ids[i] = id_at(first + i * lane_rows);
  uint32_t last_id = first > 0 ? id_at(first - 1) : ~ids[0];
#pragma unroll
  for (int i = 0; i < kItems; ++i)
    values[i] = static_cast<const T*>(spans.data)[origin + rows[i] * spans.inner];

  // Bit i tells of item i: whether its segment began before the warp's steps, and if it is skipped.
  uint32_t continued = 0, skipped = 0;
  Sum sums[kItems], running = 0;
  bool is_open = true;
  const uint32_t last_lane = 32 - columns + own_column;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const uint32_t id_above = __shfl_up_sync(kWholeWarp, ids[i], columns & 31);
    const bool is_head = ids[i] != (lane < columns ? last_id : id_above);
    last_id = __shfl_sync(kWholeWarp, ids[i], last_lane);
    const uint32_t heads = __ballot_sync(kWholeWarp, is_head), own_heads = heads << (31 - lane);
    // How many lanes back the row lies where this lane's segment starts.
    const uint32_t reach = own_heads ? __clz(own_heads) + columns - 1 : lane;
    Sum sum = static_cast<Sum>(values[i]);
#pragma unroll
    for (uint32_t distance = 1; distance < 32; distance *= 2) {
      if (distance < columns) continue;
      const Sum above = __shfl_up_sync(kWholeWarp, sum, distance);
      if (distance <= reach) sum += above;
    }
    if (!own_heads) sum += running;
    sums[i] = sum;
    if (job.exclusive) {
      const Sum above = __shfl_up_sync(kWholeWarp, sum, columns & 31);
      sums[i] = is_head ? 0 : lane < columns ? running : above;
    }
    running = __shfl_sync(kWholeWarp, sum, last_lane);
    if (is_open && !own_heads) continued |= 1u << i;
    if (ids[i] >= static_cast<uint32_t>(spans.num_segments)) skipped |= 1u << i;
    is_open = is_open && !heads;
  }
  tails[warp][lane] = running;
  if (lane == 0) are_open[warp] = is_open;
  __syncthreads();

  // The sum of the last segment in the first `count` warps.
  const auto fold = [&](uint32_t count, Sum sum) {
#pragma unroll 1
    for (uint32_t w = 0; w < count; ++w) sum = are_open[w] ? sum + tails[w][lane] : tails[w][lane];
    return sum;
  };
  if (warp == 0) {
    const int64_t tree = (matrix * slabs + slab) * shape.nodes * columns + own_column;
    carries[lane] =
        carry_into<Sum>(job, shape, {shape.tree + tree * Tree<Sum>::kWords, shape.log_columns},
                        tile, fold(kWarps, 0), __all_sync(kWholeWarp, are_open[lane % kWarps]));
  }
  __syncthreads();
  const Sum carry = fold(warp, carries[lane]);
  if (column >= spans.inner) return;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const Sum sum = skipped >> i & 1 ? 0 : continued >> i & 1 ? carry + sums[i] : sums[i];
    if (first + i * lane_rows <= last)
      static_cast<T*>(job.out)[origin + rows[i] * spans.inner] = static_cast<T>(sum);
  }
}

}  // namespace

void segment_cumsum(const Stream& stream, const ScanJob& job, void* scratch) {
  Workspace workspace(scratch);
  const ScanBuffers buffers(workspace, job.spans);
  clear(stream, buffers.tree, buffers.words * sizeof(uint64_t));
  switch_number(job.spans.dtype, [&](auto zero) {
    launch(stream, scan_tiles<decltype(zero)>, job.spans.outer * buffers.tiles * buffers.slabs,
           Tuning::kThreads, 0, job, buffers);
  });
}

}  // namespace baracuda::gpu
