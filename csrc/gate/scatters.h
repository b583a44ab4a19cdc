// Handlers for every spelling of a scatter that adds, averages or keeps an extremum. When sums must
// repeat, these take every call for which PyTorch might use atomics, whatever its size or form.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/arange.h>

#include "update.h"

namespace baracuda::gate::handlers {

inline Reason why_not_update(Kind kind, const Tensor& dst, int64_t elements, int64_t count,
                             const Update& how) {
  const bool must_repeat = !how.is_extremum() && sums_must_repeat();
  if (!is_float(dst)) {
    const at::ScalarType type = dst.scalar_type();
    if (!dst.is_complex()) return kNoSum;
    if (!must_repeat || how.fold != Fold::kSum || type == at::kComplexHalf) return kDType;
  }
  if (count == 0 || elements == 0) return kTooSmall;
  return must_repeat ? kNone : too_small(kind, dst, elements, elements / count);
}

inline Reason why_not_write(bool in_place, const Tensor& dst, const Tensor& index,
                            const Tensor& src) {
  if (src.scalar_type() != dst.scalar_type()) return kDType;
  if (const Reason reason = why_not_tensors(dst, index, src)) return reason;
  if (!in_place) return kNone;
  if (refuses_overlap(dst, index) || refuses_overlap(dst, src) || may_overlap_itself(dst))
    return kOverlap;
  // Otherwise they would have to be copied.
  return sums_must_repeat() || (lie_apart(dst, index) && lie_apart(dst, src)) ? kNone : kOverlap;
}

inline Tensor written(bool in_place, const Tensor& dst) {
  return in_place ? dst : dst.clone(at::MemoryFormat::Contiguous);
}

inline Kind kind_of(const Update& how) {
  return how.fold == Fold::kSum && how.include_self ? kSum : kReduce;
}

inline Outcome<Tensor> update_by_ids(bool in_place, const Tensor& dst, int64_t dim,
                                     const Tensor& ids, const Tensor& src, const Update& how) {
  if (const Reason reason = why_not_update(kind_of(how), dst, src.numel(), ids.numel(), how))
    return reason;
  if (ids.dim() != 1 || dst.dim() == 0) return kNotRows;
  if (!wrap_dim(dst, dim) || !src.sizes().equals(shape_with(dst, dim, ids.numel())))
    return kRefused;
  if (const Reason reason = why_not_write(in_place, dst, ids, src)) return reason;
  if (refuses_ids(ids, dst.size(dim), false)) return kRefused;
  if (takes_more_memory(dst, dim, ids, src, how)) return kMoreMemory;
  const Tensor out = written(in_place, dst);
  update_rows(out, dim, ids, src, how);
  return out;
}

// The part of `x` that an index in the style of scatter covers, with all of `whole_dim`. Undefined
// if the index is too large.
inline Tensor covered(Tensor x, const Tensor& index, int64_t whole_dim = -1) {
  if (x.dim() != index.dim()) return {};
  for (int64_t d = 0; d < x.dim(); ++d) {
    if (d == whole_dim || index.size(d) == x.size(d)) continue;
    if (index.size(d) > x.size(d)) return {};
    x = x.narrow(d, 0, index.size(d));
  }
  return x;
}

inline Outcome<Tensor> update_by_index(bool in_place, const Tensor& dst, int64_t dim,
                                       const Tensor& index, const Tensor& src, const Update& how) {
  if (index.dim() == 0) return kTooSmall;
  if (!wrap_dim(index, dim)) return kRefused;
  const int64_t elements = index.numel(), count = index.size(dim);
  const bool by_rows = repeats_ids(index, dim);
  if (const Reason reason =
          why_not_update(by_rows ? kind_of(how) : kElements, dst, elements, count, how))
    return reason == kSuchRows && !by_rows ? kNotRows : reason;
  if (!by_rows && how.is_extremum()) return kNoSum;
  // PyTorch's CPU kernel already repeats.
  if (!by_rows && !dst.is_cuda() && too_small(kElements, dst, elements, elements / count))
    return kNotRows;

  const auto table_of = [&](const Tensor& x) {
    return covered(x.dim() ? x : x.unsqueeze(0), index, dim);
  };
  const Tensor table = table_of(dst), rows = covered(src, index);
  if (!table.defined() || !rows.defined()) return kRefused;
  if (const Reason reason = why_not_write(in_place, dst, index, src)) return reason;
  const Tensor ids = by_rows ? repeated_ids(index, dim) : index;
  const int64_t size = table.size(dim);
  if (refuses_ids(ids, size, false)) return kRefused;
  if (by_rows && takes_more_memory(table, dim, ids, rows, how)) return kMoreMemory;

  const Tensor out = written(in_place, dst);
  if (by_rows) {
    update_rows(table_of(out), dim, ids, rows, how);
  } else {
    update_elements(table_of(out), native::element_ids(lines_of(index, dim), size), rows, how);
  }
  return out;
}

inline std::optional<Fold> fold_named(std::string_view name) {
  if (name == "sum") return Fold::kSum;
  if (name == "mean") return Fold::kMean;
  if (name == "amax") return Fold::kMax;
  if (name == "amin") return Fold::kMin;
  return std::nullopt;
}

// PyTorch converts alpha to the table's dtype, and refuses one that overflows there.
inline bool takes_alpha(const Tensor& dst, const at::Scalar& alpha) {
  if (alpha.isComplex() || alpha.isBoolean()) return false;
  const at::ScalarType type = c10::toRealValueType(dst.scalar_type());
  const double most = type == at::kDouble     ? std::numeric_limits<double>::max()
                      : type == at::kHalf     ? double{std::numeric_limits<at::Half>::max()}
                      : type == at::kBFloat16 ? double{std::numeric_limits<at::BFloat16>::max()}
                                              : std::numeric_limits<float>::max();
  return std::abs(alpha.toDouble()) <= most;
}

inline Outcome<Tensor> index_add(bool in_place, const Tensor& dst, int64_t dim, const Tensor& ids,
                                 const Tensor& src, const at::Scalar& alpha) {
  if (takes_alpha(dst, alpha))
    return update_by_ids(in_place, dst, dim, ids, src, {.alpha = alpha.toDouble()});
  if (!dst.is_complex() || !alpha.isComplex() || !sums_must_repeat()) return kAlpha;
  if (const Reason reason = why_not_write(in_place, dst, ids, src)) return reason;
  return update_by_ids(in_place, dst, dim, ids, src.mul(alpha), {});
}

inline Outcome<Tensor> index_reduce(bool in_place, const Tensor& dst, int64_t dim,
                                    const Tensor& ids, const Tensor& src, std::string_view reduce,
                                    bool include_self) {
  const std::optional<Fold> fold = fold_named(reduce);
  if (!fold) return kNoSum;
  if (fold == Fold::kSum) return kRefused;
  return update_by_ids(in_place, dst, dim, ids, src, {*fold, include_self});
}

inline Outcome<Tensor> scatter_add(bool in_place, const Tensor& dst, int64_t dim,
                                   const Tensor& index, const Tensor& src) {
  return update_by_index(in_place, dst, dim, index, src, {});
}

inline Outcome<Tensor> scatter(bool in_place, const Tensor& dst, int64_t dim, const Tensor& index,
                               const Tensor& src, std::string_view reduce) {
  if (reduce != "add") return kNoSum;
  return scatter_add(in_place, dst, dim, index, src);
}

inline Outcome<Tensor> scatter_reduce(bool in_place, const Tensor& dst, int64_t dim,
                                      const Tensor& index, const Tensor& src,
                                      std::string_view reduce, bool include_self) {
  const std::optional<Fold> fold = fold_named(reduce);
  if (!fold) return kNoSum;
  return update_by_index(in_place, dst, dim, index, src, {*fold, include_self});
}

// The three operators that share one of the handlers above.
template <auto handler>
struct Variants;

template <class... Args, Outcome<Tensor> (*handler)(bool, const Tensor&, Args...)>
struct Variants<handler> {
  static Outcome<Tensor> fresh(const Tensor& dst, Args... args) {
    return handler(false, dst, args...);
  }

