#include "segment/job.h"

#include "segment/cpu/plan.h"
#include "segment/cuda/plan.h"

namespace baracuda {
namespace {

bool writes_nothing(const ReduceProblem& p) {
  return p.columns == 0 || (p.normalises() ? p.rows : p.segments) == 0 || (p.adds() && p.rows == 0);
}

}  // namespace

Candidates plan_reduction(const ReduceProblem& p, const Target& target) {
  if (target.cuda) return gpu::plan_reduction(p, target);
  return writes_nothing(p) ? only_plan() : cpu::plan_reduction(p);
}

void ReduceJob::launch(const Plan& plan, const Scratch& scratch, const Operand& out) {
  const Stream& stream = rows.call.stream;
  rows.launch(out, [&](const RowArgs& args, Grouping grouping) {
    if (writes_nothing(problem)) return;
    const auto launcher = stream.target.cuda ? kernels_.gpu : kernels_.cpu;
    launcher(stream, plan.variant, problem, {args, options, grouping}, scratch.data());
  });
}

void ReduceJob::run(bool deterministic, const Operand& out) {
  const auto best = [&] { return choose(rows.call.op, candidates(), {deterministic}); };
  Plan plan = writes_nothing(problem) ? Plan{} : best();
  // Grouped rows are visited at random, which for a transposed source is a miss for every element.
  if (plan.variant == Variant::kGrouped && problem.rows_adjacent && !problem.along_last_dim &&
      problem.columns >= SegmentTuning::kMinColumnsToPack) {
    rows.pack_source();
    problem.rows_adjacent = false;
    plan = best();
  }
  launch(plan, rows.call.allocate_workspace(plan.workspace_bytes), out);
}

}  // namespace baracuda
