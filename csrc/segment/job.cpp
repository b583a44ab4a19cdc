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
  const Plan plan =
      writes_nothing(problem) ? Plan{} : choose(rows.call.op, candidates(), {deterministic});
  launch(plan, rows.call.allocate_workspace(plan.workspace_bytes), out);
}

}  // namespace baracuda
