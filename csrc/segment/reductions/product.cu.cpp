// Products.
#include "segment/define.h"

namespace baracuda {

template <class A>
struct IntegerProduct {
  using State = A;

  BARACUDA_INLINE State lift(A value, int64_t) const { return value; }
  BARACUDA_INLINE State combine(State a, State b) const { return multiply(a, b); }
  BARACUDA_INLINE State neutral() const { return 1; }
  BARACUDA_INLINE A finish(State product) const { return product; }
};

// Floats keep their exponents apart. Otherwise one part of a product could overflow, and turn the
// zero or the underflow of another into NaN.
template <class A>
struct FloatProduct {
  using Bits = BitsOf<A>;
  using Exponent = std::make_signed_t<Bits>;
  struct alignas(2 * sizeof(A)) State {
    A fraction;  // of magnitude 1 to 2, or zero, infinite or NaN
    Exponent exponent;
  };

  BARACUDA_INLINE State lift(A value, int64_t) const {
    const bool tiny = std::abs(value) < Limits::min();
    return split(blend(tiny, value * kLift, value), tiny ? -kLiftBits : 0);
  }
  BARACUDA_INLINE State combine(State a, State b) const {
    return split(a.fraction * b.fraction, within(a.exponent + b.exponent, kMaxExponent));
  }
  BARACUDA_INLINE State neutral() const { return {1, 0}; }
  BARACUDA_INLINE A finish(State product) const {
    return std::ldexp(product.fraction, static_cast<int>(within(product.exponent, 4 * kBias)));
  }

 private:
  using Limits = std::numeric_limits<A>;
  static constexpr int kFractionBits = Limits::digits - 1, kBias = Limits::max_exponent - 1;
  // Takes a subnormal number into the normal range.
  static constexpr int kLiftBits = kFractionBits + 1;
  static constexpr A kLift = int64_t{1} << kLiftBits;
  static constexpr Exponent kMaxExponent = std::numeric_limits<Exponent>::max() / 4;

  BARACUDA_INLINE static Exponent within(Exponent exponent, Exponent limit) {
    return exponent < -limit ? -limit : exponent > limit ? limit : exponent;
  }
  // value * 2^exponent, for a value that is not subnormal.
  BARACUDA_INLINE static State split(A value, Exponent exponent) {
    const Bits bits = bit_cast<Bits>(value);
    const Exponent field = bits >> kFractionBits & (2 * kBias + 1);
    const Exponent moved = field > 0 && field <= 2 * kBias ? field - kBias : 0;
    return {bit_cast<A>(bits - (static_cast<Bits>(moved) << kFractionBits)), exponent + moved};
  }
};

template <class A, class Row, class Total>
struct Product : Reduction,
                 std::conditional_t<std::is_integral_v<A>, IntegerProduct<A>, FloatProduct<A>> {
  static constexpr int kEmpty = 1;
  static constexpr bool kLoadsVectors = false;  // products are rare
};

BARACUDA_REDUCTION(Product)
BARACUDA_SEGMENT_OPERATOR(segment_prod, Product)

}  // namespace baracuda
