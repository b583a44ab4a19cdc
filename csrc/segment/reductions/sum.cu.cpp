// Sums, which also serve the mean and index_add.
#include "segment/define.h"

namespace baracuda {

template <class A, class Row, class Total>
struct Summation : Reduction, Sum<Total> {
  static constexpr bool kRounds = true;
  static constexpr Atomics kAtomics = Atomics::kAdd;

  void configure(const ReduceOptions& options) { alpha = options.alpha.as<A>(); }
  // Each row is scaled, since the unscaled sum may overflow where the scaled one does not.
  BARACUDA_INLINE Total lift(A value, int64_t) const { return multiply_apart(alpha, value); }
  BARACUDA_INLINE Total finish(Total sum) const { return sum; }

  A alpha;
};

BARACUDA_REDUCTION(Summation)
BARACUDA_SEGMENT_OPERATOR(segment_sum, Summation)
BARACUDA_SEGMENT_OPERATOR(segment_mean, Summation, Ending::kAverage)

}  // namespace baracuda
