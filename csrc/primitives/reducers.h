// The reducers that several families share, each described once for the CPU and the GPU.
//   lift(value, row)   the state of one element
//   combine(a, b)      the state of a's elements followed by b's
//   neutral()          a state that changes nothing when it follows another
// `A` is the accumulator type: float for the 16-bit formats.
#pragma once

#include <cmath>
#include <initializer_list>
#include <limits>

#include "common/dtype.h"

namespace baracuda {

// Integers wrap on overflow, as PyTorch's do; signed arithmetic would be undefined there.
template <class A>
using Wrapping = typename std::conditional_t<std::is_integral_v<A>, std::make_unsigned<A>,
                                             std::common_type<A>>::type;

template <class A>
BARACUDA_INLINE A add(A a, A b) {
  return static_cast<A>(static_cast<Wrapping<A>>(a) + static_cast<Wrapping<A>>(b));
}

template <class A>
BARACUDA_INLINE A multiply(A a, A b) {
  return static_cast<A>(static_cast<Wrapping<A>>(a) * static_cast<Wrapping<A>>(b));
}

// A product that is never fused into an addition, so that every kernel gives the same bits.
template <class A>
BARACUDA_INLINE A multiply_apart(A a, A b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<A, float>) return __fmul_rn(a, b);
  if constexpr (std::is_same_v<A, double>) return __dmul_rn(a, b);
#endif
  return multiply(a, b);
}

template <class A>
using BitsOf = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;

// `first ? a : b`. GCC turns a chain of those into branches, which keep a loop from using vectors.
template <class A>
BARACUDA_INLINE A blend(bool first, A a, A b) {
#ifdef __CUDA_ARCH__
  return first ? a : b;
#else
  const auto mask = -BitsOf<A>{first};
  return bit_cast<A>((bit_cast<BitsOf<A>>(a) & mask) | (bit_cast<BitsOf<A>>(b) & ~mask));
#endif
}

// On a GPU, the columns of a row share one reciprocal. A correction by the exact remainder then
// gives the quotient that a division would, for a fraction of its instructions.
template <class A>
BARACUDA_INLINE A average(A sum, int64_t count) {
  const A divisor = count;
#ifdef __CUDA_ARCH__
  const A reciprocal = 1 / divisor;
  const A estimate = sum * reciprocal, remainder = fma(-estimate, divisor, sum);
  // An infinity's remainder is NaN, and a zero must keep its sign.
  return fabs(remainder) > 0 ? fma(remainder, reciprocal, estimate) : estimate;
#else
  return sum / divisor;
#endif
}

template <class A>
struct Sum {
  using State = A;
  BARACUDA_INLINE State lift(A value, int64_t) const { return value; }
  BARACUDA_INLINE State combine(State a, State b) const { return add(a, b); }
  BARACUDA_INLINE State neutral() const { return 0; }
};

// The maximum or minimum, and its row. The first of tied rows wins, and so does the first NaN.
template <class A, class Row = int64_t>
struct Extremum {
  struct State {
    A score;  // the value, mirrored for a minimum
    Row row;
  };

  bool smallest;

  // Reverses the order for a minimum, and is its own inverse.
  BARACUDA_INLINE A mirror(A value) const {
    using Bits = BitsOf<A>;
    constexpr Bits kFlip = std::is_integral_v<A> ? ~Bits{0} : ~(~Bits{0} >> 1);
    return bit_cast<A>(bit_cast<Bits>(value) ^ (smallest ? kFlip : 0));
  }
  BARACUDA_INLINE State lift(A value, int64_t row) const {
    return {mirror(value), static_cast<Row>(row)};
  }
  BARACUDA_INLINE State combine(State a, State b) const {
    const bool beaten = !(b.score <= a.score) & (a.score == a.score);
    return {blend(beaten, b.score, a.score), blend(beaten, b.row, a.row)};
  }
  BARACUDA_INLINE State neutral() const {
    using Limits = std::numeric_limits<A>;
    return {Limits::has_infinity ? -Limits::infinity() : Limits::lowest(), static_cast<Row>(-1)};
  }
  BARACUDA_INLINE A value(State state) const { return mirror(state.score); }
};

// exp(x) for x <= 0 or NaN, as a Total. A float's is given as a double so that a factor close to 1
// keeps its digits: a long sum may be rescaled by millions of them.
template <class Total, class A>
BARACUDA_INLINE Total exponential(A x) {
#ifndef __CUDA_ARCH__
  // On the CPU, a call to the library would keep loops from using vectors.
  if constexpr (std::is_same_v<A, float>) {
    // x = n ln 2 + r. Adding kRounder leaves the integer n in the low bits.
    constexpr float kRounder = 0x1.8p23f, kUnderflow = -104;
    const float shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
    const float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1.f / 5040;
    for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f}) {
      series = series * r + term;
    }
    // 2^n in two factors, since it may be subnormal.
    const float scale = bit_cast<float>((bit_cast<uint32_t>(shifted) + 127 + 64) << 23);
    return x < kUnderflow ? 0 : (Total{series * r} + 1) * scale * 0x1p-64f;
  }
#endif
  return std::exp(x);
}

// The maximum and the sum of exp(value - maximum), in one pass.
template <class A, class Total = A>
struct SoftmaxScale {
  struct alignas(2 * sizeof(Total)) State {
    Total maximum;
    Total sum;
  };

  BARACUDA_INLINE State lift(A value, int64_t) const { return {value, 1}; }
  BARACUDA_INLINE State combine(State a, State b) const {
    const bool rises = b.maximum > a.maximum;
    // Field by field, which CPU compilers can vectorise.
    const State high{rises ? b.maximum : a.maximum, rises ? b.sum : a.sum};
    const State low{rises ? a.maximum : b.maximum, rises ? a.sum : b.sum};
    // Equal infinities have no difference.
    const Total scale =
        a.maximum == b.maximum ? Total{1} : exponential<Total>(A(low.maximum - high.maximum));
    return {high.maximum, high.sum + low.sum * scale};
  }
  BARACUDA_INLINE State neutral() const { return {-std::numeric_limits<Total>::infinity(), 0}; }

  // 0 in a segment that is all -inf; NaN in one that holds NaN or +inf, as torch.softmax gives.
  BARACUDA_INLINE A normalise(A value, State state) const {
    if (state.maximum == -std::numeric_limits<A>::infinity()) return 0 * state.sum;
    return exponential<A>(value - state.maximum) / (state.sum + (state.maximum - state.maximum));
  }
};

}  // namespace baracuda
