// How each reduction writes a finished segment. See tiles.cuh for the interface.
#pragma once

#include "common/vector.cuh"
#include "primitives/reducers.h"
#include "segment/kernels.h"

namespace baracuda::gpu {

// A thread's place in the output is an offset in elements.
struct TableSink {
  Matrix table;

  __device__ int64_t column(int64_t c) const { return table.column_offsets(c); }
  template <int kWidth>
  __device__ void prepare(int64_t, int64_t) const {}

  template <class T>
  __device__ T* at(int64_t column, int64_t id) const {
    return static_cast<T*>(table.data) + column + id * table.row_stride;
  }

  // Stores item(i), as a T, in each of kWidth columns.
  template <int kWidth, class T, class Item>
  __device__ static void write(T* first, const Item& item) {
    vector_at<kWidth>(first) = Vector<T, kWidth>::of(item);
  }
};

template <class T>
struct SumSink : TableSink {
  using A = Accumulator<T>;

  SumSink(const SegmentProblem& p, const SegmentArgs& args)
      : TableSink{args.out}, op(p.op), widens(p.widens), alpha(args.alpha.as<A>()) {}

  // A lone element is added by an atomic, only so that the thread need not wait for the old value.
  // No other thread of the launch touches it, so the result is that of a plain addition.
  template <class Out, int kWidth>
  static constexpr bool kAddsBlind = kWidth == 1 && std::is_floating_point_v<Out>;

  Sum<A> reducer;
  SegmentOp op;
  bool widens;
  A alpha;

  template <int kWidth>
  __device__ void prepare(int64_t column, int64_t id) const {
    if (op != SegmentOp::kAdd || kAddsBlind<T, kWidth>) return;
    prefetch(kIsHalf<T> && widens ? static_cast<void*>(at<A>(column, id)) : at<T>(column, id));
  }

  template <int kWidth>
  __device__ void finish(int64_t column, int64_t id, Vector<A, kWidth> sums, int64_t count) const {
    if (op == SegmentOp::kAdd) {
      if (kIsHalf<T> && widens) return add_to(at<A>(column, id), sums);
      return add_to(at<T>(column, id), sums);
    }
    if constexpr (!std::is_integral_v<A>) {
      if (op == SegmentOp::kMean) sums = divide(sums, count);
    }
    write<kWidth>(at<T>(column, id), [&](int i) { return sums[i]; });
  }

 private:
  template <class Out, int kWidth>
  __device__ void add_to(Out* first, const Vector<A, kWidth>& sums) const {
    if constexpr (kAddsBlind<Out, kWidth>) {
      // The atomic flushes subnormal numbers, which vanish anyway beside a term this large.
      if (const A term = scaled(sums[0]); fabs(term) >= A{0x1p-100}) {
        atomicAdd(first, term);
        return;
      }
    }
    const Vector<Out, kWidth> old = vector_at<kWidth>(first);
    write<kWidth>(first, [&](int i) { return add(static_cast<A>(old[i]), scaled(sums[i])); });
  }

  // Rounded on its own and never fused into the addition, so that every path gives the same bits.
  __device__ A scaled(A sum) const {
    if constexpr (std::is_same_v<A, float>) {
      return __fmul_rn(alpha, sum);
    } else if constexpr (std::is_same_v<A, double>) {
      return __dmul_rn(alpha, sum);
    } else {
      return multiply(alpha, sum);
    }
  }
};

template <class T>
struct ProductSink : TableSink {
  Product<Accumulator<T>> reducer;

  template <int kWidth>
  __device__ void finish(int64_t column, int64_t id, const Vector<Accumulator<T>, kWidth>& products,
                         int64_t) const {
    write<kWidth>(at<T>(column, id), [&](int i) { return products[i]; });
  }
};

template <class T, class Position>
struct ExtremumSink : TableSink {
  // A narrower row beside a 64-bit value would only leave padding in the state.
  Extremum<Accumulator<T>, std::conditional_t<sizeof(T) == 8, uint64_t, Position>> reducer;
  int64_t* positions;

  template <class State, int kWidth>
  __device__ void finish(int64_t column, int64_t id, const Vector<State, kWidth>& best,
                         int64_t) const {
    write<kWidth>(at<T>(column, id), [&](int i) { return reducer.value(best[i]); });
    write<kWidth>(positions + column + id * table.row_stride, [&](int i) { return best[i].row; });
  }
};

// Its table holds the states themselves.
template <class T>
struct SoftmaxSink : TableSink {
  SoftmaxScale<Accumulator<T>> reducer;

  template <class State, int kWidth>
  __device__ void finish(int64_t column, int64_t id, const Vector<State, kWidth>& scales,
                         int64_t) const {
    vector_at<kWidth>(at<State>(column, id)) = scales;
  }
};

}  // namespace baracuda::gpu
