// Periodic cells. Points are wrapped into their cell, and a query is moved to each image of the
// cell that its sphere meets.
#pragma once

#include "neighbors/inputs.h"
#include "neighbors/lanes.h"

namespace baracuda::neighbors {

// The whole cells that wrapping took from a point.
struct alignas(16) Wrap {
  int32_t cells[kAxes];
  int32_t unused;  // makes it one load
};

struct Shift {
  int32_t cells[kAxes];
};

// The images that a query's sphere meets. An edge's key is its source's index above its image along
// each axis, so keys order a query's edges.
struct ImageRange {
  int32_t first[kAxes], last[kAxes];

  BARACUDA_LANES int bits_of(int axis) const { return bit_width(last[axis] - first[axis]); }
  BARACUDA_LANES int bits() const { return bits_of(0) + bits_of(1) + bits_of(2); }

  BARACUDA_LANES uint32_t code_of(const Shift& image) const {
    uint32_t code = 0;
    for (int a = 0; a < kAxes; ++a) code = code << bits_of(a) | (image.cells[a] - first[a]);
    return code;
  }
  BARACUDA_LANES Shift image_of(uint32_t code) const {
    Shift image;
    for (int a = kAxes - 1; a >= 0; code >>= bits_of(a--)) {
      image.cells[a] = first[a] + static_cast<int32_t>(code & ((1u << bits_of(a)) - 1));
    }
    return image;
  }
};

// What a wrapped query needs to visit its images.
template <class T>
struct alignas(16) Images {
  ImageRange range;
  T slack;                  // more than wrapping and moving can change a distance by rounding
  T vectors[kAxes][kAxes];  // zero along an open axis
};

struct Vector3 {
  double x[kAxes];

  BARACUDA_INLINE double dot(const Vector3& b) const {
    return x[0] * b.x[0] + x[1] * b.x[1] + x[2] * b.x[2];
  }
  BARACUDA_INLINE Vector3 cross(const Vector3& b) const {
    return {{x[1] * b.x[2] - x[2] * b.x[1], x[2] * b.x[0] - x[0] * b.x[2],
             x[0] * b.x[1] - x[1] * b.x[0]}};
  }
  BARACUDA_INLINE Vector3 times(double factor) const {
    return {{x[0] * factor, x[1] * factor, x[2] * factor}};
  }
  BARACUDA_INLINE double length() const { return std::sqrt(dot(*this)); }
};

// One example's cell, for a search of one radius. The two devices may round differently here: all
// that it decides is which pairs are tested.
class Lattice {
 public:
  BARACUDA_INLINE Lattice(const Cells& cells, uint32_t example, double radius) : radius_(radius) {
    for (int a = 0; a < kAxes; ++a) {
      periodic_[a] = cells.is_periodic(example, a);
      for (int d = 0; d < kAxes; ++d)
        vectors_[a].x[d] = periodic_[a] ? cells.read(example, a, d) : 0;
    }
    fault = find_duals() ? Fault::kNone : Fault::kSingularCell;
    double images = 1;
    for (int a = 0; a < kAxes; ++a) {
      // The length of a dual vector is one over the cell's height.
      const double heights = radius * duals_[a].length();
      reach_[a] = periodic_[a] ? heights + kMargin * (1 + heights) : 0;
      images *= periodic_[a] ? 2 * reach_[a] + 2 : 1;
    }
    if (fault == Fault::kNone && !(images <= 1 << kMaxImageBits)) fault = Fault::kTooManyImages;
  }

  // Moves `point` into the cell. The second turn mends what rounding left of a far point's first.
  BARACUDA_INLINE Wrap wrap(Vector3& point) {
    double total[kAxes] = {};
    for (int turn = 0; turn < 2; ++turn) {
      const Vector3 before = point;
      for (int a = 0; a < kAxes; ++a) {
        const double cells = std::floor(duals_[a].dot(before));
        for (int d = 0; d < kAxes; ++d) point.x[d] = std::fma(-cells, vectors_[a].x[d], point.x[d]);
        total[a] += cells;
      }
    }
    Wrap wrap{};
    for (int a = 0; a < kAxes; ++a) {
      if (std::fabs(total[a]) <= 1 << kMaxWrapBits) {
        wrap.cells[a] = static_cast<int32_t>(total[a]);
      } else if (fault == Fault::kNone) {
        fault = Fault::kFarPoint;
      }
    }
    return wrap;
  }

  template <class T>
  BARACUDA_INLINE Images<T> images_of(const Vector3& wrapped) const {
    Images<T> images;
    double edges = 0, farthest = wrapped.length() + radius_;  // from the origin, of any image
    for (int a = 0; a < kAxes; ++a) {
      const double fraction = duals_[a].dot(wrapped), length = vectors_[a].length();
      const double first = std::floor(fraction - reach_[a]),
                   last = std::floor(fraction + reach_[a]);
      images.range.first[a] = static_cast<int32_t>(first);
      images.range.last[a] = static_cast<int32_t>(last);
      for (int d = 0; d < kAxes; ++d) images.vectors[a][d] = vectors_[a].x[d];
      edges += length;
      farthest += std::fmax(-first, last) * length;
    }
    // Five roundings to T, and those in float64 of wrapping both ends from as far as is allowed.
    const double wrapping =
        edges * (int64_t{4} << kMaxWrapBits) * std::numeric_limits<double>::epsilon();
    images.slack = edges > 0 ? 3 * std::numeric_limits<T>::epsilon() * farthest + wrapping : 0;
    return images;
  }

  Fault fault;

 private:
  static constexpr double kMargin = 0x1p-16;   // of a cell, for rounding
  static constexpr double kLeastSine = 1e-10;  // a flatter cell counts as singular
  static constexpr double kLongest =
      1e30;  // and a longer vector as infinite, as it may be in float

  // A point's product with dual vector a is its fraction along axis a, or zero if that is open.
  BARACUDA_INLINE bool find_duals() {
    const int periodic = periodic_[0] + periodic_[1] + periodic_[2];
    bool regular = true;
    for (int a = 0; a < kAxes; ++a) {
      duals_[a] = {};
      if (!periodic_[a]) continue;
      const int b = (a + 1) % kAxes, c = (a + 2) % kAxes;
      const Vector3& own = vectors_[a];
      // Across the other periodic axes, and within the space that all periodic axes span.
      Vector3 normal = own;
      if (periodic == 3) normal = vectors_[b].cross(vectors_[c]);
      if (periodic == 2) {
        const Vector3 other = periodic_[b] ? vectors_[b] : vectors_[c];
        normal = other.cross(own.cross(other));
      }
      const double product = normal.dot(own);

      regular &= std::fabs(product) > kLeastSine * normal.length() * own.length() &&
                 own.length() < kLongest;
      duals_[a] = normal.times(1 / product);
    }
    return regular;
  }

  double radius_;
  bool periodic_[kAxes];
  Vector3 vectors_[kAxes], duals_[kAxes];
  double reach_[kAxes];  // the radius, in cells
};

}  // namespace baracuda::neighbors
