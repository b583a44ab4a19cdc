// Reductions on the CPU -> kernel variant and workspace. The choice ignores strides, threads and
// any grouping at hand, so that none of them changes the bits of a result.
#pragma once

#include "primitives/cpu/columns.h"
#include "primitives/cpu/id_numbers.h"
#include "segment/kernels.h"
#include "segment/tuning.h"

namespace baracuda::cpu {

inline int64_t direct_parts(const ReduceProblem& p) {
  using Tuning = CpuSegmentTuning;
  const int64_t part_rows =
      std::max(Tuning::kPartRowsPerSegment * p.segments, Tuning::kMinPartRows);
  return std::max<int64_t>(p.rows / part_rows, 1);
}

// A sum whose segments have few rows on average would not repay a table of its own.
inline bool sums_in_output(const ReduceProblem& p) {
  return p.can_sum_in_output() && p.rows < 2 * CpuSegmentTuning::kPartRowsPerSegment * p.segments;
}

inline bool reduces_directly(const ReduceProblem& p) {
  using Tuning = CpuSegmentTuning;
  if (ceil_div(p.rows, direct_parts(p)) > Tuning::kMaxPartRows) return false;
  const bool narrow = p.columns <= Tuning::kNarrowColumns || p.along_last_dim;
  if (sums_in_output(p) && (narrow || p.rows * p.columns <= Tuning::kSerialElements)) return true;
  return p.segments * (narrow ? 1 : p.columns) <= Tuning::kMaxCellsPerRow * p.rows;
}

inline void* take_scales(Workspace& workspace, const ReduceProblem& p) {
  return workspace.take(p.segments * p.columns * p.reducer.scale_size);
}

// Counting the rows costs more than it could save a sum of very few columns.
inline bool counts_parts(const ReduceProblem& p) {
  const bool may_drift = p.reducer.precise_state_size > p.reducer.state_size;
  return p.ending == Ending::kAverage ||
         (may_drift && (!p.is_sum() || p.columns > TileTuning::kNarrowColumns));
}

struct TableBuffers {
  TableBuffers(Workspace& workspace, const ReduceProblem& p)
      : rows(p.rows),
        parts(direct_parts(p)),
        has_counts(counts_parts(p)),
        states(workspace.take(parts * p.segments * p.columns * p.reducer.precise_state_size)),
        counts(workspace.take<uint32_t>(has_counts ? parts * p.segments : 0)) {}

  int64_t first_row(int64_t part) const { return std::min(part * ceil_div(rows, parts), rows); }

  int64_t rows, parts;
  bool has_counts;
  void* states;
  uint32_t* counts;
};

// For a sum in the output, if float32 could drift there: room to look for long segments, and to sum
// the rows in rounds if there are any.
struct RoundBuffers {
  RoundBuffers(Workspace& workspace, const ReduceProblem& p)
      : may_drift(accumulator_of(p.dtype) == DType::kFloat32 && p.rows > Tuning::kMaxRoundings),
        counter_bits(std::max(ceil_log2(p.rows / Tuning::kRowsPerCounter), 1)),
        rows(may_drift ? std::max(ceil_div(p.rows, Tuning::kMaxRoundings), Tuning::kMinRoundRows)
                       : 0),
        counters(
            workspace.take<uint32_t>(may_drift ? Tuning::kMaxCountingThreads << counter_bits : 0)),
        sums(workspace.take<double>(rows * p.columns)),
        numbering(workspace, rows) {}

  using Tuning = CpuSegmentTuning;

  bool may_drift;
  int counter_bits;
  int64_t rows;  // in a round
  uint32_t* counters;
  double* sums;
  IdNumbers numbering;
};

// Each tile has two slots: for a run that began before it, and for one that goes on after it.
struct GroupedBuffers {
  GroupedBuffers(Workspace& workspace, const ReduceProblem& p)
      : tiles(ceil_div(p.rows, TileTuning::kRows)),
        carries(workspace.take(tiles > 1 ? 2 * tiles * p.columns * p.reducer.state_size : 0)),
        groups(workspace, p, {}) {}

  int64_t tiles;
  void* carries;
  GroupingBuffers groups;
};

inline Plan plan_reduction(const ReduceProblem& p) {
  Workspace counter;
  take_scales(counter, p);
  if (!reduces_directly(p)) {
    GroupedBuffers(counter, p);
    return {Variant::kGrouped, counter.bytes()};
  }
  if (sums_in_output(p)) {
    RoundBuffers(counter, p);
  } else {
    TableBuffers(counter, p);
  }
  return {Variant::kDirect, counter.bytes()};
}

}  // namespace baracuda::cpu
