// What the segment family's CUDA files call in each other.
#pragma once

#include "segment/plan.h"

namespace baracuda::gpu {

// The caller's grouping, or a new one in `buffers`.
inline Grouping grouping_of(const Stream& stream, const SegmentProblem& p, const SegmentArgs& args,
                            const GroupingBuffers& buffers) {
  if (p.has_grouping) return args.grouping;
  const MutableGrouping& made = buffers.grouping;
  group(stream, args.ids, p.rows, p.segments, made, buffers.scratch);
  return {{made.ids.data, made.ids.wide}, {made.rows.data, made.rows.wide}};
}

void count_rows(const Stream& stream, const SegmentProblem& p, Indices ids, int64_t* counts);

// The second half of softmax, given each segment's SoftmaxScale state.
void normalise_rows(const Stream& stream, const SegmentProblem& p, const SegmentArgs& args,
                    const void* scales);

}  // namespace baracuda::gpu
