// Gathers on the GPU -> kernel variant and workspace.
#pragma once

#include "gather/kernels.h"
#include "gather/tuning.h"
#include "primitives/row_plan.h"

namespace baracuda::gpu {

struct GatherBuffers {
  GatherBuffers(Workspace& workspace, const GatherProblem& p, const Target& target, Variant variant)
      : groups(workspace, p, target, variant == Variant::kGrouped) {
    using Tuning = GatherTuning;
    const bool wide_vectors = !p.rows_adjacent && row_bytes(p) % kVectorBytes == 0 &&
                              row_bytes(p) >= Tuning::kMinScatteredRowBytes;
    divide_first = p.divides && !wide_vectors &&
                   p.rows * Tuning::kShortDividedRowBytes >=
                       Tuning::kMinReuseToDivideFirst * p.segments *
                           std::min<int64_t>(row_bytes(p), Tuning::kShortDividedRowBytes);
    const bool wide = needs_wide_grouping(p.rows, p.segments);
    counts = {workspace.take(p.divides ? p.segments * index_size(wide) : 0), wide};
    divided = workspace.take(divide_first ? table_bytes(p) : 0);
  }

  GroupingBuffers groups;
  bool divide_first;
  MutableIndices counts;
  void* divided;
};

inline Variant fastest_gather(const GatherProblem& p, const Target& target) {
  using Tuning = GatherTuning;
  if (p.rows_adjacent || row_bytes(p) < Tuning::kMinScatteredRowBytes ||
      row_bytes(p) % kSectorBytes != 0)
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
      p.rows >= Tuning::kMinReuseToGroup * p.segments &&
      (p.has_grouping || p.rows * row_bytes(p) >= Tuning::kMinGatheredBytesToGroup * p.segments);
  return groups ? Variant::kGrouped : sweeps ? Variant::kSwept : Variant::kDirect;
}

inline Candidates plan_gather(const GatherProblem& p, const Target& target) {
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

}  // namespace baracuda::gpu
