// Launchers of the sort family. Arrays are contiguous, [outer, length, inner]; none is empty.
#pragma once

#include "common/dtype.h"
#include "common/planner.h"

namespace baracuda {

struct SortProblem {
  int64_t outer, length, inner;
  DType dtype;

  int64_t rows() const { return outer * inner; }
  int64_t elements() const { return rows() * length; }
};

struct SortArgs {
  const void* input;
  void* values;
  MutableIndices indices;
  bool descending;
};

// Moves elements between an indexed array, [outer, length, inner] like the indices, and a table,
// [outer, table_length, inner]. Either length may be 0. An index out of range is skipped.
struct MoveProblem : SortProblem {
  int64_t table_length;
  bool zero_unwritten;  // false where the indices are a permutation
};

struct MoveArgs {
  const void* source;
  Indices indices;
  void* out;
};

namespace cpu {
size_t sort_workspace(const SortProblem& problem);
void sort(const SortProblem& problem, const SortArgs& args, void* workspace);
void put_along(const MoveProblem& problem, const MoveArgs& args);   // out[indices[i]] = source[i]
void take_along(const MoveProblem& problem, const MoveArgs& args);  // out[i] = source[indices[i]]
}  // namespace cpu

namespace gpu {
void sort(const Stream& stream, Variant variant, const SortProblem& problem, const SortArgs& args,
          void* workspace);
void sort_by_network(const Stream& stream, const SortProblem& problem, const SortArgs& args);
// These two take contiguous rows.
void sort_by_merging(const Stream& stream, const SortProblem& problem, const SortArgs& args,
                     void* workspace);
void sort_by_radix(const Stream& stream, const SortProblem& problem, const SortArgs& args,
                   void* workspace);
void put_along(const Stream& stream, Variant variant, const MoveProblem& problem,
               const MoveArgs& args);
void put_bucketed(const Stream& stream, const MoveProblem& problem, const MoveArgs& args,
                  void* workspace);
void take_along(const Stream& stream, const MoveProblem& problem, const MoveArgs& args);
}  // namespace gpu

}  // namespace baracuda
