// Launch shapes for grouping and counting on the GPU.
#pragma once

#include "grouping/kernels.h"
#include "grouping/tuning.h"
#include "primitives/radix_plan.h"

namespace baracuda {

inline RadixProblem grouping_problem(int64_t rows, int64_t segments, bool wide,
                                     const Target& target) {
  const int size = index_size(wide);
  return {1, rows, size, size, ceil_log2(segments + 1), GroupingTuning::kRadixDigitBits, target};
}

// Counting in shared memory. The segments are cut into `windows`, each with its share of the
// multiprocessors, whose blocks read all the ids between them. Counters are as wide as that allows.
struct HistogramShape {
  static constexpr int kThreads = 1024;
  static constexpr int kSpillSlots = 1024;
  static constexpr int kSpillBytes =
      kSpillSlots * 2 * sizeof(uint32_t);                  // an owner and a count each
  static constexpr int kLogWidest = 5, kLogNarrowest = 2;  // counters have 32, 16, 8 or 4 bits

  HistogramShape(int64_t rows, int64_t segments, const Target& target) {
    using Tuning = GroupingTuning;
    const int64_t bits =
        8 * (std::min<int64_t>(Tuning::kMaxHistogramBytes, target.shared_bytes) - kSpillBytes);
    for (log_bits = kLogWidest;; --log_bits) {
      windows = ceil_div(segments << log_bits, bits);
      if (windows <= Tuning::kMaxHistogramWindows || log_bits == kLogNarrowest) break;
    }
    window = round_up(ceil_div(segments, windows), 32);
    parts = std::clamp<int64_t>(rows / Tuning::kMinHistogramRows, 1,
                                std::max<int64_t>(target.multiprocessors / windows, 1));
    pays = windows <= Tuning::kMaxHistogramWindows &&
           rows * Tuning::kCountersPerHistogramRow >= parts * segments &&
           parts * windows * 2 > target.multiprocessors;
  }

  constexpr int64_t shared_bytes() const { return kSpillBytes + (window << log_bits) / 8; }

  int64_t windows, window, parts;
  int log_bits;
  bool pays;
};

}  // namespace baracuda
