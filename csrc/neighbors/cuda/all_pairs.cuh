// The k nearest among points of many dims, by comparing all pairs of an example.
//
// A warp owns a few queries. A "tile" is the pairs that it sums at once, in registers: those
// queries against a few sites for each lane, so that each coordinate that it loads is used several
// times.
#pragma once

#include "common/vector.cuh"
#include "neighbors/nearest.h"

namespace baracuda::gpu {

using namespace neighbors;

constexpr int kLaneSites = 4, kTileSites = kLanes * kLaneSites;

template <class T>
constexpr int kPairWarps = 16 / sizeof(T);  // of a block

template <int kQueries>
constexpr int kPairBlocks = kQueries > kLaneSites ? 4 : 6;  // that a multiprocessor is to hold

// A lane's coordinates of a few dims of a tile.
template <class T, int kQueries>
struct Slice {
  static constexpr int kDims = NeighborTuning::kDimsAtOnce / 2;

  Vector<T, kQueries> queries[kDims];
  Vector<T, kLaneSites> sites[kDims];

  __device__ __forceinline__ void load(const T* own, const T* others) {
#pragma unroll
    for (int d = 0; d < kDims; ++d) {
      sites[d] = vector_at<kLaneSites>(others + d * kLanes);
      queries[d] = vector_at<kQueries>(own + d * kLanes);
    }
  }

  __device__ __forceinline__ void add_to(T (&sums)[kQueries][kLaneSites]) const {
#pragma unroll
    for (int d = 0; d < kDims; ++d) {
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
#pragma unroll
        for (int s = 0; s < kLaneSites; ++s)
          sums[q][s] = add_square(sites[d][s] - queries[d][q], sums[q][s]);
      }
    }
  }
};

// Two slices take turns: one is loaded while the other is summed.
template <class T, int kQueries>
__device__ __forceinline__ void sum_tile(const T* queries, const T* sites, int64_t dims,
                                         T (&sums)[kQueries][kLaneSites]) {
  Slice<T, kQueries> even, odd;
  constexpr int kStep = even.kDims * kLanes;
  even.load(queries, sites);
  const T* const last = queries + (dims * kLanes - 2 * kStep);
#pragma unroll 1
  for (;;) {
    odd.load(queries + kStep, sites + kStep);
    __syncwarp();  // or the compiler would put the loads off until they are needed
    even.add_to(sums);
    if (queries == last) break;
    queries += 2 * kStep, sites += 2 * kStep;
    even.load(queries, sites);
    __syncwarp();
    odd.add_to(sums);
  }
  odd.add_to(sums);
}

// What a warp keeps of a query, in shared memory. Sites come in no useful order, so many beat the
// list. They wait until there are about 32, and one merge then takes them all.
template <class T>
struct Shortlist {
  NearestRow<T> row;  // but for its entries
  Rank<T, uint32_t> entries[kLanes], waiting[kLanes];
  uint32_t excluded;

  // Calls `body` with each lane's view of the row.
  template <class Body>
  __device__ __forceinline__ void update(const Body& body) {
    __syncwarp();
    NearestRow<T> held = row;
    held.ranking.entries().own = entries[own_lane()];
    body(held);
    entries[own_lane()] = held.ranking.entries().own;
    __syncwarp();
    once([&] { row = held; });
    __syncwarp();
  }

  // Returns the distance that a site must now reach.
  __device__ __noinline__ T merge(int count) {
    Rank<T, uint32_t> worst;
    update([&](NearestRow<T>& held) {
      const auto entry = waiting[own_lane()];
      held.ranking.offer(__ballot_sync(kWholeWarp, own_lane() < count && entry.tag != excluded),
                         [&](int) { return entry; });
      worst = held.ranking.worst();
    });
    return worst.is_none() ? kInfinity<T> : bit_cast<T>(worst.distance);
  }
};

// A distance that the best `count` of a tile's sites do not exceed. Each lane's nearest is a
// different site, so the lanes vouch for up to 32.
template <class T>
__device__ __forceinline__ T bound_for_best(T lane_least, int count) {
  const uint32_t bits = bit_cast<uint32_t>(__double2float_ru(fmin(lane_least, kInfinity<T>)));
  return bit_cast<float>(from_lane(descending_over_lanes(bits), kLanes - count));
}

