// Combines rows into a table with atomics.
//
// A thread owns a column of every few rows, and a row's columns are neighbouring lanes, so that one
// L2 operation serves the row. Atomics on one address run one at a time, so where a block
// sees its ids repeat, it thins them out first: a warp merges neighbouring rows that share an id,
// and the block collects hot segments in shared memory.
#pragma once

#include "common/vector.cuh"
#include "primitives/cuda/row_block.cuh"
#include "primitives/reducers.h"

namespace baracuda::gpu {

// A `Cells` type says what a table cell is. A zero cell is always the neutral one. Cells that read
// before they write need every register, and leave the rule for bad ids to a launch of its own.
template <class T>
struct SumCells {
  using A = Accumulator<T>;
  using Cell = std::conditional_t<std::is_same_v<A, int64_t>, unsigned long long, Wrapping<A>>;

  static constexpr bool kAppliesIdRule = true;

  A scale;

  __device__ Cell lift(T value, int64_t) const { return multiply(scale, static_cast<A>(value)); }
  __device__ static Cell combine(Cell a, Cell b) { return a + b; }
  __device__ static void update(Cell* cell, Cell value) { atomicAdd(cell, value); }
  __device__ static void update_table(Cell* cell, Cell value) { atomicAdd(cell, value); }
};

// The part of a table of `table_rows` that one launch works on, from row `first` on.
struct IdWindow {
  Ids ids;
  int64_t table_rows, first = 0;

  // For hot loops: notes a skipped id in `strays`, for Ids::check() at the kernel's end. Its place
  // is outside every window.
  __device__ int64_t place_of(int64_t id, bool& strays) const {
    id = ids.wrapped(id, table_rows);
    strays |= !in_range(id, table_rows);
    return add(id, -first);
  }

  __device__ int64_t place_of_row(int64_t row) const {
    return ids.resolve(ids[row], table_rows) - first;
  }
};

// An id's place in a hashed cache.
__device__ __forceinline__ uint32_t slot_of(uint32_t id, int slots) {
  return __umulhi(id * 0x9e3779b1, slots);
}

struct AtomicParams {
  RowProblem problem;
  AtomicShape shape;
  Matrix source, table;
  IdWindow window;
  bool counts;  // the column after the data's counts the rows
  bool ragged;  // the table has vectors, but the source must be read an element at a time
};

constexpr uint32_t kNoId = ~0u;

template <class Cells, int kWidth>
using Unit = Vector<typename Cells::Cell, kWidth>;

template <class Cells, int kWidth>
__device__ __forceinline__ void update_table(typename Cells::Cell* first,
                                             const Unit<Cells, kWidth>& unit) {
#if __CUDA_ARCH__ >= 900
  if constexpr (kWidth == 4) {
    atomicAdd(reinterpret_cast<float4*>(first), float4{unit[0], unit[1], unit[2], unit[3]});
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) Cells::update_table(first + i, unit[i]);
  }
}

// Combines each run of a warp's rows that share an id into its last row. False for the other rows.
// `own_column` marks the lanes that hold this thread's column, up to its own.
template <class Cells, int kWidth>
__device__ __forceinline__ bool merge_runs(uint32_t id, Unit<Cells, kWidth>& unit, int lanes,
                                           uint32_t own_column) {
  const int lane = threadIdx.x % 32;
  const bool starts =
      (__shfl_up_sync(kWholeWarp, id, lanes) != id) | (lane < lanes) | (id == kNoId);
  const uint32_t starters = __ballot_sync(kWholeWarp, starts);
  if (starters == kWholeWarp) return true;
  const int reach = lane - (31 - __clz(starters & own_column));
#pragma unroll 1
  for (int distance = lanes; distance < 32; distance *= 2) {
    unit = Unit<Cells, kWidth>::of([&](int i) {
      const auto earlier = __shfl_up_sync(kWholeWarp, unit[i], distance);
      return distance <= reach ? Cells::combine(earlier, unit[i]) : unit[i];
    });
  }
  return lane + lanes >= 32 || starters >> (lane + lanes) & 1;
}

