// The arithmetic of one element of one edge, for the CPU and the GPU. `A` is the accumulator type.
#pragma once

#include "graph/kernels.h"
#include "primitives/reducers.h"

namespace baracuda {

// The slope of leaky_relu at `z`.
template <class A>
BARACUDA_INLINE A gate(A z, A slope) {
  return z > 0 ? A{1} : slope;
}

template <class A>
BARACUDA_INLINE A dot_term(Term term, A a, A b, A factor, A slope) {
  if (term == Term::kProduct) return a * b;
  const A z = a + b;
  return z * gate(z, slope) * factor;
}

// Writes one element of a result that has the rows' type, or is widened.
template <class T>
BARACUDA_INLINE void write_result(void* out, bool widens, int64_t at, Accumulator<T> value) {
  if (kIsHalf<T> && widens) {
    static_cast<Accumulator<T>*>(out)[at] = value;
  } else {
    static_cast<T*>(out)[at] = static_cast<T>(value);
  }
}

// What one edge brings to one column. Each fold reads only the fields that it needs.
template <class A>
struct Message {
  A weight, value, own;
  uint32_t edge, winner;
};

// A target's edges are folded in items, one edge after another; the items' states are then merged
// in order, sums in double.
template <class A, Fold kFold>
struct Folder {
  using State = A;
  using Total = double;

  BARACUDA_INLINE static State start(uint32_t) { return 0; }
  BARACUDA_INLINE static State add(State sum, const Message<A>& m, A slope) {
    if (kFold == Fold::kWinners) return sum + blend(m.winner == m.edge, m.value, A{0});
    return sum + m.weight * (kFold == Fold::kGated ? gate(m.value + m.own, slope) : m.value);
  }
  BARACUDA_INLINE static Total merge(Total total, State item) { return total + item; }
};

// A minimum is the maximum under negated weights.
template <class A>
struct Folder<A, Fold::kExtremeAndEdge> {
  using Largest = Extremum<A, uint32_t>;
  using State = typename Largest::State;
  using Total = State;

  // The first edge wins if all are -inf.
  BARACUDA_INLINE static State start(uint32_t first_edge) {
    return {-std::numeric_limits<A>::infinity(), first_edge};
  }
  BARACUDA_INLINE static State add(State best, const Message<A>& m, A) {
    return merge(best, {m.weight * m.value, m.edge});
  }
  BARACUDA_INLINE static Total merge(Total best, State item) {
    return Largest{false}.combine(best, item);
  }
};

template <class A>
struct Folder<A, Fold::kExtremeValue> {
  using State = A;
  using Total = A;

  BARACUDA_INLINE static State start(uint32_t) { return -std::numeric_limits<A>::infinity(); }
  BARACUDA_INLINE static State add(State best, const Message<A>& m, A) {
    return merge(best, m.weight * m.value);
  }
  BARACUDA_INLINE static Total merge(Total best, State item) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<A, float>) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(best) : "f"(item));
      return best;
    }
#endif
    return blend(item != item, item, item > best ? item : best);
  }
};

}  // namespace baracuda
