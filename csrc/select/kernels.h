// Launchers of the selection family. Arrays are contiguous, and none is empty.
#pragma once

#include "primitives/picks.h"
#include "primitives/spans.h"
#include "sort/kernels.h"

namespace baracuda {

struct SelectProblem : SortProblem {
  Picks picks;
  bool sorted = true;  // false allows a range of ranks to come in the order of positions
};

struct SelectArgs {
  const void* input;
  Picked out;
  bool descending;
};

// Turns the pairs of keys that Picks::Kind::kQuantiles gives, [outer, 2, inner], into
// [outer, inner]. Floats keep their dtype, and integers give float64.
struct Blend {
  int64_t outer, inner;
  DType dtype;
  const void* values;
  const double* weights;
  void* out;
};

namespace cpu {
size_t select_workspace(const Spans& spans, const Picks& picks);
// Fills every slot of every span.
void select(const Spans& spans, const Picked& out, bool descending, void* workspace);
void blend(const Blend& job);
}  // namespace cpu

namespace gpu {
void select(const Stream& stream, Variant variant, const SelectProblem& problem,
            const SelectArgs& args, void* workspace);
void select_by_threads(const Stream& stream, const SelectProblem& problem, const SelectArgs& args);
// The rest take contiguous rows.
void select_by_warps(const Stream& stream, const SelectProblem& problem, const SelectArgs& args);
void select_by_digits(const Stream& stream, const SelectProblem& problem, const SelectArgs& args);
// Of segments it takes only those longer than SelectTuning::kMaxSortedSegment, and pads none.
void select_by_sampling(const Stream& stream, const Spans& spans, const Picked& out,
                        bool descending, void* workspace);
// Copies, in the order of positions, each row's keys up to the one in `last`.
void compact_prefix(const Stream& stream, const Spans& spans, bool descending, const Picked& last,
                    const Picked& out, void* workspace);
void blend(const Stream& stream, const Blend& job);
}  // namespace gpu

}  // namespace baracuda
