// What the GPU's variants share.
#pragma once

#include "common/launch.cuh"
#include "common/vector.cuh"
#include "segment/cuda/plan.h"
#include "segment/writer.h"

namespace baracuda::gpu {

// A Writer's access to kWidth columns that make one aligned vector.
template <int kWidth>
struct Lanes {
  // A lone element is added by an atomic, only so that the thread need not wait for the old value.
  // No other thread of the launch touches it, so the result is that of a plain addition.
  template <class Out>
  static constexpr bool kAddsByAtomic = kWidth == 1 && std::is_floating_point_v<Out>;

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
    const Vector<Out, kWidth> old = vector_at<kWidth>(first);
    store(first,
          [&](int i) { return baracuda::add(static_cast<Accumulator<Out>>(old[i]), item(i)); });
  }
};

// A thread's element among `rows` rows, in the order of memory.
struct ElementPlace {
  __device__ ElementPlace(const RowProblem& p, int64_t rows, bool rows_adjacent) {
    const int64_t i = global_thread(), fastest = rows_adjacent ? rows : p.columns;
    const int64_t major = i / fastest, minor = i - major * fastest;
    row = rows_adjacent ? minor : major;
    column = rows_adjacent ? major : minor;
    present = i < rows * p.columns;
  }

  int64_t row, column;
  bool present;
};

// The same call for the rows from `row` on.
inline ReduceArgs from_row(ReduceArgs args, int64_t row) {
  args.source.data = static_cast<char*>(args.source.data) +
                     row * args.source.row_stride * size_of(args.source.dtype);
  args.ids = args.ids.from(row);
  return args;
}

// Writes at least the segments that the grouping gives no rows.
void write_empty_segments(const Stream& stream, const ReduceProblem& p, const ReduceArgs& args);

}  // namespace baracuda::gpu
