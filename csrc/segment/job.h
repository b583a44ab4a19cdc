// One call of a reduction: its checks, its plan and its launch.
#pragma once

#include "grouping/paired_rows.h"
#include "segment/kernels.h"

namespace baracuda {

Candidates plan_reduction(const ReduceProblem& problem, const Target& target);

inline ReduceProblem reduce_problem(const ReductionKernels& kernels, Ending ending,
                                    const RowProblem& rows) {
  return {rows, ending, kernels.facts(rows)};
}

class ReduceJob {
 public:
  ReduceJob(const ReductionKernels& kernels, Ending ending, PairedRows paired)
      : rows(std::move(paired)),
        problem(reduce_problem(kernels, ending, rows.problem)),
        kernels_(kernels) {}

  PairedRows rows;
  ReduceProblem problem;
  ReduceOptions options;

  Candidates candidates() const { return plan_reduction(problem, rows.call.stream.target); }
  void launch(const Plan& plan, const Scratch& scratch, const Operand& out);
  // Plans, allocates the workspace and launches.
  void run(bool deterministic, const Operand& out);

 private:
  const ReductionKernels& kernels_;
};

}  // namespace baracuda
