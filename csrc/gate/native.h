// The operators of libbaracuda, reached through the dispatcher.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>

#include "outcome.h"

namespace baracuda::gate {

using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr DispatchKeySet kAfterGate(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
constexpr DispatchKeySet kDeviceKeys = kAfterGate.remove(DispatchKey::PythonDispatcher);

// While one lives, this thread's calls go straight to the device's kernel. No mode sees them,
// autograd saves nothing for them, and none of the kernels that are written in Python runs.
class Unobserved {
  c10::impl::ExcludeDispatchKeyGuard guard_{DispatchKeySet(DispatchKeySet::FULL) -
                                            kDeviceKeys.add(DispatchKey::BackendSelect)};
};

// The stable ABI carries a message, but no type of exception.
inline bool is_out_of_memory(const std::exception& error) {
  return std::string_view(error.what()).find("out of memory") != std::string_view::npos;
}

// Memory ran out after a handler had written, so PyTorch must not try the call again.
struct OutOfMemoryMidway : c10::OutOfMemoryError {
  using c10::OutOfMemoryError::OutOfMemoryError;
};

namespace native {

class Operator {
 public:
  explicit Operator(const char* name)
      : handle_(c10::Dispatcher::singleton().findSchemaOrThrow(name, "")) {}

  torch::jit::Stack operator()(torch::jit::Stack stack) const {
    handle_.callBoxed(stack);
    return stack;
  }

  Pair pair(torch::jit::Stack arguments) const {
    const torch::jit::Stack results = (*this)(std::move(arguments));
    return {results[0].toTensor(), results[1].toTensor()};
  }

 private:
  c10::OperatorHandle handle_;
};

inline bool needs_int64(int64_t count) { return count >= INT32_MAX; }

inline Tensor select(const Tensor& x, int64_t dim, const Tensor& ids, bool wraps) {
  static const Operator op("baracuda::_checked_select");
  return op({x, dim, ids, wraps})[0].toTensor();
}

inline void add(const Tensor& dst, int64_t dim, const Tensor& ids, const Tensor& src, double alpha,
                bool repeats, bool wraps) {
  static const Operator op("baracuda::_checked_add_");
  op({dst, dim, ids, src, alpha, repeats, wraps});
}

// The workspace for a sum of [outer, rows, inner] into so many segments, of elements like these.
inline int64_t add_workspace(const Tensor& like, const std::vector<int64_t>& sizes) {
  static const Operator op("baracuda::_index_add_plan");
  return op({sizes, like.scalar_type(), int64_t{like.get_device()}, false, {}, {}})[0]
      .toIntVector()[1];
}

inline Tensor group(const Tensor& ids, int64_t size) {
  static const Operator op("baracuda::_checked_group");
  return op({ids, size, needs_int64(std::max(ids.numel(), size)), false})[0].toTensor();
}

// A segment without rows gets position -1.
inline Pair extremum(bool largest, const Tensor& src, const Tensor& ids, int64_t size, int64_t dim,
                     const Tensor& grouping) {
  static const Operator max("baracuda::_segment_max"), min("baracuda::_segment_min");
  return (largest ? max : min).pair({src, ids, size, dim, grouping, -1});
}

inline Tensor extreme_values(bool largest, const Tensor& src, const Tensor& ids, int64_t size,
                             int64_t dim, const Tensor& grouping) {
  static const Operator max("baracuda::_segment_max_values"), min("baracuda::_segment_min_values");
  return (largest ? max : min)({src, ids, size, dim, grouping})[0].toTensor();
}

// For an index of [before, rows, after], each element's place in [before, size, after], or -1.
inline Tensor element_ids(const Tensor& index, int64_t size) {
  static const Operator op("baracuda::_element_ids");
  return op({index, size, needs_int64(index.size(0) * size * index.size(2))})[0].toTensor();
}

inline Pair sort(const Tensor& x, int64_t dim, bool descending) {
  static const Operator op("baracuda::msort");
  return op.pair({x, dim, descending, at::kLong});
}

inline Pair topk(const Tensor& x, int64_t k, int64_t dim, bool largest, bool sorted = true) {
  static const Operator op("baracuda::topk");
  return op.pair({x, k, dim, largest, sorted, at::kLong});
}

// Sorted, for floats on a GPU. As there in PyTorch, 0.0 ranks above -0.0 where they meet at the
// cut.
inline Pair topk_by_signs(const Tensor& x, int64_t k, int64_t dim, bool largest) {
  static const Operator op("baracuda::_topk_by_signs");
  return op.pair({x, k, dim, largest});
}

inline Pair kthvalue(const Tensor& x, int64_t k, int64_t dim) {
  static const Operator op("baracuda::kthvalue");
  return op.pair({x, k, dim, true});
}

inline Pair median(const Tensor& x, int64_t dim, bool skips_nan) {
  static const Operator plain("baracuda::median"), skipping("baracuda::nanmedian");
  return (skips_nan ? skipping : plain).pair({x, dim, true});
}

// For each row of a matrix, the positions of the keys of this rank and of the next. A row with NaN
// gives its first NaN, and -1. So does the last rank give -1 for the next.
inline Tensor neighbours(const Tensor& rows, int64_t rank) {
  static const Operator op("baracuda::_quantile");
  constexpr int64_t kLinear = 0;
  const int64_t last = rows.size(1) - 1;
  // Halfway between the two, where no rounding can change either.
  const double share = rank < last ? (rank + 0.5) / last : 1.0;
  return op({rows, share, 1, kLinear, false})[1].toTensor();
}

// The workspace for the first `count` ranks, or for the median if that is 0, of contiguous lines.
inline int64_t select_workspace(const Tensor& lines, int64_t count) {
  static const Operator op("baracuda::_select_plan");
  const std::vector<int64_t> sizes{lines.size(0), lines.size(1), lines.size(2), 0, count};
  return op({sizes, lines.scalar_type(), int64_t{lines.get_device()}, false, {}, {}})[0]
      .toIntVector()[1];
}

// False for a GPU that the library was not built for, or whose driver is too old for it.
inline bool runs_on(at::Device device) {
  enum Answer : char { kUnknown, kYes, kNo };
  static std::atomic<Answer> answers[std::numeric_limits<c10::DeviceIndex>::max() + 1];
  if (device.is_cpu()) return true;
  std::atomic<Answer>& answer = answers[device.index()];
  if (answer == kUnknown) {
    const Unobserved unobserved;
    try {
      sort(at::empty({2}, at::TensorOptions(at::kInt).device(device)), 0, false);
      answer = kYes;
    } catch (const std::exception& error) {
      if (is_out_of_memory(error)) throw;
      answer = kNo;
    }
  }
  return answer == kYes;
}

}  // namespace native
}  // namespace baracuda::gate
