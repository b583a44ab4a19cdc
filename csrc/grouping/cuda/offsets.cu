// Between offsets and groupings. A thread finds its one answer by a binary search.
#include "common/launch.cuh"
#include "grouping/offsets.h"

namespace baracuda::gpu {
namespace {

__global__ void place_rows(Indices offsets, int64_t rows, int64_t segments, int64_t* ids,
                           MutableGrouping out) {
  await_earlier_kernels();
  const int64_t row = global_thread();
  if (row >= rows) return;
  const OffsetRows layout(offsets, rows, segments);
  layout.write(row, layout.segment_of(row), ids, out);
}

__global__ void find_starts(Indices sorted_ids, int64_t rows, int64_t segments,
                            MutableIndices offsets) {
  await_earlier_kernels();
  const int64_t segment = global_thread();
  if (segment <= segments) offsets.set(segment, first_place(sorted_ids, 0, rows, segment));
}

}  // namespace

void group_offsets(const Stream& stream, Indices offsets, int64_t rows, int64_t segments,
                   int64_t* ids, MutableGrouping out) {
  launch_threads(stream, place_rows, rows, offsets, rows, segments, ids, out);
}

void find_offsets(const Stream& stream, Indices sorted_ids, int64_t rows, int64_t segments,
                  MutableIndices offsets) {
  launch_threads(stream, find_starts, segments + 1, sorted_ids, rows, segments, offsets);
}

}  // namespace baracuda::gpu
