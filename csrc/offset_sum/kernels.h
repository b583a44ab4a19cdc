// Launchers of sums and means between offsets, which need no id for each row. Arrays are
// contiguous and the output is not empty.
#pragma once

#include "common/lines.h"
#include "common/target.h"
#include "primitives/reducers.h"

namespace baracuda {

// Each matrix of `shape` is cut into `segments` by the same offsets, of which there is one more.
struct OffsetRuns {
  Lines shape;
  Indices offsets;
  int64_t segments;

  BARACUDA_INLINE int64_t rows() const { return shape.outer * shape.length; }
  BARACUDA_INLINE int64_t clamped(int64_t offset) const {
    return offset < 0 ? 0 : offset > shape.length ? shape.length : offset;
  }
};

struct OffsetSumJob {
  OffsetRuns runs;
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
