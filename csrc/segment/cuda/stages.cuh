// What the GPU's variants share.
#pragma once

#include "common/launch.cuh"
#include "primitives/cuda/lanes.cuh"
#include "segment/cuda/plan.h"
#include "segment/writer.h"

namespace baracuda::gpu {

// A thread's element among `rows` rows, in the order of memory.
struct ElementPlace {
  __device__ ElementPlace(const RowProblem& p, int64_t rows, bool rows_adjacent) {
    const int64_t i = global_thread(), fastest = rows_adjacent ? rows : p.columns;
    const int64_t major = i / fastest, minor = i - major * fastest;
    row = rows_adjacent ? minor : major;
    column = rows_adjacent ? major : minor;
    present = i < rows * p.columns;
  }

  int64_t row, column;
  bool present;
};

// The same call for the rows from `row` on.
inline ReduceArgs from_row(ReduceArgs args, int64_t row) {
  args.source.data = static_cast<char*>(args.source.data) +
                     row * args.source.row_stride * size_of(args.source.dtype);
  args.ids = args.ids.from(row);
  return args;
}

// Writes at least the segments that the grouping gives no rows.
void write_empty_segments(const Stream& stream, const ReduceProblem& p, const ReduceArgs& args);

}  // namespace baracuda::gpu
