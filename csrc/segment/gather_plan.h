// Gathers on the GPU -> kernel variant, launch shape and workspace.
#pragma once

#include "segment/shapes.h"

namespace baracuda {

inline int64_t table_bytes(const SegmentProblem& p) { return p.segments * row_bytes(p); }

// How much of a row is gathered at a time. Slabs must not share sectors, and are of use only where
// rows of the table are read again.
inline int64_t slab_bytes(const SegmentProblem& p, const Target& target) {
  using Tuning = SegmentTuning;
  const int64_t whole = row_bytes(p);
  if (whole < Tuning::kMinRowBytesInSlabs || whole % 32 != 0 || p.rows < p.segments ||
      p.segments * Tuning::kMinSlabBytes > usable_l2_bytes(target)) {
    return whole;
  }
  const int64_t slabs = ceil_div(table_bytes(p), target.l2_bytes / Tuning::kSlabsInL2);
  return ceil_div(whole, std::clamp<int64_t>(slabs, 1, whole / Tuning::kMinSlabBytes));
}

// A thread takes `batch` rows.
inline RowBlock gather_block(const SegmentProblem& p, const Target& target, int64_t units,
                             int batch) {
  constexpr int kThreads = SegmentTuning::kRowBlockThreads;
  if (p.rows_adjacent) {
    const int64_t threads = ceil_div(p.rows, batch * ceil_div(p.rows, batch * kThreads));
    return {units, 1, 1, static_cast<int>(round_up(threads, 32))};
  }
  const int slab_units =
      std::min<int64_t>(ceil_div(slab_bytes(p, target), row_bytes(p) / units), kThreads);
  return {units, slab_units, slab_units, kThreads};
}

// Blocks of the swept gather come in whole waves, and each takes `share` rows. A block has one
// bucket of ids for each thread.
struct SweepShape {
  static constexpr int kThreads = 1024;
  static constexpr int kBytesPerRow = sizeof(uint32_t) + sizeof(uint16_t);
  struct Scan {
    uint32_t starts[kThreads], totals[kThreads / 32];
  };

  SweepShape(const SegmentProblem& p, const Target& target) {
    const int64_t bytes =
        std::min<int64_t>(SegmentTuning::kMaxSweepBytes, target.shared_bytes - sizeof(Scan));
    const int64_t waves = ceil_div(p.rows, bytes / kBytesPerRow * target.multiprocessors);
    share = ceil_div(p.rows, std::max<int64_t>(waves, 1) * target.multiprocessors);
    log_bucket = ceil_log2(ceil_div(p.segments + 1, kThreads));
    fits = !p.rows_adjacent && !needs_wide_positions(p.segments) && share * p.columns <= INT32_MAX;
  }

  int64_t shared_bytes() const { return sizeof(Scan) + share * kBytesPerRow; }

  int64_t share;
  int log_bucket;
  bool fits;
};

// Counting in shared memory. The segments are cut into `windows`, each with its share of the
// multiprocessors, whose blocks read all the ids between them. Counters are as wide as that allows.
struct HistogramShape {
  static constexpr int kThreads = 1024;
  static constexpr int kSpillSlots = 1024;

  HistogramShape(const SegmentProblem& p, const Target& target) {
    using Tuning = SegmentTuning;
    const int64_t bits =
        8 * (std::min<int64_t>(Tuning::kMaxHistogramBytes, target.shared_bytes) - 8 * kSpillSlots);
    for (log_bits = 5;; --log_bits) {
      windows = ceil_div(p.segments << log_bits, bits);
      if (windows <= Tuning::kMaxHistogramWindows || log_bits == 2) break;
    }
    window = round_up(ceil_div(p.segments, windows), 32);
    parts = std::clamp<int64_t>(p.rows / Tuning::kMinHistogramRows, 1,
                                std::max<int64_t>(target.multiprocessors / windows, 1));
    pays = windows <= Tuning::kMaxHistogramWindows &&
           p.rows * Tuning::kCountersPerHistogramRow >= parts * p.segments &&
           parts * windows * 2 > target.multiprocessors;
  }

  constexpr int64_t shared_bytes() const { return 8 * kSpillSlots + (window << log_bits) / 8; }

  int64_t windows, window, parts;
  int log_bits;
  bool pays;
};

struct GatherBuffers {
  GatherBuffers(Workspace& workspace, const SegmentProblem& p, const Target& target,
                Variant variant)
      : groups(workspace, p, target, variant == Variant::kGrouped) {
    using Tuning = SegmentTuning;
    const bool mean = p.op == SegmentOp::kMeanBackward;
    const bool wide_vectors =
        !p.rows_adjacent && row_bytes(p) % 16 == 0 && row_bytes(p) >= Tuning::kMinScatteredRowBytes;
    divide_first = mean && !wide_vectors &&
                   p.rows * Tuning::kShortDividedRowBytes >=
                       Tuning::kMinReuseToDivideFirst * p.segments *
                           std::min<int64_t>(row_bytes(p), Tuning::kShortDividedRowBytes);
    const bool wide = needs_wide_grouping(p.rows, p.segments);
    counts = {workspace.take(mean ? p.segments * (wide ? 8 : 4) : 0), wide};
    divided = workspace.take(divide_first ? table_bytes(p) : 0);
  }

  GroupingBuffers groups;
  bool divide_first;
  MutableIndices counts;
  void* divided;
};

inline Variant fastest_gather(const SegmentProblem& p, const Target& target) {
  using Tuning = SegmentTuning;
  if (p.rows_adjacent || row_bytes(p) < Tuning::kMinScatteredRowBytes || row_bytes(p) % 32 != 0)
    return Variant::kDirect;
  const bool cached =
      p.segments * slab_bytes(p, target) <= Tuning::kGatheredShareOfL2 * usable_l2_bytes(target);
  if (cached || p.rows < p.segments) return Variant::kDirect;
  const SweepShape sweep(p, target);
  const bool sweeps = sweep.fits && !p.has_outer_dims && sweep.share >= Tuning::kMinSweepRows &&
                      sweep.share * target.multiprocessors >= p.segments &&
                      table_bytes(p) <= Tuning::kMaxSweptTableInL2s * target.l2_bytes;
  if (sweeps && !p.has_grouping) return Variant::kSwept;
  const bool groups =
      p.rows >= 2 * p.segments &&
      (p.has_grouping || p.rows * row_bytes(p) >= Tuning::kMinGatheredBytesToGroup * p.segments);
  return groups ? Variant::kGrouped : sweeps ? Variant::kSwept : Variant::kDirect;
}

inline Candidates plan_gather(const SegmentProblem& p, const Target& target) {
  const auto plan = [&](Variant variant) {
    return Plan{variant, bytes_for<GatherBuffers>(p, target, variant)};
  };
  const Variant fastest = fastest_gather(p, target);
  Candidates plans(plan(fastest));
  for (const Variant other : {Variant::kDirect, Variant::kGrouped, Variant::kSwept}) {
    if (other != fastest && (other != Variant::kSwept || SweepShape(p, target).fits))
      plans.add(plan(other));
  }
  return plans;
}

}  // namespace baracuda
