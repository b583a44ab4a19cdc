// Between offsets and groupings. Each answer comes from a binary search.
#include "common/launch.cuh"
#include "grouping/offsets.h"

namespace baracuda::gpu {
namespace {

constexpr int kRowsPerThread = 4;

// Only a warp's two ends search all the offsets. Staying between them keeps the ids in order even
// if the offsets are not.
__global__ void place_rows(Indices offsets, int64_t rows, int64_t segments, int64_t* ids,
                           MutableGrouping out) {
  await_earlier_kernels();
  constexpr int kWarpRows = 32 * kRowsPerThread;
  const int64_t begin = global_thread() / 32 * kWarpRows, lane = threadIdx.x % 32;
  const OffsetRows layout(offsets, rows, segments);
  const int64_t end = layout.segment_of(begin + lane % 2 * kWarpRows);
  const int64_t first = __shfl_sync(kWholeWarp, end, 0), last = __shfl_sync(kWholeWarp, end, 1);
  for (int64_t row = begin + lane; row < min(begin + kWarpRows, rows); row += 32)
    layout.write(row, layout.segment_of(row, first, last), ids, out);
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
  launch_threads(stream, place_rows, ceil_div(rows, kRowsPerThread), offsets, rows, segments, ids,
                 out);
}

void find_offsets(const Stream& stream, Indices sorted_ids, int64_t rows, int64_t segments,
                  MutableIndices offsets) {
  launch_threads(stream, find_starts, segments + 1, sorted_ids, rows, segments, offsets);
}

}  // namespace baracuda::gpu
