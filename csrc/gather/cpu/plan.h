// Gathers on the CPU -> workspace.
#pragma once

#include "gather/kernels.h"
#include "primitives/cpu/id_numbers.h"

namespace baracuda::cpu {

// A mean's backward divides the whole table once, unless most of its rows are never read.
struct GatherBuffers {
  static constexpr int64_t kMaxSegmentsPerRow = 2;

  GatherBuffers(Workspace& workspace, const GatherProblem& p)
      : divide_first(p.divides && p.segments <= kMaxSegmentsPerRow * p.rows),
        counts(workspace.take<int64_t>(divide_first ? p.segments
                                       : p.divides  ? p.rows
                                                    : 0)),
        divided(workspace.take(divide_first ? table_bytes(p) : 0)),
        numbering(workspace, p.divides && !divide_first ? p.rows : 0) {}

  bool divide_first;
  int64_t* counts;  // by id, or by its number
  void* divided;
  IdNumbers numbering;
};

}  // namespace baracuda::cpu
