// What the segment family's CUDA files call in each other.
#pragma once

#include "common/launch.cuh"
#include "segment/shapes.h"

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

// An id's place in a hashed cache.
__device__ __forceinline__ uint32_t slot_of(uint32_t id, int slots) {
  return __umulhi(id * 0x9e3779b1, slots);
}

// A thread's place under a RowBlock, in a grid of `chunks` stretches of rows.
struct RowBlockPlace {
  __device__ RowBlockPlace(const RowBlock& block, uint32_t chunks) {
    row = threadIdx.x / block.lanes;
    lane = threadIdx.x - row * block.lanes;
    // Blocks go down the rows first, so that only some columns of a wide table need be in L2 at
    // once.
    const uint32_t column_block = blockIdx.x / chunks;
    chunk = blockIdx.x - column_block * chunks;
    unit = int64_t{column_block} * block.lanes + lane;
  }

  int row, lane;  // within the block
  uint32_t chunk;
  int64_t unit;
};

// A thread's row and its columns, from `first` up to `end`. The last block's spare threads have
// none.
struct ShortColumnPlace {
  __device__ explicit ShortColumnPlace(const ShortColumns& shape)
      : first(global_thread() / shape.rows),
        end(first < shape.step ? shape.columns : 0),
        row(global_thread() - first * shape.rows) {}

  int64_t first, end;
  int row;
};

// Counts each segment's rows. The grouping may be absent.
void count_rows(const Stream& stream, const SegmentProblem& p, Indices ids, Grouping grouping,
                MutableIndices counts);

// Adds those counts to `counts`, with the atomic variant's kernel.
void accumulate_counts(const Stream& stream, const SegmentProblem& p, Indices ids,
                       MutableIndices counts);

// The second half of softmax, given each segment's SoftmaxScale state.
void normalise_rows(const Stream& stream, const SegmentProblem& p, const SegmentArgs& args,
                    const void* scales);

}  // namespace baracuda::gpu
