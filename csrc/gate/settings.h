// The gate's copy of the switch's state, which Python writes while other threads read it.
#pragma once

#include <ATen/Context.h>

#include <atomic>
#include <mutex>

#include "outcome.h"

namespace baracuda::gate {

inline std::atomic<bool> deterministic{false};

inline bool pytorch_is_deterministic() { return at::globalContext().deterministicAlgorithms(); }
inline bool sums_must_repeat() { return deterministic || pytorch_is_deterministic(); }

// While any of these lives, PyTorch's deterministic algorithms are on. Its flag is the process's.
class BorrowedFlag {
 public:
  BorrowedFlag() {
    const std::lock_guard lock(mutex_);
    ++borrowers_;
    if (pytorch_is_deterministic()) return;
    earlier_warn_only_ = at::globalContext().deterministicAlgorithmsWarnOnly();
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/true);
  }

  ~BorrowedFlag() {
    const std::lock_guard lock(mutex_);
    if (--borrowers_ > 0 || !earlier_warn_only_) return;
    if (at::globalContext().deterministicAlgorithmsWarnOnly())  // Or the program has set it since.
      at::globalContext().setDeterministicAlgorithms(false, *earlier_warn_only_);
    earlier_warn_only_.reset();
  }

 private:
  static inline std::mutex mutex_;
  static inline int borrowers_ = 0;
  static inline std::optional<bool> earlier_warn_only_;  // empty if the program had the flag on
};

// The rows of _switch/thresholds.py that concern the gate, and their names there.
enum Kind {
  kGather,
  kIndex,
  kSum,
  kPut,
  kReduce,
  kElements,
  kColumns,
  kSort,
  kTopk,
  kShortTopk,
  kRank,
  kQuantile,
  kKindCount
};
constexpr const char* kKindNames[] = {"gather", "index",      "sum",     "put",
                                      "reduce", "elements",   "columns", "sort",
                                      "topk",   "short topk", "rank",    "quantile"};
static_assert(std::size(kKindNames) == kKindCount);

// The ways in which one kind of call qualifies on one device.
struct Thresholds {
  static constexpr int kMaxWays = 4;

  struct {
    std::atomic<double> elements, shortest_row, longest_row;
  } ways[kMaxWays];
  std::atomic<int> count;
};

inline Thresholds thresholds[kKindCount][2];  // for the CPU, then for GPUs

// Why PyTorch's kernel is the faster one on the device of `x`, if it is.
inline Reason too_small(Kind kind, const Tensor& x, int64_t elements, int64_t row) {
  const Thresholds& table = thresholds[kind][x.is_cuda()];
  Reason reason = kSuchRows;
  for (int i = 0; i < table.count; ++i) {
    const auto& least = table.ways[i];
    if (row < least.shortest_row || row > least.longest_row) continue;
    if (elements >= least.elements) return kNone;
    reason = kTooSmall;
  }
  return reason;
}

// The memory that a handler may take for itself, beside operands of so many bytes.
inline int64_t spare_bytes(int64_t operand_bytes) {
  constexpr int64_t kShare = 20, kLeast = 4 << 20;
  return std::max(operand_bytes / kShare, kLeast);
}

}  // namespace baracuda::gate
