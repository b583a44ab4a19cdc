// Segment problems -> kernel variant, launch shape and workspace.
#pragma once

#include "segment/kernels.h"
#include "sort/radix_plan.h"

namespace baracuda {

struct SegmentTuning {
  // Atomics beat grouping on rows whose accumulators fill a sector or two, and on small problems.
  static constexpr int kNarrowRowBytes = 40;
  static constexpr int64_t kSmallElements = 1 << 22;
  // A 16-bit table is updated through a float32 copy only while that copy is cheap.
  static constexpr int kMaxSegmentsPerRow = 4;
  static constexpr int64_t kSmallTable = 1 << 19;
  // A float32 cell counts exactly up to 2^24, so a mean spreads its rows over several counters.
  static constexpr int64_t kRowsPerCounter = 15 << 20;
  static constexpr int kMaxCounters = 16;
  // The atomic kernel's blocks, and their caches in shared memory.
  static constexpr int kAtomicThreads = 1024;
  static constexpr int kAtomicBatch = 8;  // loads in flight
  static constexpr int kCacheBytes = 128 << 10;
  static constexpr int kRowsPerCacheSlot = 2;
  static constexpr int kMaxCacheCopies = 32;

  // Grouping.
  static constexpr int64_t kMaxRankedIds = 4096;  // compared all against all, in one launch
  static constexpr int kRadixDigitBits = 9;

  // The tiled reduction. Tiles shrink until every multiprocessor has kThreadsToFill threads.
  static constexpr int kBatchRows = 8;  // loads in flight
  static constexpr int kMinTileRows = 16;
  static constexpr int kMaxTileRows = 128;
  static constexpr int kCarryTileRows = 32;
  static constexpr int kThreadsToFill = 1024;
  // Narrower or smaller tables are cleared whole, which is cheaper than finding their empty
  // segments.
  static constexpr int kMinRowBytesToSeekEmpties = 128;
  static constexpr int kMinTableBytesToSeekEmpties = 16 << 20;

  // Gathering in grouped order reads a table that outgrows L2 once, and scatters whole rows.
  static constexpr int kMinGroupedGatherRowBytes = 128;
  static constexpr int kMinGroupedGatherReuse = 4;
  // With this many rows a segment, dividing the table first is cheaper than dividing each row.
  static constexpr int kMinReuseToDivideFirst = 4;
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

// Atomics go straight to the output where they can, and otherwise to a table of cells.
struct AtomicBuffers {
  AtomicBuffers(Workspace& workspace, const SegmentProblem& p) {
    const bool mean = p.op == SegmentOp::kMean;
    in_output = !mean && !is_extremum(p.op) && (!is_half(p.dtype) || p.widens);
    cell_size = is_extremum(p.op) ? 8 : size_of(accumulator_of(p.dtype));
    counters = mean ? 1 + p.rows / SegmentTuning::kRowsPerCounter : 0;
    // A short row of cells stays within one sector, and so costs L2 one operation.
    pitch = p.columns + counters;
    if (pitch * cell_size <= 32) pitch = int64_t{1} << ceil_log2(pitch);
    cells = workspace.take(in_output ? 0 : p.segments * pitch * cell_size);
  }

  bool in_output;
  int cell_size;
  int64_t counters, pitch;
  void* cells;
};

// A block of the atomic kernel takes `chunk_rows` rows of `lanes` columns. Its cache holds `copies`
// copies of the table if one fits, and otherwise `slots` segments, first come first served.
struct AtomicShape {
  AtomicShape(const SegmentProblem& p, const Target& target, int cell_size, int64_t counters) {
    using Tuning = SegmentTuning;
    const int64_t columns = p.columns + (counters > 0);
    column_blocks = p.rows_adjacent ? columns : ceil_div(columns, 32);
    lanes = ceil_div(columns, column_blocks);
    // Between 17 and 31 lanes would leave much of each warp idle.
    if (lanes > 16 && lanes < 26) {
      column_blocks = ceil_div(columns, 16);
      lanes = ceil_div(columns, column_blocks);
    }
    const int64_t step = Tuning::kAtomicThreads / 32 * (32 / lanes) * tune("MINSTEP", 2);
    const int64_t resident = tune("RESIDENT", 1) * target.multiprocessors;
    // Many column blocks make several waves, and short chunks keep the last of them short.
    const int64_t wanted = column_blocks * 8 > resident ? ceil_div(8 * resident, column_blocks)
                                                        : resident / column_blocks;
    const int64_t turn = std::max<int64_t>(counters, 1);
    chunks = std::max<int64_t>(std::min(wanted, ceil_div(p.rows, step)) / turn, 1) * turn;
    chunk_rows = ceil_div(p.rows, chunks);

    const int64_t bytes =
        std::min<int64_t>(tune("CACHE", Tuning::kCacheBytes), target.shared_bytes);
    const int64_t useful = chunk_rows / Tuning::kRowsPerCacheSlot, slot_bytes = lanes * cell_size;
    copies = std::min<int64_t>(std::min(bytes / slot_bytes, useful) / p.segments,
                               Tuning::kMaxCacheCopies);
    slots = copies > 0 ? copies * p.segments
            : needs_wide_positions(p.segments)
                ? 0
                : std::min(std::min<int64_t>(bytes, tune("HASH", 1 << 20)) / (slot_bytes + 4),
                           useful / 4);
    shared_bytes = slots * (slot_bytes + (copies > 0 ? 0 : 4));
  }

