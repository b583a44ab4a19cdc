// What a gather makes of the table's rows.
#pragma once

#include "common/matrix.h"
#include "common/vector.cuh"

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

template <class Reader>
using Fetched = decltype(std::declval<Reader>().fetch({}, 0, 0));

template <class Reader>
constexpr int kReaderWidth = sizeof(typename Reader::Result) / sizeof(typename Reader::Element);

}  // namespace baracuda::gpu
