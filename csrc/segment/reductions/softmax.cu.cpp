// Softmax within each segment.
#include "segment/define.h"

namespace baracuda {

template <class A, class Row, class Total>
struct Softmax : Reduction, SoftmaxScale<A, Total> {
  static constexpr bool kTakesIntegers = false;
  static constexpr bool kRounds = true;
  static constexpr bool kNormalises = true;
  static constexpr Atomics kAtomics = Atomics::kAddExponentials;

  using Scale = typename SoftmaxScale<A>::State;

  BARACUDA_INLINE Scale finish(typename SoftmaxScale<A, Total>::State state) const {
    return {static_cast<A>(state.maximum), static_cast<A>(state.sum)};
  }
};

BARACUDA_REDUCTION(Softmax)
BARACUDA_SEGMENT_OPERATOR(segment_softmax, Softmax)

}  // namespace baracuda
