// The tiled reduction. The grouped rows are cut into equal tiles, whatever the segments, so skew
// costs nothing; the order of every sum is fixed, so every run gives the same bits.
//
// A thread owns a few columns of one tile and walks down it. A run of one id that lies inside the
// tile is finished at once. Each border between two tiles has a carry slot on either side, for a
// run that crosses it. The slots are the next level's rows, until one tile is left.
#pragma once

#include "segment/cuda/stages.cuh"

namespace baracuda::gpu {

template <class Position>
struct Level {
  const Position* ids;  // equal ones are neighbours
  // The row behind each id at the first level, and the count of rows behind it at later ones.
  const Position* details;
  int64_t length, segments, columns;
  int tile_rows;
  Matrix source;  // the data, or the previous level's states
  CarryBuffer carry;
};

template <class Position>
constexpr Position kNone = ~Position{0};

template <int kBatch, class Position>
__device__ __forceinline__ Vector<Position, kBatch> load_batch(const Position* first, int count) {
  if (count >= kBatch && reinterpret_cast<uintptr_t>(first) % 16 == 0)
    return vector_at<kBatch>(first);
  return Vector<Position, kBatch>::of(
      [&](int j) { return j < count ? first[j] : kNone<Position>; });
}

template <class Access, bool kFirst>
constexpr int kTileBlocks = Access::kWidth > 1 || !kFirst ? 2 : 3;  // on a multiprocessor

// T is the data's type, or the reducer's State at the later levels. kAdds makes a kernel for
// Ending::kAdd alone, in which a run loads the old values as it starts, to have them at its end.
template <class TableWriter, class T, class Access, class Position, bool kFirst, bool kAdds = false>
__global__ __launch_bounds__(kBlockThreads, (kTileBlocks<Access, kFirst>)) void reduce_tiles(
    const __grid_constant__ Level<Position> level, const __grid_constant__ TableWriter writer) {
  await_earlier_kernels();
  using State = typename decltype(writer.reducer)::State;
  constexpr int kWidth = Access::kWidth;
  constexpr bool kIsSum = TableWriter::Reducer::kAtomics == Atomics::kAdd;
  using States = Vector<State, kWidth>;
  // 64-bit positions are rare, and a short batch keeps their kernels small.
  constexpr int kBatch = sizeof(Position) == 4 ? SegmentTuning::kBatchRows : 2;

  const int64_t lanes = ceil_div(level.columns, kWidth), tile = global_thread() / lanes;
  const int64_t lane = global_thread() - tile * lanes, begin = tile * level.tile_rows;
  const int64_t column = Access::first_column(lane);
  const Access access = Access::of(lane, level.columns);
  if (begin >= level.length) return;
  const int length = min(level.length - begin, int64_t{level.tile_rows});
  const auto segments = static_cast<Position>(level.segments);
  const Position* const ids = level.ids + begin;
  const Position* const details = level.details + begin;
  const Position before = begin > 0 ? ids[-1] : kNone<Position>;
  const Position after = begin + length < level.length ? ids[length] : kNone<Position>;
  const auto slot_at = [&](int end) { return 2 * tile - 1 + end; };
  const auto label = [&](int end, Position own, Position other) {
    static_cast<Position*>(level.carry.ids)[slot_at(end)] = own == other ? own : kNone<Position>;
    static_cast<Position*>(level.carry.counts)[slot_at(end)] = 0;
  };
  if (column == 0 && begin > 0) label(0, ids[0], before);
  if (column == 0 && begin + length < level.length) label(1, ids[length - 1], after);

  const T* const source = level.source.template column<const T>(column);
  const int64_t out = writer.table.column_offsets(column), out_stride = writer.table.row_stride;
  Position current = kNone<Position>, count = 0;
  States states{};
  const auto carry = [&](int end, const States& partial, Position rows) {
    const int64_t at = slot_at(end);
    access.store(static_cast<State*>(level.carry.states) + at * level.columns + column,
                 [&](int i) { return partial[i]; });
    if (column == 0) static_cast<Position*>(level.carry.counts)[at] = rows;
  };
  const auto in_output = [&] {
    return static_cast<T*>(writer.table.data) + out + current * out_stride;
  };
  typename Access::template Values<T> old{};
  const auto end_run = [&] {
    if (current >= segments) return;
    if (current == before) return carry(0, states, count);
    if constexpr (kAdds) {
      access.store(in_output(), [&](int i) { return add(static_cast<State>(old[i]), states[i]); });
    } else {
      const auto finish = [&](const auto& write) {
        write(out + current * out_stride, [&](int i) { return states[i]; }, count);
      };
      writer.with_write(finish, access);
    }
  };

  // The list that the data's loads depend on is read a batch ahead.
  const Position* const ahead = kFirst ? details : ids;
  auto next = load_batch<kBatch>(ahead, length);
#pragma unroll 1
  for (int base = 0; base < length; base += kBatch) {
    const auto other = load_batch<kBatch>((kFirst ? ids : details) + base, length - base);
    const auto id = kFirst ? other : next, detail = kFirst ? next : other;
    typename Access::template Values<T> values[kBatch] = {};
    const auto for_each_row = [&](const auto& load) {
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (kFirst ? detail[j] < static_cast<Position>(level.length) : id[j] < segments) {
          const int64_t row = kFirst ? detail[j] : begin + base + j;
          load(j, source + row * level.source.row_stride);
        }
      }
    };
    constexpr bool kMayRepeat = kFirst && kIsSum && Access::kIsVector;
    if (!kMayRepeat || level.source.column_offsets.strides[0] != 0) {
      for_each_row([&](int j, const T* first) { values[j] = access.load(first); });
    } else if constexpr (kMayRepeat) {
      T repeated[kBatch] = {};
      for_each_row([&](int j, const T* first) { repeated[j] = *first; });
#pragma unroll
      for (int j = 0; j < kBatch; ++j)
        values[j] = Vector<T, kWidth>::of([&](int) { return repeated[j]; });
    }
    if (base + kBatch < length)
      next = load_batch<kBatch>(ahead + base + kBatch, length - base - kBatch);
    if constexpr (kIsSum) {
      writer.with_sums([&](const auto* sums) {
#pragma unroll
        for (int j = 0; j < kBatch; ++j) {
          if (id[j] != (j ? id[j - 1] : current) && id[j] < segments)
            access.prepare_add(sums + out + id[j] * out_stride);
        }
      });
    }
    const auto row_at = [&](int j) {
      return States::of([&](int i) {
        if constexpr (kFirst) {
          return writer.reducer.lift(static_cast<Accumulator<T>>(values[j][i]), detail[j]);
        } else {
          return values[j][i];
        }
      });
    };
    const auto combined = [&](const States& a, const States& b) {
      return States::of([&](int i) { return writer.reducer.combine(a[i], b[i]); });
    };
    if constexpr (kFirst && kIsSum) {
      // A batch inside one run is summed by itself, so that a long sum is rounded less often.
      if (id[kBatch - 1] == current && current < segments) {
        States batch = row_at(0);
#pragma unroll
        for (int j = 1; j < kBatch; ++j) batch = combined(batch, row_at(j));
        states = combined(states, batch);
        count += kBatch;
        continue;
      }
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const States row = row_at(j);
      if (id[j] == current) {
        states = combined(states, row);
      } else {
        end_run();
        current = id[j];
        if (kAdds && current < segments) old = access.load(in_output());
        states = row;
        count = 0;
      }
      count += kFirst ? 1 : detail[j];
    }
  }

