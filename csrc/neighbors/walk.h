// The walk through a cloud's tree. Each step tests the 32 nodes of a group or the 32 sites of a
// leaf.
#pragma once

#include "neighbors/cloud.h"

namespace baracuda::neighbors {

// Adds to each lane's sum over `dims` more dims, whose coordinates are kLanes apart.
template <class T>
BARACUDA_LANES void add_squares(const T* own, const T* others, int64_t dims, PerLane<T>& sums) {
#ifdef __CUDACC__
#pragma unroll 1
  for (; dims > 0; --dims, own += kLanes, others += kLanes) {
    sums.own = add_square(others[own_lane()] - *own, sums.own);
  }
#else
  // Unrolled, so that the sums stay in registers.
  PerLane<T> held = sums;
  for (; dims > 0; --dims, own += kLanes, others += kLanes) {
#pragma GCC unroll 8
    for (int lane = 0; lane < kLanes; ++lane)
      held[lane] = add_square(others[lane] - *own, held[lane]);
  }
  sums = held;
#endif
}

template <class T>
struct Query {
  BARACUDA_LANES Query(const Clouds<T>& clouds, uint32_t place)
      : site(clouds.queries.sites[place]),
        range(clouds.queries.ranges[place]),
        coordinates(clouds.queries.coordinates_at(place)),
        home(clouds.inputs.queries_are_points ? place : kNone),
        excluded(clouds.inputs.skips_own_index ? site.index : kNone) {}

  BARACUDA_LANES bool has_candidates() const { return range.begin < range.end; }

  // The squared distances to the sites of a leaf, whatever their example, over the first three dims
  // and over all.
  BARACUDA_LANES PerLane<T> distances_in_space(const Leaf<T>& leaf) const {
    PerLane<T> sums;
    each_lane([&](int lane) {
      T sum = 0;
      for (int axis = 0; axis < kAxes; ++axis)
        sum = add_square(leaf.at[axis][lane] - site.at[axis], sum);
      sums[lane] = sum;
    });
    return sums;
  }
  BARACUDA_LANES PerLane<T> distances_to(const Cloud<T>& cloud, uint32_t leaf) const {
    PerLane<T> sums = distances_in_space(cloud.leaves[leaf]);
    if (cloud.is_wide) {
      const T* const others = cloud.coordinates_at(leaf * kLanes);
      add_squares(coordinates + kAxes * kLanes, others + kAxes * kLanes, cloud.dims - kAxes, sums);
    }
    return sums;
  }

  BARACUDA_LANES bool may_pair_with(uint32_t place, uint32_t index) const {
    return range.holds(place) & (index != excluded);
  }

  Site<T> site;
  Range range;
  const T* coordinates;
  uint32_t home;      // a place that is likely to be near
  uint32_t excluded;  // an index
};

// Calls `visitor.visit(leaf)`, until it returns false, for the leaves of the query's example that
// `visitor.reaches(gap, least_index)`, where `gap` is the squared distance to a box. A visitor with
// kNarrows reaches ever less, and so gets near leaves first.
//
// The walk starts at the lowest group that holds the whole example. For a small one that is a
// group of leaves, and what remains is a comparison of all pairs.
template <class T, class Visitor>
BARACUDA_LANES bool walk(const Cloud<T>& cloud, const Query<T>& query, Visitor& visitor) {
  const uint32_t first = query.range.begin, last = query.range.end - 1;
  const int top = (bit_width((first ^ last) >> kLaneBits | 1) - 1) / kLaneBits;
  int level = top;
  uint32_t group = first >> kLaneBits * (top + 1) >> kLaneBits;
  PerLane<LaneMask> left;  // lane l holds the nodes of level l that are still to be entered
  LaneMask pending = ~LaneMask{0};
  bool is_new = true;
  if (!Visitor::kNarrows && top == 0 && last / kLanes - first / kLanes < 2) {
    // Testing the boxes would cost as much as testing their sites.
    pending = LaneMask{1} << first / kLanes % kLanes | LaneMask{1} << last / kLanes % kLanes;
    is_new = false;
  }
  for (;;) {
    const int shift = kLaneBits * (level + 1);
    PerLane<T> gaps;
    PerLane<uint32_t> least_indices;
    if (is_new || (Visitor::kNarrows && pending)) {
      const BoxGroup<T>& boxes = cloud.boxes[level][group];
      const Range nodes{first >> shift, (last >> shift) + 1};
      pending &= lanes_where([&](int lane) {
        T gap = 0;
        for (int axis = 0; axis < kAxes; ++axis) {
          const T below = boxes.low[axis][lane] - query.site.at[axis];
          const T above = query.site.at[axis] - boxes.high[axis][lane];
          gap = add_square(larger(larger(below, above), T{0}), gap);
        }
        if constexpr (Visitor::kNarrows) {
          gaps[lane] = gap;
          least_indices[lane] = boxes.least_index[lane];
        }
        return nodes.holds(group * kLanes + lane) & visitor.reaches(gap, boxes.least_index[lane]);
      });
    }
    const auto take_node = [&] {
      int lane = first_lane(pending);
      if constexpr (Visitor::kNarrows) {
        const uint32_t home = (query.home >> shift) - group * kLanes;
        lane = home < kLanes && has_lane(pending, home) ? home : least_lane(pending, gaps);
        pending &= ~(LaneMask{1} << lane);
      } else {
        pending &= pending - 1;
      }
      return group * kLanes + lane;
    };
    while (level == 0 && pending) {
      if (!visitor.visit(take_node())) return false;
      if constexpr (Visitor::kNarrows) {
        pending &=
            lanes_where([&](int lane) { return visitor.reaches(gaps[lane], least_indices[lane]); });
      }
    }
    is_new = pending;
    if (is_new) {
      group = take_node();
      left.set(level--, pending);
      pending = ~LaneMask{0};
    } else {
      if (level == top) return true;
      group /= kLanes;
      pending = left.of(++level);
    }
  }
}

}  // namespace baracuda::neighbors
