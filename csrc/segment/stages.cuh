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

// The same call for the rows from `row` on.
inline SegmentArgs from_row(SegmentArgs args, int64_t row) {
  args.source.data = static_cast<char*>(args.source.data) +
                     row * args.source.row_stride * size_of(args.source.dtype);
  args.ids = args.ids.from(row);
  return args;
}

// The first place in a grouping whose id is `segment` or more.
__device__ inline int64_t first_place(Indices sorted_ids, int64_t rows, int64_t segment) {
  int64_t low = 0;
  for (int64_t high = rows; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (sorted_ids[middle] < segment) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// A thread's place under a RowBlock, in a grid of `chunks` stretches of rows. Blocks go down the
// rows first, so that only some columns of a wide table need be in L2 at once.
struct RowBlockPlace {
  __device__ RowBlockPlace(const RowBlock& block, uint32_t chunks) {
    row = threadIdx.x / block.lanes;
    lane = threadIdx.x - row * block.lanes;
    chunk = blockIdx.x % chunks;
    unit = int64_t{blockIdx.x / chunks} * block.lanes + lane;
  }

  int row, lane;  // within the block
  uint32_t chunk;
  int64_t unit;
};

// Counts each segment's rows with atomics.
void count_rows(const Stream& stream, const SegmentProblem& p, Indices ids, MutableIndices counts);

// The second half of softmax, given each segment's SoftmaxScale state.
void normalise_rows(const Stream& stream, const SegmentProblem& p, const SegmentArgs& args,
                    const void* scales);

}  // namespace baracuda::gpu
