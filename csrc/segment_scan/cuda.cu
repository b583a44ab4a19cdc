// Running sums in one pass. A block scans a tile of the grouped order, whatever its segments. What
// its first segment brings from earlier tiles comes from a tree of their sums, whose shape follows
// from the sizes alone: results repeat, and rounding errors grow with the logarithm of the length.
//
// Threads, halves of a warp, warps, tiles and nodes are the levels of one tree. A child's carry is
// the sum, from left to right, of its elder siblings' last results. Each result takes its carries
// one by one, lowest level first, and they are never added to each other. So where two neighbours
// part in the tree, the first is some c and the second is c + x, and above that both take the same
// carries. Rounding keeps order: a result never moves against the sign of x, nor at all for 0.
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "fill/kernels.h"
#include "segment_scan/plan.h"

namespace baracuda::gpu {
namespace {

using Tuning = ScanTuning;
constexpr int kItems = Tuning::kItems, kWarps = Tuning::kThreads / 32;
constexpr uint32_t kFanIn = 1 << Tuning::kLogFanIn;

static_assert(kFanIn <= 32, "a lane looks at each sibling");
constexpr int kWarpLevels = 5;
constexpr int kMaxTreeLevels = 6;  // for 2^32 steps in the shortest tiles

constexpr uint32_t kNoId = UINT32_MAX;

// Steps cover whole tiles in either direction, so that vectors stay aligned.
__device__ __forceinline__ uint32_t place_of(const ScanJob& job, const ScanBuffers& shape,
                                             uint32_t step) {
  return job.reverse ? (static_cast<uint32_t>(shape.tiles) << shape.log_rows) - 1 - step : step;
}

__device__ __forceinline__ uint32_t id_of(const ScanJob& job, const ScanBuffers& shape,
                                          uint32_t step) {
  const uint32_t place = place_of(job, shape, step);
  return place < static_cast<uint32_t>(job.spans.length) ? job.spans.id(place) : kNoId;
}

__device__ __forceinline__ uint32_t row_of(const ScanJob& job, const ScanBuffers& shape,
                                           uint32_t step) {
  return job.spans.row(min(place_of(job, shape, step), uint32_t(job.spans.length - 1)));
}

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

// The sum of `count` nodes from left to right. The rows of a warp await several at once.
template <class Sum>
__device__ __forceinline__ Sum sum_in_order(const Tree<Sum>& tree, int64_t first, uint32_t count) {
  const uint32_t lane_row = threadIdx.x >> tree.log_columns, lane_rows = 32 >> tree.log_columns;
  const uint32_t own_column = threadIdx.x - (lane_row << tree.log_columns);
  Sum sum = 0;
#pragma unroll 1
  for (uint32_t done = 0; done < count; done += lane_rows) {
    const uint32_t rows = min(lane_rows, count - done);
    const Sum held = lane_row < rows ? tree.await(first + done + lane_row) : 0;
#pragma unroll 4
    for (uint32_t row = 0; row < rows; ++row)
      sum += __shfl_sync(kWholeWarp, held, (row << tree.log_columns) + own_column);
  }
  return sum;
}

// One warp publishes the tile's nodes, writes the carries of the tile's first segment, and returns
// how many levels have one. `tail` is the sum of its last segment, which `is_open` says is also the
// first.
template <class Sum>
__device__ __forceinline__ int find_carries(const ScanJob& job, const ScanBuffers& shape,
                                            const Tree<Sum>& tree, uint32_t tile, Sum tail,
                                            bool is_open, Sum (*carries)[32]) {
  const uint32_t lane = threadIdx.x, id = id_of(job, shape, tile << shape.log_rows);
  bool is_last_of_node = true, reaches_back = true;
  int64_t level_start = 0;
  int log_rows = shape.log_rows, levels = 0;
#pragma unroll 1
  for (uint32_t node = tile, last = shape.tiles - 1; last > 0 && (reaches_back || is_last_of_node);
       level_start += last + 1, node /= kFanIn, last /= kFanIn, log_rows += Tuning::kLogFanIn) {
    if (is_last_of_node && lane >> shape.log_columns == 0) tree.publish(level_start + node, tail);
    const uint32_t elders = node % kFanIn;
    is_last_of_node = is_last_of_node && elders == kFanIn - 1;
    if (!reaches_back) continue;
    // Ids are grouped, so the siblings that end in this segment are the nearest ones.
    const bool ends_in_segment =
        lane < elders && id_of(job, shape, ((node - lane) << log_rows) - 1) == id;
    const uint32_t count = __popc(__ballot_sync(kWholeWarp, ends_in_segment));
    const Sum carry = sum_in_order(tree, level_start + node - count, count);
    carries[levels++][lane] = carry;
    if (is_open) tail += carry;
    reaches_back = count == elders;
  }
  return levels;
}

// A thread's share of a tile: consecutive steps of one column.
template <class T>
struct Steps {
  uint32_t ids[kItems], id_before;
  T values[kItems];
  bool is_run;  // the rows are the places, as with sorted ids, and they move as one vector

