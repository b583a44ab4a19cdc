// Segment problems -> kernel variant and workspace.
#pragma once

#include "segment/gather_plan.h"
#include "segment/reduce_plan.h"

namespace baracuda {

inline bool writes_nothing(const SegmentProblem& p) {
  const bool writes_rows = is_gather(p.op) || p.op == SegmentOp::kSoftmax;
  return p.columns == 0 || (writes_rows ? p.rows : p.segments) == 0 ||
         (p.op == SegmentOp::kAdd && p.rows == 0);
}

inline Candidates plan_segments(const SegmentProblem& p, const Target& target) {
  if (!target.cuda) {
    return Plan{Variant::kThreaded, writes_nothing(p) ? 0 : cpu::segment_workspace(p)};
  }
  return is_gather(p.op) ? plan_gather(p, target) : plan_reduction(p, target);
}

}  // namespace baracuda
