// The checks and the launch that every operator of the segment family shares.
#pragma once

#include "binding/call.h"
#include "segment/plan.h"

namespace baracuda {

void require_segments(const Call& call, int64_t segments);

class SegmentJob {
 public:
  // `segments` is the length of the table along `dim`; a gather takes it from `source`.
  SegmentJob(const Call& call, SegmentOp op, Operand source, int64_t dim, Operand ids,
             std::optional<int64_t> segments, const std::optional<Tensor>& grouping);

  SegmentProblem problem;
  Alpha alpha;
  int64_t empty_position = -1;

  Shape out_shape() const;
  void require_writable(const Operand& out) const;

  Candidates candidates() const { return plan_segments(problem, call_.stream.target); }
  void launch(const Plan& plan, const Scratch& scratch, const Operand& out,
              int64_t* positions = nullptr);
  // Plans, allocates the workspace and launches.
  void run(bool deterministic, const Operand& out, int64_t* positions = nullptr);

 private:
  const Call& call_;
  Operand source_, ids_;
  std::optional<Operand> grouping_;
  int64_t dim_;
};

}  // namespace baracuda
