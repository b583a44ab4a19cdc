// Strided data as kernels see it, so that views are read and updated where they lie.
#pragma once

#include "common/dtype.h"

namespace baracuda {

// Maps a flat index over some of a tensor's dims to an offset in elements. Dims are held innermost
// first, merged where they can be; there is always at least one.
struct OffsetMap {
  static constexpr int kMaxRank = 6;

  int rank = 1;
  int64_t sizes[kMaxRank] = {1};
  int64_t strides[kMaxRank] = {1};

  // Adds a dim outside the present ones. False if there is no room for it.
  bool append(int64_t size, int64_t stride) {
    if (size == 1) return true;
    int last = rank - 1;
    if (sizes[last] != 1 && stride == sizes[last] * strides[last]) {
      sizes[last] *= size;
      return true;
    }
    if (sizes[last] != 1) {
      if (rank == kMaxRank) return false;
      last = rank++;
    }
    sizes[last] = size;
    strides[last] = stride;
    return true;
  }

  BARACUDA_INLINE int64_t operator()(int64_t index) const {
    if (rank == 1) return index * strides[0];
    int64_t offset = 0;
    int d = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (; d < rank - 1; ++d) {
      const int64_t outer = index / sizes[d];
      offset += (index - outer * sizes[d]) * strides[d];
      index = outer;
    }
    return offset + index * strides[d];
  }
};

// A tensor seen along one dim: that dim gives the rows, and all others, flattened, the columns.
// Element (r, c) is at data[r * row_stride + column_offsets(c)].
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t row_stride = 0;
  OffsetMap column_offsets;

  static Matrix packed(void* data, DType dtype, int64_t columns, int64_t row_stride) {
    Matrix matrix{data, dtype, row_stride, {}};
    matrix.column_offsets.append(columns, 1);
    return matrix;
  }

  template <class T>
  BARACUDA_INLINE T* column(int64_t c) const {
    return static_cast<T*>(data) + column_offsets(c);
  }

  bool has_packed_rows() const {
    return column_offsets.rank == 1 && column_offsets.strides[0] == 1;
  }

  // Whether every group of `width` columns can be accessed as one aligned vector.
  bool has_vectors_of(int width) const {
    if (width == 1) return true;
    const OffsetMap& map = column_offsets;
    bool whole = map.strides[0] == 1 && map.sizes[0] % width == 0 && row_stride % width == 0;
    for (int d = 1; d < map.rank; ++d) whole = whole && map.strides[d] % width == 0;
    return whole && is_aligned(data, width * size_of(dtype));
  }
};

}  // namespace baracuda