// Whether a block's first ids, one for each thread, repeat often enough for merging and caching to
// pay. `seen` is `size` words of shared memory.
__device__ __forceinline__ bool ids_repeat(uint32_t id, uint32_t* seen, int size) {
  for (int i = threadIdx.x; i < size; i += blockDim.x) seen[i] = kNoId;
  __syncthreads();
  const bool repeats = id != kNoId && atomicCAS(&seen[slot_of(id, size)], kNoId, id) == id;
  return __syncthreads_count(repeats) >= RowTuning::kMinRepeatsToCache;
}

// Combines the cells of each set of `peers` into its first lane. False for the other lanes.
template <class Cells, int kCount>
__device__ __forceinline__ bool merge_peers(uint32_t peers, typename Cells::Cell (&cells)[kCount]) {
  const uint32_t own = 1u << threadIdx.x % 32, earlier = peers & (own - 1);
  // Each round, a lane takes from its next peer, and every second peer drops out.
  uint32_t later = peers & ~earlier & ~own;
  for (int rank = __popc(earlier); __any_sync(kWholeWarp, later); rank /= 2) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const auto next = __shfl_sync(kWholeWarp, cells[k], __ffs(later) - 1);
      if (later) cells[k] = Cells::combine(cells[k], next);
    }
    later &= __ballot_sync(kWholeWarp, rank % 2 == 0);
  }
  return !earlier;
}

// A `Places` type finds the place in the window of the id that a row carries. Applying the rule for
// bad ids takes registers, and so threads, which is why it has a kernel of its own.
template <bool kRule>
struct RowPlaces {
  static constexpr bool kAppliesRule = kRule;

  __device__ int64_t operator()(const IdWindow& window, int64_t id, int64_t, bool& strays) const {
    return kRule ? window.place_of(id, strays) : add(id, -window.first);
  }
};

