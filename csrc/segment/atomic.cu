// The atomic variant, for narrow rows and small problems, where grouping costs more than it saves.
//
// A thread owns a column of every few rows, and a row's columns are neighbouring lanes, so that one
// L2 operation serves the row. Atomics on one address run one at a time, so two stages thin them
// out first: a warp merges neighbouring rows that share an id, and a block collects hot segments
// in shared memory.
#include "common/launch.cuh"
#include "common/ordered_key.h"
#include "common/reducer.h"
#include "common/vector.cuh"
#include "fill/kernels.h"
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

// The ordered key above the inverted row: the greatest cell is the first of the best rows.
template <class T>
struct ExtremumCells {
  using Cell = unsigned long long;

  Extremum<Accumulator<T>> reducer;
  KeyOrder<uint32_t> order;

  __device__ Cell lift(T value, int64_t row) const {
    const auto score = reducer.mirror(static_cast<Accumulator<T>>(value));
    return Cell{order.encode(bit_cast<uint32_t>(score))} << 32 | ~static_cast<uint32_t>(row);
  }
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
  int64_t counters;  // columns after the data's, which count the rows
};

// Combines each run of rows that share an id into its last row. False for the other rows.
template <class Cells>
__device__ __forceinline__ bool merge_runs(int64_t id, typename Cells::Cell& value, int lanes) {
  const int lane = threadIdx.x % 32;
  const bool starts = __shfl_up_sync(kWholeWarp, id, lanes) != id || lane < lanes || id < 0;
  const uint32_t starters = __ballot_sync(kWholeWarp, starts);
  if (starters == kWholeWarp) return true;
  const int reach = lane - (31 - __clz(starters & kWholeWarp >> (31 - lane))) + lanes;
#pragma unroll 1
  for (int distance = lanes; distance < 32; distance *= 2) {
    const auto earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (distance < reach) value = Cells::combine(earlier, value);
  }
  return lane + lanes >= 32 || starters >> (lane + lanes) & 1;
}

template <class T, class Cells>
__global__ __launch_bounds__(SegmentTuning::kAtomicThreads) void accumulate(
    const __grid_constant__ Params p, Cells cells) {
  using Cell = typename Cells::Cell;
  constexpr int kBatch = SegmentTuning::kAtomicBatch, kThreads = SegmentTuning::kAtomicThreads;
  constexpr uint32_t kFree = ~0u;
  const int lanes = p.shape.lanes, slots = p.shape.slots, copies = p.shape.copies;
  const int64_t segments = p.problem.segments, columns = p.problem.columns;

  extern __shared__ uint4 shared[];
  Cell* const cache = reinterpret_cast<Cell*>(shared);
  uint32_t* const owners = reinterpret_cast<uint32_t*>(cache + slots * lanes);
  for (int i = threadIdx.x; i < slots * lanes; i += kThreads) cache[i] = 0;
  for (int i = threadIdx.x; i < slots && copies == 0; i += kThreads) owners[i] = kFree;
  __syncthreads();

  // Neighbouring blocks take what is neighbouring in memory.
  const uint32_t chunks = p.shape.chunks, column_blocks = p.shape.column_blocks;
  const bool down = p.problem.rows_adjacent;
  const uint32_t chunk = down ? blockIdx.x % chunks : blockIdx.x / column_blocks;
  const int64_t column_block = down ? blockIdx.x / chunks : blockIdx.x % column_blocks;
  const int warp_rows = 32 / lanes, own_row = threadIdx.x % 32 / lanes;
  const int own_lane = threadIdx.x % 32 - own_row * lanes;
  const int block_row = threadIdx.x / 32 * warp_rows + own_row,
            block_rows = kThreads / 32 * warp_rows;
  const int64_t column = column_block * lanes + own_lane;
  const bool has_row = own_row < warp_rows, has_data = column < columns;
  const bool has_cell = has_row && (has_data || (column == columns && p.counters > 0));
  const T* const source = p.source.column<const T>(has_data ? column : 0);
  Cell* const table = p.table.column<Cell>(
      has_data ? column : columns + (has_cell ? chunk % static_cast<uint32_t>(p.counters) : 0));
  const int own_copy = copies > 0 ? block_row % copies * static_cast<int>(segments) : 0;

  const int64_t begin = chunk * p.shape.chunk_rows;
  const int64_t end = min(begin + p.shape.chunk_rows, p.problem.rows);
  for (int64_t base = begin; base < end; base += kBatch * block_rows) {
    // Threads past the end repeat the last row, so that loads need no branch.
    const int left = min(end - base, int64_t{kBatch * kThreads});
    const auto row = [&](int k) { return base + min(k * block_rows + block_row, left - 1); };
    T values[kBatch] = {};
    if (has_data) {
#pragma unroll
      for (int k = 0; k < kBatch; ++k) values[k] = load_once(source + row(k) * p.source.row_stride);
    }
    int64_t ids[kBatch];
    with_type(p.ids, [&](const auto* typed) {
#pragma unroll
      for (int k = 0; k < kBatch; ++k) ids[k] = load_once(typed + row(k));
    });
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const bool present = has_row && k * block_rows + block_row < left;
      const int64_t id = present && in_range(ids[k], segments) ? ids[k] : -1;
      Cell value = has_data ? cells.lift(values[k], row(k)) : Cell{1};
      const bool leads = lanes > 16 || merge_runs<Cells>(id, value, lanes);
      if (!leads || !has_cell || id < 0) continue;
      const auto tag = static_cast<uint32_t>(id);
      const uint32_t slot = copies > 0 ? own_copy + tag : __umulhi(tag * 0x9e3779b1, slots);
      bool cached = copies > 0;
      if (!cached && slots > 0) {
        const uint32_t owner = atomicCAS(&owners[slot], kFree, tag);
        cached = owner == kFree || owner == tag;
      }
      if (cached) {
        Cells::update(&cache[slot * lanes + own_lane], value);
      } else {
        Cells::update_table(table + id * p.table.row_stride, value);
      }
    }
  }
  __syncthreads();

  const int held = copies > 0 ? segments : slots;
  for (int slot = block_row; has_cell && slot < held; slot += block_rows) {
    Cell value = cache[slot * lanes + own_lane];
#pragma unroll 1
    for (int copy = 1; copy < copies; ++copy) {
      value = Cells::combine(value, cache[(copy * held + slot) * lanes + own_lane]);
    }
    const int64_t id = copies > 0 ? slot : owners[slot];
    if (value != 0) Cells::update_table(table + id * p.table.row_stride, value);
  }
}