  __device__ __forceinline__ Steps(const ScanJob& job, const ScanBuffers& shape, uint32_t first,
                                   int64_t origin) {
    const Spans& spans = job.spans;
    const T* const data = static_cast<const T*>(spans.data) + origin;
    const auto place = [&](int i) { return place_of(job, shape, first + i); };
    id_before = first > 0 ? id_of(job, shape, first - 1) : kNoId;
    is_run = __all_sync(kWholeWarp,
                        shape.has_vectors && max(place(0), place(kItems - 1)) < spans.length);
    if (is_run) {
      const uint32_t start = min(place(0), place(kItems - 1));
      const Vector<uint32_t, kItems> held_ids = vector_at<kItems>(spans.low_half(spans.ids, start));
      const Vector<T, kItems> held = vector_at<kItems>(data + start);
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        ids[i] = job.reverse ? held_ids[kItems - 1 - i] : held_ids[i];
        values[i] = job.reverse ? held[kItems - 1 - i] : held[i];
      }
      // Rows ascend within a segment, so if its ends are at their places, all between them are.
      const uint32_t id_after = __shfl_down_sync(kWholeWarp, ids[0], 1), lane = threadIdx.x % 32;
      if (id_before != id_after || lane == 0 || lane == 31) {
#pragma unroll
        for (int i = 0; i < kItems; ++i)
          is_run &= *spans.low_half(spans.order, start + i) == start + i;
      }
      is_run = __all_sync(kWholeWarp, is_run);
      if (is_run) return;
    }
    uint32_t rows[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      rows[i] = row_of(job, shape, first + i);
      ids[i] = id_of(job, shape, first + i);
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) values[i] = data[rows[i] * spans.inner];
  }
};

// Lanes lie over columns first, and then over steps.
template <class T>
__global__
__launch_bounds__(Tuning::kThreads, resident_blocks(sizeof(T) == 8 ? 4 : 5)) void scan_tiles(
    const __grid_constant__ ScanJob job, const __grid_constant__ ScanBuffers shape) {
  await_earlier_kernels();
  using Sum = RunningSum<T, float>;
  __shared__ Sum tails[kWarps][32], carries[kMaxTreeLevels][32];
  __shared__ bool are_open[kWarps];
  // Volatile, or warps that have not waited for it would load it on speculation.
  __shared__ volatile int levels;
  const Spans& spans = job.spans;
  const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32, columns = 1 << shape.log_columns;
  const uint32_t own_column = lane & (columns - 1), slabs = shape.slabs, tiles = shape.tiles;
  const bool is_plain = gridDim.x == tiles;  // and spared two divisions
  const uint32_t strip = is_plain ? blockIdx.x : blockIdx.x / slabs,
                 slab = blockIdx.x - strip * slabs;
  const uint32_t matrix = is_plain ? 0 : strip / tiles, tile = strip - matrix * tiles;
  const int64_t column = int64_t{slab} * columns + own_column;
  const int64_t origin = matrix * spans.length * spans.inner + min(column, spans.inner - 1);
  const uint32_t first = (tile << shape.log_rows) + (threadIdx.x >> shape.log_columns) * kItems;
  const Steps<T> steps(job, shape, first, origin);

  // The first `continued` items belong to a segment that began before them.
  Sum sums[kItems], running = 0;
  int continued = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const bool is_kept = steps.ids[i] < static_cast<uint32_t>(spans.num_segments);
    const Sum before = steps.ids[i] == (i ? steps.ids[i - 1] : steps.id_before) ? running : 0;
    running = is_kept ? before + static_cast<Sum>(steps.values[i]) : 0;
    sums[i] = job.exclusive ? before : running;
    continued += steps.ids[i] == steps.id_before;
  }
  const auto add_carry = [&](Sum carry) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i < continued) sums[i] += carry;
    }
  };

  // Across the warp, in ever larger groups of lanes, the second half takes the first half's sum.
  const uint32_t heads = __ballot_sync(kWholeWarp, continued < kItems),
                 heads_above = heads & ((1u << (lane - own_column)) - 1);
