// Launchers of the sort family. Arrays are contiguous, [outer, length, inner]; none is empty.
#pragma once

#include "common/lines.h"
#include "common/planner.h"
#include "primitives/picks.h"

namespace baracuda {

using SortProblem = Lines;

// Arrays that hold the first `length` ranks of each row.
struct SortedPrefix {
  void* values = nullptr;
  MutableIndices indices;
  int64_t length = 0;
};

struct SortArgs {
  const void* input;
  void* values;
  MutableIndices indices;
  bool descending;
  // For a GPU's long sorts. If given, it takes the result, and the outputs above are only scratch.
  SortedPrefix prefix = {};

  SortedPrefix result(int64_t length) const {
    return prefix.values ? prefix : SortedPrefix{values, indices, length};
  }
};

// The last key of every stride of a row's sorted runs, for merging them.
struct RunSamples {
  void* data = nullptr;
  uint32_t per_row = 0;
};

namespace cpu {
Variant sort_variant(const SortProblem& problem);
size_t sort_workspace(const SortProblem& problem);
void sort(const SortProblem& problem, const SortArgs& args, void* workspace);
}  // namespace cpu

namespace gpu {
void sort(const Stream& stream, Variant variant, const SortProblem& problem, const SortArgs& args,
          void* workspace);
void sort_by_network(const Stream& stream, const SortProblem& problem, const SortArgs& args);
// The same, but it writes only some ranks of each row.
void pick_by_network(const Stream& stream, const SortProblem& problem, const void* input,
                     bool descending, const Picked& out);
// These three take contiguous rows. The first sorts each run of a row by itself.
void sort_by_buckets(const Stream& stream, const SortProblem& problem, const SortArgs& args,
                     int64_t run_length, RunSamples samples = {});
void sort_by_merging(const Stream& stream, const SortProblem& problem, const SortArgs& args,
                     void* workspace);
void sort_by_radix(const Stream& stream, const SortProblem& problem, const SortArgs& args,
                   void* workspace);
}  // namespace gpu

}  // namespace baracuda
