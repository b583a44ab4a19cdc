// A site is a point as it is sorted and searched.
#pragma once

#include "neighbors/inputs.h"

namespace baracuda::neighbors {

template <class T>
struct Site {
  T at[kAxes];
  uint32_t index;
  uint64_t key;  // the example, above the place along a curve

  BARACUDA_INLINE static Site of(uint32_t index, uint32_t example) {
    return {{}, index, uint64_t{example} << 32};
  }
  // In place of a curve, for sites whose boxes would spare no work.
  BARACUDA_INLINE void order_by_index() { key |= index + 1; }
  BARACUDA_INLINE bool has_order() const { return static_cast<uint32_t>(key); }
  // kNone if the point is skipped or not finite.
  BARACUDA_INLINE uint32_t example() const { return key >> 32; }
};

// A finite point's coordinates as they are searched.
//
// For the cosine they are those of its direction, whose distances order alike. A zero vector points
// along one more dim, at right angles to all others. As a query it lies so far along it that every
// distance rounds to the same number.
template <class T>
class Coordinates {
 public:
  BARACUDA_INLINE Coordinates(const Points& points, int64_t index, bool cosine, bool is_query)
      : points_(points), index_(index), cosine_(cosine), is_query_(is_query) {
    if (!cosine) return;
    points.each_coordinate<T>(
        index, [&](int64_t, T value) { largest_ = larger(largest_, std::fabs(value)); });
    if (largest_ == 0) return;
    points.each_coordinate<T>(
        index, [&](int64_t, T value) { length_ = add_square(value / largest_, length_); });
    length_ = std::sqrt(length_);
  }

  BARACUDA_INLINE T operator[](int64_t dim) const {
    if (dim < points_.dims) return scaled(points_.read<T>(index_, dim));
    const bool is_zero_vector = cosine_ && largest_ == 0;
    return !is_zero_vector || dim > points_.dims ? 0 : is_query_ ? T(0x1p60) : 1;
  }

  // Calls `put(dim, coordinate)` for `dims` dims, which are no fewer than the point's own.
  template <class Put>
  BARACUDA_INLINE void each(int64_t dims, const Put& put) const {
    points_.each_coordinate<T>(index_, [&](int64_t dim, T value) { put(dim, scaled(value)); });
    for (int64_t dim = points_.dims; dim < dims; ++dim) put(dim, (*this)[dim]);
  }

 private:
  BARACUDA_INLINE T scaled(T value) const {
    return largest_ > 0 ? value / largest_ / length_ : value;
  }

  const Points& points_;
  int64_t index_;
  bool cosine_, is_query_;
  T largest_ = 0, length_ = 0;
};

}  // namespace baracuda::neighbors
