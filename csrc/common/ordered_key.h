// The one key ordering: NaN of either sign is largest, and -0.0 ties with 0.0.
#pragma once

#include "common/dtype.h"

namespace baracuda {

// Maps an element's bits to an unsigned key, so that every sort is an ascending sort of keys.
// The dtype and the direction are data, so kernels are instantiated by element size alone.
template <class Bits>
struct KeyOrder {
  static constexpr Bits kOnes = static_cast<Bits>(~Bits{0});
  static constexpr Bits kMagnitude = kOnes >> 1;
  static constexpr Bits kSign = static_cast<Bits>(~kMagnitude);

  bool floating;
  // Integers take the floats' path with masks that make it an offset, so neither needs a branch.
  Bits sign;      // the bit that negates a magnitude; none in an integer
  Bits infinity;  // the magnitude above which NaN starts
  Bits bias;      // the key of zero
  Bits flip;      // all ones when descending

  KeyOrder(DType dtype, bool descending)
      : floating(is_float(dtype)),
        sign(floating ? kSign : 0),
        infinity(static_cast<Bits>(dtype == DType::kFloat16    ? 0x7c00
                                   : dtype == DType::kBFloat16 ? 0x7f80
                                   : dtype == DType::kFloat32  ? 0x7f800000
                                   : dtype == DType::kFloat64  ? 0x7ff0000000000000
                                                               : UINT64_MAX)),
        bias(dtype == DType::kUInt8 || dtype == DType::kBool ? 0 : kSign),
        flip(descending ? kOnes : 0) {}

  BARACUDA_INLINE Bits encode(Bits bits) const {
    const Bits magnitude = bits & ~sign;
    const Bits key = bits & sign ? bias - magnitude : bias + magnitude;
    return (magnitude > infinity ? kOnes : key) ^ flip;
  }

  // The inverse of encode(), unless is_shared(key).
  BARACUDA_INLINE Bits decode(Bits key) const {
    key ^= flip;
    return ~key & sign ? -key : key ^ bias;
  }

  // Zeros and NaNs have one key for several bit patterns: their bits must come from the input.
  BARACUDA_INLINE bool is_shared(Bits key) const {
    key ^= flip;
    return floating & ((key == kSign) | (key == kOnes));
  }

  BARACUDA_INLINE bool is_nan(Bits bits) const { return Bits(bits & ~sign) > infinity; }

  // The bits of an element that no other follows.
  BARACUDA_INLINE Bits last() const { return floating && flip ? kSign | infinity : decode(kOnes); }
};

}  // namespace baracuda
