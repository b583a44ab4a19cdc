// Reductions on the GPU -> kernel variant, launch shape and workspace.
#pragma once

#include "segment/shapes.h"

namespace baracuda {

// Atomics go straight to the output where they can, and otherwise to a table of cells. A mean's
// table has one more column, which counts the rows. A table that outgrows L2 is taken a window of
// segments at a time, if that repays reading the rows again.
struct AtomicTable {
  AtomicTable(const SegmentProblem& p, const Target& target) {
    using Tuning = SegmentTuning;
    const bool mean = p.op == SegmentOp::kMean;
    cell_size = is_extremum(p.op) ? 8 : size_of(accumulator_of(p.dtype));
    // A short row of cells stays within one sector, and so costs L2 one operation.
    pitch = p.columns + mean;
    if (!p.rows_adjacent && pitch > 0)
      pitch = round_up(pitch, pitch * cell_size <= 32 ? 1 << ceil_log2(pitch) : 4);
    const bool worth_padding = p.dtype == DType::kFloat32 && pitch > p.columns &&
                               p.rows * p.columns >= Tuning::kMinElementsToPad &&
                               p.rows >= Tuning::kMinReuseToPad * p.segments;
    in_output = !mean && !is_extremum(p.op) && (!is_half(p.dtype) || p.widens) && !worth_padding;
    int windows = 1;
    cost = cost_in(windows, p, target);
    while (!p.rows_adjacent && windows < Tuning::kMaxAtomicWindows &&
           cost_in(windows + 1, p, target) < cost) {
      cost = cost_in(++windows, p, target);
    }
    window = ceil_div(p.segments, windows);
  }

  bool in_output;
  int cell_size;
  int64_t pitch, window;  // cells in a row; segments in L2 at once
  double cost;

 private:
  double cost_in(int windows, const SegmentProblem& p, const Target& target) const {
    using Costs = SegmentCosts;
    const double bytes = (in_output ? p.columns : pitch) * cell_size;
    const bool vectors = target.vector_atomics && cell_size == 4 && is_float(p.dtype) &&
                         (p.columns % 4 == 0 || !in_output);
    const double hit =
        std::max(Costs::kAtomicRow * (p.rows_adjacent ? p.columns : 1),
                 bytes * (vectors ? Costs::kVectorAtomicByte : Costs::kScalarAtomicByte));
    const double miss = std::max(Costs::kAtomicMiss, 2.8 * bytes * Costs::kStreamedByte - hit);
    const double in_l2 =
        std::min(1.0, windows * usable_l2_bytes(target) / (p.segments * bytes + 1));
    const double visits = windows * (Costs::kVisitedRow + (bytes + 8) * Costs::kStreamedByte);
    // The cells are cleared and read, and the output is written. This also keeps the cost of adding
    // a few rows in place from following the size of the table.
    const double copy = in_output ? 0 : 2 * p.segments * bytes * Costs::kStreamedByte;
    const double launches = (windows * (in_output ? 1 : 3) - 1) * Costs::kLaunch;
    const int passes = is_extremum(p.op) && size_of(p.dtype) == 8 ? 2 : 1;
    return launches + copy + passes * p.rows * (std::max(hit, visits) + (1 - in_l2) * miss);
  }
};

struct AtomicBuffers : AtomicTable {
  AtomicBuffers(Workspace& workspace, const SegmentProblem& p, const AtomicTable& table)
      : AtomicTable(table),
        has_rounds(p.op == SegmentOp::kMean && cell_size == 4 &&
                   p.rows > SegmentTuning::kRowsPerRound),
        cells(workspace.take(in_output ? 0 : window * pitch * cell_size)),
        earlier_counts(workspace.take<int64_t>(has_rounds ? window : 0)) {}

