// Launchers of running sums inside segments. Arrays are contiguous, and none is empty.
#pragma once

#include "common/target.h"
#include "primitives/spans.h"

namespace baracuda {

struct ScanJob {
  Spans spans;  // with a grouping, but no offsets
  bool exclusive, reverse;
  void* out;
};

// Integers are added as unsigned ones, which wrap round.
template <class T, class Float>
using RunningSum = typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>,
                                               std::common_type<Accumulator<T>, Float>>::type;

namespace cpu {
void segment_cumsum(const ScanJob& job);
}

namespace gpu {
void segment_cumsum(const Stream& stream, const ScanJob& job, void* workspace);
}

}  // namespace baracuda
