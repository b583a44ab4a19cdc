// The functions that steps are made of. In float32 the CPU has polynomials without branches, which
// its loops can vectorise. The GPU calls the long functions, of which a step would hold 16 copies.
#pragma once

#include "primitives/reducers.h"

#ifdef __CUDA_ARCH__
#define BARACUDA_CALLED __device__ __noinline__
#else
#define BARACUDA_CALLED inline
#endif

namespace baracuda::math {

template <class A>
BARACUDA_CALLED A sin(A x) {
  return std::sin(x);
}
template <class A>
BARACUDA_CALLED A cos(A x) {
  return std::cos(x);
}
template <class A>
BARACUDA_CALLED A pow(A x, A exponent) {
  return std::pow(x, exponent);
}

// For the types that have no version below.
template <class A>
BARACUDA_CALLED A divide(A a, A b) {
  return a / b;
}
template <class A>
BARACUDA_CALLED A sqrt(A x) {
  return std::sqrt(x);
}
template <class A>
BARACUDA_CALLED A rsqrt(A x) {
  return 1 / std::sqrt(x);
}

static BARACUDA_CALLED double exp(double x) { return std::exp(x); }
static BARACUDA_CALLED double expm1(double x) { return std::expm1(x); }
static BARACUDA_CALLED double log(double x) { return std::log(x); }
static BARACUDA_CALLED double log1p(double x) { return std::log1p(x); }
static BARACUDA_CALLED double tanh(double x) { return std::tanh(x); }
static BARACUDA_CALLED double normal_cdf(double x) { return 0.5 + 0.5 * std::erf(x * M_SQRT1_2); }
static BARACUDA_CALLED double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// NaN wins both.
template <class A>
BARACUDA_INLINE A maximum(A a, A b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<A, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return blend((b > a) | (b != b), b, a);
}
template <class A>
BARACUDA_INLINE A minimum(A a, A b) {
  return -maximum(-a, -b);
}

#ifdef __CUDA_ARCH__

__device__ __forceinline__ float exp(float x) { return expf(x); }
__device__ __forceinline__ float expm1(float x) { return expm1f(x); }
__device__ __forceinline__ float log(float x) { return logf(x); }
__device__ __forceinline__ float log1p(float x) { return log1pf(x); }
__device__ __forceinline__ float tanh(float x) { return tanhf(x); }
__device__ __forceinline__ float normal_cdf(float x) {
  return 0.5f + 0.5f * erff(x * float{M_SQRT1_2});
}

__device__ __forceinline__ float rsqrt(float x) { return rsqrtf(x); }

// The exact square root and quotient have a slow path, which every zero takes. This is within an
// ulp.
__device__ __forceinline__ float sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// An estimate, corrected by its exact remainder as in average().
__device__ __forceinline__ float divide(float a, float b) {
  // The reciprocal must be a normal number.
  const float scale = fabsf(b) < 0x1p-126f ? 0x1p24f : fabsf(b) > 0x1p126f ? 0.25f : 1;
  a *= scale, b *= scale;
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(b));
  const float estimate = a * reciprocal;
  const float corrected = fmaf(fmaf(-estimate, b, a), reciprocal, estimate);
  return fabsf(corrected) > 0 ? corrected : estimate;
}

// Within 2e-7 of the truth, in a quarter of the instructions of expf and a division.
__device__ __forceinline__ float sigmoid(float x) {
  float power, quotient;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -float{M_LOG2E}));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(quotient) : "f"(1 + power));
  return quotient;
}

#else

// The coefficients come lowest first.
template <class... Rest>
BARACUDA_INLINE float polynomial([[maybe_unused]] float x, float lowest, Rest... rest) {
  if constexpr (sizeof...(rest) > 0) return lowest + x * polynomial(x, rest...);
  return lowest;
}

// log(2) in two parts. The first has so few bits that its product with an exponent is exact.
constexpr float kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;

// Taylor's series, for |x| up to log(2) / 2.
BARACUDA_INLINE float small_expm1(float x) {
  return x + x * x * polynomial(x, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
}

BARACUDA_INLINE float exp(float x) {
  x = blend(x < -104, -104.f, blend(x > 89, 89.f, x));
  // Adding this rounds to an integer, and leaves it in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  const float shifted = x * float{M_LOG2E} + kRounder, n = shifted - kRounder;
  // 2^n is applied in halves, since it may itself be out of range.
  const uint32_t both = bit_cast<uint32_t>(shifted) - bit_cast<uint32_t>(kRounder) + 2 * 127;
  return (1 + small_expm1(x - n * kLog2High - n * kLog2Low)) * bit_cast<float>(both / 2 << 23) *
         bit_cast<float>((both - both / 2) << 23);
}

BARACUDA_INLINE float expm1(float x) {
  return blend(std::abs(x) < float{M_LN2 / 2}, small_expm1(x), exp(x) - 1);
}

BARACUDA_INLINE float log(float x) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const bool subnormal = x < std::numeric_limits<float>::min();
  // x is 2^n * m, with m from sqrt(1/2) to sqrt(2), and log(m) is 2 * atanh(s).
  const uint32_t least = bit_cast<uint32_t>(float{M_SQRT1_2});
  const uint32_t above = bit_cast<uint32_t>(blend(subnormal, x * 0x1p23f, x)) - least;
  const float n = (static_cast<int32_t>(above) >> 23) - blend(subnormal, 23.f, 0.f);
  const float m = bit_cast<float>((above & 0x7fffff) + least), s = (m - 1) / (m + 1);
  const float series = s * polynomial(s * s, 2, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f);
  const float beyond = blend(x == 0, -kInfinity, blend(x < 0, NAN, x));
  return blend((x > 0) & (x < kInfinity), series + n * kLog2Low + n * kLog2High, beyond);
}

BARACUDA_INLINE float log1p(float x) {
  const float sum = 1 + x;  // the quotient makes up for its rounding
  return blend(sum == 1, x, log(sum) * blend(sum == x, 1.f, x / (sum - 1)));
}

BARACUDA_INLINE float tanh(float x) {
  const float less_one = expm1(-2 * std::abs(x));
  return std::copysign(less_one / (less_one + 2), x);
}

// Abramowitz and Stegun's formula 26.2.17, which is within 7.5e-8.
BARACUDA_INLINE float normal_cdf(float x) {
  const float t = 1 / (1 + 0.2316419f * std::abs(x));
  const float tail =
      0.39894228f * exp(-0.5f * x * x) * t *
      polynomial(t, 0.319381530f, -0.356563782f, 1.781477937f, -1.821255978f, 1.330274429f);
  return blend(x < 0, tail, 1 - tail);
}

BARACUDA_INLINE float sigmoid(float x) { return 1 / (1 + exp(-x)); }

#endif

template <class A>
BARACUDA_INLINE A bitwise_or(A a, A b) {
  return bit_cast<A>(bit_cast<BitsOf<A>>(a) | bit_cast<BitsOf<A>>(b));
}

// The argument of the sigmoid that stands for the normal distribution in gelu_tanh.
template <class A>
BARACUDA_INLINE A gelu_cubic(A x) {
  return static_cast<A>(2 * M_SQRT1_2 * M_2_SQRTPI) * (x + static_cast<A>(0.044715) * x * x * x);
}

template <class Narrow, class A>
BARACUDA_INLINE A round_to(A x) {
  return static_cast<float>(static_cast<Narrow>(static_cast<float>(x)));
}

}  // namespace baracuda::math
