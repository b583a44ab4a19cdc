// The atomic variant, for narrow rows and small problems, where grouping costs more than it saves.
#pragma once

#include "common/ordered_key.h"
#include "fill/kernels.h"
#include "primitives/cuda/atomic_reduce.cuh"
#include "segment/cuda/stages.cuh"

namespace baracuda::gpu {

// The ordered key above the inverted row: the greatest cell is the first of the best rows. A 64-bit
// key fills the cell, and its row is found afterwards.
template <class T>
struct ExtremumCells {
  using Cell = unsigned long long;
  static constexpr bool kAppliesIdRule = false;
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

// Moves a round's counts out of their float cells.
template <class Cell>
__global__ void bank_counts(Cell* counters, int64_t stride, int64_t segments, int64_t* counts,
                            bool first) {
  await_earlier_kernels();
  const int64_t id = global_thread();
  if (id >= segments) return;
  counts[id] = (first ? 0 : counts[id]) + static_cast<int64_t>(counters[id * stride]);
  counters[id * stride] = 0;
}

// The second pass of a 64-bit extremum: the first row that has each cell's key.
template <class T>
__global__ void find_positions(RowProblem p, IdWindow window,
                               const __grid_constant__ ReduceArgs args,
                               const __grid_constant__ Matrix table, ExtremumCells<T> cells) {
  await_earlier_kernels();
  const ElementPlace place(p, p.rows, p.rows_adjacent);
  const int64_t id = place.present ? window.place_of_row(place.row) : -1;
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
template <class T, class Reducer, class Cells>
__global__ void finish_cells(RowProblem p, const __grid_constant__ ReduceArgs args,
                             const __grid_constant__ Matrix table, Cells cells,
                             const __grid_constant__ Writer<T, Reducer> writer,
                             const int64_t* earlier_counts) {
  await_earlier_kernels();
  using A = Accumulator<T>;
  using Cell = typename Cells::Cell;
  const ElementPlace place(p, p.segments, p.along_last_dim);
  if (!place.present) return;
  const int64_t id = place.row, column = place.column;
  const auto cell_at = [&](int64_t c) {
    return static_cast<const Cell*>(
        table.data)[id * table.row_stride + c * table.column_offsets.strides[0]];
  };
  const Cell cell = cell_at(column);
  const int64_t at = args.out.column_offsets(column) + id * args.out.row_stride;
  typename Reducer::State state;
  int64_t rows = 1;
  if constexpr (Reducer::kAtomics == Atomics::kMax) {
    const int64_t row = !Cells::kHasRow ? args.positions[at] : cell ? Cells::row_of(cell) : -1;
    if (row < 0) {
      static_cast<T*>(args.out.data)[at] = static_cast<T>(A{Reducer::kEmpty});
      if (args.positions) args.positions[at] = args.empty_position;
      return;
    }
    const auto key = Cells::key_of(cell);
    const A value =
        cells.order.is_shared(key)
            ? static_cast<A>(args.source.column<const T>(column)[row * args.source.row_stride])
            : cells.reducer.mirror(bit_cast<A>(cells.order.decode(key)));
    state = writer.reducer.lift(value, row);
  } else {
    if (cell == 0 && writer.adds()) return;
    if (writer.ending == Ending::kAverage) {
      rows =
          max(static_cast<int64_t>(cell_at(p.columns)) + (earlier_counts ? earlier_counts[id] : 0),
              rows);
    }
    state = cell;
  }
  writer.template with_write<Lanes<1>>(
      [&](const auto& write) { write(at, [&](int) { return state; }, rows); });
}

template <class T, class Reducer, class Cells>
void reduce_through_cells(const Stream& stream, const ReduceProblem& p, const ReduceArgs& args,
                          const IdWindow& window, const AtomicBuffers& buffers,
                          const Cells& cells) {
  Matrix table{buffers.cells, accumulator_of(p.dtype), p.along_last_dim ? 1 : buffers.pitch, {}};
  const int64_t column_stride = p.along_last_dim ? p.segments : 1;
  table.column_offsets.append(buffers.pitch, column_stride);
  clear(stream, buffers.cells, p.segments * buffers.pitch * buffers.cell_size);
  const int64_t round_rows = buffers.has_rounds ? SegmentTuning::kRowsPerRound : p.rows;
  for (int64_t row = 0; row < p.rows; row += round_rows) {
    if (row > 0) {
      launch_threads(stream, bank_counts<float>, p.segments,
                     static_cast<float*>(buffers.cells) + p.columns * column_stride,
                     table.row_stride, p.segments, buffers.earlier_counts, row == round_rows);
    }
    RowProblem round = p;
    round.rows = std::min(round_rows, p.rows - row);
    const ReduceArgs rest = from_row(args, row);
    launch_accumulate<T>(stream, round, rest.source, {rest.ids, window.table_rows, window.first},
                         table, p.ending == Ending::kAverage, cells);
  }
  if constexpr (Reducer::kAtomics == Atomics::kMax && sizeof(T) == 8) {
    launch_threads(stream, find_positions<T>, p.rows * p.columns, p, window, args, table, cells);
  }
  launch_threads(stream, finish_cells<T, Reducer, Cells>, p.segments * p.columns, p, args, table,
                 cells, Writer<T, Reducer>(p, args),
                 buffers.has_rounds ? buffers.earlier_counts : nullptr);
}

template <class T, class Reducer>
void reduce_window(const Stream& stream, const ReduceProblem& p, const ReduceArgs& args,
                   const IdWindow& window, const AtomicBuffers& buffers) {
  if constexpr (Reducer::kAtomics == Atomics::kMax) {
    const ExtremumCells<T> cells{{args.smallest}, {accumulator_of(p.dtype), false}};
    reduce_through_cells<T, Reducer>(stream, p, args, window, buffers, cells);
  } else {
    const SumCells<T> cells{args.alpha.as<Accumulator<T>>()};
    if (buffers.in_output)
      return launch_accumulate<T>(stream, p, args.source, window, args.out, false, cells);
    if constexpr (!std::is_integral_v<T>)
      reduce_through_cells<T, Reducer>(stream, p, args, window, buffers, cells);
  }
}

template <class T, class Reducer>
void reduce_atomic(const Stream& stream, const ReduceProblem& p, ReduceArgs args, void* scratch) {
  Workspace workspace(scratch);
  const AtomicBuffers buffers(workspace, p, AtomicTable(p, stream.target));
  const int64_t outputs = p.segments * p.columns, size = size_of(args.out.dtype);
  if (buffers.in_output && !p.adds()) clear(stream, args.out.data, outputs * size);
  if (finds_rows_apart(p)) {
    if (!p.has_positions) args.positions = buffers.positions;
    fill(stream, FillArgs::dense(args.positions, sizeof(int64_t), outputs, UINT64_MAX));
  }
  for (int64_t first = 0; first < p.segments; first += buffers.window) {
    ReduceProblem window = p;
    window.segments = std::min(buffers.window, p.segments - first);
    ReduceArgs part = args;
    part.out.data = static_cast<char*>(args.out.data) + first * args.out.row_stride * size;
    if (args.positions) part.positions += first * args.out.row_stride;
    reduce_window<T, Reducer>(stream, window, part, {args.ids, p.segments, first}, buffers);
  }
}

}  // namespace baracuda::gpu
