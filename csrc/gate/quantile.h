// The handler for quantile, which PyTorch takes apart before autograd sees it. So this one runs
// above autograd. Our kernel only finds the two neighbours of each rank. The ranks and the
// interpolation are PyTorch's arithmetic, which differs from ours in rounding and beside an
// infinity.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/quantile_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/stack.h>

#include "ordering.h"

namespace baracuda::gate::handlers {

constexpr int64_t kMaxRanks = 2;  // For more, one sort is as fast.

// Whether PyTorch finds the ranks of float32 rows in float64, as it does from 2.14 on.
inline bool has_wide_ranks() {
  static const bool wide = [] {
    const Unobserved unobserved;
    // Ten times the float32 nearest to 0.7 is just below 7, and in float32 rounds to it.
    const Tensor ranks = at::arange(11, at::kFloat);
    return at::compositeimplicitautograd::quantile(ranks, 0.7, 0, false, "lower").item<float>() < 7;
  }();
  return wide;
}

inline bool is_differentiated(const Tensor& x) {
  return (x.requires_grad() && c10::GradMode::is_enabled()) || x._fw_grad(0).defined();
}

// A quantile lies `weight` of the way from the key of rank `below` to that of rank `above`.
struct Place {
  int64_t below, above;
  std::optional<double> weight;
};

inline std::optional<Place> place_of(double q, const Tensor& x, int64_t length,
                                     std::string_view interpolation) {
  constexpr int64_t kMaxNarrowRow = 1 << 24;
  if (!(q >= 0 && q <= 1) || (length > kMaxNarrowRow && !has_wide_ranks())) return std::nullopt;
  const bool is_narrow = x.scalar_type() == at::kFloat;
  double rank = (is_narrow ? static_cast<float>(q) : q) * static_cast<double>(length - 1);
  if (is_narrow && !has_wide_ranks()) rank = static_cast<float>(rank);
  const int64_t below = std::floor(rank), above = std::ceil(rank), nearest = std::nearbyint(rank);
  if (interpolation == "linear") return Place{below, above, rank - below};
  if (interpolation == "midpoint") return Place{below, above, 0.5};
  if (interpolation == "lower") return Place{below, below};
  if (interpolation == "higher") return Place{above, above};
  if (interpolation == "nearest") return Place{nearest, nearest};
  return std::nullopt;
}

// The positions of the keys below and above a place, as two rows with a column for each row.
inline Tensor positions_around(const Tensor& rows, const Place& place) {
  const Unobserved unobserved;
  const Tensor found = native::neighbours(rows, place.below).t();
  return place.above > place.below ? found.where(found.ge(0), found[0]) : found[0].expand({2, -1});
}

inline bool has_ties_at(const Tensor& rows, const Tensor& positions) {
  const Unobserved unobserved;
  const auto tied = [&](int64_t side) {
    return count_marks(tied_at(rows.unsqueeze(2), positions[side].view({-1, 1, 1})));
  };
  return tied(0) || tied(1);
}

inline Reason why_not_quantile(const Tensor& x, std::optional<int64_t>& dim) {
  if (x.numel() == 0 || x.dim() == 0) return kTooSmall;
  if (dim && !wrap_dim(x, *dim)) return kRefused;
  const int64_t length = dim ? x.size(*dim) : x.numel();
  if (const Reason reason = too_small(kQuantile, x, x.numel(), length)) return reason;
  if (x.scalar_type() != at::kFloat && x.scalar_type() != at::kDouble) return kDType;
  if (const Reason reason = why_not_tensors(x)) return reason;
  if (!is_differentiated(x)) return kNone;
  // We save other tensors than PyTorch, and a checkpoint may recompute where we cannot follow.
  if (!at::SavedTensorDefaultHooks::get_tls_state().stack.empty()) return kSavedTensorHooks;
  return x.is_cuda() && length <= kMaxUnstableKeys ? kTheirOrder : kNone;
}

inline Outcome<Tensor> find_quantiles(const Tensor& x, at::ArrayRef<double> qs, bool is_list,
                                      std::optional<int64_t> dim, bool keepdim,
                                      std::string_view interpolation) {
  const int64_t length = dim ? x.size(*dim) : x.numel();
  std::vector<Place> places;
  for (const double q : qs) {
    const std::optional<Place> place = place_of(q, x, length, interpolation);
    if (!place) return kRefused;
    places.push_back(*place);
  }
  const Tensor rows = (dim ? x.movedim(*dim, -1) : x).contiguous().view({-1, length});
  // A tie decides which element takes the gradient.
  const bool ties_matter =
      is_differentiated(x) && !x.is_cuda() && !always_ours(kQuantile, x, length);
  std::vector<Tensor> results;
  for (const Place& place : places) {
    const Tensor positions = positions_around(rows, place);
    if (ties_matter && has_ties_at(rows, positions)) return kTheirOrder;
    const Tensor flat = positions.add(at::arange(0, rows.numel(), length, positions.options()));
    // Unlike a gather, this does not save `x`, which the program is free to overwrite.
    const Tensor values = rows.view(-1).index_select(0, flat.reshape(-1)).view({2, -1});
    results.push_back(place.weight ? values[0].lerp(values[1], *place.weight) : values[0]);
  }
  at::DimVector shape(keepdim ? x.dim() : 0, 1);
  if (dim) shape = keepdim ? shape_with(x, *dim, 1) : shape_with(x, *dim, {});
  if (!is_list) return results[0].view(shape).clone(at::MemoryFormat::Contiguous);
  // PyTorch's strides, in a tensor that is no view.
  shape.push_back(results.size());
  return at::stack(results, 1).view(shape).movedim(-1, 0).clone();
}

inline Outcome<Tensor> quantile(const Tensor& x, double q, std::optional<int64_t> dim, bool keepdim,
                                std::string_view interpolation) {
  if (const Reason reason = why_not_quantile(x, dim)) return reason;
  return find_quantiles(x, q, false, dim, keepdim, interpolation);
}

inline Outcome<Tensor> quantiles(const Tensor& x, const Tensor& q, std::optional<int64_t> dim,
                                 bool keepdim, std::string_view interpolation) {
  if (const Reason reason = why_not_quantile(x, dim)) return reason;
  if (is_differentiated(q) || q.numel() == 0 || q.numel() > kMaxRanks) return kRanks;
  if (q.is_cuda()) return kRanksOnGpu;
  if (q.dim() > 1 || q.dtype() != x.dtype() || x.is_cuda()) return kRefused;
  std::vector<double> qs;
  for (const Tensor& each : q.reshape(-1).unbind()) qs.push_back(each.item<double>());
  return find_quantiles(x, qs, q.dim() == 1, dim, keepdim, interpolation);
}

}  // namespace baracuda::gate::handlers