template <class T, class Cells, int kWidth, class Places>
__global__ __launch_bounds__(RowTuning::kLargeCacheThreads) void accumulate(
    const __grid_constant__ AtomicParams p, Cells cells, Places places) {
  await_earlier_kernels();
  using Cell = typename Cells::Cell;
  constexpr int kBatch = RowTuning::kAtomicBatchRows;
  // For rows past the end. Under the rule, -1 would count as a bad id.
  constexpr int kAbsentId = Places::kAppliesRule ? 0 : -1;
  const int lanes = p.shape.block.lanes, block_rows = p.shape.block.rows;
  const int slots = p.shape.slots, copies = p.shape.copies, plane = slots * lanes;
  const uint32_t segments = p.problem.segments;

  const RowBlockPlace place(p.shape.block, p.shape.chunks);
  const int64_t begin = place.chunk * p.shape.chunk_rows;
  const int64_t end = min(begin + p.shape.chunk_rows, p.problem.rows);

  const int64_t column = place.unit * kWidth, step = block_rows * p.source.row_stride;
  const T* source = p.source.column<const T>(column) + (begin + place.row) * p.source.row_stride;

  extern __shared__ uint4 shared[];
  Cell* const cache = reinterpret_cast<Cell*>(shared);  // [item of the vector][slot][lane]
  uint32_t* const owners = reinterpret_cast<uint32_t*>(cache + kWidth * plane);
  bool strays = false;
  const auto place_of = [&](int64_t id, int64_t row) {
    id = places(p.window, id, row, strays);
    return in_range(id, segments) ? static_cast<uint32_t>(id) : kNoId;
  };
  const auto first_id = [&] {
    const int64_t row = begin + threadIdx.x;
    return row < end ? place_of(p.window.ids[row], row) : kNoId;
  };
  const bool caches =
      copies > 0 || (slots > 0 && ids_repeat(first_id(), reinterpret_cast<uint32_t*>(shared),
                                             p.shape.shared_bytes / sizeof(uint32_t)));
  if (caches) {
    for (int i = threadIdx.x; i < kWidth * plane; i += blockDim.x) cache[i] = 0;
    for (int i = threadIdx.x; i < slots && copies == 0; i += blockDim.x) owners[i] = kNoId;
    __syncthreads();
  }

  // The thread's first `data_items` cells take data, and the next one may count.
  const int data_items = min(p.problem.columns - column, int64_t{kWidth});
  const bool has_cell = place.row < block_rows && column < p.problem.columns + p.counts;
  Cell* const table = p.table.column<Cell>(column);
  const int own_copy = copies > 1 ? place.row % copies * segments : 0;
  const int row_leader = max(static_cast<int>(threadIdx.x % 32) - place.lane, 0);
  uint32_t own_column = 1u << threadIdx.x % 32;
  for (int distance = lanes; distance < 32; distance *= 2) own_column |= own_column >> distance;

  for (int64_t base = begin; base < end; base += kBatch * block_rows, source += kBatch * step) {
    const int64_t first = base + place.row;
    const int left = has_cell ? min(end - first, int64_t{INT32_MAX}) : 0;
    Vector<T, kWidth> values[kBatch] = {};
    if (kWidth > 1 && p.ragged) {
      T items[kBatch][kWidth] = {};
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          if (i < data_items && k * block_rows < left)
            items[k][i] = source[k * step + i * p.source.column_offsets.strides[0]];
        }
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k)
        values[k] = Vector<T, kWidth>::of([&](int i) { return items[k][i]; });
    } else {
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (data_items > 0 && k * block_rows < left)
          values[k] = load_once(&vector_at<kWidth>(source + k * step));
      }
    }
    uint32_t ids[kBatch];
    with_type(p.window.ids, [&](const auto* typed) {
      std::decay_t<decltype(*typed)> raw[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k)
        raw[k] = k * block_rows < left ? load_once(typed + first + k * block_rows) : kAbsentId;
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        ids[k] = place_of(raw[k], first + k * block_rows);
        if (Places::kAppliesRule && k * block_rows >= left) ids[k] = kNoId;
      }
    });
    const auto unit_of = [&](int k) {
      return Unit<Cells, kWidth>::of([&](int i) {
        return i < data_items ? cells.lift(values[k][i], first + k * block_rows)
                              : static_cast<Cell>(p.counts && i == data_items);
      });
    };
    if (!caches) {
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (ids[k] != kNoId) update_table<Cells>(table + ids[k] * p.table.row_stride, unit_of(k));
      }
      continue;
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const uint32_t id = ids[k];
      auto unit = unit_of(k);
      const bool leads = lanes > 16 || merge_runs<Cells>(id, unit, lanes, own_column);
      const uint32_t slot = copies > 0 ? own_copy + id : slot_of(id, slots);
      bool cached = copies > 0;
      if (!cached) {
        // One lane asks for its row, whether or not its own column has been merged away.
        uint32_t owner = id;
        if (id != kNoId && threadIdx.x % 32 == row_leader)
          owner = atomicCAS(&owners[slot], kNoId, id);
        owner = __shfl_sync(kWholeWarp, owner, row_leader);
        cached = owner == kNoId || owner == id;
      }
      if (!leads || id == kNoId) continue;
      if (cached) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i)
          Cells::update(&cache[i * plane + slot * lanes + place.lane], unit[i]);
      } else {
        update_table<Cells>(table + id * p.table.row_stride, unit);
      }
    }
  }
  if constexpr (Places::kAppliesRule) p.window.ids.check(strays);
  if (!caches) return;
  __syncthreads();

  const int held = copies > 0 ? segments : slots;
  for (int slot = place.row; has_cell && slot < held; slot += block_rows) {
    bool touched = false;
    const auto unit = Unit<Cells, kWidth>::of([&](int i) {
      const Cell* const own = cache + i * plane + slot * lanes + place.lane;
      Cell value = *own;
#pragma unroll 1
      for (int copy = 1; copy < copies; ++copy)
        value = Cells::combine(value, own[copy * held * lanes]);
      touched |= value != 0;
      return value;
    });
    if (touched)
      update_table<Cells>(table + (copies > 0 ? slot : owners[slot]) * p.table.row_stride, unit);
  }
}

