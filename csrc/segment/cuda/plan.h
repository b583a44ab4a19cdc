// Reductions on the GPU -> kernel variant, launch shape and workspace.
#pragma once

#include <optional>

#include "primitives/row_tuning.h"
#include "segment/cuda/exact_plan.h"
#include "segment/kernels.h"
#include "segment/tuning.h"

namespace baracuda::gpu {

// A 64-bit key fills an extremum's cell, so its row takes a second pass.
inline bool finds_rows_apart(const ReduceProblem& p) {
  return !p.is_sum() && size_of(p.dtype) == sizeof(uint64_t);
}

// Atomics go straight to the output where they can, and otherwise to a table of cells. A mean's
// table has one more column, which counts the rows. A table that outgrows L2 is taken a window of
// segments at a time, if that repays reading the rows again.
struct AtomicTable {
  static constexpr int kVectorCells = kVectorBytes / sizeof(float);

  AtomicTable(const ReduceProblem& p, const Target& target) {
    using Tuning = SegmentTuning;
    const bool mean = p.ending == Ending::kAverage;
    cell_size = p.is_sum() ? p.reducer.state_size : sizeof(uint64_t);
    // A short row of cells stays within one sector, and so costs L2 one operation.
    pitch = p.columns + mean;
    if (!p.along_last_dim && pitch > 0)
      pitch =
          round_up(pitch, pitch * cell_size <= kSectorBytes ? 1 << ceil_log2(pitch) : kVectorCells);
    const bool worth_padding = p.dtype == DType::kFloat32 && pitch > p.columns &&
                               p.rows * p.columns >= Tuning::kMinElementsToPad &&
                               p.rows >= Tuning::kMinReuseToPad * p.segments;
    in_output = p.can_sum_in_output() && !worth_padding;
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
  double cost_in(int windows, const ReduceProblem& p, const Target& target) const {
    using Costs = SegmentCosts;
    const double bytes = (in_output ? p.columns : pitch) * cell_size;
    const bool vectors = target.vector_atomics && cell_size == sizeof(float) && is_float(p.dtype) &&
                         (p.columns % kVectorCells == 0 || !in_output);
    const double hit =
        std::max(Costs::kAtomicRow * (p.rows_adjacent ? p.columns : 1),
                 bytes * (vectors ? Costs::kVectorAtomicByte : Costs::kScalarAtomicByte));
    const double miss = std::max(Costs::kAtomicMiss, bytes * Costs::kMissedByte - hit);
    const double in_l2 =
        std::min(1.0, windows * usable_l2_bytes(target) / (p.segments * bytes + 1));
    const double visits =
        windows * (Costs::kVisitedRow + (bytes + sizeof(int64_t)) * Costs::kStreamedByte);
    // The cells are cleared and read, and the output is written. This also keeps the cost of adding
    // a few rows in place from following the size of the table.
    const double copy = in_output ? 0 : 2 * p.segments * bytes * Costs::kStreamedByte;
    const int kernels = in_output ? 1 : 3;  // to clear, to accumulate and to finish
    const double launches = (windows * kernels - 1) * Costs::kLaunch;
    const int passes = finds_rows_apart(p) ? 2 : 1;
    return launches + copy + passes * p.rows * (std::max(hit, visits) + (1 - in_l2) * miss);
  }
};

struct AtomicBuffers : AtomicTable {
  AtomicBuffers(Workspace& workspace, const ReduceProblem& p, const AtomicTable& table)
      : AtomicTable(table),
        has_rounds(p.ending == Ending::kAverage && cell_size == sizeof(float) &&
                   p.rows > SegmentTuning::kRowsPerRound),
        cells(workspace.take(in_output ? 0 : window * pitch * cell_size)),
        earlier_counts(workspace.take<int64_t>(has_rounds ? window : 0)),
        positions(workspace.take<int64_t>(
            finds_rows_apart(p) && !p.has_positions ? p.segments * p.columns : 0)) {}

  bool has_rounds;
  void* cells;
  int64_t* earlier_counts;
  int64_t* positions;  // for a second pass, where the caller has no use for them
};

// What the tiles of one level hand to the next: two slots for each border between tiles.
struct CarryBuffer {
  CarryBuffer(Workspace& workspace, const ReduceProblem& p, int64_t tiles) {
    const int64_t slots = 2 * std::max<int64_t>(tiles - 1, 0);
    const bool wide = needs_wide_grouping(p.rows, p.segments);
    ids = workspace.take(slots * index_size(wide));
    counts = workspace.take(slots * index_size(wide));
    states = workspace.take(slots * p.columns * p.reducer.state_size);
  }

