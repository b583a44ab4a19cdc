// Where offsets put each row, for both devices.
#pragma once

#include "grouping/kernels.h"

namespace baracuda {

struct OffsetRows {
  BARACUDA_INLINE OffsetRows(Indices offsets, int64_t rows, int64_t segments)
      : offsets(offsets),
        segments(segments),
        begin(within(offsets[0], 0, rows)),
        end(within(offsets[segments], begin, rows)) {}

  // For a row in [begin, end). A binary search never falls as the row rises, even if the offsets
  // do.
  BARACUDA_INLINE int64_t segment_of(int64_t row) const { return segment_of(row, 0, segments - 1); }
  BARACUDA_INLINE int64_t segment_of(int64_t row, int64_t first, int64_t last) const {
    return first_place(offsets, first + 1, last + 1, row + 1) - 1;
  }

  // Rows before the first offset and after the last are skipped, and so go last. `out` may be
  // absent.
  BARACUDA_INLINE void write(int64_t row, int64_t segment, int64_t* ids,
                             MutableGrouping out) const {
    const bool kept = row >= begin && row < end;
    ids[row] = kept ? segment : -1;
    if (!out.ids.data) return;
    const int64_t place = kept ? row - begin : row < begin ? row + end - begin : row;
    out.ids.set(place, kept ? segment : segments);
    out.rows.set(place, row);
  }

  Indices offsets;
  int64_t segments, begin, end;

 private:
  BARACUDA_INLINE static int64_t within(int64_t value, int64_t low, int64_t high) {
    return value < low ? low : value > high ? high : value;
  }
};

}  // namespace baracuda
