// Points made ready for searches, on both devices.
//
// Sites are sorted, and a site's position in that order is its "place". Each 32 in a row are a
// leaf, whose box is a node of level 0. Each 32 nodes of a level are a group, whose box is a node
// of the next. The tree follows from the count alone, so it has no pointers and fixed sizes.
#pragma once

#include <algorithm>

#include "common/workspace.h"
#include "neighbors/curve.h"
#include "neighbors/lattice.h"
#include "neighbors/tuning.h"

namespace baracuda::neighbors {

constexpr int kMaxLevels = 6;  // for 2^32 places

struct Range {
  uint32_t begin, end;

  BARACUDA_INLINE bool holds(uint32_t place) const { return place - begin < end - begin; }
};

template <class T>
struct Leaf {
  T at[kAxes][kLanes];
  uint32_t indices[kLanes];
};

template <class T>
struct BoxGroup {
  T low[kAxes][kLanes], high[kAxes][kLanes];
  uint32_t least_index[kLanes];  // spares a search the many copies of one point
};

// What a radius search tells the host. It starts as zero.
struct Status {
  uint64_t fault;      // a Fault, above the example that has it
  uint64_t reported;   // a running count of some of the edges
  uint64_t unstashed;  // queries
  int64_t edges;
};

// Dims of zeros change no distance.
inline int64_t padded_dims(int64_t dims) {
  if (dims > NeighborTuning::kMaxTreeDims) return round_up(dims, NeighborTuning::kDimsAtOnce);
  return std::max<int64_t>(dims, kAxes);
}

enum Role { kSearched = 1, kAsking = 2 };

template <class T>
struct Cloud {
  Cloud(Workspace& workspace, const Inputs& inputs, int roles)
      : points(roles & kSearched ? inputs.points : inputs.queries),
        roles(roles),
        count(points.count),
        dims(padded_dims(points.dims + inputs.cosine)),
        is_wide(dims > kAxes),
        sites(workspace.take<Site<T>>(count)),
        spare_sites(workspace.take<Site<T>>(count)),
        leaves(workspace.take<Leaf<T>>(nodes(0))),
        coordinates(workspace.take<T>(is_wide ? nodes(0) * kLanes * dims : 0)),
        ranges(workspace.take<Range>(roles & kAsking ? count : 0)),
        wraps(workspace.take<Wrap>(inputs.cells.present() ? count : 0)),
        images(workspace.take<Images<T>>(inputs.cells.present() && roles & kAsking ? count : 0)) {
    for (; roles & kSearched && (levels == 0 || nodes(levels - 1) > kLanes); ++levels) {
      boxes[levels] = workspace.take<BoxGroup<T>>(ceil_div(nodes(levels), kLanes));
    }
  }

  BARACUDA_INLINE int64_t nodes(int level) const {
    const int bits = kLaneBits * (level + 1);
    return (count + (int64_t{1} << bits) - 1) >> bits;
  }
  // With the empty nodes that fill the last group.
  int64_t padded_nodes(int level) const { return round_up(nodes(level), kLanes); }

  // The coordinates of the site at `place` are kLanes apart.
  BARACUDA_INLINE T* coordinates_at(uint32_t place) const {
    return coordinates + place / kLanes * (dims * kLanes) + place % kLanes;
  }

  Points points;
  int roles;
  uint32_t count;
  int64_t dims;
  bool is_wide;
  Site<T>*sites, *spare_sites;  // the sort ends in `sites`
  Leaf<T>* leaves;
  T* coordinates;     // [leaf][dim][lane], only if it is wide
  Range* ranges;      // by place: the searched places of the same example
  Wrap* wraps;        // by index
  Images<T>* images;  // by index
  int levels = 0;
  BoxGroup<T>* boxes[kMaxLevels] = {};
};

template <class T>
struct Clouds {
  Clouds(Workspace& workspace, const Inputs& inputs)
      : inputs(inputs),
        // A zero vector's direction depends on its role: see Coordinates.
        are_one(inputs.queries_are_points && !inputs.cosine),
        points(workspace, inputs, are_one ? kSearched | kAsking : kSearched),
        queries(are_one ? points : Cloud<T>(workspace, inputs, kAsking)) {}

