// The thresholds behind every choice in the grouping family's GPU kernels.
#pragma once

#include "common/basics.h"

namespace baracuda {

struct GroupingTuning {
  static constexpr int64_t kMaxRankedIds = 4096;  // compared all against all, in one launch
  static constexpr int kRadixDigitBits = 9;

  // Counting in shared memory. Every block adds its counters to the table, and enough rows must
  // repay that.
  static constexpr int kMaxHistogramBytes = 208 << 10;
  static constexpr int kMaxHistogramWindows = 4;
  static constexpr int kMinHistogramRows = 8192;  // for each block
  static constexpr int kCountersPerHistogramRow = 4;
};

}  // namespace baracuda
