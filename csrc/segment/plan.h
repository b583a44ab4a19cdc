// Segment problems -> kernel variant, launch shape and workspace.
#pragma once

#include "segment/kernels.h"
#include "sort/radix_plan.h"

namespace baracuda {

struct SegmentTuning {
  // A row that straddles sectors, or ends inside a vector, is added to a padded copy of the table
  // once this much work repays the copy's two launches and its traffic.
  static constexpr int64_t kMinElementsToPad = 1 << 22;
  static constexpr int kMinReuseToPad = 8;
  // A float32 cell counts exactly up to here, so a mean takes its rows in rounds of this many.
  static constexpr int64_t kRowsPerRound = 1 << 24;

  // The atomic kernel. A small cache catches the hot segments; a large one must hold the table.
  static constexpr int kSmallCacheBytes = 12 << 10;
  static constexpr int kLargeCacheBytes = 192 << 10;
  static constexpr int kLargeCacheThreads = 1024;
  static constexpr int kRowsPerCachedSegment = 4;  // in a block, for a copy of the table to pay
  static constexpr int kRowsPerHotSlot = 4;
  static constexpr int kMinRepeatsToCache = 4;  // among one id for each thread
  static constexpr int kMaxCacheCopies = 32;
  static constexpr int kAtomicBlocksPerMultiprocessor = 64;
  // L2 sets the pace, and more loads in flight only delay the first atomics.
  static constexpr int kAtomicBatchRows = 2;
  static constexpr int kMinAtomicRowsPerThread = 4;

  // The atomic and gather kernels' blocks.
  static constexpr int kRowBlockThreads = 256;
  static constexpr int kSplitRowLanes = 128;  // for rows wider than a block
  static constexpr int kMinGatherBlocksPerMultiprocessor = 32;
  static constexpr int kMaxGatherRounds = 4;
  // Where rows are adjacent, a block takes one column, unless columns are as short as this.
  static constexpr int kMaxShortColumn = 2048;
  static constexpr int kMinShortColumnThreads = 4096;  // for each multiprocessor
  static constexpr int kMaxShortColumnRounds = 8;

  // Grouping.
  static constexpr int64_t kMaxRankedIds = 4096;  // compared all against all, in one launch
  static constexpr int kRadixDigitBits = 9;

  // The tiled reduction. Tiles are sized so that their threads fill the card a whole number of
  // times.
  static constexpr int kBatchRows = 8;  // loads in flight
  static constexpr int kMinTileRows = 16;
  static constexpr int kMaxTileRows = 256;
  static constexpr int kMaxRowBytesInRounds = 16;
  static constexpr int kMinRounds = 3;
  static constexpr int kCarryTileRows = 32;
  static constexpr int kResidentTileThreads = 512;
  // Narrower or smaller tables are cleared whole, which is cheaper than finding their empty
  // segments.
  static constexpr int kMinRowBytesToSeekEmpties = 128;
  static constexpr int kMinTableBytesToSeekEmpties = 16 << 20;

  // Gathering in grouped order reads a table that outgrows L2 once, and scatters whole rows.
  static constexpr int kMinGroupedGatherRowBytes = 128;
  static constexpr int kMinGroupedGatherReuse = 4;
  // With this many rows a segment, the table is divided once and not at each row. Wide rows share
  // a count among many columns, and need four times as many.
  static constexpr int kMinReuseToDivideFirst = 4;
};

// What the two reductions cost on an H100, in picoseconds. Only their ratios matter.
struct SegmentCosts {
  static constexpr double kLaunch = 2e6;
  static constexpr double kStreamedByte = 0.42;
  static constexpr double kRandomRow = 38;  // from DRAM, however short

  static constexpr double kAtomicRow = 13;  // in L2, however short
  static constexpr double kVectorAtomicByte = 0.58;
  static constexpr double kScalarAtomicByte = 0.85;

