// What handlers ask of their arguments. A call that PyTorch would refuse is declined before
// anything is written, so that the error is PyTorch's own.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <c10/util/accumulate.h>

#include "native.h"

namespace baracuda::gate {

using Indices = c10::List<std::optional<Tensor>>;

inline bool is_float(const Tensor& x) {
  const at::ScalarType type = x.scalar_type();
  return type == at::kFloat || type == at::kBFloat16 || type == at::kHalf || type == at::kDouble;
}

inline bool is_integer(const Tensor& x) {
  const at::ScalarType type = x.scalar_type();
  return type == at::kLong || type == at::kInt || type == at::kShort || type == at::kChar ||
         type == at::kByte;
}

inline bool holds_ids(const Tensor& x) {
  return x.scalar_type() == at::kLong || x.scalar_type() == at::kInt;
}

// Counts `dim` from the front. False if `x` has no such dim.
inline bool wrap_dim(const Tensor& x, int64_t& dim) {
  if (dim < 0) dim += x.dim();
  return dim >= 0 && dim < x.dim();
}

inline at::DimVector shape_with(const Tensor& x, int64_t dim, at::IntArrayRef sizes) {
  at::DimVector shape(x.sizes().slice(0, dim));
  shape.append(sizes.begin(), sizes.end());
  shape.append(x.sizes().begin() + dim + 1, x.sizes().end());
  return shape;
}

// `x` as [outer, length, inner], with `dim` in the middle.
inline Tensor lines_of(const Tensor& x, int64_t dim) {
  return x.reshape({c10::multiply_integers(x.sizes().slice(0, dim)), x.size(dim),
                    c10::multiply_integers(x.sizes().slice(dim + 1))});
}

inline bool has_names(const auto& x) {
  if constexpr (requires { x.has_names(); }) return x.has_names();  // up to PyTorch 2.12
  return false;
}

// What our kernels ask of the tensors of any call.
template <class... Others>
Reason why_not_tensors(const Tensor& x, const Others&... others) {
  constexpr int64_t kMaxDims = 24;  // PyTorch's GPU kernels refuse more.
  if (((others.device() != x.device()) || ...)) return kOtherTensors;
  if (x.dim() > kMaxDims || has_names(x) || (has_names(others) || ...)) return kManyDims;
  return native::runs_on(x.device()) ? kNone : kNoKernels;
}

// Whether PyTorch would raise at once for these ids. On a GPU our kernels assert, as its do.
inline bool refuses_ids(const Tensor& ids, int64_t size, bool wraps) {
  if (!holds_ids(ids) || size == 0) return true;
  if (ids.is_cuda()) return false;
  const auto [least, most] = ids.aminmax();
  return least.item<int64_t>() < (wraps ? -size : 0) || most.item<int64_t>() >= size;
}

// The ids of `x[:, ids]` and its like, with their dim. Undefined for any other indexing.
inline Tensor only_index(const Tensor& x, const Indices& indices, int64_t& dim) {
  Tensor found;
  if (std::ssize(indices) > x.dim()) return {};
  for (int64_t d = 0; d < std::ssize(indices); ++d) {
    std::optional<Tensor> index = indices.get(d);
    if (!index || !index->defined()) continue;
    if (found.defined() || !holds_ids(*index)) return {};
    // A call from TorchScript is dispatched without a look at the tensors in this list.
    const bool is_plain = index->has_storage() && !index->key_set().has(c10::DispatchKey::Python);
    if (!is_plain || index->device() != x.device()) return {};
    found = std::move(*index), dim = d;
  }
  return found;
}

inline bool have_same_columns(const Tensor& a, const Tensor& b, int64_t dim) {
  return a.dim() == b.dim() && a.sizes().equals(shape_with(b, dim, a.size(dim)));
}

// Whether an index in the style of gather only repeats one list of ids along every other dim.
inline bool repeats_ids(const Tensor& index, int64_t dim) {
  for (int64_t d = 0; d < index.dim(); ++d) {
    if (d != dim && index.stride(d) != 0 && index.size(d) != 1) return false;
  }
  return true;
}

inline Tensor repeated_ids(const Tensor& index, int64_t dim) {
  return index.as_strided({index.size(dim)}, {index.stride(dim)});
}

// The dims, from the longest stride to the shortest.
inline at::DimVector memory_order(at::IntArrayRef strides) {
  at::DimVector order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t a, int64_t b) { return strides[a] > strides[b]; });
  return order;
}

// False if each dim steps over all that the shorter ones span.
inline bool may_overlap_itself(const Tensor& x) {
  if (x.is_non_overlapping_and_dense()) return false;
  const at::DimVector order = memory_order(x.strides());
  int64_t span = 1;
  for (auto d = order.rbegin(); d != order.rend(); ++d) {
    if (x.size(*d) > 1 && x.stride(*d) < span) return true;
    span += (x.size(*d) - 1) * x.stride(*d);
  }
  return false;
}

// Whether one tensor ends in memory before the other begins.
inline bool lie_apart(const Tensor& a, const Tensor& b) {
  const auto ends_before = [](const Tensor& first, const Tensor& second) {
    int64_t span = 1;
    for (int64_t d = 0; d < first.dim(); ++d) span += (first.size(d) - 1) * first.stride(d);
    return reinterpret_cast<uintptr_t>(first.const_data_ptr()) + span * first.element_size() <=
           reinterpret_cast<uintptr_t>(second.const_data_ptr());
  };
  return a.numel() == 0 || b.numel() == 0 || ends_before(a, b) || ends_before(b, a);
}

// PyTorch refuses an overlap only where it can prove one.
inline bool refuses_overlap(const Tensor& written, const Tensor& read) {
  const at::MemOverlapStatus status = at::get_overlap_status(written, read);
  return status == at::MemOverlapStatus::Full || status == at::MemOverlapStatus::Partial;
}

}  // namespace baracuda::gate
