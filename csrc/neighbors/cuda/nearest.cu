// The k nearest points on the GPU.
#include "common/vector.cuh"
#include "neighbors/nearest.h"

namespace baracuda::gpu {
namespace {

using namespace neighbors;

constexpr int kThreads = 128;

// A warp owns a query. Queries go in their sorted order, so warps side by side read the same
// leaves.
template <class T>
__global__ __launch_bounds__(kThreads) void nearest_by_tree(
    const __grid_constant__ Clouds<T> clouds, const __grid_constant__ NearestArgs args) {
  await_earlier_kernels();
  const uint32_t place = own_warp();
  if (place < clouds.queries.count) neighbors::find_nearest(clouds, args, place);
}

// A tile is the pairs that a warp sums at once, in registers: a few queries against a few sites for
// each lane, so that each coordinate that it loads is used several times.
constexpr int kTileQueries = 8, kLaneSites = 4, kTileSites = kLanes * kLaneSites;

template <class T>
__device__ __forceinline__ void sum_tile(const T* queries, const T* sites, int64_t dims,
                                         T (&out)[kTileQueries][kLaneSites]) {
  T sums[kTileQueries][kLaneSites] = {};
#pragma unroll 4
  for (int64_t dim = 0; dim < dims; ++dim) {
    const auto own = vector_at<kTileQueries>(queries + dim * kLanes);
    const auto others = vector_at<kLaneSites>(sites + dim * kLanes);
#pragma unroll
    for (int q = 0; q < kTileQueries; ++q) {
#pragma unroll
      for (int s = 0; s < kLaneSites; ++s) sums[q][s] = add_square(others[s] - own[q], sums[q][s]);
    }
  }
#pragma unroll
  for (int q = 0; q < kTileQueries; ++q) {
#pragma unroll
    for (int s = 0; s < kLaneSites; ++s) out[q][s] = sums[q][s];
  }
}

// Offers all the sites of `range` to the rows of the queries from `first` that `asking` has a bit
// for.
template <class T>
__device__ __forceinline__ void compare_all(const Clouds<T>& clouds, uint32_t first,
                                            LaneMask asking, Range range, NearestRow<T>* rows) {
  const Cloud<T>& points = clouds.points;
  const uint32_t begin = range.begin / kLaneSites * kLaneSites;
  const uint32_t tiles = ceil_div(range.end - begin, kTileSites);
  // Starting among the queries themselves makes the lists hard to get onto from the start.
  uint32_t tile =
      clouds.inputs.queries_are_points && range.holds(first) ? (first - begin) / kTileSites : 0;
  for (uint32_t turn = 0; turn < tiles; ++turn, tile = tile + 1 == tiles ? 0 : tile + 1) {
    const uint32_t place = begin + tile * kTileSites + own_lane() * kLaneSites;
    const uint32_t readable = place < range.end ? place : begin;
    T sums[kTileQueries][kLaneSites];
    sum_tile(clouds.queries.coordinates_at(first), points.coordinates_at(readable), points.dims,
             sums);
    const auto indices =
        vector_at<kLaneSites>(points.leaves[readable / kLanes].indices + readable % kLanes);
    for (LaneMask left = asking; left; left &= left - 1) {
      const int q = first_lane(left);
      const uint32_t excluded =
          clouds.inputs.skips_own_index ? clouds.queries.sites[first + q].index : kNone;
      auto ranking = rows[q].ranking;
#pragma unroll
      for (int s = 0; s < kLaneSites; ++s) {
        const T distance = sums[q][s];
        const bool allowed = range.holds(place + s) && indices[s] != excluded;
        ranking.offer(__ballot_sync(kWholeWarp, allowed && ranking.admits(distance, indices[s])),
                      [&](int) { return Rank<T, uint32_t>::of(distance, indices[s]); });
      }
      rows[q].ranking = ranking;
    }
  }
}

// For points of many dims. A warp owns kTileQueries queries, and takes those of one example
// together.
template <class T>
__global__ __launch_bounds__(kThreads, sizeof(T) == 4 ? 4 : 2) void nearest_by_pairs(
    const __grid_constant__ Clouds<T> clouds, const __grid_constant__ NearestArgs args) {
  await_earlier_kernels();
  const Cloud<T>& queries = clouds.queries;
  const int64_t first = int64_t{own_warp()} * kTileQueries;
  const bool has_query = own_lane() < kTileQueries && first + own_lane() < queries.count;
  const uint32_t example = has_query ? queries.sites[first + own_lane()].example : kNone;
  NearestRow<T> rows[kTileQueries];
  for (LaneMask left = __ballot_sync(kWholeWarp, has_query); left;) {
    const int leader = first_lane(left);
    const Range range = queries.ranges[first + leader];
    LaneMask asking =
        left & __ballot_sync(kWholeWarp, example == __shfl_sync(kWholeWarp, example, leader));
    left &= ~asking;
    while (asking) {
      for (LaneMask rest = asking; rest; rest &= rest - 1) rows[first_lane(rest)].start_round(args);
      if (range.begin < range.end) compare_all(clouds, first, asking, range, rows);
      for (LaneMask rest = asking; rest; rest &= rest - 1) {
        const int q = first_lane(rest);
        if (!rows[q].finish_round(args, queries.sites[first + q].index)) asking &= ~(1u << q);
      }
    }
  }
}

}  // namespace

template <class T>
void find_nearest(const Stream& stream, const Clouds<T>& clouds, const NearestArgs& args) {
  const bool by_tree = clouds.points.dims <= NeighborTuning::kMaxTreeDims;
  const int64_t warps = ceil_div(clouds.queries.count, by_tree ? 1 : kTileQueries);
  launch(stream, by_tree ? nearest_by_tree<T> : nearest_by_pairs<T>,
         ceil_div(warps * kLanes, kThreads), kThreads, 0, clouds, args);
}

template void find_nearest(const Stream&, const Clouds<float>&, const NearestArgs&);
template void find_nearest(const Stream&, const Clouds<double>&, const NearestArgs&);

}  // namespace baracuda::gpu