  static constexpr double kGroupingSetUp = 35e6;
  static constexpr double kCountedId = 10;
  static constexpr double kScatteredId = 8;  // for each pass
};

inline bool needs_wide_grouping(int64_t rows, int64_t segments) {
  return needs_wide_positions(std::max(rows, segments));
}

inline RadixProblem grouping_problem(int64_t rows, int64_t segments, bool wide) {
  const int size = wide ? 8 : 4;
  return {1, rows, size, size, ceil_log2(segments + 1), SegmentTuning::kRadixDigitBits};
}

inline size_t grouping_bytes(int64_t rows, int64_t segments, bool wide, const Target& target) {
  if (rows == 0) return 0;
  if (!target.cuda) return cpu::group_workspace(rows, segments);
  if (rows <= SegmentTuning::kMaxRankedIds) return 0;
  return bytes_for<RadixBuffers>(grouping_problem(rows, segments, wide));
}

// Room to group the ids, unless the caller has done so.
struct GroupingBuffers {
  GroupingBuffers(Workspace& workspace, const SegmentProblem& p, const Target& target,
                  bool wanted = true) {
    const int64_t rows = wanted && !p.has_grouping ? p.rows : 0;
    const bool wide = needs_wide_grouping(p.rows, p.segments);
    grouping.ids = {workspace.take(rows * (wide ? 8 : 4)), wide};
    grouping.rows = {workspace.take(rows * (wide ? 8 : 4)), wide};
    scratch = workspace.take(grouping_bytes(rows, p.segments, wide, target));
  }

  MutableGrouping grouping;
  void* scratch;
};

// How a block lies over rows of `units` vectors: `rows` rows of `lanes` threads. A thread keeps its
// column, and threads that are neighbours touch memory that is.
struct RowBlock {
  RowBlock(const SegmentProblem& p, int64_t units, int wanted_threads) {
    using Tuning = SegmentTuning;
    if (p.rows_adjacent) {
      lanes = 1;
    } else if (units > Tuning::kRowBlockThreads) {
      lanes = round_up(ceil_div(units, ceil_div(units, Tuning::kSplitRowLanes)), 32);
    } else {
      lanes = units;
    }
    column_blocks = ceil_div(units, lanes);
    rows = std::min<int>(ceil_div(wanted_threads, lanes), 1024 / lanes);
    if (rows > 16) rows -= rows % 8;  // so that each step down starts on a sector
  }

  int threads() const { return round_up(rows * lanes, 32); }

  int64_t column_blocks;
  int lanes, rows;
  // Blocks go down the rows first, so that only some columns of a wide table need be in L2 at once.
  bool across_first = false;
};

inline bool has_short_columns(const SegmentProblem& p) {
  return p.rows_adjacent && p.rows <= SegmentTuning::kMaxShortColumn;
}

// Among short columns a thread keeps one row, and so one id, and takes every `step`th column.
// Threads that are neighbours touch memory that is, from one column into the next.
struct ShortColumns {
  static constexpr int kBatch = 8;  // loads in flight

  ShortColumns(int rows, int64_t columns, const Target& target) : rows(rows), columns(columns) {
    using Tuning = SegmentTuning;
    const int64_t rounds =
        rows * columns / kBatch / (Tuning::kMinShortColumnThreads * target.multiprocessors);
    step =
        ceil_div(columns, kBatch * std::clamp<int64_t>(rounds, 1, Tuning::kMaxShortColumnRounds));
  }

  int64_t threads() const { return rows * step; }

  int rows;
  int64_t columns, step;
};

// Atomics go straight to the output where they can, and otherwise to a table of cells. A mean's
// table has one more column, which counts the rows.
struct AtomicBuffers {
  AtomicBuffers(Workspace& workspace, const SegmentProblem& p) {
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
    cells = workspace.take(in_output ? 0 : p.segments * pitch * cell_size);
    has_rounds = mean && cell_size == 4 && p.rows > Tuning::kRowsPerRound;
    earlier_counts = workspace.take<int64_t>(has_rounds ? p.segments : 0);
  }

