// The atomic variant, for narrow rows and small problems, where grouping costs more than it saves.
//
// A thread owns a column of every few rows, and a row's columns are neighbouring lanes, so that one
// L2 operation serves the row. Atomics on one address run one at a time, so where a block
// sees its ids repeat, it thins them out first: a warp merges neighbouring rows that share an id,
// and the block collects hot segments in shared memory.
#include "common/launch.cuh"
#include "common/ordered_key.h"
#include "common/vector.cuh"
#include "fill/kernels.h"
#include "primitives/reducers.h"
#include "segment/reduce_plan.h"
#include "segment/stages.cuh"

namespace baracuda::gpu {
namespace {

// A `Cells` type says what a table cell is. A zero cell is always the neutral one.
template <class T>
struct SumCells {
  using A = Accumulator<T>;
  using Cell = std::conditional_t<std::is_same_v<A, int64_t>, unsigned long long, Wrapping<A>>;

  A scale;

  __device__ Cell lift(T value, int64_t) const { return multiply(scale, static_cast<A>(value)); }
  __device__ static Cell combine(Cell a, Cell b) { return a + b; }
  __device__ static void update(Cell* cell, Cell value) { atomicAdd(cell, value); }
  __device__ static void update_table(Cell* cell, Cell value) { atomicAdd(cell, value); }
};

// The ordered key above the inverted row: the greatest cell is the first of the best rows. A 64-bit
// key fills the cell, and its row is found afterwards.
template <class T>
struct ExtremumCells {
  using Cell = unsigned long long;
  static constexpr bool kHasRow = sizeof(T) < 8;
  using Key = std::conditional_t<kHasRow, uint32_t, uint64_t>;

  Extremum<Accumulator<T>> reducer;
  KeyOrder<Key> order;

