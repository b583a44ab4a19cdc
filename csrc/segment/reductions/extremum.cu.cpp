// Maxima and minima, with their rows.
#include "segment/define.h"

namespace baracuda {

template <class A, class Row, class Total>
struct Extreme : Reduction, Extremum<A, Row> {
  static constexpr bool kHasRow = true;
  static constexpr Atomics kAtomics = Atomics::kMax;

  void configure(const ReduceOptions& options) { this->smallest = options.smallest; }
  BARACUDA_INLINE A finish(typename Extremum<A, Row>::State best) const {
    return this->value(best);
  }
};

BARACUDA_REDUCTION(Extreme)
BARACUDA_SEGMENT_OPERATOR(segment_max, Extreme)
BARACUDA_SEGMENT_OPERATOR(segment_min, Extreme, Ending::kStore, /*smallest=*/true)

}  // namespace baracuda
