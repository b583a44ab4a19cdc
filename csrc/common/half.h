// The 16-bit float formats. They are storage only: all arithmetic happens in float.
#pragma once

#include "common/basics.h"

namespace baracuda {

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  BARACUDA_INLINE explicit BFloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t word = bit_cast<uint32_t>(value);
    const uint32_t to_nearest_even = word + 0x7fff + ((word >> 16) & 1);
    bits = value != value ? 0x7fc0 : static_cast<uint16_t>(to_nearest_even >> 16);
#endif
  }
  BARACUDA_INLINE explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  BARACUDA_INLINE explicit Float16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t word = bit_cast<uint32_t>(value);
    const uint32_t magnitude = word & 0x7fffffff;
    // Floats near 0.5 are spaced as subnormal halves are, so the addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
    const uint32_t normal = (magnitude - kExponentGap + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    const uint32_t finite = magnitude < 0x38800000 ? subnormal : normal;
    const uint32_t beyond = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    bits =
        static_cast<uint16_t>((word >> 16 & 0x8000) | (magnitude < 0x47800000 ? finite : beyond));
#endif
  }
  BARACUDA_INLINE explicit operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const uint32_t magnitude = bits & 0x7fff;
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(0x3f000000 + magnitude) - 0.5f);
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 : 1) * kExponentGap;
    return bit_cast<float>((uint32_t{bits} & 0x8000) << 16 |
                           (magnitude < 0x400 ? subnormal : normal));
#endif
  }

  // The difference of the two formats' exponent biases, in a float's exponent field.
  static constexpr uint32_t kExponentGap = (127 - 15) << 23;
};

}  // namespace baracuda
