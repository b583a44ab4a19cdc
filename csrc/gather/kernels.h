// Launchers of the gather family, from a table to the rows whose ids name it: index_select and the
// mean's backward. A skipped row is zero. `out` is never empty; the table may be.
#pragma once

#include "common/planner.h"
#include "grouping/kernels.h"

namespace baracuda {

struct GatherProblem : RowProblem {
  bool divides = false;  // each row gets an equal share of its segment's row
};

struct GatherArgs : RowArgs {
  Grouping grouping;  // with has_grouping
};

namespace cpu {
void gather(const GatherProblem& problem, const GatherArgs& args, void* workspace);
}

namespace gpu {
void gather(const Stream& stream, Variant variant, const GatherProblem& problem,
            const GatherArgs& args, void* workspace);
}

// A table in the workspace, laid out for the way that the problem walks through it.
inline Matrix scratch_table(void* data, const RowProblem& p) {
  Matrix table{data, p.dtype, p.rows_adjacent ? 1 : p.columns, {}};
  table.column_offsets.append(p.columns, p.rows_adjacent ? p.segments : 1);
  return table;
}

}  // namespace baracuda
