// The value between two keys, on either device.
#pragma once

#include "select/kernels.h"

namespace baracuda {

inline DType blended(DType dtype) { return is_float(dtype) ? dtype : DType::kFloat64; }

template <class Body>
void switch_element(DType dtype, const Body& body) {
  if (dtype == DType::kInt16) return body(int16_t{});
  if (dtype == DType::kInt8) return body(int8_t{});
  if (size_of(dtype) == 1) return body(uint8_t{});
  switch_number(dtype, body);
}

template <class T>
BARACUDA_INLINE void blend_one(const Blend& job, int64_t i) {
  using Out = std::conditional_t<std::is_integral_v<T>, double, T>;
  const int64_t at = job.inner == 1 ? 2 * i : i + i / job.inner * job.inner;
  const T* const values = static_cast<const T*>(job.values);
  const double low = static_cast<Accumulator<T>>(values[at]);
  const double high = static_cast<Accumulator<T>>(values[at + job.inner]);
  const double weight = job.weights[at + job.inner], gap = high - low;
  // Where the gap is not finite, the weighted sum gives the infinity, or avoids the overflow.
  const double between = !(gap - gap == 0) ? low * (1 - weight) + high * weight
                         : weight < 0.5    ? low + gap * weight
                                           : high - gap * (1 - weight);
  static_cast<Out*>(job.out)[i] = Out(static_cast<Accumulator<Out>>(weight == 0 ? low : between));
}

}  // namespace baracuda
