// A Python number. The stable ABI has no Scalar, so an integer travels beside a double.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdlib>
#include <optional>
#include <ostream>
#include <sstream>

#include "common/dtype.h"

namespace baracuda {

struct Scalar {
  Scalar(double value, std::optional<int64_t> exact)
      : real(exact ? static_cast<double>(*exact) : value), exact(exact) {}

  double real;
  std::optional<int64_t> exact;

  // The value without its fraction, if the integer `dtype` can hold it.
  std::optional<int64_t> integer_in(DType dtype) const {
    const int64_t high = dtype == DType::kUInt8 ? 255 : INT64_MAX >> (64 - 8 * size_of(dtype));
    const int64_t low = dtype == DType::kUInt8 ? 0 : -high - 1;
    if (exact) return *exact >= low && *exact <= high ? exact : std::nullopt;
    // As a double, the largest int64 rounds up to 2^63.
    if (real >= static_cast<double>(low) && real <= static_cast<double>(high) && real < 0x1p63) {
      return static_cast<int64_t>(real);
    }
    return std::nullopt;
  }

  // Whether the value is finite, yet beyond the range of the float `dtype`.
  bool overflows(DType dtype) const {
    const double largest = dtype == DType::kFloat16    ? 65504.0
                           : dtype == DType::kBFloat16 ? 0x1.fep127
                           : dtype == DType::kFloat32  ? FLT_MAX
                                                       : DBL_MAX;
    return std::isfinite(real) && std::abs(real) > largest;
  }
};

// The shortest text that reads back as the same number.
inline std::ostream& operator<<(std::ostream& stream, const Scalar& scalar) {
  if (scalar.exact) return stream << *scalar.exact;
  std::ostringstream text;
  for (int digits = 6; digits <= 17; ++digits) {
    text.str("");
    text.precision(digits);
    text << scalar.real;
    if (std::strtod(text.str().c_str(), nullptr) == scalar.real) break;
  }
  return stream << text.str();
}

}  // namespace baracuda