  bool in_output, has_rounds;
  int cell_size;
  int64_t pitch;
  void* cells;
  int64_t* earlier_counts;
};

// A block of the atomic kernel takes `chunk_rows` rows. Its cache holds `copies` copies of the
// table where that pays, and otherwise `slots` segments, first come first served.
struct AtomicShape {
  AtomicShape(const SegmentProblem& p, const Target& target, int64_t units, int unit_bytes)
      : block(p, units, SegmentTuning::kRowBlockThreads) {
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
      block = RowBlock(p, units, Tuning::kLargeCacheThreads);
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
  const int64_t lanes = ceil_div(p.columns * size_of(p.dtype), 16);
  using Tuning = SegmentTuning;
  const int64_t resident = int64_t{target.multiprocessors} * Tuning::kResidentTileThreads;
  const int64_t waves =
      std::max<int64_t>(ceil_div(p.rows * lanes, resident * Tuning::kMaxTileRows), 1);
  const int64_t tiles = std::max<int64_t>(waves * resident / std::max<int64_t>(lanes, 1), 1);
  const int64_t batches = ceil_div(ceil_div(p.rows, tiles), Tuning::kBatchRows);
  return std::max<int64_t>(batches * Tuning::kBatchRows, Tuning::kMinTileRows);
}

inline bool seeks_empties(const SegmentProblem& p) {
  return !p.rows_adjacent && p.segments <= p.rows &&
         p.columns * size_of(p.dtype) >= SegmentTuning::kMinRowBytesToSeekEmpties &&
         p.segments * p.columns * size_of(p.dtype) >= SegmentTuning::kMinTableBytesToSeekEmpties;
}

// Short rows are read a sector or two at a time, which DRAM does slowly. A sum whose output can
// take it in parts therefore goes in rounds whose rows fit in L2.
inline SegmentProblem first_round(const SegmentProblem& p, const Target& target) {
  const int64_t row_bytes = p.columns * size_of(p.dtype);
  const bool adds =
      (p.op == SegmentOp::kAdd || p.op == SegmentOp::kSum) && (!is_half(p.dtype) || p.widens);
  const int64_t rounds = p.rows * row_bytes / (target.l2_bytes / 2);
  SegmentProblem round = p;
  if (adds && !p.has_grouping && !p.along_last_dim &&
      row_bytes <= SegmentTuning::kMaxRowBytesInRounds && rounds >= SegmentTuning::kMinRounds &&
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

// Where rows straddle sectors, two blocks write each such sector, and should do so close together.
inline RowBlock gather_block(const SegmentProblem& p, const Target& target, int64_t units) {
  RowBlock block(p, units, SegmentTuning::kRowBlockThreads);
  const int64_t row_bytes = p.columns * size_of(p.dtype);
  block.across_first =
      !p.rows_adjacent && row_bytes % 32 != 0 && p.segments * row_bytes <= target.l2_bytes * 3 / 4;
  return block;
}

// Several batches a thread repay its set-up, where there are blocks to spare.
inline int gather_chunk_rows(const SegmentProblem& p, const Target& target, const RowBlock& block,
                             int batch) {
  const int64_t blocks = p.rows / (block.rows * batch) * block.column_blocks;
  const int64_t rounds =
      blocks / (SegmentTuning::kMinGatherBlocksPerMultiprocessor * target.multiprocessors);
  return std::clamp<int64_t>(rounds, 1, SegmentTuning::kMaxGatherRounds) * block.rows * batch;
}

struct GatherBuffers {
  GatherBuffers(Workspace& workspace, const SegmentProblem& p, const Target& target,
                Variant variant)
      : groups(workspace, p, target, variant == Variant::kGrouped) {
    const bool mean = p.op == SegmentOp::kMeanBackward;
    const int64_t row_bytes = p.columns * size_of(p.dtype);
    const bool wide_vectors =
        row_bytes >= SegmentTuning::kMinGroupedGatherRowBytes && row_bytes % 16 == 0;
    divide_first = mean && p.rows >= SegmentTuning::kMinReuseToDivideFirst *
                                         (wide_vectors ? 4 : 1) * p.segments;
    const bool wide = needs_wide_grouping(p.rows, p.segments);
    counts = {workspace.take(mean ? p.segments * (wide ? 8 : 4) : 0), wide};
    divided = workspace.take(divide_first ? p.segments * p.columns * size_of(p.dtype) : 0);
  }

  GroupingBuffers groups;
  bool divide_first;
  MutableIndices counts;
  void* divided;
};

inline bool atomics_can_solve(const SegmentProblem& p) {
  if (needs_wide_positions(p.segments)) return false;
  // A value and its row share one 64-bit cell.
  if (is_extremum(p.op)) return size_of(p.dtype) <= 4 && !needs_wide_positions(p.rows);
  return p.op == SegmentOp::kAdd || p.op == SegmentOp::kSum || p.op == SegmentOp::kMean;
}

inline double atomic_cost(const SegmentProblem& p, const Target& target) {
  using Costs = SegmentCosts;
  Workspace counter;
  const AtomicBuffers table(counter, p);
  const double row_bytes = (table.in_output ? p.columns : table.pitch) * table.cell_size;
  const bool vectors = target.vector_atomics && table.cell_size == 4 && is_float(p.dtype) &&
                       (p.columns % 4 == 0 || !table.in_output);
  const double hit =
      std::max(Costs::kAtomicRow * (p.rows_adjacent ? p.columns : 1),
               row_bytes * (vectors ? Costs::kVectorAtomicByte : Costs::kScalarAtomicByte));
  const double miss = std::max(2 * Costs::kRandomRow, 2.8 * row_bytes * Costs::kStreamedByte);
  const double in_l2 = std::min(1.0, target.l2_bytes / 2 / (p.segments * row_bytes + 1));
  // The cells are cleared and read, and the output is written. This also keeps the cost of adding a
  // few rows in place from following the size of the table.
  const double copy =
      table.in_output ? 0 : 2 * Costs::kLaunch + 2 * p.segments * row_bytes * Costs::kStreamedByte;
  return copy + p.rows * (in_l2 * hit + (1 - in_l2) * miss);
}

inline double grouped_cost(const SegmentProblem& p) {
  using Costs = SegmentCosts;
  const double row = p.columns * size_of(p.dtype) * Costs::kStreamedByte;
  const double id =
      p.has_grouping ? 0
                     : Costs::kCountedId + Costs::kScatteredId *
                                               grouping_problem(p.rows, p.segments, false).passes();
  // Where rows are adjacent, each column of a row is a random access of its own.
  const double read =
      p.rows_adjacent ? p.columns * Costs::kRandomRow : std::max(row, Costs::kRandomRow);
  const double write = std::max(2 * row, Costs::kAtomicRow);
  return Costs::kGroupingSetUp + p.rows * (id + read) + std::min(p.rows, p.segments) * write;
}

inline Candidates plan_gather(const SegmentProblem& p, const Target& target) {
  using Tuning = SegmentTuning;
  const auto plan = [&](Variant variant) {
    return Plan{variant, bytes_for<GatherBuffers>(p, target, variant)};
  };
  const int64_t row_bytes = p.columns * size_of(p.dtype);
  const bool grouped = !p.rows_adjacent && row_bytes >= Tuning::kMinGroupedGatherRowBytes &&
                       row_bytes % 32 == 0 && p.segments * row_bytes > target.l2_bytes * 3 / 4 &&
                       p.rows >= Tuning::kMinGroupedGatherReuse * p.segments;
  if (grouped) return {plan(Variant::kGrouped), plan(Variant::kDirect)};
  return {plan(Variant::kDirect), plan(Variant::kGrouped)};
}

inline bool writes_nothing(const SegmentProblem& p) {
  const bool writes_rows = is_gather(p.op) || p.op == SegmentOp::kSoftmax;
  return p.columns == 0 || (writes_rows ? p.rows : p.segments) == 0 ||
         (p.op == SegmentOp::kAdd && p.rows == 0);
}

inline Candidates plan_segments(const SegmentProblem& p, const Target& target) {
  if (!target.cuda) {
    return Plan{Variant::kThreaded, writes_nothing(p) ? 0 : cpu::segment_workspace(p)};
  }
  if (is_gather(p.op)) return plan_gather(p, target);
  const Plan grouped{Variant::kGrouped, bytes_for<GroupedBuffers>(first_round(p, target), target)};
  if (!atomics_can_solve(p)) return grouped;
  // Integer sums and extrema do not depend on the order of the atomics.
  const Plan atomic{Variant::kAtomic, bytes_for<AtomicBuffers>(p),
                    !is_float(p.dtype) || is_extremum(p.op)};
  return atomic_cost(p, target) < grouped_cost(p) ? Candidates{atomic, grouped}
                                                  : Candidates{grouped, atomic};
}

}  // namespace baracuda
