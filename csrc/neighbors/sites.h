// A site is a point as it is sorted: by example, and then along a curve that fills space.
#pragma once

#include "neighbors/inputs.h"

namespace baracuda::neighbors {

template <class T>
struct Site {
  T at[kAxes];
  uint32_t index;
  uint32_t example;  // kNone if the point is skipped or not finite
};

// Grows with the place value of the first binary digit in which two numbers differ.
template <class T>
BARACUDA_INLINE BitsOf<T> parting_digit(T first, T second) {
  using Bits = BitsOf<T>;
  const Bits exponent = bit_cast<Bits>(T{kInfinity<T>});
  const Bits a = bit_cast<Bits>(first), b = bit_cast<Bits>(second), differing = a ^ b;
  const Bits scale_a = a & exponent, scale_b = b & exponent;
  // Under one exponent, this subtraction leaves the differing digits, and normalises them.
  const Bits within = bit_cast<Bits>(bit_cast<T>(scale_a | differing) - bit_cast<T>(scale_a));
  const Bits across = scale_a > scale_b ? scale_a : scale_b;
  const bool signs_differ = differing >> (8 * sizeof(T) - 1);
  return signs_differ ? exponent : scale_a != scale_b ? across : within & exponent;
}

// The order of Morton's curve, found from the floats themselves (Connor and Kumar, 2010): the axis
// on which two sites part first decides. So its grid has every cell size at once, and needs no
// bounding box that an outlier could stretch. No two sites tie.
template <class T>
BARACUDA_INLINE bool precedes(const Site<T>& a, const Site<T>& b) {
  T ours = a.at[0], theirs = b.at[0];
  BitsOf<T> highest = parting_digit(ours, theirs);
  for (int axis = 1; axis < kAxes; ++axis) {
    const BitsOf<T> digit = parting_digit(a.at[axis], b.at[axis]);
    const bool decides = digit > highest;
    ours = decides ? a.at[axis] : ours;
    theirs = decides ? b.at[axis] : theirs;
    highest = decides ? digit : highest;
  }
  const bool in_space = (ours < theirs) | ((ours == theirs) & (a.index < b.index));
  return (a.example < b.example) | ((a.example == b.example) & in_space);
}

// How many of `count` sorted sites satisfy `is_before`, which holds for a prefix of them.
template <class T, class Test>
BARACUDA_INLINE uint32_t count_before(const Site<T>* sites, uint32_t count, const Test& is_before) {
  if (count == 0 || !is_before(sites[0])) return 0;
  if (is_before(sites[count - 1])) return count;
  uint32_t low = 1, high = count - 1;
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    if (is_before(sites[middle])) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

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
    for (int64_t dim = 0; dim < points.dims; ++dim) {
      largest_ = std::fmax(largest_, std::fabs(points.read<T>(index, dim)));
    }
    for (int64_t dim = 0; dim < points.dims && largest_ > 0; ++dim) {
      length_ = add_square(points.read<T>(index, dim) / largest_, length_);
    }
    length_ = std::sqrt(length_);
  }

  BARACUDA_INLINE T operator[](int64_t dim) const {
    if (cosine_ && largest_ == 0) return dim != points_.dims ? 0 : is_query_ ? T(0x1p60) : 1;
    if (dim >= points_.dims) return 0;
    const T value = points_.read<T>(index_, dim);
    return cosine_ ? value / largest_ / length_ : value;
  }

 private:
  const Points& points_;
  int64_t index_;
  bool cosine_, is_query_;
  T largest_ = 0, length_ = 0;
};

}  // namespace baracuda::neighbors