// Offers all the sites of `range` to the queries from `first` that `asking` has a bit for. All
// rounds together need their best `wanted`.
template <int kQueries, class T>
__device__ __forceinline__ void compare_all(const Clouds<T>& clouds, uint32_t first,
                                            LaneMask asking, Range range, int64_t wanted,
                                            Shortlist<T>* lists) {
  const Cloud<T>& points = clouds.points;
  T bounds[kQueries];
  int waiting[kQueries] = {};
#pragma unroll
  for (int q = 0; q < kQueries; ++q) bounds[q] = has_lane(asking, q) ? kInfinity<T> : -1;
  const uint32_t begin = range.begin / kLaneSites * kLaneSites;
  const uint32_t tiles = ceil_div(range.end - begin, kTileSites);
  // Starting among the queries themselves makes the lists hard to get onto from the start.
  uint32_t tile =
      clouds.inputs.queries_are_points && range.holds(first) ? (first - begin) / kTileSites : 0;
  for (uint32_t turn = 0; turn < tiles; ++turn, tile = tile + 1 == tiles ? 0 : tile + 1) {
    const uint32_t place = begin + tile * kTileSites + own_lane() * kLaneSites;
    const uint32_t readable = place < range.end ? place : begin;
    const auto indices =
        vector_at<kLaneSites>(points.leaves[readable / kLanes].indices + readable % kLanes);
    T sums[kQueries][kLaneSites];
#pragma unroll
    for (int s = 0; s < kLaneSites; ++s) {
#pragma unroll
      for (int q = 0; q < kQueries; ++q)
        sums[q][s] = range.holds(place + s) ? 0 : NAN;  // reaches no bound
    }
    sum_tile(clouds.queries.coordinates_at(first), points.coordinates_at(readable), points.dims,
             sums);
    T least[kQueries];
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      least[q] = sums[q][0];
#pragma unroll
      for (int s = 1; s < kLaneSites; ++s) least[q] = fmin(least[q], sums[q][s]);
    }
    if (turn == 0 && wanted <= kLanes) {
#pragma unroll
      for (int q = 0; q < kQueries; ++q)
        bounds[q] = fmin(bounds[q], bound_for_best(least[q], wanted));
    }
#pragma unroll
    for (int q = 0; q < kQueries; ++q) {
      if (!in_any_lane(least[q] <= bounds[q])) continue;
#pragma unroll
      for (int s = 0; s < kLaneSites; ++s) {
        const bool reaches = sums[q][s] <= bounds[q];
        const LaneMask lanes = __ballot_sync(kWholeWarp, reaches);
        if (waiting[q] + lane_count(lanes) > kLanes) {
          bounds[q] = fmin(bounds[q], lists[q].merge(waiting[q]));
          waiting[q] = 0;
        }
        const int slot = waiting[q] + lane_count(lanes & ((1u << own_lane()) - 1));
        if (reaches) lists[q].waiting[slot] = Rank<T, uint32_t>::of(sums[q][s], indices[s]);
        waiting[q] += lane_count(lanes);
      }
    }
  }
#pragma unroll
  for (int q = 0; q < kQueries; ++q) lists[q].merge(waiting[q]);
}

// A warp takes together those of its queries that are of one example.
template <class T, int kQueries>
__global__ __launch_bounds__(kPairWarps<T>* kLanes, kPairBlocks<kQueries>) void nearest_by_pairs(
    const __grid_constant__ Clouds<T> clouds, const __grid_constant__ NearestArgs args) {
  await_earlier_kernels();
  __shared__ Shortlist<T> block_lists[kPairWarps<T>][kQueries];
  const Cloud<T>& queries = clouds.queries;
  const uint32_t warp = own_warp(), first = warp * kQueries;
  Shortlist<T>* const lists = block_lists[warp % kPairWarps<T>];
  const bool has_query = own_lane() < kQueries && first + own_lane() < queries.count;
  const Site<T> site = has_query ? queries.sites[first + own_lane()] : Site<T>::of(kNone, kNone);
  const PerLane<uint32_t> examples{site.example()}, indices{site.index};
  if (own_lane() < kQueries) {
    lists[own_lane()].row = {};
    lists[own_lane()].excluded = clouds.inputs.skips_own_index ? site.index : kNone;
  }
  for (LaneMask left = __ballot_sync(kWholeWarp, has_query); left;) {
    const int leader = first_lane(left);
    const Range range = queries.ranges[first + leader];
    LaneMask asking = left & __ballot_sync(kWholeWarp, examples.own == examples.of(leader));
    left &= ~asking;
    while (asking) {
      for (LaneMask rest = asking; rest; rest &= rest - 1)
        lists[first_lane(rest)].update([&](NearestRow<T>& row) { row.start_round(args); });
      if (range.begin < range.end)
        compare_all<kQueries>(clouds, first, asking, range, args.k + clouds.inputs.skips_own_index,
                              lists);
      for (LaneMask rest = asking; rest; rest &= rest - 1) {
        const int q = first_lane(rest);
        bool goes_on;
        lists[q].update(
            [&](NearestRow<T>& row) { goes_on = row.finish_round(args, indices.of(q)); });
        if (!__any_sync(kWholeWarp, goes_on)) asking &= ~(1u << q);
      }
    }
  }
}

}  // namespace baracuda::gpu
