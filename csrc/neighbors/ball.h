// The sphere around a query, at each of its periodic images.
//
// Sites are tested in T. A pair that is so near the radius that rounding could matter is decided
// from the caller's own coordinates in float64. So the edges do not depend on the device, on T, or
// on which end of a pair is the query.
#pragma once

#include "neighbors/walk.h"

#ifdef __CUDACC__
#define BARACUDA_RARE __device__ __noinline__
#else
#define BARACUDA_RARE
#endif

namespace baracuda::neighbors {

template <class T>
BARACUDA_RARE double exact_distance(const Clouds<T>& clouds, uint32_t index, uint32_t query,
                                    uint32_t example, Shift image) {
  const Inputs& in = clouds.inputs;
  for (int a = 0; a < kAxes && in.cells.present(); ++a) {
    image.cells[a] += clouds.queries.wraps[query].cells[a] - clouds.points.wraps[index].cells[a];
  }
  double sum = 0;
  for (int64_t dim = 0; dim < in.points.dims; ++dim) {
    double difference = in.points.read<double>(index, dim) - in.queries.read<double>(query, dim);
    for (int a = 0; a < kAxes; ++a) {
      const double cells = image.cells[a];
      if (cells != 0) difference = std::fma(cells, in.cells.read(example, a, dim), difference);
    }
    sum = add_square(difference, sum);
  }
  return sum;
}

// The sites of a leaf that are inside a ball.
template <class T>
struct Hits {
  LaneMask lanes;
  PerLane<T> distances;
  const uint32_t* indices;
};

template <class T>
class Ball {
 public:
  BARACUDA_LANES Ball(const Clouds<T>& clouds, uint32_t place)
      : clouds_(clouds), place_(place), query_(clouds, place) {
    if (clouds.inputs.cells.present() && query_.has_candidates()) {
      slack_ = clouds.queries.images[index()].slack;
      images_ = clouds.queries.images[index()].range;
    }
    image_bits_ = images_.bits();
    const T radius = clouds.inputs.radius;
    const T most = radius + slack_, least = larger(radius - slack_, T{0});
    const T underflow = std::numeric_limits<T>::min() * clouds.points.dims;
    outer_ = most * most * (1 + rounding()) + underflow;
    inner_ = least * least * (1 - rounding()) - underflow;
  }

  BARACUDA_LANES uint32_t index() const { return query_.site.index; }

  // Walks the tree from each image.
  template <class Visitor>
  BARACUDA_LANES void search(Visitor& visitor) {
    if (!query_.has_candidates()) return;
    // A visitor that narrows gets the unshifted image first, which is likely to hold the nearest.
    Shift start;
    for (int a = 0; a < kAxes; ++a) {
      const bool has_zero = images_.first[a] <= 0 && images_.last[a] >= 0;
      start.cells[a] = Visitor::kNarrows && has_zero ? 0 : images_.first[a];
    }
    for (image_ = start;;) {
      if (clouds_.inputs.cells.present()) move_to_image();
      if (!walk(clouds_.points, query_, visitor)) return;
      bool carries = true;
      for (int a = 0; a < kAxes; ++a) {
        if (!carries) continue;
        image_.cells[a] =
            image_.cells[a] == images_.last[a] ? images_.first[a] : image_.cells[a] + 1;
        carries = image_.cells[a] == start.cells[a];
      }
      if (carries) return;
    }
  }

  BARACUDA_LANES bool reaches(T gap) const { return gap <= outer_; }

  BARACUDA_LANES bool is_unsure(T distance) const { return distance >= inner_; }

  // With those that may be just outside.
  template <bool kMayBeWide>
  BARACUDA_LANES Hits<T> likely_hits_in(uint32_t leaf) const {
    const Leaf<T>& sites = clouds_.points.leaves[leaf];
    const PerLane<T> distances =
        kMayBeWide ? query_.distances_to(clouds_.points, leaf) : query_.distances_in_space(sites);
    const LaneMask lanes = lanes_where([&](int lane) {
      return reaches(distances[lane]) &
             query_.may_pair_with(leaf * kLanes + lane, sites.indices[lane]);
    });
    return {lanes, distances, sites.indices};
  }

  BARACUDA_LANES Hits<T> hits_in(uint32_t leaf) const {
    Hits<T> hits = likely_hits_in<true>(leaf);
    const LaneMask unsure =
        hits.lanes & lanes_where([&](int lane) { return is_unsure(hits.distances[lane]); });
    if (unsure) {
      hits.lanes ^=
          lanes_among(unsure, [&](int lane) { return !holds(hits.indices[lane], image_); });
    }
    return hits;
  }

  // Whether a point, at an image or by its key, is inside by the float64 distance.
  BARACUDA_LANES bool holds(uint32_t point, const Shift& image) const {
    return std::sqrt(exact(point, image)) < clouds_.inputs.radius;
  }
  BARACUDA_LANES bool holds(uint32_t key) const {
    return holds(key >> image_bits_, images_.image_of(key));
  }

  // The squared distance by which a hit is ranked, given that to the moved query; and a lower bound
  // for it.
  BARACUDA_LANES T true_distance(T distance, uint32_t index) const {
    return slack_ > 0 ? static_cast<T>(exact(index, image_)) : distance;
  }
  BARACUDA_LANES T least_true_distance(T distance) const {
    if (slack_ == 0) return distance;
    const T least = larger(std::sqrt(distance) - slack_, T{0});
    return least * least * (1 - rounding());
  }

  BARACUDA_LANES int key_bits() const { return bit_width(clouds_.points.count) + image_bits_; }
  // At the present image.
  template <class Key = uint64_t>
  BARACUDA_LANES Key key_of(uint32_t index) const {
    return Key{index} << image_bits_ | image_code_;
  }

 private:
  // More than the relative error of a squared distance.
  BARACUDA_LANES T rounding() const {
    return std::numeric_limits<T>::epsilon() * static_cast<T>(clouds_.points.dims + 8);
  }

  BARACUDA_LANES double exact(uint32_t point, const Shift& image) const {
    return exact_distance(clouds_, point, index(), query_.site.example(), image);
  }

  // Moving the query back is moving all the points forward.
  BARACUDA_LANES void move_to_image() {
    const Images<T>& images = clouds_.queries.images[index()];
    query_ = Query<T>(clouds_, place_);
    image_code_ = images_.code_of(image_);
    for (int a = 0; a < kAxes; ++a) {
      if (image_.cells[a] == 0) continue;
      query_.home = query_.excluded = kNone;
      for (int d = 0; d < kAxes; ++d) query_.site.at[d] -= image_.cells[a] * images.vectors[a][d];
    }
  }

  const Clouds<T>& clouds_;
  uint32_t place_;
  Query<T> query_;
  ImageRange images_ = {};
  Shift image_ = {};
  uint32_t image_code_ = 0;
  int image_bits_;
  T slack_ = 0;
  T inner_, outer_;  // squared distances below the first are inside, and above the second outside
};

}  // namespace baracuda::neighbors
