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
  Picked out;

  // The offset of a span's first slot.
  BARACUDA_INLINE int64_t origin(int64_t line, int64_t segment, int64_t start) const {
    return is_whole ? spans.origin(line) + start * spans.inner
                    : out.origin(spans.result_row(line, segment));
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
void sort_short_segments(const Stream& stream, const SegmentSortJob& job);
void sort_pieces(const Stream& stream, const SegmentSortJob& job, const PieceBuffers& buffers);
void merge_pieces(const Stream& stream, const SegmentSortJob& job, const PieceBuffers& buffers);
}  // namespace gpu

}  // namespace baracuda
