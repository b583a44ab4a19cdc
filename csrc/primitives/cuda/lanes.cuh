// The two ways for a thread to own kWidth columns of a row. Each can be the Access of a segment's
// Writer.
#pragma once

#include "common/vector.cuh"
#include "primitives/reducers.h"

namespace baracuda::gpu {

// Neighbouring columns, which make one aligned vector.
template <int kColumns>
struct Lanes {
  static constexpr int kWidth = kColumns;
  static constexpr bool kIsVector = kWidth > 1;
  // A lone element is added by an atomic, only so that the thread need not wait for the old value.
  // No other thread of the launch touches it, so the result is that of a plain addition.
  template <class Out>
  static constexpr bool kAddsByAtomic = kWidth == 1 && std::is_floating_point_v<Out>;
  template <class T>
  using Values = Vector<T, kWidth>;

  __device__ static Lanes of(int64_t, int64_t) { return {}; }
  __device__ static int64_t first_column(int64_t lane) { return lane * kWidth; }

  template <class T>
  __device__ __forceinline__ static Values<T> load(const T* first) {
    return vector_at<kWidth>(first);
  }

  template <class Out>
  __device__ __forceinline__ static void prepare_add(const Out* first) {
    if constexpr (!kAddsByAtomic<Out>) prefetch(first);
  }

  template <class Out, class Item>
  __device__ __forceinline__ static void store(Out* first, const Item& item) {
    vector_at<kWidth>(first) = Vector<Out, kWidth>::of(item);
  }

  template <class Out, class Item>
  __device__ __forceinline__ static void add(Out* first, const Item& item) {
    if constexpr (kAddsByAtomic<Out>) {
      // The atomic flushes subnormal numbers, which vanish anyway beside a term this large.
      if (fabs(item(0)) >= Out{0x1p-100}) {
        atomicAdd(first, item(0));
        return;
      }
    }
    const Values<Out> old = load(first);
    store(first,
          [&](int i) { return baracuda::add(static_cast<Accumulator<Out>>(old[i]), item(i)); });
  }
};

// Columns that are `step` apart, for packed rows of any width and alignment. They share the work on
// ids and runs, which costs more than an element does, and a warp still touches neighbours.
template <int kColumns>
struct SpreadLanes {
  static constexpr int kWidth = kColumns;
  static constexpr bool kIsVector = false;
  // Not a Vector, whose packing would wait for each load.
  template <class T>
  struct Values {
    T items[kWidth];

    __device__ T operator[](int i) const { return items[i]; }
  };

  // The row must reach all but the last column of every lane.
  __device__ static SpreadLanes of(int64_t lane, int64_t columns) {
    const int step = ceil_div(columns, kWidth);
    return {step, lane + (kWidth - 1) * step < columns};
  }
  __device__ static int64_t first_column(int64_t lane) { return lane; }

  template <class T>
  __device__ __forceinline__ Values<T> load(const T* first) const {
    Values<T> values{};
    for_each([&](int i) { values.items[i] = first[i * step]; });
    return values;
  }

  template <class Out>
  __device__ __forceinline__ void prepare_add(const Out* first) const {
    for_each([&](int i) { prefetch(first + i * step); });
  }

  template <class Out, class Item>
  __device__ __forceinline__ void store(Out* first, const Item& item) const {
    for_each([&](int i) { first[i * step] = static_cast<Out>(item(i)); });
  }

  template <class Out, class Item>
  __device__ __forceinline__ void add(Out* first, const Item& item) const {
    if constexpr (Lanes<1>::kAddsByAtomic<Out>) {
      for_each([&](int i) { Lanes<1>::add(first + i * step, [&](int) { return item(i); }); });
    } else {
      const Values<Out> old = load(first);
      store(first,
            [&](int i) { return baracuda::add(static_cast<Accumulator<Out>>(old[i]), item(i)); });
    }
  }

  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < kWidth - 1 || has_last) body(i);
    }
  }

  int step;
  bool has_last;  // which the row may be too short for
};

// As many sums as fill a vector.
template <class T>
using SpreadLanesOf = SpreadLanes<kVectorWidth<Accumulator<T>>>;

}  // namespace baracuda::gpu