#pragma unroll
  for (int level = 0; level < kWarpLevels; ++level) {
    const uint32_t half = 1 << level, start = lane & ~(half - 1);
    const Sum above = __shfl_sync(kWholeWarp, running, (start - columns + own_column) % 32);
    const Sum carry = half >= columns && (lane & half) && heads_above >> start == 0 ? above : 0;
    add_carry(carry);
    if (continued == kItems) running += carry;
  }
  tails[warp][lane] = __shfl_sync(kWholeWarp, running, 32 - columns + own_column);
  if (lane == 0) are_open[warp] = !heads;
  __syncthreads();

  // The sum of the last segment in the first `count` warps.
  const auto fold = [&](uint32_t count) {
    Sum sum = 0;
#pragma unroll 1
    for (uint32_t w = 0; w < count; ++w) sum = are_open[w] ? sum + tails[w][lane] : tails[w][lane];
    return sum;
  };
  const uint32_t closed_warps = __ballot_sync(kWholeWarp, !are_open[lane % kWarps]);
  if (warp == 0) {
    const int64_t tree = (int64_t{matrix} * slabs + slab) * shape.nodes * columns + own_column;
    const int found =
        find_carries<Sum>(job, shape, {shape.tree + tree * Tree<Sum>::kWords, shape.log_columns},
                          tile, fold(kWarps), !closed_warps, carries);
    if (lane == 0) levels = found;
    __syncwarp();
  } else if (!heads_above) {
    add_carry(fold(warp));
  }
  // If a segment starts in the first warp, the others need not wait for earlier tiles.
  if (are_open[0]) __syncthreads();
  if (column >= spans.inner) return;
  if (!heads_above && !(closed_warps & ((1u << warp) - 1))) {
#pragma unroll 1
    for (int level = 0, count = levels; level < count; ++level) add_carry(carries[level][lane]);
  }
  T* const out = static_cast<T*>(job.out) + origin;
  if (steps.is_run) {
    vector_at<kItems>(out + place_of(job, shape, first + (job.reverse ? kItems - 1 : 0))) =
        Vector<T, kItems>::of([&](int i) { return job.reverse ? sums[kItems - 1 - i] : sums[i]; });
    return;
  }
  uint32_t rows[kItems];  // read again, since holding them all this while would spill registers
#pragma unroll
  for (int i = 0; i < kItems; ++i) rows[i] = row_of(job, shape, first + i);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (place_of(job, shape, first + i) < spans.length)
      out[rows[i] * spans.inner] = static_cast<T>(sums[i]);
  }
}

}  // namespace

void segment_cumsum(const Stream& stream, const ScanJob& job, void* scratch) {
  Workspace workspace(scratch);
  const ScanBuffers buffers(workspace, job);
  clear(stream, buffers.tree, buffers.words * sizeof(uint64_t));
  switch_number(job.spans.dtype, [&](auto zero) {
    launch(stream, scan_tiles<decltype(zero)>, job.spans.outer * buffers.tiles * buffers.slabs,
           Tuning::kThreads, 0, job, buffers);
  });
}

}  // namespace baracuda::gpu