  bool has_rounds;
  void* cells;
  int64_t* earlier_counts;
};

// A block of the atomic kernel takes `chunk_rows` rows. Its cache holds `copies` copies of the
// table where that pays, and otherwise `slots` segments, first come first served.
struct AtomicShape {
  AtomicShape(const SegmentProblem& p, const Target& target, int64_t units, int unit_bytes)
      : block(block_of(p, units, SegmentTuning::kRowBlockThreads)) {
    using Tuning = SegmentTuning;
    const int64_t slot_bytes = block.lanes * unit_bytes, table_bytes = p.segments * slot_bytes;
    const auto spread = [&](int blocks_per_multiprocessor) {
      const int64_t blocks = int64_t{blocks_per_multiprocessor} * target.multiprocessors;
      chunk_rows = round_up(ceil_div(p.rows, std::max<int64_t>(blocks / block.column_blocks, 1)),
                            block.rows * Tuning::kMinAtomicRowsPerThread);
      chunks = ceil_div(p.rows, chunk_rows);
    };
    // A cache is written out in whole sectors, so short rows repay it sooner.
    const int64_t rows_to_repay = ceil_div(
        p.segments * std::min<int64_t>(slot_bytes, 32) * Tuning::kRowsPerCachedSegment, 32);
    const bool large =
        table_bytes > Tuning::kSmallCacheBytes &&
        table_bytes <= std::min<int64_t>(Tuning::kLargeCacheBytes, target.shared_bytes) &&
        p.rows >= rows_to_repay &&
        p.rows * block.column_blocks >= rows_to_repay * target.multiprocessors;
    if (large) {
      block = block_of(p, units, Tuning::kLargeCacheThreads);
      spread(block.column_blocks > 1 ? 4 : 1);
      copies = 1;
    } else {
      spread(table_bytes <= Tuning::kSmallCacheBytes ? 4 : Tuning::kAtomicBlocksPerMultiprocessor);
      copies = std::min<int64_t>({Tuning::kSmallCacheBytes / table_bytes, Tuning::kMaxCacheCopies,
                                  chunk_rows / rows_to_repay});
    }
    slots = copies > 0 ? copies * p.segments
                       : std::min(Tuning::kSmallCacheBytes / (slot_bytes + 4),
                                  chunk_rows / Tuning::kRowsPerHotSlot);
    shared_bytes = slots * (slot_bytes + (copies > 0 ? 0 : 4));
  }

  static RowBlock block_of(const SegmentProblem& p, int64_t units, int threads) {
    if (p.rows_adjacent) return {units, 1, 1, threads};
    return {units, SegmentTuning::kRowBlockThreads, SegmentTuning::kAtomicSlabUnits, threads};
  }

  RowBlock block;
  int64_t chunks, chunk_rows, shared_bytes;
  int slots, copies;
};

// What the tiles of one level hand to the next: two slots for each border between tiles.
struct CarryBuffer {
  CarryBuffer(Workspace& workspace, const SegmentProblem& p, int64_t tiles) {
    const int64_t slots = 2 * std::max<int64_t>(tiles - 1, 0);
    const bool wide = needs_wide_grouping(p.rows, p.segments);
    const int value_size = size_of(accumulator_of(p.dtype));
    const int state_size = is_extremum(p.op) && wide                          ? 16
                           : is_extremum(p.op) || p.op == SegmentOp::kSoftmax ? 2 * value_size
                                                                              : value_size;
    ids = workspace.take(slots * (wide ? 8 : 4));
    counts = workspace.take(slots * (wide ? 8 : 4));
    states = workspace.take(slots * p.columns * state_size);
  }

