// Handlers for every spelling of a gather of whole rows.
#pragma once

#include "arguments.h"
#include "settings.h"

namespace baracuda::gate::handlers {

inline Reason why_not_gather(Kind kind, const Tensor& x, int64_t dim, int64_t count) {
  if (count == 0 || x.numel() == 0) return kTooSmall;
  const int64_t row = x.numel() / x.size(dim);
  if (const Reason reason = too_small(kind, x, count * row, row)) return reason;
  const at::ScalarType type = x.scalar_type();
  const bool is_float8 = type == at::kFloat8_e4m3fn || type == at::kFloat8_e5m2 ||
                         type == at::kFloat8_e4m3fnuz || type == at::kFloat8_e5m2fnuz;
  return is_float(x) || is_integer(x) || is_float8 || type == at::kBool ? kNone : kDType;
}

inline Outcome<Tensor> gather_rows(const Tensor& x, int64_t dim, const Tensor& ids, bool wraps) {
  if (const Reason reason = why_not_tensors(x, ids)) return reason;
  if (refuses_ids(ids, x.size(dim), wraps)) return kRefused;
  return native::select(x, dim, ids, wraps);
}

inline Outcome<Tensor> index_select(const Tensor& x, int64_t dim, const Tensor& index) {
  if (!wrap_dim(x, dim)) return x.dim() ? kRefused : kTooSmall;
  if (const Reason reason = why_not_gather(kGather, x, dim, index.numel())) return reason;
  if (index.dim() != 1) return kNotRows;
  return gather_rows(x, dim, index, false);
}

inline Outcome<Tensor> gather(const Tensor& x, int64_t dim, const Tensor& index, bool) {
  if (x.dim() == 0 || index.dim() == 0 || index.numel() == 0) return kTooSmall;
  if (!wrap_dim(x, dim) || index.dim() != x.dim()) return kRefused;
  if (const Reason reason = why_not_gather(kGather, x, dim, index.size(dim))) return reason;
  if (!have_same_columns(x, index, dim) || !repeats_ids(index, dim)) return kNotRows;
  return gather_rows(x, dim, repeated_ids(index, dim), false);
}

inline Outcome<Tensor> index(const Tensor& x, const Indices& indices) {
  int64_t dim = 0;
  const Tensor ids = only_index(x, indices, dim);
  if (!ids.defined()) return kNotRows;
  if (const Reason reason = why_not_gather(kIndex, x, dim, ids.numel())) return reason;
  // PyTorch's result would follow their strides.
  if (!x.is_contiguous() || (ids.dim() > 1 && !ids.is_contiguous())) return kNotContiguous;
  if (ids.dim() == 1) return gather_rows(x, dim, ids, true);
  const Outcome<Tensor> rows = gather_rows(x, dim, ids.view(-1), true);
  if (rows.reason) return rows;
  return rows.result.view(shape_with(x, dim, ids.sizes()));
}

}  // namespace baracuda::gate::handlers
