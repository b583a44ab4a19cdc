// What a search is given. Tensors are read where they lie, and widened as they are read.
#pragma once

#include <cmath>
#include <limits>

#include "common/dtype.h"
#include "common/ids.h"

namespace baracuda::neighbors {

// No index and no example. Both are counted in 32 bits.
constexpr uint32_t kNone = UINT32_MAX;

// Boxes and cells have this many dims. Points with fewer get zeros.
constexpr int kAxes = 3;

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <class T>
BARACUDA_INLINE bool is_finite(T value) {
  return std::fabs(value) < kInfinity<T>;
}

// For numbers that are not NaN: one instruction on either device.
template <class T>
BARACUDA_INLINE T larger(T a, T b) {
#ifdef __CUDA_ARCH__
  return std::fmax(a, b);
#else
  return a > b ? a : b;
#endif
}

// Every squared distance is summed by this, dim after dim, so both devices round alike. It never
// falls as `difference` grows, so the distance to a box is never more than that to a point in it.
template <class T>
BARACUDA_INLINE T add_square(T difference, T sum) {
  return std::fma(difference, difference, sum);
}

struct Floats {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;

  template <class T>
  BARACUDA_INLINE T read(int64_t at) const {
    if (dtype == DType::kFloat32) return static_cast<const float*>(data)[at];
    if (dtype == DType::kFloat64) return static_cast<const double*>(data)[at];
    if (dtype == DType::kFloat16) return static_cast<float>(static_cast<const Float16*>(data)[at]);
    return static_cast<float>(static_cast<const BFloat16*>(data)[at]);
  }
};

struct Points {
  Floats values;
  int64_t count, dims, stride, dim_stride;
  Ids batch;  // absent if all are in one example
  int64_t examples;

  template <class T>
  BARACUDA_INLINE T read(int64_t index, int64_t dim) const {
    return values.read<T>(index * stride + dim * dim_stride);
  }

  // Calls `body(dim, coordinate)` for each dim. On a GPU each lane reads a row of its own, and then
  // a load of four costs what a load of one does, and several loads wait as long as one.
  template <class T, class Body>
  BARACUDA_INLINE void each_coordinate(int64_t index, const Body& body) const {
    int64_t dim = 0;
    if (values.dtype == DType::kFloat32 && dim_stride == 1 && dims >= 4) {
      const float* const row = static_cast<const float*>(values.data) + index * stride;
      if (reinterpret_cast<uintptr_t>(row) % 16 == 0) {
        in_pieces<T, 32>(row, dim, body);
        in_pieces<T, 4>(row, dim, body);
      }
    }
    for (; dim < dims; ++dim) body(dim, read<T>(index, dim));
  }

  template <class T, int kSize, class Body>
  BARACUDA_INLINE void in_pieces(const float* row, int64_t& dim, const Body& body) const {
    struct alignas(16) Piece {
      float values[kSize];
    };
    for (; dim + kSize <= dims; dim += kSize) {
      const Piece piece = *reinterpret_cast<const Piece*>(row + dim);
      for (int i = 0; i < kSize; ++i) body(dim + i, T{piece.values[i]});
    }
  }

  template <class T>
  BARACUDA_INLINE bool is_finite_at(int64_t index) const {
    bool finite = true;
    each_coordinate<T>(index, [&](int64_t, T value) { finite &= is_finite(value); });
    return finite;
  }

  // kNone if the point is skipped.
  BARACUDA_INLINE uint32_t example_of(int64_t index) const {
    return batch.data ? batch.resolve(batch[index], examples) : 0;
  }
};

// Periodic cells. A stride of 0 between examples gives them all the same one.
struct Cells {
  Floats vectors;  // absent if nothing is periodic
  int64_t strides[3] = {};
  const bool* flags = nullptr;  // for each example and axis; or else `axes` has a bit for each axis
  int64_t flag_strides[2] = {};
  int axes = 0;

  BARACUDA_INLINE bool present() const { return vectors.data; }
  BARACUDA_INLINE bool is_periodic(int64_t example, int axis) const {
    return flags ? flags[example * flag_strides[0] + axis * flag_strides[1]] : axes >> axis & 1;
  }
  BARACUDA_INLINE double read(int64_t example, int axis, int dim) const {
    return vectors.read<double>(example * strides[0] + axis * strides[1] + dim * strides[2]);
  }
};

struct Inputs {
  Points points, queries;
  bool queries_are_points;
  bool skips_own_index;  // a query is no neighbour of the point with its index, unless shifted
  bool cosine = false;
  double radius = 0;
  Cells cells = {};
  bool compares_all_pairs = false;  // and so needs the points grouped by example, but no tree
};

// Why a periodic search cannot be made.
enum class Fault : uint32_t { kNone, kFarPoint, kTooManyImages, kSingularCell };

constexpr int kMaxImageBits = 21;  // a query's sphere may meet 2^this cells
constexpr int kMaxWrapBits = 27;   // a point may lie 2^this cells away, so that shifts fit int32

}  // namespace baracuda::neighbors
