// Launchers of the permute family: the sort's backward, and other moves along a dim.
#pragma once

#include "common/lines.h"
#include "common/planner.h"

namespace baracuda {

// Moves elements between an indexed array, [outer, length, inner] like the indices, and a table,
// [outer, table_length, inner]. Either length may be 0. An index out of range is skipped.
struct MoveProblem : Lines {
  int64_t table_length;
  bool zero_unwritten;  // false where the indices are a permutation
};

struct MoveArgs {
  const void* source;
  Indices indices;
  void* out;
};

namespace cpu {
void put_along(const MoveProblem& problem, const MoveArgs& args);   // out[indices[i]] = source[i]
void take_along(const MoveProblem& problem, const MoveArgs& args);  // out[i] = source[indices[i]]
}  // namespace cpu

namespace gpu {
void put_along(const Stream& stream, Variant variant, const MoveProblem& problem,
               const MoveArgs& args);
void put_bucketed(const Stream& stream, const MoveProblem& problem, const MoveArgs& args,
                  void* workspace);
void take_along(const Stream& stream, const MoveProblem& problem, const MoveArgs& args);
}  // namespace gpu

}  // namespace baracuda
