// Keeps PyTorch's picks among tied elements on the CPU, where no rule describes them: our kernel
// orders all the lines, and PyTorch's does again those in which a tie matters.
//
// Lines are [outer, length, inner] and run along the middle dim, as do the results.
#pragma once

#include <ATen/Dispatch.h>
#include <torch/csrc/stable/c/shim.h>

#include "arguments.h"

namespace baracuda::gate {

// A mask of [outer, inner]. `test` takes a function that reads the line, and the line's two
// indices. PyTorch's operators could do this too, but a few of them cost more than a small top-k.
template <class Test>
Tensor lines_where(const Tensor& lines, const Test& test) {
  constexpr int64_t kTaskElements = 1 << 15;
  const Tensor mask = at::empty({lines.size(0), lines.size(2)}, at::kBool);
  bool* const marks = mask.mutable_data_ptr<bool>();
  AT_DISPATCH_ALL_TYPES_AND2(at::kHalf, at::kBFloat16, lines.scalar_type(), "lines_where", [&] {
    const auto keys = lines.accessor<const scalar_t, 3>();
    auto task = [&](int64_t begin, int64_t end) {
      for (int64_t line = begin; line < end; ++line) {
        const int64_t outer = line / keys.size(2), inner = line % keys.size(2);
        const scalar_t* const first = &keys[outer][0][inner];
        marks[line] = test([first, step = keys.stride(1)](int64_t i) { return first[i * step]; },
                           outer, inner);
      }
    };
    // Unlike at::parallel_for, this needs no OpenMP from our compiler.
    torch_parallel_for(
        0, mask.numel(), std::max<int64_t>(kTaskElements / lines.size(1), 1),
        [](int64_t begin, int64_t end, void* run) {
          (*static_cast<decltype(task)*>(run))(begin, end);
        },
        &task);
  });
  return mask;
}

inline int64_t count_marks(const Tensor& mask) {
  const bool* const marks = mask.const_data_ptr<bool>();
  return std::count(marks, marks + mask.numel(), true);
}

// The sorted lines that hold a tie, or NaN.
inline Tensor tied_in(const Tensor& sorted, bool descending) {
  return lines_where(sorted, [=, length = sorted.size(1)](auto key, int64_t, int64_t) {
    bool ordered = true;
    for (int64_t i = 1; i < length; ++i)
      ordered &= descending ? key(i) < key(i - 1) : key(i - 1) < key(i);
    return !ordered;
  });
}

// The lines whose key at a position, one for each, has an equal there or is NaN.
inline Tensor tied_at(const Tensor& lines, const Tensor& positions) {
  const auto position = positions.accessor<const int64_t, 3>();
  return lines_where(lines, [=, length = lines.size(1)](auto key, int64_t outer, int64_t inner) {
    const auto picked = key(position[outer][0][inner]);
    int64_t equals = 0;
    for (int64_t i = 0; i < length; ++i) equals += key(i) == picked;
    return equals != 1;
  });
}

// The lines of one key each in which that is NaN.
inline Tensor nan_in(const Tensor& values) {
  return lines_where(values, [](auto key, int64_t, int64_t) { return key(0) != key(0); });
}

struct Picks {
  Pair pair;
  Tensor tied;  // the mask of the lines for which another answer may be as right
};

// Whether so many lines are likely to tie that doing them twice would cost more than we save. Keys
// of 16 bits and integers are taken to, unless a fair sample says otherwise.
inline bool ties_are_common(const Tensor& lines, c10::function_ref<Picks(const Tensor&)> ours) {
  constexpr int64_t kSampleShare = 64, kFairSample = 8, kCommonShare = 5;
  const int64_t dim = lines.size(0) >= lines.size(2) ? 0 : 2;
  const int64_t sampled = lines.size(dim) / kSampleShare;
  if (sampled < kFairSample && (!is_float(lines) || lines.element_size() < 4)) return true;
  if (sampled == 0) return false;
  const Tensor tied = ours(lines.narrow(dim, 0, sampled)).tied;
  return count_marks(tied) * kCommonShare > tied.numel();
}

// `theirs` takes the rows of a matrix, and gives a matrix.
inline Pair redo_tied(const Tensor& lines, const Picks& picks,
                      c10::function_ref<Pair(const Tensor&)> theirs) {
  if (count_marks(picks.tied) == 0) return picks.pair;
  const Tensor found = picks.tied.nonzero();
  const Indices tied({std::optional(found.select(1, 0)), std::optional(found.select(1, 1))});
  const auto [values, positions] = theirs(lines.transpose(1, 2).index(tied));
  std::get<0>(picks.pair).transpose(1, 2).index_put_(tied, values);
  std::get<1>(picks.pair).transpose(1, 2).index_put_(tied, positions);
  return picks.pair;
}

}  // namespace baracuda::gate