  __device__ Cell lift(T value, int64_t row) const {
    const Cell key =
        order.encode(bit_cast<Key>(reducer.mirror(static_cast<Accumulator<T>>(value))));
    return kHasRow ? key << 32 | ~static_cast<uint32_t>(row) : key;
  }
  __device__ static Key key_of(Cell cell) { return kHasRow ? cell >> 32 : cell; }
  __device__ static int64_t row_of(Cell cell) { return ~static_cast<uint32_t>(cell); }
  __device__ static Cell combine(Cell a, Cell b) { return max(a, b); }
  __device__ static void update(Cell* cell, Cell value) { atomicMax(cell, value); }
  // Most rows lose, and a load costs L2 less than an atomic does.
  __device__ static void update_table(Cell* cell, Cell value) {
    if (value > __ldcg(cell)) atomicMax(cell, value);
  }
};

struct Params {
  SegmentProblem problem;
  AtomicShape shape;
  Matrix source, table;
  Indices ids;
  int64_t first_id;
  bool counts;  // the column after the data's counts the rows
  bool ragged;  // the table has vectors, but the source must be read an element at a time
};

constexpr uint32_t kNoId = ~0u;

// It wraps round, so an id outside the table is outside every window.
__device__ __forceinline__ int64_t in_window(int64_t id, int64_t first_id) {
  return add(id, -first_id);
}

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

// Whether the block's first ids repeat often enough for merging and caching to pay.
__device__ __forceinline__ bool ids_repeat(const Params& p, int64_t begin, int64_t end,
                                           uint32_t* seen) {
  const int size = p.shape.shared_bytes / sizeof(uint32_t);
  const int64_t id =
      begin + threadIdx.x < end ? in_window(p.ids[begin + threadIdx.x], p.first_id) : -1;
  for (int i = threadIdx.x; i < size; i += blockDim.x) seen[i] = kNoId;
  __syncthreads();
  const bool repeats =
      in_range(id, p.problem.segments) && atomicCAS(&seen[slot_of(id, size)], kNoId, id) == id;
  return __syncthreads_count(repeats) >= SegmentTuning::kMinRepeatsToCache;
}

template <class T, class Cells, int kWidth>
__global__ __launch_bounds__(SegmentTuning::kLargeCacheThreads) void accumulate(
    const __grid_constant__ Params p, Cells cells) {
  await_earlier_kernels();
  using Cell = typename Cells::Cell;
  constexpr int kBatch = SegmentTuning::kAtomicBatchRows;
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
  const bool caches =
      copies > 0 || (slots > 0 && ids_repeat(p, begin, end, reinterpret_cast<uint32_t*>(shared)));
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
          if (i < data_items && k * block_rows < left) items[k][i] = source[k * step + i];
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
    with_type(p.ids, [&](const auto* typed) {
      std::decay_t<decltype(*typed)> raw[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k)
        raw[k] = k * block_rows < left ? load_once(typed + first + k * block_rows) : -1;
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const int64_t id = in_window(raw[k], p.first_id);
        ids[k] = in_range(id, segments) ? id : kNoId;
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
__global__ void accumulate_short_columns(SegmentProblem p, const __grid_constant__ SegmentArgs args,
                                         const __grid_constant__ Matrix table, Cells cells,
                                         ShortColumns shape) {
  await_earlier_kernels();
  using Cell = typename Cells::Cell;
  constexpr int kBatch = ShortColumns::kBatch;
  const ShortColumnPlace place(shape);
  const int64_t id = in_window(args.ids[place.row], args.first_id),
                columns = in_range(id, p.segments) ? place.end : 0;
  const int lane = threadIdx.x % 32;
  const uint32_t peers = __match_any_sync(kWholeWarp, columns ? static_cast<uint32_t>(id) : kNoId) &
                         __match_any_sync(kWholeWarp, lane - place.row);
  const uint32_t earlier = peers & ((1u << lane) - 1);
  const T* const source =
      static_cast<const T*>(args.source.data) + place.row * args.source.row_stride;

  for (int64_t base = 0; base < shape.columns; base += kBatch * shape.step) {
    const auto column = [&](int k) { return base + place.first + k * shape.step; };
    Vector<T, 1> values[kBatch] = {};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (column(k) < min(columns, p.columns))
        values[k] = load_once(&vector_at<1>(source + args.source.column_offsets(column(k))));
    }
    Cell sums[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k)
      sums[k] = column(k) < p.columns ? cells.lift(values[k][0], place.row) : 1;
    // Each round, a lane takes from its next peer, and every second peer drops out.
    uint32_t later = peers & ~earlier & ~(1u << lane);
    for (int rank = __popc(earlier); __any_sync(kWholeWarp, later); rank /= 2) {
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const Cell next = __shfl_sync(kWholeWarp, sums[k], __ffs(later) - 1);
        if (later) sums[k] = Cells::combine(sums[k], next);
      }
      later &= __ballot_sync(kWholeWarp, rank % 2 == 0);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (!earlier && column(k) < columns)
        Cells::update_table(table.column<Cell>(column(k)) + id * table.row_stride, sums[k]);
    }
  }
}

template <class T, class Cells, int kWidth = std::is_same_v<typename Cells::Cell, float> ? 4 : 1>
void launch_accumulate(const Stream& stream, const SegmentProblem& p, const SegmentArgs& args,
                       const Matrix& table, bool counts, const Cells& cells) {
  if (p.rows == 0) return;
  if (has_short_columns(p)) {
    const ShortColumns shape(p.rows, p.columns + counts, stream.target);
    return launch_threads(stream, accumulate_short_columns<T, Cells>, shape.threads(), p, args,
                          table, cells, shape);
  }
  const bool ragged = !args.source.has_vectors_of(kWidth);
  if constexpr (kWidth > 1) {
    const bool readable = !ragged || args.source.has_packed_rows();
    if (!stream.target.vector_atomics || !readable || !table.has_vectors_of(kWidth)) {
      return launch_accumulate<T, Cells, 1>(stream, p, args, table, counts, cells);
    }
  }
  const AtomicShape shape(p, stream.target, ceil_div(p.columns + counts, kWidth),
                          sizeof(Unit<Cells, kWidth>));
  launch(stream, accumulate<T, Cells, kWidth>, shape.chunks * shape.block.column_blocks,
         shape.block.threads(), shape.shared_bytes,
         Params{p, shape, args.source, table, args.ids, args.first_id, counts, ragged}, cells);
}

// Moves a round's counts out of their float cells.
__global__ void bank_counts(float* counters, int64_t stride, int64_t segments, int64_t* counts,
                            bool first) {
  await_earlier_kernels();
  const int64_t id = global_thread();
  if (id >= segments) return;
  counts[id] = (first ? 0 : counts[id]) + static_cast<int64_t>(counters[id * stride]);
  counters[id * stride] = 0;
}

// A thread's element among `rows` rows, in the order of memory.
struct ElementPlace {
  __device__ ElementPlace(const SegmentProblem& p, int64_t rows) {
    const int64_t i = global_thread(), fastest = p.rows_adjacent ? rows : p.columns;
    const int64_t major = i / fastest, minor = i - major * fastest;
    row = p.rows_adjacent ? minor : major;
    column = p.rows_adjacent ? major : minor;
    present = i < rows * p.columns;
  }

  int64_t row, column;
  bool present;
};

// The second pass of a 64-bit extremum: the first row that has each cell's key.
template <class T>
__global__ void find_positions(SegmentProblem p, const __grid_constant__ SegmentArgs args,
                               const __grid_constant__ Matrix table, ExtremumCells<T> cells) {
  await_earlier_kernels();
  const ElementPlace place(p, p.rows);
  const int64_t id = place.present ? in_window(args.ids[place.row], args.first_id) : -1;
  if (!in_range(id, p.segments)) return;
  const T value = args.source.column<const T>(place.column)[place.row * args.source.row_stride];
  if (cells.lift(value, 0) != table.column<const uint64_t>(place.column)[id * table.row_stride])
    return;
  auto* const position = reinterpret_cast<unsigned long long*>(args.positions) +
                         args.out.column_offsets(place.column) + id * args.out.row_stride;
  // Of many tied rows, only the first in a warp tries, and only if no earlier one is known.
  const uint32_t tied = __match_any_sync(__activemask(), reinterpret_cast<uintptr_t>(position));
  if (threadIdx.x % 32 == __ffs(tied) - 1 && place.row < __ldcg(position))
    atomicMin(position, place.row);
}

// A thread turns one cell into one output element.
template <class T, class Cells>
__global__ void finish_cells(SegmentProblem p, const __grid_constant__ SegmentArgs args,
                             const __grid_constant__ Matrix table, Cells cells,
                             const int64_t* earlier_counts) {
  await_earlier_kernels();
  using A = Accumulator<T>;
  using Cell = typename Cells::Cell;
  const ElementPlace place(p, p.segments);
  if (!place.present) return;
  const int64_t id = place.row, column = place.column;
  const auto cell_at = [&](int64_t c) {
    return static_cast<const Cell*>(
        table.data)[id * table.row_stride + c * table.column_offsets.strides[0]];
  };
  const Cell cell = cell_at(column);
  const int64_t at = args.out.column_offsets(column) + id * args.out.row_stride;
  T& out = static_cast<T*>(args.out.data)[at];
  if constexpr (std::is_same_v<Cells, ExtremumCells<T>>) {
    const int64_t row = !Cells::kHasRow ? args.positions[at] : cell ? Cells::row_of(cell) : -1;
    const auto key = Cells::key_of(cell);
    args.positions[at] = row < 0 ? args.empty_position : row;
    out = row < 0 ? T{}
          : cells.order.is_shared(key)
              ? args.source.column<const T>(column)[row * args.source.row_stride]
              : static_cast<T>(cells.reducer.mirror(bit_cast<A>(cells.order.decode(key))));
  } else if (p.op == SegmentOp::kAdd) {
    if (cell != 0) out = static_cast<T>(static_cast<A>(out) + args.alpha.as<A>() * cell);
  } else {
    const int64_t count = p.op != SegmentOp::kMean ? 0
                                                   : static_cast<int64_t>(cell_at(p.columns)) +
                                                         (earlier_counts ? earlier_counts[id] : 0);
    out = static_cast<T>(count > 1 ? cell / static_cast<A>(count) : cell);
  }
}

template <class T, class Cells>
void reduce_through_cells(const Stream& stream, const SegmentProblem& p, const SegmentArgs& args,
                          const AtomicBuffers& buffers, const Cells& cells) {
  Matrix table{buffers.cells, accumulator_of(p.dtype), p.rows_adjacent ? 1 : buffers.pitch, {}};
  const int64_t column_stride = p.rows_adjacent ? p.segments : 1;
  table.column_offsets.append(buffers.pitch, column_stride);
  clear(stream, buffers.cells, p.segments * buffers.pitch * buffers.cell_size);
  const int64_t round_rows = buffers.has_rounds ? SegmentTuning::kRowsPerRound : p.rows;
  for (int64_t row = 0; row < p.rows; row += round_rows) {
    if (row > 0) {
      launch_threads(stream, bank_counts, p.segments,
                     static_cast<float*>(buffers.cells) + p.columns * column_stride,
                     table.row_stride, p.segments, buffers.earlier_counts, row == round_rows);
    }
    SegmentProblem round = p;
    round.rows = std::min(round_rows, p.rows - row);
    launch_accumulate<T>(stream, round, from_row(args, row), table, p.op == SegmentOp::kMean,
                         cells);
  }
  if constexpr (std::is_same_v<Cells, ExtremumCells<T>> && sizeof(T) == 8) {
    launch_threads(stream, find_positions<T>, p.rows * p.columns, p, args, table, cells);
  }
  launch_threads(stream, finish_cells<T, Cells>, p.segments * p.columns, p, args, table, cells,
                 buffers.has_rounds ? buffers.earlier_counts : nullptr);
}

void reduce_window(const Stream& stream, const SegmentProblem& p, const SegmentArgs& args,
                   const AtomicBuffers& buffers) {
  switch_number(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    using A = Accumulator<T>;
    if (buffers.in_output) {
      launch_accumulate<T>(stream, p, args, args.out, false, SumCells<T>{args.alpha.as<A>()});
    } else if (is_extremum(p.op)) {
      const ExtremumCells<T> cells{{p.op == SegmentOp::kMin}, {accumulator_of(p.dtype), false}};
      reduce_through_cells<T>(stream, p, args, buffers, cells);
    } else if constexpr (!std::is_integral_v<T>) {
      reduce_through_cells<T>(stream, p, args, buffers, SumCells<T>{1});
    }
  });
}

}  // namespace

void reduce_atomic(const Stream& stream, const SegmentProblem& p, const SegmentArgs& args,
                   void* scratch) {
  Workspace workspace(scratch);
  const AtomicBuffers buffers(workspace, p, AtomicTable(p, stream.target));
  const int64_t outputs = p.segments * p.columns, size = size_of(args.out.dtype);
  if (buffers.in_output && p.op == SegmentOp::kSum) clear(stream, args.out.data, outputs * size);
  if (is_extremum(p.op) && size == 8)
    fill(stream, FillArgs::dense(args.positions, 8, outputs, UINT64_MAX));
  for (int64_t first = 0; first < p.segments; first += buffers.window) {
    SegmentProblem window = p;
    window.segments = std::min(buffers.window, p.segments - first);
    SegmentArgs part = args;
    part.first_id = first;
    part.out.data = static_cast<char*>(args.out.data) + first * args.out.row_stride * size;
    if (args.positions) part.positions += first * args.out.row_stride;
    reduce_window(stream, window, part, buffers);
  }
}

void accumulate_counts(const Stream& stream, const SegmentProblem& p, Indices ids,
                       MutableIndices counts) {
  const DType dtype = counts.wide ? DType::kInt64 : DType::kInt32;
  const auto count = [&](auto one) {
    using T = decltype(one);
    launch_accumulate<T>(stream, {SegmentOp::kSum, p.rows, 0, p.segments, dtype}, {{}, {}, ids},
                         Matrix::packed(counts.data, dtype, 1, 1), true, SumCells<T>{one});
  };
  counts.wide ? count(int64_t{1}) : count(int32_t{1});
}

}  // namespace baracuda::gpu
