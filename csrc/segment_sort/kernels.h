// Launchers of sorting and selection inside segments. The data is contiguous.
#pragma once

#include "common/planner.h"
#include "primitives/picks.h"
#include "primitives/spans.h"

namespace baracuda {

struct SegmentSortJob {
  Spans spans;
  bool descending;
  // A whole sort has one slot for each row, and puts every segment at its place in grouped order.
  // Otherwise each segment has a row of slots.
  bool is_whole;
  Picked out;  // with int64 indices

  // A span's first slot is at the sum of these two offsets.
  BARACUDA_INLINE int64_t line_origin(int64_t line) const {
    return is_whole ? spans.origin(line) : out.origin(spans.result_row(line, 0));
  }
  BARACUDA_INLINE int64_t span_offset(int64_t segment, int64_t start) const {
    return (is_whole ? start : segment * out.picks.count) * spans.inner;
  }
};

namespace cpu {
size_t segment_sort_workspace(const SegmentSortJob& job);
void segment_sort(const SegmentSortJob& job, void* workspace);
}  // namespace cpu

namespace gpu {
struct PieceBuffers;

void segment_sort(const Stream& stream, const SegmentSortJob& job, void* workspace);
// Its steps, by the length of the segments that they serve.
void sort_short_segments(const Stream& stream, const SegmentSortJob& job,
                         const PieceBuffers& buffers);
void sort_pieces(const Stream& stream, const SegmentSortJob& job, const PieceBuffers& buffers);
void merge_pieces(const Stream& stream, const SegmentSortJob& job, const PieceBuffers& buffers);
}  // namespace gpu

}  // namespace baracuda