  void* ids;
  void* counts;
  void* states;
};

// Alignment plays no part here, so a view sums in the same order as its copy.
inline int tile_rows_for(const SegmentProblem& p, const Target& target) {
  const int64_t lanes = row_bytes(p) % 16 == 0 ? row_bytes(p) / 16 : p.columns;
  using Tuning = SegmentTuning;
  const int64_t resident = int64_t{target.multiprocessors} * Tuning::kResidentTileThreads;
  const int64_t waves =
      std::max<int64_t>(ceil_div(p.rows * lanes, resident * Tuning::kMaxTileRows), 1);
  const int64_t tiles = std::max<int64_t>(waves * resident / std::max<int64_t>(lanes, 1), 1);
  const int64_t batches = ceil_div(ceil_div(p.rows, tiles), Tuning::kBatchRows);
  return std::max<int64_t>(batches * Tuning::kBatchRows, Tuning::kMinTileRows);
}

inline bool seeks_empties(const SegmentProblem& p) {
  return !p.rows_adjacent && p.segments <= 2 * p.rows &&
         row_bytes(p) >= SegmentTuning::kMinRowBytesToSeekEmpties &&
         p.segments * row_bytes(p) >= SegmentTuning::kMinTableBytesToSeekEmpties;
}

// Short rows are read a sector or two at a time, which DRAM does slowly. A sum whose output can
// take it in parts therefore goes in rounds whose rows fit in L2.
inline SegmentProblem first_round(const SegmentProblem& p, const Target& target) {
  const bool adds =
      (p.op == SegmentOp::kAdd || p.op == SegmentOp::kSum) && (!is_half(p.dtype) || p.widens);
  const int64_t rounds = p.rows * row_bytes(p) / usable_l2_bytes(target);
  SegmentProblem round = p;
  if (adds && !p.has_grouping && !p.along_last_dim &&
      row_bytes(p) <= SegmentTuning::kMaxRowBytesInRounds && rounds >= SegmentTuning::kMinRounds &&
      p.rows / rounds >= 2 * p.segments) {
    round.rows = ceil_div(p.rows, rounds);
  }
  return round;
}

struct GroupedBuffers {
  GroupedBuffers(Workspace& workspace, const SegmentProblem& p, const Target& target)
      : tile_rows(tile_rows_for(p, target)),
        groups(workspace, p, target),
        carries{{workspace, p, ceil_div(p.rows, tile_rows)},
                {workspace, p,
                 ceil_div(2 * ceil_div(p.rows, tile_rows), SegmentTuning::kCarryTileRows)}},
        softmax_scales(
            workspace.take(p.op == SegmentOp::kSoftmax
                               ? p.segments * p.columns * 2 * size_of(accumulator_of(p.dtype))
                               : 0)) {}

  int tile_rows;
  GroupingBuffers groups;
  CarryBuffer carries[2];  // levels alternate between them
  void* softmax_scales;
};

inline bool atomics_can_solve(const SegmentProblem& p) {
  if (needs_wide_positions(p.segments)) return false;
  // A cell has 32 bits for the row.
  if (is_extremum(p.op)) return !needs_wide_positions(p.rows);
  return p.op == SegmentOp::kAdd || p.op == SegmentOp::kSum || p.op == SegmentOp::kMean;
}

inline double grouped_cost(const SegmentProblem& p, const Target& target) {
  using Costs = SegmentCosts;
  const double row = row_bytes(p) * Costs::kStreamedByte;
  const double id =
      p.has_grouping
          ? 0
          : Costs::kCountedId +
                Costs::kScatteredId * grouping_problem(p.rows, p.segments, false, target).passes();
  // Where rows are adjacent, each column of a row is a random access of its own.
  const double read =
      p.rows_adjacent ? p.columns * Costs::kRandomRow : std::max(row, Costs::kRandomRow);
  const double write = std::max(2 * row, Costs::kAtomicRow);
  return Costs::kGroupingSetUp + p.rows * (id + read) + std::min(p.rows, p.segments) * write;
}

inline Candidates plan_reduction(const SegmentProblem& p, const Target& target) {
  const Plan grouped{Variant::kGrouped, bytes_for<GroupedBuffers>(first_round(p, target), target)};
  if (!atomics_can_solve(p)) return grouped;
  const AtomicTable table(p, target);
  // Integer sums and extrema do not depend on the order of the atomics.
  const Plan atomic{Variant::kAtomic, bytes_for<AtomicBuffers>(p, table),
                    !is_float(p.dtype) || is_extremum(p.op)};
  return table.cost < grouped_cost(p, target) ? Candidates{atomic, grouped}
                                              : Candidates{grouped, atomic};
}

}  // namespace baracuda