  static Outcome<Tensor> in_place(const Tensor& dst, Args... args) {
    return handler(true, dst, args...);
  }

  // This costs a copy, so it is only for sums that must repeat.
  static Outcome<Tensor> into(const Tensor& dst, Args... args, const Tensor& out) {
    if (!sums_must_repeat()) return kOut;
    if (out.is_same(dst)) return handler(true, dst, args...);
    const auto refuses = [&]<class Arg>(const Arg& arg) {
      if constexpr (std::is_same_v<Arg, Tensor>) return refuses_overlap(out, arg);
      return false;
    };
    if (out.dtype() != dst.dtype() || out.device() != dst.device()) return kRefused;
    if (may_overlap_itself(out) || refuses(dst) || (refuses(args) || ...)) return kOverlap;
    const Outcome<Tensor> outcome = handler(false, dst, args...);
    if (outcome.reason) return outcome;
    at::native::resize_output(out, dst.sizes());
    return out.copy_(outcome.result);
  }
};

// The flat position of each element of `dst[indices]`. Undefined if PyTorch refuses the indices.
inline Tensor indexed_places(const Tensor& dst, const Indices& indices) try {
  Tensor places;
  for (int64_t d = dst.dim() - 1, step = 1; d >= 0; step *= dst.size(d--)) {
    at::DimVector strides(dst.dim(), 0);
    strides[d] = 1;
    const Tensor offsets = at::arange(0, dst.size(d) * step, step, dst.options().dtype(at::kLong));
    const Tensor along = offsets.as_strided(dst.sizes(), strides).index(indices);
    places = places.defined() ? places.add_(along) : along;
  }
  return places;
} catch (const c10::Error&) {
  return {};
}

// By masks or several lists of ids, where it is PyTorch's CPU kernel that uses atomics.
inline Outcome<Tensor> put_elements(const Tensor& dst, const Indices& indices,
                                    const Tensor& values) {
  if (!deterministic || pytorch_is_deterministic() || dst.is_cuda()) return kNotRows;
  if (!is_float(dst)) return kNoSum;
  if (dst.numel() == 0 || dst.dim() == 0) return kTooSmall;
  const Tensor places = indexed_places(dst, indices);
  if (!places.defined() || !at::is_expandable_to(values.sizes(), places.sizes())) return kRefused;
  if (places.numel() == 0) return kTooSmall;
  if (const Reason reason = why_not_write(true, dst, places, values)) return reason;
  update_elements(dst, places, values.expand(places.sizes()), {});
  return dst;
}

inline Outcome<Tensor> index_put(const Tensor& dst, const Indices& indices, const Tensor& values,
                                 bool accumulate, bool) {
  if (!accumulate) return kNoSum;
  int64_t dim = 0;
  const Tensor ids = only_index(dst, indices, dim);
  if (!ids.defined()) return put_elements(dst, indices, values);
  const Update how{.wraps = true, .repeats = true};
  const int64_t count = ids.numel(), row = dst.numel() / std::max<int64_t>(dst.size(dim), 1);
  if (const Reason reason = why_not_update(kPut, dst, count * row, count, how)) return reason;
  const at::DimVector shape = shape_with(dst, dim, ids.sizes());
  if (!at::is_expandable_to(values.sizes(), shape)) return kRefused;
  if (const Reason reason = why_not_write(true, dst, ids, values)) return reason;
  if (refuses_ids(ids, dst.size(dim), true)) return kRefused;
  if (rows_in_turn(dst, dst.sizes(), dim, ids, how) == 0) return kMoreMemory;
  update_rows(dst, dim, ids.reshape(-1), values.expand(shape).reshape(shape_with(dst, dim, count)),
              how);
  return dst;
}

// The backward of take.
inline Outcome<Tensor> put(const Tensor& dst, const Tensor& index, const Tensor& src,
                           bool accumulate) {
  if (!accumulate) return kNoSum;
  const Update how{.wraps = true};
  if (const Reason reason = why_not_update(kSum, dst, src.numel(), index.numel(), how))
    return reason;
  if (!dst.is_contiguous() && !sums_must_repeat()) return kNotContiguous;
  if (index.scalar_type() != at::kLong || index.numel() != src.numel()) return kRefused;
  if (const Reason reason = why_not_write(true, dst, index, src)) return reason;
  if (refuses_ids(index, dst.numel(), true)) return kRefused;
  if (rows_in_turn(dst, {dst.numel()}, 0, index, how) == 0) return kMoreMemory;
  update_elements(dst, index, src, how);
  return dst;
}

inline Outcome<Tensor> embedding_backward(const Tensor& grad, const Tensor& index,
                                          const c10::SymInt& num_rows, const c10::SymInt& padding,
                                          bool by_frequency) {
  if (by_frequency && !sums_must_repeat()) return kByFrequency;
  if (grad.is_complex()) return kDType;
  const Update how{.repeats = true};
  if (const Reason reason = why_not_update(kSum, grad, grad.numel(), index.numel(), how))
    return reason;
  const int64_t size = num_rows.expect_int(), skipped = padding.expect_int();
  if (grad.dim() == 0 || grad.numel() != index.numel() * grad.size(-1) || size < 0) return kRefused;
  if (const Reason reason = why_not_tensors(grad, index)) return reason;
  if (refuses_ids(index, size, false)) return kRefused;
  if (rows_in_turn(grad, {size, grad.size(-1)}, 0, index, how) == 0) return kMoreMemory;
  const Tensor table = grad.new_zeros({size, grad.size(-1)}), ids = index.reshape(-1);
  add_rows(table, 0, ids, grad.reshape({ids.numel(), -1}), how);
  if (by_frequency) table.div_(divisors(count_ids(table, 0, ids), table));
  if (skipped >= 0 && skipped < size) table[skipped].zero_();
  return table;
}

}  // namespace baracuda::gate::handlers