  if (current != after || current >= segments) return end_run();
  if (current == before) {
    // The run fills the tile. Its second slot keeps it unbroken at the next level.
    carry(0, states, count);
    count = 0;
    states = States::of([&](int) { return writer.reducer.neutral(); });
  }
  carry(1, states, count);
}

// Runs every level. `Access` suits both the source and the output.
template <class T, class Access, class Position, bool kAdds, class Reducer>
void reduce_levels(const Stream& stream, const ReduceProblem& p, const ReduceArgs& args,
                   const GroupedBuffers& buffers, const Writer<T, Reducer>& writer) {
  using TableWriter = Writer<T, Reducer>;
  using State = typename decltype(writer.reducer)::State;
  constexpr int kCarryWidth = Access::kIsVector ? kVectorWidth<State> : 1;
  Level<Position> level{static_cast<const Position*>(args.grouping.ids.data),
                        static_cast<const Position*>(args.grouping.rows.data),
                        p.rows,
                        p.segments,
                        p.columns,
                        buffers.tile_rows,
                        args.source,
                        buffers.carries[0]};
  int64_t tiles = ceil_div(level.length, level.tile_rows);
  launch_threads(stream, reduce_tiles<TableWriter, T, Access, Position, true, kAdds>,
                 tiles * ceil_div(p.columns, Access::kWidth), level, writer);
  for (int depth = 1; tiles > 1; ++depth) {
    level.ids = static_cast<const Position*>(level.carry.ids);
    level.details = static_cast<const Position*>(level.carry.counts);
    level.length = 2 * (tiles - 1);
    level.tile_rows = SegmentTuning::kCarryTileRows;
    level.source = Matrix::packed(level.carry.states, p.dtype, p.columns, p.columns);
    level.carry = buffers.carries[depth % 2];
    tiles = ceil_div(level.length, level.tile_rows);
    launch_threads(stream, reduce_tiles<TableWriter, State, Lanes<kCarryWidth>, Position, false>,
                   tiles * (p.columns / kCarryWidth), level, writer);
  }
}

}  // namespace baracuda::gpu