  void* ids;
  void* counts;
  void* states;
};

inline bool spreads_columns(const ReduceProblem& p) {
  return p.columns >= SegmentTuning::kMinColumnsToSpread && p.columns <= INT32_MAX;
}

// Alignment plays no part here, so a view sums in the same order as its copy.
inline int tile_rows_for(const ReduceProblem& p, const Target& target) {
  const int64_t lanes = row_bytes(p) % kVectorBytes == 0 ? row_bytes(p) / kVectorBytes
                        : spreads_columns(p)
                            ? ceil_div(p.columns, kVectorBytes / size_of(accumulator_of(p.dtype)))
                            : p.columns;
  using Tuning = SegmentTuning;
  const int64_t resident = int64_t{target.multiprocessors} * Tuning::kResidentTileThreads;
  const int64_t waves =
      std::max<int64_t>(ceil_div(p.rows * lanes, resident * Tuning::kMaxTileRows), 1);
  const int64_t tiles = std::max<int64_t>(waves * resident / std::max<int64_t>(lanes, 1), 1);
  const int64_t batches = ceil_div(ceil_div(p.rows, tiles), Tuning::kBatchRows);
  return std::max<int64_t>(batches * Tuning::kBatchRows, Tuning::kMinTileRows);
}

inline bool seeks_empties(const ReduceProblem& p) {
  return !p.rows_adjacent &&
         p.segments <= SegmentTuning::kMaxSegmentsPerRowToSeekEmpties * p.rows &&
         row_bytes(p) >= SegmentTuning::kMinRowBytesToSeekEmpties &&
         p.segments * row_bytes(p) >= SegmentTuning::kMinTableBytesToSeekEmpties;
}

// Short rows are read a sector or two at a time, which DRAM does slowly. A sum whose output can
// take it in parts therefore goes in rounds whose rows fit in L2.
inline ReduceProblem first_round(const ReduceProblem& p, const Target& target) {
  const int64_t rounds = p.rows * row_bytes(p) / usable_l2_bytes(target);
  ReduceProblem round = p;
  if (p.can_sum_in_output() && !p.has_grouping && !p.along_last_dim &&
      row_bytes(p) <= SegmentTuning::kMaxRowBytesInRounds && rounds >= SegmentTuning::kMinRounds &&
      p.rows / rounds >= SegmentTuning::kMinRoundRowsPerSegment * p.segments) {
    round.rows = ceil_div(p.rows, rounds);
  }
  return round;
}

struct GroupedBuffers {
  GroupedBuffers(Workspace& workspace, const ReduceProblem& p, const Target& target)
      : tile_rows(tile_rows_for(p, target)),
        groups(workspace, p, target),
        carries{{workspace, p, ceil_div(p.rows, tile_rows)},
                {workspace, p,
                 ceil_div(2 * ceil_div(p.rows, tile_rows), SegmentTuning::kCarryTileRows)}},
        scales(workspace.take(p.segments * p.columns * p.reducer.scale_size)) {}

  int tile_rows;
  GroupingBuffers groups;
  CarryBuffer carries[2];  // levels alternate between them
  void* scales;
};

inline bool atomics_can_solve(const ReduceProblem& p) {
  if (needs_wide_positions(p.segments)) return false;
  // An extremum's cell has 32 bits for the row.
  return p.is_sum() || (p.reducer.atomics == Atomics::kMax && !needs_wide_positions(p.rows));
}

inline double grouped_cost(const ReduceProblem& p, bool rows_adjacent) {
  using Costs = SegmentCosts;
  const double row = row_bytes(p) * Costs::kStreamedByte;
  const double id =
      p.has_grouping ? 0 : Costs::kCountedId + Costs::kScatteredId * group_passes(p.segments);
  // Where rows are adjacent, each column of a row is a random access of its own.
  const double read =
      rows_adjacent ? p.columns * Costs::kRandomRow : std::max(row, Costs::kRandomRow);
  const double write = std::max(2 * row, Costs::kAtomicRow);
  const double set_up = Costs::kTileSetUp + (p.has_grouping ? 0 : Costs::kGroupingSetUp);
  return set_up + p.rows * (id + read) + std::min(p.rows, p.segments) * write;
}

inline Candidates plan_reduction(const ReduceProblem& p, const Target& target) {
  Plan first{Variant::kGrouped, bytes_for<GroupedBuffers>(first_round(p, target), target)};
  double least_cost = grouped_cost(p, p.rows_adjacent);
  std::optional<Plan> second;
  if (const ExactTable exact(p); exact.fits) {
    second = Plan{Variant::kExact, bytes_for<ExactBuffers>(p)};
    // Strides play no part in this choice, so a view gives the same bits as its copy.
    if (exact.cost < grouped_cost(p, p.along_last_dim)) {
      std::swap(first, *second);
      least_cost = exact.cost;
    }
  }
  Candidates plans(first);
  if (atomics_can_solve(p)) {
    const AtomicTable table(p, target);
    // Integer sums and extrema do not depend on the order of the atomics.
    const Plan atomic{Variant::kAtomic, bytes_for<AtomicBuffers>(p, table),
                      !is_float(p.dtype) || !p.is_sum()};
    plans = table.cost < least_cost ? Candidates{atomic, first} : Candidates{first, atomic};
  }
  if (second) plans.add(*second);
  return plans;
}

}  // namespace baracuda::gpu
