// One example of a farthest-point sampling, on both devices. Its points are counted from 0, by
// ascending index, and its samples are such numbers until the last step.
#pragma once

#include "neighbors/kernels.h"

namespace baracuda::neighbors {

template <class T>
class SampledExample {
 public:
  BARACUDA_INLINE SampledExample(const Sampling<T>& sampling, int64_t example)
      : sampling_(sampling), example_(example), begin_(first_of(example)) {
    size = first_of(example + 1) - begin_;
    distances = sampling.distances + begin_;
    samples = sampling.samples + example * sampling.count;
  }

  BARACUDA_INLINE T* coordinates(int64_t dim) const {
    return sampling_.coordinates + dim * sampling_.points.count + begin_;
  }

  // The first step, for each point. Returns its distance.
  BARACUDA_INLINE T load(uint32_t point) const {
    const int64_t index = index_of(point);
    const bool finite = sampling_.points.template is_finite_at<T>(index);
    for (int64_t dim = 0; dim < sampling_.points.dims; ++dim) {
      coordinates(dim)[point] = finite ? sampling_.points.template read<T>(index, dim) : 0;
    }
    return distances[point] = finite ? kInfinity<T> : -1;
  }

  // The caller's start if it is a finite point of this example, and otherwise kNone.
  BARACUDA_INLINE uint32_t given_start() const {
    if (!sampling_.starts.data) return kNone;
    const int64_t index = sampling_.starts[example_];
    const Indices rows = sampling_.grouping.rows;
    const int64_t point =
        rows.data ? first_place(rows, begin_, begin_ + size, index) - begin_ : index;
    const bool is_own = in_range(point, size) && index_of(point) == index;
    return is_own && sampling_.points.template is_finite_at<T>(index) ? point : kNone;
  }

  // Once no point is any distance from the `taken` samples, those that are left tie. Takes them in
  // order, and returns the new number of samples.
  BARACUDA_INLINE int64_t take_copies(int64_t taken) const {
    if (taken == sampling_.count || taken == size) return taken;
    for (int64_t i = 0; i < taken; ++i) distances[samples[i]] = -1;
    for (uint32_t point = 0; point < size && taken < sampling_.count; ++point) {
      if (distances[point] >= 0) samples[taken++] = point;
    }
    return taken;
  }

  // The last step, for each sample.
  BARACUDA_INLINE void finish(int64_t sample, int64_t taken) const {
    samples[sample] = sample < taken ? index_of(samples[sample]) : -1;
  }

  uint32_t size;
  T* distances;
  int64_t* samples;

 private:
  BARACUDA_INLINE int64_t first_of(int64_t example) const {
    const int64_t count = sampling_.points.count;
    if (!sampling_.grouping.ids.data) return example == 0 ? 0 : count;
    return first_place(sampling_.grouping.ids, 0, count, example);
  }
  BARACUDA_INLINE int64_t index_of(uint32_t point) const {
    return sampling_.grouping.rows.data ? sampling_.grouping.rows[begin_ + point] : point;
  }

  const Sampling<T>& sampling_;
  int64_t example_, begin_;
};

}  // namespace baracuda::neighbors