  int64_t column_blocks, chunks, chunk_rows, shared_bytes;
  int lanes, slots, copies;
};

// What the tiles of one level hand to the next: two slots a tile.
struct CarryBuffer {
  CarryBuffer(Workspace& workspace, const SegmentProblem& p, int64_t tiles) {
    const int64_t slots = tiles > 1 ? 2 * tiles : 0;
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
  const int64_t threads = int64_t{target.multiprocessors} * SegmentTuning::kThreadsToFill;
  int rows = tune("TILE", SegmentTuning::kMaxTileRows);
  while (rows > SegmentTuning::kMinTileRows && p.rows * lanes < threads * rows) rows /= 2;
  return rows;
}

inline bool seeks_empties(const SegmentProblem& p) {
  return !p.rows_adjacent && p.segments <= p.rows &&
         p.columns * size_of(p.dtype) >= SegmentTuning::kMinRowBytesToSeekEmpties &&
         p.segments * p.columns * size_of(p.dtype) >= SegmentTuning::kMinTableBytesToSeekEmpties;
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

struct GatherBuffers {
  GatherBuffers(Workspace& workspace, const SegmentProblem& p, const Target& target,
                Variant variant)
      : groups(workspace, p, target, variant == Variant::kGrouped) {
    const bool mean = p.op == SegmentOp::kMeanBackward;
    divide_first = mean && p.rows >= SegmentTuning::kMinReuseToDivideFirst * p.segments;
    counts = workspace.take<int64_t>(mean ? p.segments : 0);
    divided = workspace.take(divide_first ? p.segments * p.columns * size_of(p.dtype) : 0);
  }

  GroupingBuffers groups;
  bool divide_first;
  int64_t* counts;
  void* divided;
};

inline bool atomics_can_solve(const SegmentProblem& p) {
  using Tuning = SegmentTuning;
  switch (p.op) {
    case SegmentOp::kAdd:
    case SegmentOp::kSum:
      return true;
    case SegmentOp::kMean:
      return p.rows < Tuning::kMaxCounters * Tuning::kRowsPerCounter;
    case SegmentOp::kMax:
    case SegmentOp::kMin:  // a value and its row share one 64-bit cell
      return size_of(p.dtype) <= 4 && !needs_wide_positions(p.rows);
    default:
      return false;
  }
}

inline bool atomics_are_faster(const SegmentProblem& p) {
  using Tuning = SegmentTuning;
  const bool through_copy = p.op == SegmentOp::kAdd && is_half(p.dtype) && !p.widens;
  if (through_copy && p.segments > Tuning::kMaxSegmentsPerRow * p.rows &&
      p.segments * p.columns > Tuning::kSmallTable) {
    return false;
  }
  return p.rows_adjacent || p.rows * p.columns <= Tuning::kSmallElements ||
         p.columns * size_of(accumulator_of(p.dtype)) <= Tuning::kNarrowRowBytes;
}

inline Candidates plan_gather(const SegmentProblem& p, const Target& target) {
  using Tuning = SegmentTuning;
  const auto plan = [&](Variant variant) {
    return Plan{variant, bytes_for<GatherBuffers>(p, target, variant)};
  };
  const int64_t row_bytes = p.columns * size_of(p.dtype);
  const bool grouped = !p.rows_adjacent && row_bytes >= Tuning::kMinGroupedGatherRowBytes &&
                       p.segments * row_bytes > target.l2_bytes / 2 &&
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
  const Plan grouped{Variant::kGrouped, bytes_for<GroupedBuffers>(p, target)};
  if (!atomics_can_solve(p)) return grouped;
  // Integer sums and extrema do not depend on the order of the atomics.
  const Plan atomic{Variant::kAtomic, bytes_for<AtomicBuffers>(p),
                    !is_float(p.dtype) || is_extremum(p.op)};
  return atomics_are_faster(p) ? Candidates{atomic, grouped} : Candidates{grouped, atomic};
}

}  // namespace baracuda
