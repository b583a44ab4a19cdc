// The k nearest points of one query, on both devices.
#pragma once

#include "neighbors/kernels.h"
#include "neighbors/ranking.h"
#include "neighbors/walk.h"

namespace baracuda::neighbors {

// A query's row of the output, filled a round at a time. Starts as `{}`.
template <class T>
class NearestRow {
 public:
  Ranking<T, uint32_t> ranking;

  BARACUDA_LANES void start_round(const NearestArgs& args) { ranking.start(args.k - found_); }

  // Returns whether another round is needed. After the last, the row is complete.
  BARACUDA_LANES bool finish_round(const NearestArgs& args, uint32_t query) {
    int64_t* const sources = args.sources + query * args.k;
    int64_t* const targets = args.targets + query * args.k;
    const int count = ranking.finish([&](int rank, uint32_t index) {
      sources[found_ + rank] = index;
      targets[found_ + rank] = query;
    });
    found_ += count;
    if (found_ == args.k) return false;
    if (count == kLanes) return true;
    share_out(found_, args.k, [&](int64_t rank) { sources[rank] = targets[rank] = -1; });
    once([&] { add_atomically(args.count, found_ - args.k); });
    return false;
  }

 private:
  uint32_t found_;
};

template <class T>
struct NearestVisitor {
  static constexpr bool kNarrows = true;

  const Cloud<T>& cloud;
  const Query<T>& query;
  Ranking<T, uint32_t>& ranking;

  BARACUDA_LANES bool reaches(T gap, uint32_t least_index) const {
    return ranking.admits(gap, least_index);
  }

  BARACUDA_LANES bool visit(uint32_t leaf) {
    const PerLane<T> distances = query.distances_to(cloud, leaf);
    const uint32_t* const indices = cloud.leaves[leaf].indices;
    const LaneMask better = lanes_where([&](int lane) {
      return query.may_pair_with(leaf * kLanes + lane, indices[lane]) &
             ranking.admits(distances[lane], indices[lane]);
    });
    ranking.offer(better,
                  [&](int lane) { return Rank<T, uint32_t>::of(distances[lane], indices[lane]); });
    return true;
  }
};

template <class T>
BARACUDA_LANES void find_nearest(const Clouds<T>& clouds, const NearestArgs& args, uint32_t place) {
  const Query<T> query(clouds, place);
  NearestRow<T> row{};
  NearestVisitor<T> visitor{clouds.points, query, row.ranking};
  do {
    row.start_round(args);
    if (query.has_candidates()) walk(clouds.points, query, visitor);
  } while (row.finish_round(args, query.site.index));
}

}  // namespace baracuda::neighbors
