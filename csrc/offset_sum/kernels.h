// Launchers of sums and means between offsets, which need no id for each row. Arrays are
// contiguous and the output is not empty.
//
// The work is one path: every row, with a stop at each offset (Merrill and Garland's "merge-based"
// decomposition). Tiles are equal stretches of it, so neither long nor empty segments unbalance
// them. A tile leaves the sums before its first stop and after its last for a second step.
#pragma once

#include "common/lines.h"
#include "common/target.h"
#include "primitives/reducers.h"

namespace baracuda {

// The matrices of `shape` are walked one after another. A stop ends the segment before it, except a
// matrix's first, which ends rows that are skipped.
struct OffsetPath {
  Lines shape;
  Indices offsets;
  int64_t offset_count;

  BARACUDA_INLINE int64_t rows() const { return shape.outer * shape.length; }
  BARACUDA_INLINE int64_t stops() const { return shape.outer * offset_count; }
  BARACUDA_INLINE int64_t steps() const { return rows() + stops(); }

  // The steps before a stop. If the offsets do not ascend, neither do these.
  BARACUDA_INLINE int64_t step_of(int64_t stop) const {
    if (stop < 0) return -1;
    const int64_t matrix = matrix_of(stop), offset = offsets[stop - matrix * offset_count];
    return stop + matrix * shape.length +
           (offset < 0              ? 0
            : offset > shape.length ? shape.length
                                    : offset);
  }
  // The row of the output that a stop ends, or -1.
  BARACUDA_INLINE int64_t segment_of(int64_t stop) const {
    const int64_t matrix = matrix_of(stop);
    return stop == matrix * offset_count ? -1 : stop - matrix - 1;
  }
  // `stop` may be one past the last.
  BARACUDA_INLINE bool skips_rows_before(int64_t stop) const {
    return stop == stops() || segment_of(stop) < 0;
  }
  BARACUDA_INLINE int64_t segments_before(int64_t stop) const {
    return stop > 0 ? stop - matrix_of(stop - 1) - 1 : 0;
  }

 private:
  BARACUDA_INLINE int64_t matrix_of(int64_t stop) const {
    return shape.outer > 1 ? stop / offset_count : 0;
  }
};

struct OffsetSumJob {
  OffsetPath path;
  const void* data;
  void* out;
  bool mean;

  template <class T, class A>
  BARACUDA_INLINE T finish(A sum, int64_t rows) const {
    if constexpr (!std::is_integral_v<T>) {
      if (mean && rows > 1) sum = average(sum, rows);
    }
    return static_cast<T>(static_cast<Accumulator<T>>(sum));
  }
};

// For sums of any number of terms.
template <class T>
using LongSum = std::conditional_t<std::is_integral_v<T>, T, double>;

namespace cpu {
void offset_sum(const OffsetSumJob& job, void* workspace);
}

namespace gpu {
void offset_sum(const Stream& stream, const OffsetSumJob& job, void* workspace);
}

}  // namespace baracuda
