// Handlers for sorts and selections. Which of tied elements a row gets never depends on the rest of
// the batch: it is PyTorch's pick, or else ours for every number of such rows.
#pragma once

#include <ATen/ExpandUtils.h>

#include "settings.h"
#include "ties.h"

namespace baracuda::gate::handlers {

// On a GPU, PyTorch sorts up to this many keys by a network that does not keep ties in order.
constexpr int64_t kMaxUnstableKeys = 32;
// On the CPU, even random float32 rows of this length mostly hold a tie.
constexpr int64_t kMinAlwaysTiedRow = 1 << 13;
// On the CPU, PyTorch's top-k of at most this share of a row is sorted, whether asked for or not.
constexpr int64_t kAlwaysSortedShare = 64;

inline Reason why_not_keys(const Tensor& x) {
  return is_float(x) || is_integer(x) ? why_not_tensors(x) : kDType;
}

inline Reason why_not_lines(const Tensor& x, int64_t& dim) {
  if (x.numel() == 0 || x.dim() == 0) return kTooSmall;
  return wrap_dim(x, dim) ? kNone : kRefused;
}

inline Reason why_not_order(Kind kind, const Tensor& x, int64_t dim) {
  if (const Reason reason = too_small(kind, x, x.numel(), x.size(dim))) return reason;
  return why_not_keys(x);
}

// Whether rows of this length get our order of ties on the CPU, because even one alone is routed.
inline bool always_ours(Kind kind, const Tensor& x, int64_t length) {
  return length >= kMinAlwaysTiedRow && !too_small(kind, x, length, length);
}

// Results along the middle of three dims, in the shape that PyTorch gives them for `x`.
inline Pair shaped(const Pair& pair, const Tensor& x, int64_t dim, bool keepdim = true) {
  const auto& [values, positions] = pair;
  const at::DimVector shape = keepdim ? shape_with(x, dim, values.size(1)) : shape_with(x, dim, {});
  return {values.view(shape), positions.view(shape)};
}

// Our selections may copy lines that do not lie one after the other. To bound that memory, such
// lines take turns. `count` is as for select_workspace().
inline Pair in_turns(const Tensor& lines, int64_t count,
                     c10::function_ref<Pair(const Tensor&)> select) {
  constexpr int64_t kMinTurnBytes = 16 << 20;  // which repay their launches
  const int64_t bytes = lines.nbytes(), room = std::max(spare_bytes(bytes), kMinTurnBytes);
  const int64_t dim = lines.size(0) >= lines.size(2) ? 0 : 2;
  const bool copies = bytes > room && lines.size(dim) > 1 &&
                      (!lines.is_contiguous() ||
                       (lines.size(2) > 1 && native::select_workspace(lines, count) > room));
  if (!copies) return select(lines);
  const std::array<int64_t, 3> shape{lines.size(0), std::max<int64_t>(count, 1), lines.size(2)};
  const Tensor values = lines.new_empty(shape), positions = lines.new_empty(shape, at::kLong);
  const int64_t step = std::max<int64_t>(room / (bytes / lines.size(dim)), 1);
  for (int64_t start = 0; start < lines.size(dim); start += step) {
    const auto rows_of = [&](const Tensor& x) {
      return x.slice(dim, start, start + step).transpose(1, 2);
    };
    const Tensor rows = rows_of(lines).contiguous();
    const auto [found, found_at] = select(rows.view({-1, lines.size(1), 1}));
    rows_of(values).copy_(found.view({rows.size(0), rows.size(1), -1}));
    rows_of(positions).copy_(found_at.view({rows.size(0), rows.size(1), -1}));
  }
  return {values, positions};
}

inline Outcome<Pair> sort(const Tensor& x, std::optional<bool> stable, int64_t dim,
                          bool descending) {
  if (const Reason reason = why_not_lines(x, dim)) return reason;
  if (const Reason reason = why_not_order(kSort, x, dim)) return reason;
  const int64_t length = x.size(dim);
  const bool keeps_our_ties =
      stable.value_or(false) ||
      (x.is_cuda() ? length > kMaxUnstableKeys : always_ours(kSort, x, length));
  // On the CPU, PyTorch leaves an expanded row as it is.
  if (!keeps_our_ties && (x.is_cuda() || x.stride(dim) == 0)) return kTheirOrder;

  // PyTorch's results keep the order that the dims have in memory, so sort `x` as it lies there.
  const std::vector<int64_t> strides = x.is_non_overlapping_and_dense()
                                           ? x.strides().vec()
                                           : at::infer_dense_strides(x.sizes(), x.strides());
  const at::DimVector order = memory_order(strides);
  const Tensor in_memory = x.permute(order);
  dim = std::find(order.begin(), order.end(), dim) - order.begin();
  Pair pair;
  if (keeps_our_ties) {
    pair = native::sort(in_memory, dim, descending);
  } else {
    const auto ours = [&](const Tensor& lines) {
      const Pair sorted = native::sort(lines, 1, descending);
      return Picks{sorted, tied_in(std::get<0>(sorted), descending)};
    };
    const Tensor lines = lines_of(in_memory, dim);
    if (ties_are_common(lines, ours)) return kTheirOrder;
    pair =
        redo_tied(lines, ours(lines), [&](const Tensor& rows) { return rows.sort(1, descending); });
  }
  std::get<0>(pair).as_strided_(x.sizes(), strides);
  std::get<1>(pair).as_strided_(x.sizes(), strides);
  return pair;
}

inline Outcome<Pair> topk_on_cpu(const Tensor& x, int64_t k, int64_t dim, bool largest,
                                 bool sorted) {
  const int64_t length = x.size(dim), count = std::min(k + 1, length);
  if (!sorted && k > 1 && k * kAlwaysSortedShare > length) return kTheirOrder;
  // One more than is asked for shows a tie at the cut.
  const auto ours = [&](const Tensor& lines) {
    const auto [values, positions] = in_turns(
        lines, count, [&](const Tensor& part) { return native::topk(part, count, 1, largest); });
    const auto first = [&](const Tensor& found) { return found.narrow_copy(1, 0, k); };
    return Picks{{first(values), first(positions)}, tied_in(values, largest)};
  };
  const Tensor lines = lines_of(x, dim);
  if (ties_are_common(lines, ours)) return kTheirOrder;
  const auto theirs = [&](const Tensor& rows) { return rows.topk(k, 1, largest, sorted); };
  return shaped(redo_tied(lines, ours(lines), theirs), x, dim);
}

// On a GPU, PyTorch takes the same elements as we do, but for the signs of zeros. It lists them by
// position, those tied at the cut last, and then sorts that list if asked to.
inline Outcome<Pair> topk(const Tensor& x, const c10::SymInt& wanted, int64_t dim, bool largest,
                          bool sorted) {
  if (const Reason reason = why_not_lines(x, dim)) return reason;
  const int64_t k = wanted.expect_int(), length = x.size(dim);
  if (k < 0 || k > length) return kRefused;
  if (k == 0) return kTooSmall;
  const bool reorders = x.is_cuda() && k > 1 && (!sorted || k <= kMaxUnstableKeys);
  if (const Reason reason = why_not_order(reorders ? kShortTopk : kTopk, x, dim)) return reason;
  if (!x.is_cuda()) return topk_on_cpu(x, k, dim, largest, sorted);

  constexpr int64_t kMaxReorderedShare = 16;  // of a row
  if (reorders && k * kMaxReorderedShare > length) return kTheirOrder;
  const Pair ours = in_turns(lines_of(x, dim), k, [&](const Tensor& part) {
    return is_float(x) ? native::topk_by_signs(part, k, 1, largest)
                       : native::topk(part, k, 1, largest, !reorders);
  });
  if (!reorders) return shaped(ours, x, dim);
  // So its top-k of just those elements, in the order of their positions, has the order of its own.
  const auto [positions, by_position] = native::sort(std::get<1>(ours), 1, false);
  const auto [values, picked] =
      std::get<0>(ours).gather(1, by_position).topk(k, 1, largest, sorted);
  return shaped({values, positions.gather(1, picked)}, x, dim);
}

// PyTorch's GPU kernels for one rank pick among ties in ways that we could only follow with another
// pass, or not at all. Ours are no slower on small inputs, so they take every size. Under PyTorch's
// deterministic flag they take none, which keeps its errors.
inline Reason why_not_rank(const Tensor& x, int64_t dim) {
  if (!x.is_cuda()) return why_not_order(kRank, x, dim);
  return pytorch_is_deterministic() ? kTheirOrder : why_not_keys(x);
}

inline Outcome<Pair> kthvalue(const Tensor& x, const c10::SymInt& wanted, int64_t dim,
                              bool keepdim) {
  if (const Reason reason = why_not_lines(x, dim)) return reason;
  const int64_t k = wanted.expect_int();
  if (k < 1 || k > x.size(dim)) return kRefused;
  if (const Reason reason = why_not_rank(x, dim)) return reason;
  const auto select = [&](const Tensor& lines) {
    return in_turns(lines, 0, [&](const Tensor& part) { return native::kthvalue(part, k, 1); });
  };
  const Tensor lines = lines_of(x, dim);
  if (x.is_cuda()) return shaped(select(lines), x, dim, keepdim);
  const auto ours = [&](const Tensor& part) {
    const Pair found = select(part);
    return Picks{found, tied_at(part, std::get<1>(found))};
  };
  if (ties_are_common(lines, ours)) return kTheirOrder;
  const auto theirs = [&](const Tensor& rows) { return rows.kthvalue(k, 1, true); };
  return shaped(redo_tied(lines, ours(lines), theirs), x, dim, keepdim);
}

// PyTorch's CPU kernel breaks ties by position, as ours does, except in a row of only NaN.
template <bool kSkipsNan>
Outcome<Pair> median(const Tensor& x, int64_t dim, bool keepdim) {
  if (const Reason reason = why_not_lines(x, dim)) return reason;
  if (const Reason reason = why_not_rank(x, dim)) return reason;
  const Tensor lines = lines_of(x, dim);
  Pair pair =
      in_turns(lines, 0, [](const Tensor& part) { return native::median(part, 1, kSkipsNan); });
  if (kSkipsNan && !x.is_cuda()) {
    pair = redo_tied(lines, {pair, nan_in(std::get<0>(pair))},
                     [](const Tensor& rows) { return rows.nanmedian(1, true); });
  }
  return shaped(pair, x, dim, keepdim);
}

template <bool kSkipsNan>
Outcome<Tensor> median_of_all(const Tensor& x) {
  if (x.numel() == 0 || x.dim() == 0) return kTooSmall;
  if (const Reason reason = too_small(kRank, x, x.numel(), x.numel())) return reason;
  if (const Reason reason = why_not_keys(x)) return reason;
  return std::get<0>(native::median(x.reshape(-1), 0, kSkipsNan)).squeeze_(0);
}

}  // namespace baracuda::gate::handlers