// A short column has too few rows to repay a cache. Its threads keep their ids, so a warp finds
// once which of them meet in a cell, and combines those before each atomic.
template <class T, class Cells>
__global__ void accumulate_short_columns(RowProblem p, const __grid_constant__ Matrix data,
                                         IdWindow window, const __grid_constant__ Matrix table,
                                         Cells cells, ShortColumns shape) {
  await_earlier_kernels();
  using Cell = typename Cells::Cell;
  constexpr int kBatch = ShortColumns::kBatch;
  const ShortColumnPlace place(shape);
  const int64_t id = window.place_of_row(place.row),
                columns = in_range(id, p.segments) ? place.end : 0;
  const int lane = threadIdx.x % 32;
  const uint32_t peers = __match_any_sync(kWholeWarp, columns ? static_cast<uint32_t>(id) : kNoId) &
                         __match_any_sync(kWholeWarp, lane - place.row);
  const T* const source = static_cast<const T*>(data.data) + place.row * data.row_stride;

  for (int64_t base = 0; base < shape.columns; base += kBatch * shape.step) {
    const auto column = [&](int k) { return base + place.first + k * shape.step; };
    Vector<T, 1> values[kBatch] = {};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (column(k) < min(columns, p.columns))
        values[k] = load_once(&vector_at<1>(source + data.column_offsets(column(k))));
    }
    Cell sums[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k)
      sums[k] = column(k) < p.columns ? cells.lift(values[k][0], place.row) : 1;
    const bool leads = merge_peers<Cells>(peers, sums);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (leads && column(k) < columns)
        Cells::update_table(table.column<Cell>(column(k)) + id * table.row_stride, sums[k]);
    }
  }
}

template <class Window>
__global__ void check_ids(Window window, int64_t rows) {
  await_earlier_kernels();
  if (global_thread() < rows) window.place_of_row(global_thread());
}

// Combines each row of `source` into its row of `table`, which holds the window's `p.segments`.
template <class T, class Cells, int kWidth = std::is_same_v<typename Cells::Cell, float> ? 4 : 1>
void launch_accumulate(const Stream& stream, const RowProblem& p, const Matrix& source,
                       const IdWindow& window, const Matrix& table, bool counts,
                       const Cells& cells) {
  if (p.rows == 0) return;
  if (has_short_columns(p)) {
    const ShortColumns shape(p.rows, p.columns + counts, stream.target);
    return launch_threads(stream, accumulate_short_columns<T, Cells>, shape.threads(), p, source,
                          window, table, cells, shape);
  }
  const bool ragged = !source.has_vectors_of(kWidth);
  if constexpr (kWidth > 1) {
    const bool readable = !ragged || source.column_offsets.rank == 1;
    if (!stream.target.vector_atomics || !readable || !table.has_vectors_of(kWidth)) {
      return launch_accumulate<T, Cells, 1>(stream, p, source, window, table, counts, cells);
    }
  }
  if (!Cells::kAppliesIdRule && window.ids.rule != IdRule::kSkip && window.first == 0) {
    launch_threads(stream, check_ids<IdWindow>, p.rows, window, p.rows);
  }
  const AtomicShape shape(p, stream.target, ceil_div(p.columns + counts, kWidth),
                          sizeof(Unit<Cells, kWidth>));
  const auto launch_with = [&](auto places) {
    launch(stream, accumulate<T, Cells, kWidth, decltype(places)>,
           shape.chunks * shape.block.column_blocks, shape.block.threads(), shape.shared_bytes,
           AtomicParams{p, shape, source, table, window, counts, ragged}, cells, places);
  };
  if (window.ids.rule == IdRule::kSkip) return launch_with(RowPlaces<false>{});
  launch_with(RowPlaces<Cells::kAppliesIdRule>{});
}

}  // namespace baracuda::gpu
