// Sends each launch of the family to its device.
#include "grouping/cpu/plan.h"
#include "grouping/cuda/plan.h"

namespace baracuda {

size_t group_workspace(int64_t rows, int64_t segments, bool wide, const Target& target) {
  if (rows == 0) return 0;
  if (!target.cuda) return bytes_for<cpu::GroupBuffers>(rows);
  if (rows <= GroupingTuning::kMaxRankedIds) return 0;
  return bytes_for<RadixBuffers>(grouping_problem(rows, segments, wide, target));
}

int group_passes(int64_t segments) { return grouping_problem(0, segments, false, {}).passes(); }

void group(const Stream& stream, Ids ids, int64_t rows, int64_t segments, MutableGrouping out,
           void* workspace) {
  if (rows == 0) return;
  if (!stream.target.cuda) return cpu::group(ids, rows, segments, out, workspace);
  if constexpr (kHasCuda) gpu::group(stream, ids, rows, segments, out, workspace);
}

void group_offsets(const Stream& stream, Indices offsets, int64_t rows, int64_t segments,
                   int64_t* ids, MutableGrouping out) {
  if (!stream.target.cuda) return cpu::group_offsets(offsets, rows, segments, ids, out);
  if constexpr (kHasCuda) gpu::group_offsets(stream, offsets, rows, segments, ids, out);
}

void find_offsets(const Stream& stream, Indices sorted_ids, int64_t rows, int64_t segments,
                  MutableIndices offsets) {
  if (!stream.target.cuda) return cpu::find_offsets(sorted_ids, rows, segments, offsets);
  if constexpr (kHasCuda) gpu::find_offsets(stream, sorted_ids, rows, segments, offsets);
}

void number_elements(const Stream& stream, const ElementIds& ids) {
  if (ids.shape.elements() == 0) return;
  if (!stream.target.cuda) return cpu::number_elements(ids);
  if constexpr (kHasCuda) gpu::number_elements(stream, ids);
}

}  // namespace baracuda