template <class T, class Cells>
void launch_accumulate(const Stream& stream, const SegmentProblem& p, const SegmentArgs& args,
                       const Matrix& table, int64_t counters, const Cells& cells) {
  if (p.rows == 0) return;
  const AtomicShape shape(p, stream.target, sizeof(typename Cells::Cell), counters);
  launch(stream, accumulate<T, Cells>, shape.chunks * shape.column_blocks,
         SegmentTuning::kAtomicThreads, shape.shared_bytes,
         Params{p, shape, args.source, table, args.ids, counters}, cells);
}

// A thread turns one cell into one output element.
template <class T, class Cells>
__global__ void finish_cells(SegmentProblem p, const __grid_constant__ SegmentArgs args,
                             const __grid_constant__ Matrix table, int counters) {
  using A = Accumulator<T>;
  using Cell = typename Cells::Cell;
  const int64_t i = global_thread(), fastest = p.rows_adjacent ? p.segments : p.columns;
  if (i >= p.segments * p.columns) return;
  const int64_t major = i / fastest, minor = i - major * fastest;
  const int64_t id = p.rows_adjacent ? minor : major, column = p.rows_adjacent ? major : minor;
  const auto cell_at = [&](int64_t c) {
    return static_cast<const Cell*>(
        table.data)[id * table.row_stride + c * table.column_offsets.strides[0]];
  };
  const Cell cell = cell_at(column);
  const int64_t at = args.out.column_offsets(column) + id * args.out.row_stride;
  T& out = static_cast<T*>(args.out.data)[at];
  if constexpr (std::is_same_v<Cells, ExtremumCells<T>>) {
    const int64_t row = Cells::row_of(cell);
    out = cell ? args.source.column<const T>(column)[row * args.source.row_stride] : T{};
    args.positions[at] = cell ? row : args.empty_position;
  } else if (p.op == SegmentOp::kAdd) {
    if (cell != 0) out = static_cast<T>(static_cast<A>(out) + args.alpha.as<A>() * cell);
  } else {
    int64_t count = 0;
    for (int k = 0; k < counters; ++k) count += static_cast<int64_t>(cell_at(p.columns + k));
    out = static_cast<T>(count > 1 ? cell / static_cast<A>(count) : cell);
  }
}

template <class T, class Cells>
void reduce_through_cells(const Stream& stream, const SegmentProblem& p, const SegmentArgs& args,
                          const AtomicBuffers& buffers, const Cells& cells) {
  Matrix table{buffers.cells, p.dtype, p.rows_adjacent ? 1 : buffers.pitch, {}};
  table.column_offsets.append(buffers.pitch, p.rows_adjacent ? p.segments : 1);
  clear(stream, buffers.cells, p.segments * buffers.pitch * buffers.cell_size);
  launch_accumulate<T>(stream, p, args, table, buffers.counters, cells);
  launch_threads(stream, finish_cells<T, Cells>, p.segments * p.columns, p, args, table,
                 buffers.counters);
}

}  // namespace

void reduce_atomic(const Stream& stream, const SegmentProblem& p, const SegmentArgs& args,
                   void* scratch) {
  Workspace workspace(scratch);
  const AtomicBuffers buffers(workspace, p);
  switch_number(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    using A = Accumulator<T>;
    if (buffers.in_output) {
      if (p.op == SegmentOp::kSum) clear(stream, args.out.data, p.segments * p.columns * sizeof(T));
      launch_accumulate<T>(stream, p, args, args.out, 0, SumCells<T>{args.alpha.as<A>()});
    } else if (is_extremum(p.op)) {
      if constexpr (sizeof(A) == 4) {
        const ExtremumCells<T> cells{{p.op == SegmentOp::kMin}, {accumulator_of(p.dtype), false}};
        reduce_through_cells<T>(stream, p, args, buffers, cells);
      }
    } else if constexpr (!std::is_integral_v<T>) {
      reduce_through_cells<T>(stream, p, args, buffers, SumCells<T>{1});
    }
  });
}

void count_rows(const Stream& stream, const SegmentProblem& p, Indices ids, int64_t* counts) {
  clear(stream, counts, p.segments * sizeof(int64_t));
  if (p.segments == 0) return;
  launch_accumulate<int64_t>(stream, {SegmentOp::kSum, p.rows, 0, p.segments, DType::kInt64},
                             {{}, {}, ids}, Matrix::packed(counts, DType::kInt64, 1, 1), 1,
                             SumCells<int64_t>{1});
}

}  // namespace baracuda::gpu
