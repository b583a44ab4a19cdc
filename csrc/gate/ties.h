// Keeps PyTorch's picks among tied elements on the CPU, where no rule describes them: our kernel
// orders all the lines, and PyTorch's does again those in which a tie matters.
//
// Lines are [outer, length, inner] and run along the middle dim, as do the results.
#pragma once

#include "arguments.h"

namespace baracuda::gate {

struct Picks {
  Pair pair;
  Tensor untied;  // [outer, inner]: whether only one answer was right
};

// NaN counts as a tie.
inline Tensor strictly_ordered(const Tensor& sorted, bool descending) {
  const Tensor earlier = sorted.slice(1, 0, -1), later = sorted.slice(1, 1);
  return (descending ? earlier.gt(later) : earlier.lt(later)).all(1);
}

// For one value of each line.
inline Tensor occurs_once(const Tensor& lines, const Tensor& values) {
  return lines.eq(values).sum(1, false, at::kInt).eq(1);
}

// Whether so many lines are likely to tie that doing them twice would cost more than we save.
inline bool ties_are_common(const Tensor& lines, c10::function_ref<Picks(const Tensor&)> ours) {
  constexpr int64_t kMinLinesToSample = 8, kSampleShare = 32, kCommonShare = 3;
  const int64_t dim = lines.size(0) >= lines.size(2) ? 0 : 2, count = lines.size(dim);
  if (count < kMinLinesToSample) return !is_float(lines) || lines.element_size() < 4;
  const Tensor untied =
      ours(lines.narrow(dim, 0, std::max<int64_t>(count / kSampleShare, 1))).untied;
  return (untied.numel() - untied.sum().item<int64_t>()) * kCommonShare > untied.numel();
}

// `theirs` takes the rows of a matrix, and gives a matrix.
inline Pair redo_tied(const Tensor& lines, const Picks& picks,
                      c10::function_ref<Pair(const Tensor&)> theirs) {
  if (picks.untied.all().item<bool>()) return picks.pair;
  const Tensor tied = picks.untied.logical_not();
  const Indices mask({std::optional(tied)});
  const auto [values, positions] = theirs(lines.transpose(1, 2).index(mask));
  std::get<0>(picks.pair).transpose(1, 2).index_put_(mask, values);
  std::get<1>(picks.pair).transpose(1, 2).index_put_(mask, positions);
  return picks.pair;
}

}  // namespace baracuda::gate
