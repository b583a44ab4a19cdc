// The handler for a sum over the first dims, such as the gradient of a bias.
#pragma once

#include <bit>

#include "arguments.h"
#include "settings.h"

namespace baracuda::gate::handlers {

// Programs make many other sums, which would crowd the report.
inline Outcome<Tensor> column_sums(const Tensor& x, at::OptionalIntArrayRef dims, bool keepdim,
                                   std::optional<at::ScalarType> dtype) {
  if (!dims || dims->empty() || std::ssize(*dims) >= x.dim() || x.numel() == 0) return kUncounted;
  const int64_t count = dims->size();
  const int64_t columns = c10::multiply_integers(x.sizes().slice(count));
  // PyTorch is slow only where its threads take several columns each.
  if (columns % 2 || too_small(kColumns, x, x.numel(), columns)) return kUncounted;
  if (const Reason reason = why_not_tensors(x)) return reason;
  uint32_t summed = 0;
  for (int64_t dim : *dims) summed |= wrap_dim(x, dim) ? 1u << dim : 0;
  if (std::countr_one(summed) != count) return kUncounted;
  if (dtype || !is_float(x)) return kDType;
  if (!x.is_contiguous()) return kNotContiguous;
  static const native::Operator op("baracuda::_column_sums");
  return op({x, count, keepdim})[0].toTensor();
}

}  // namespace baracuda::gate::handlers