  Inputs inputs;
  bool are_one;
  Cloud<T> points, queries;
};

// The first step, for each point: its site. `status` is needed only with cells.
template <class T>
BARACUDA_LANES Site<T> locate(const Inputs& inputs, const Cloud<T>& cloud, uint32_t index,
                              Status* status) {
  const Points& points = cloud.points;
  const Site<T> skipped = Site<T>::of(index, kNone);
  Site<T> site = Site<T>::of(index, points.example_of(index));
  if (site.example() == kNone || !points.template is_finite_at<T>(index)) return skipped;
  const Coordinates<T> coordinates(points, index, inputs.cosine, cloud.roles == kAsking);
  for (int axis = 0; axis < kAxes; ++axis) site.at[axis] = coordinates[axis];
  if (inputs.cells.present()) {
    Lattice lattice(inputs.cells, site.example(), inputs.radius);
    Vector3 wrapped{{site.at[0], site.at[1], site.at[2]}};
    cloud.wraps[index] = lattice.wrap(wrapped);
    if (lattice.fault != Fault::kNone) {
      raise_atomically(&status->fault,
                       static_cast<uint64_t>(lattice.fault) << 32 | ~site.example());
      return skipped;
    }
    if (cloud.roles & kAsking) cloud.images[index] = lattice.images_of<T>(wrapped);
    for (int axis = 0; axis < kAxes; ++axis) site.at[axis] = wrapped.x[axis];
  }
  for (T& value : site.at) value = value == 0 ? 0 : value;  // -0.0 would sort apart from 0.0
  return site;
}

// Writes a node's box around the `low(lane, axis)` and `high(lane, axis)` of its children.
template <class T, class Low, class High>
BARACUDA_LANES void enclose(const Cloud<T>& cloud, int level, uint32_t node, const Low& low,
                            const High& high, const PerLane<uint32_t>& indices) {
  BoxGroup<T>& group = cloud.boxes[level][node / kLanes];
  for (int axis = 0; axis < kAxes; ++axis) {
    PerLane<T> lows, negated_highs;
    each_lane([&](int lane) {
      lows[lane] = indices[lane] == kNone ? kInfinity<T> : low(lane, axis);
      negated_highs[lane] = indices[lane] == kNone ? kInfinity<T> : -high(lane, axis);
    });
    const T least = least_of(lows), greatest = -least_of(negated_highs);
    once([&] {
      group.low[axis][node % kLanes] = least;
      group.high[axis][node % kLanes] = greatest;
    });
  }
  const uint32_t least_index = least_of(indices);
  once([&] { group.least_index[node % kLanes] = least_index; });
}

// After the sort, for each padded node of level 0: its leaf and its box.
template <class T>
BARACUDA_LANES void pack_leaf(const Inputs& inputs, const Cloud<T>& cloud, uint32_t leaf) {
  PerLane<Site<T>> sites;
  PerLane<uint32_t> indices;
  each_lane([&](int lane) {
    const uint32_t place = leaf * kLanes + lane;
    const Site<T> site = place < cloud.count ? cloud.sites[place] : Site<T>::of(kNone, kNone);
    const bool skipped = site.example() == kNone;
    sites[lane] = site;
    indices[lane] = skipped ? kNone : site.index;
    if (leaf >= cloud.nodes(0)) return;
    cloud.leaves[leaf].indices[lane] = site.index;
    for (int axis = 0; axis < kAxes; ++axis) cloud.leaves[leaf].at[axis][lane] = site.at[axis];
    T* const out = cloud.coordinates_at(place);
    if (cloud.is_wide && skipped) {
      for (int64_t dim = 0; dim < cloud.dims; ++dim) out[dim * kLanes] = 0;
    } else if (cloud.is_wide) {
      const Coordinates<T> all(cloud.points, site.index, inputs.cosine, cloud.roles == kAsking);
      all.each(cloud.dims, [&](int64_t dim, T value) { out[dim * kLanes] = value; });
    }
  });
  const auto at = [&](int lane, int axis) { return sites[lane].at[axis]; };
  if (cloud.roles & kSearched) enclose(cloud, 0, leaf, at, at, indices);
}

// Last, for each padded node of each higher level, from the lowest up.
template <class T>
BARACUDA_LANES void enclose_group(const Cloud<T>& cloud, int level, uint32_t node) {
  const bool is_padding = node >= cloud.nodes(level);
  const BoxGroup<T>& children = cloud.boxes[level - 1][is_padding ? 0 : node];
  PerLane<uint32_t> indices;
  each_lane([&](int lane) { indices[lane] = is_padding ? kNone : children.least_index[lane]; });
  enclose(
      cloud, level, node, [&](int lane, int axis) { return children.low[axis][lane]; },
      [&](int lane, int axis) { return children.high[axis][lane]; }, indices);
}

}  // namespace baracuda::neighbors
