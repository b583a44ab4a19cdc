// Launchers of the grouping family: between ids, their sorted order, offsets and counts.
#pragma once

#include <algorithm>

#include "common/workspace.h"
#include "grouping/element_ids.h"
#include "primitives/row_problem.h"

namespace baracuda {

// The ids in stable ascending order, skipped ones last and replaced by `segments`, and the row that
// each came from. A caller may pass anything as one, so kernels check both before they use them.
template <class Array>
struct BasicGrouping {
  Array ids, rows;
};
using Grouping = BasicGrouping<Indices>;
using MutableGrouping = BasicGrouping<MutableIndices>;

inline bool needs_wide_grouping(int64_t rows, int64_t segments) {
  return needs_wide_positions(std::max(rows, segments));
}

size_t group_workspace(int64_t rows, int64_t segments, bool wide, const Target& target);
// How many times a GPU reads and writes the ids to group them.
int group_passes(int64_t segments);

// These four serve both devices. `offsets` has one more entry than there are segments.
void group(const Stream& stream, Ids ids, int64_t rows, int64_t segments, MutableGrouping out,
           void* workspace);
// The same without a sort, and each row's id too. It is a valid grouping whatever the offsets hold.
void group_offsets(const Stream& stream, Indices offsets, int64_t rows, int64_t segments,
                   int64_t* ids, MutableGrouping out);
// Segment k is the places offsets[k] up to offsets[k + 1] of a grouping.
void find_offsets(const Stream& stream, Indices sorted_ids, int64_t rows, int64_t segments,
                  MutableIndices offsets);
void number_elements(const Stream& stream, const ElementIds& ids);

namespace cpu {
void group(Indices ids, int64_t rows, int64_t segments, MutableGrouping out, void* workspace);
void group_offsets(Indices offsets, int64_t rows, int64_t segments, int64_t* ids,
                   MutableGrouping out);
void find_offsets(Indices sorted_ids, int64_t rows, int64_t segments, MutableIndices offsets);
void number_elements(const ElementIds& ids);
}  // namespace cpu

namespace gpu {
void group(const Stream& stream, Ids ids, int64_t rows, int64_t segments, MutableGrouping out,
           void* workspace);
void group_offsets(const Stream& stream, Indices offsets, int64_t rows, int64_t segments,
                   int64_t* ids, MutableGrouping out);
void find_offsets(const Stream& stream, Indices sorted_ids, int64_t rows, int64_t segments,
                  MutableIndices offsets);
void number_elements(const Stream& stream, const ElementIds& ids);
// Counts each segment's rows. The grouping may be absent.
void count_rows(const Stream& stream, Indices ids, Grouping grouping, int64_t rows,
                int64_t segments, MutableIndices counts);
}  // namespace gpu

// Room to group the ids, unless the caller has done so.
class GroupingBuffers {
 public:
  GroupingBuffers(Workspace& workspace, const RowProblem& p, const Target& target,
                  bool wanted = true) {
    const int64_t rows = wanted && !p.has_grouping ? p.rows : 0;
    const bool wide = needs_wide_grouping(p.rows, p.segments);
    made_.ids = {workspace.take(rows * index_size(wide)), wide};
    made_.rows = {workspace.take(rows * index_size(wide)), wide};
    scratch_ = workspace.take(group_workspace(rows, p.segments, wide, target));
  }

  // The caller's grouping, or a new one in these buffers.
  Grouping grouping(const Stream& stream, const RowProblem& p, Ids ids, Grouping given) const {
    if (p.has_grouping) return given;
    group(stream, ids, p.rows, p.segments, made_, scratch_);
    return {{made_.ids.data, made_.ids.wide}, {made_.rows.data, made_.rows.wide}};
  }

 private:
  MutableGrouping made_;
  void* scratch_;
};

// The first place in [low, high) of an ascending list that holds `value` or more; else `high`.
BARACUDA_INLINE int64_t first_place(Indices list, int64_t low, int64_t high, int64_t value) {
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (list[middle] < value) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace baracuda
