// What a gather makes of the table's rows.
#pragma once

#include "common/matrix.h"
#include "common/vector.cuh"
#include "primitives/reducers.h"

namespace baracuda::gpu {

// A `Reader` makes one output vector: finish(fetch(column(c), id, entry)), in two steps so that a
// whole batch of loads can start together. packed_column(c) is column(c) where a row has no gaps.
// Its unit of kWidth columns is a `Result`.
template <class T, int kWidth>
struct Copy {
  using Element = T;
  using Result = Vector<T, kWidth>;

  Matrix table;

  __device__ const T* column(int64_t c) const { return table.column<const T>(c); }
  __device__ const T* packed_column(uint32_t c) const {
    return static_cast<const T*>(table.data) + c;
  }
  __device__ Result fetch(const T* column, int64_t id, int64_t) const {
    return vector_at<kWidth>(column + id * table.row_stride);
  }
  __device__ Result finish(const Result& fetched) const { return fetched; }
};

template <class T, int kWidth>
struct DivideByCount : Copy<T, kWidth> {
  using Result = Vector<T, kWidth>;
  struct Fetched {
    Result values;
    uint32_t count_low, count_high;
  };

  Indices counts;

  __device__ Fetched fetch(const T* column, int64_t id, int64_t row) const {
    const auto* count = static_cast<const uint32_t*>(counts.from(id).data);
    return {Copy<T, kWidth>::fetch(column, id, row), count[0], counts.wide ? count[1] : 0};
  }
  __device__ Result finish(const Fetched& fetched) const {
    const auto quotients =
        divide(Vector<Accumulator<T>, kWidth>::of([&](int i) { return fetched.values[i]; }),
               int64_t{fetched.count_high} << 32 | fetched.count_low);
    return Result::of([&](int i) { return quotients[i]; });
  }
};

template <class T, int kWidth>
struct Normalise {
  using Element = T;
  using Result = Vector<T, kWidth>;
  using Reducer = SoftmaxScale<Accumulator<T>>;
  struct Column {
    const T* data;
    const typename Reducer::State* scales;
  };
  struct Fetched {
    Result values;
    Vector<typename Reducer::State, kWidth> scales;
  };

  Matrix data;
  const typename Reducer::State* scales;
  int64_t columns;

  __device__ Column column(int64_t c) const { return {data.column<const T>(c), scales + c}; }
  __device__ Column packed_column(uint32_t c) const {
    return {static_cast<const T*>(data.data) + c, scales + c};
  }
  __device__ Fetched fetch(Column column, int64_t id, int64_t row) const {
    return {load_once(&vector_at<kWidth>(column.data + row * data.row_stride)),
            vector_at<kWidth>(column.scales + id * columns)};
  }
  __device__ Result finish(const Fetched& fetched) const {
    return Result::of([&](int i) {
      return Reducer{}.normalise(static_cast<Accumulator<T>>(fetched.values[i]), fetched.scales[i]);
    });
  }
};

template <class Reader>
using Fetched = decltype(std::declval<Reader>().fetch({}, 0, 0));

template <class Reader>
constexpr int kReaderWidth = sizeof(typename Reader::Result) / sizeof(typename Reader::Element);

}  // namespace baracuda::gpu
