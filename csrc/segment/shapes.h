// What reductions and gathers share: room to group the ids, and how threads lie over rows.
#pragma once

#include "primitives/radix_plan.h"
#include "segment/kernels.h"
#include "segment/tuning.h"

namespace baracuda {

inline int64_t row_bytes(const SegmentProblem& p) { return p.columns * size_of(p.dtype); }

// L2 is in two halves, and what every multiprocessor touches is kept in both.
inline int64_t usable_l2_bytes(const Target& target) { return target.l2_bytes / 2; }

inline bool needs_wide_grouping(int64_t rows, int64_t segments) {
  return needs_wide_positions(std::max(rows, segments));
}

inline RadixProblem grouping_problem(int64_t rows, int64_t segments, bool wide,
                                     const Target& target) {
  const int size = wide ? 8 : 4;
  return {1, rows, size, size, ceil_log2(segments + 1), SegmentTuning::kRadixDigitBits, target};
}

inline size_t grouping_bytes(int64_t rows, int64_t segments, bool wide, const Target& target) {
  if (rows == 0) return 0;
  if (!target.cuda) return cpu::group_workspace(rows, segments);
  if (rows <= SegmentTuning::kMaxRankedIds) return 0;
  return bytes_for<RadixBuffers>(grouping_problem(rows, segments, wide, target));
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
  // A row of over `whole_units` is cut into slabs of about `slab_units`, each with its own blocks.
  RowBlock(int64_t units, int whole_units, int slab_units, int wanted_threads) {
    lanes = units <= whole_units ? units : ceil_div(units, ceil_div(units, slab_units));
    if (units > whole_units && slab_units > 1) lanes = round_up(lanes, 32);
    column_blocks = ceil_div(units, lanes);
    rows = std::min<int>(ceil_div(wanted_threads, lanes), 1024 / lanes);
    if (rows > 16) rows -= rows % 8;  // so that each step down starts on a sector
  }

  int threads() const { return round_up(rows * lanes, 32); }

  int64_t column_blocks;
  int lanes, rows;
};

inline bool has_short_columns(const SegmentProblem& p) {
  return p.rows_adjacent && p.rows <= SegmentTuning::max_short_column(p.segments);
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

}  // namespace baracuda
