// What a segment reduction is. Each is one file in reductions/, which both compilers build: a class
// template, BARACUDA_REDUCTION to make its kernels, and BARACUDA_SEGMENT_OPERATOR for each
// operator.
//
// The template takes three types: A, the type that elements are read as; Row, which holds a row's
// number; and Total, which is A or wider. It derives from Reduction and is a reducer (see
// primitives/reducers.h) with one more method: finish(state), the value of a segment.
#pragma once

#include "primitives/reducers.h"
#include "segment/kernels.h"

namespace baracuda {

// The defaults that a reduction may override.
struct Reduction {
  static constexpr int kEmpty = 0;  // the value of a segment without rows
  static constexpr bool kTakesIntegers = true;
  // combine() rounds, so where a kernel takes a long segment row by row, Total is a double.
  static constexpr bool kRounds = false;
  // The state has a `row`, which is the operator's second output.
  static constexpr bool kHasRow = false;
  // The operator gives normalise(value, finish(state)) for each row, in place of the table.
  static constexpr bool kNormalises = false;
  // Loading 16 bytes at a time is faster, and about doubles the time to compile.
  static constexpr bool kLoadsVectors = true;
  static constexpr Atomics kAtomics = Atomics::kNone;

  void configure(const ReduceOptions&) {}
};

template <template <class, class, class> class R>
struct ReductionOf {
  using Traits = R<float, int64_t, float>;

  // A row number as wide as its value leaves no padding in the state, and lets the CPU use vectors.
  template <class T, bool kWide>
  using Row = std::conditional_t<Traits::kHasRow && !kWide && sizeof(T) < 8, int32_t, int64_t>;
  template <class T, bool kWide>
  using Reducer = R<Accumulator<T>, Row<T, kWide>, Accumulator<T>>;
  template <class T, bool kWide>
  using PreciseReducer =
      R<Accumulator<T>, Row<T, kWide>,
        std::conditional_t<Traits::kRounds && !std::is_integral_v<T>, double, Accumulator<T>>>;

  // Calls body(T{}, wide), where `wide` is a constant that says if positions need 64 bits.
  template <class Body>
  static auto switch_types(const RowProblem& p, const Body& body) {
    const auto with_width = [&](auto zero) {
      return needs_wide_grouping(p.rows, p.segments) ? body(zero, std::true_type{})
                                                     : body(zero, std::false_type{});
    };
    if constexpr (Traits::kTakesIntegers) {
      return switch_number(p.dtype, with_width);
    } else {
      return switch_float(p.dtype, with_width);
    }
  }

  static ReducerFacts facts(const RowProblem& p) {
    return switch_types(p, [](auto zero, auto wide) {
      using T = decltype(zero);
      using Plain = Reducer<T, decltype(wide)::value>;
      using Precise = PreciseReducer<T, decltype(wide)::value>;
      ReducerFacts facts{sizeof(typename Plain::State), sizeof(typename Precise::State),
                         Traits::kNormalises ? sizeof(Plain{}.finish({})) : 0, Traits::kAtomics, 0};
      const T empty(static_cast<Accumulator<T>>(Traits::kEmpty));
      memcpy(&facts.empty_bits, &empty, sizeof(T));
      return facts;
    });
  }
};

namespace gpu {
template <template <class, class, class> class R>
void reduce(const Stream&, Variant, const ReduceProblem&, const ReduceArgs&, void* workspace);
}

}  // namespace baracuda
