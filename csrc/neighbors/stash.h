// The edges of an ordinary query of a radius search, on both devices. One short loop finds them,
// and they wait in a stash until their offset is known.
//
// A query is left to radius.h if it has over three dims, keys of over 32 bits, or too many edges
// for the stash or for its cap. The last kind is mostly counted here, which spares it a walk.
#pragma once

#include "neighbors/ball.h"
#include "neighbors/edge_row.h"

namespace baracuda::neighbors {

// A leaf may add all its sites before the limit is tested.
constexpr int kStashBufferSize = NeighborTuning::kMaxStashedEdges + kLanes;

template <class T>
struct StashCollector {
  static constexpr bool kNarrows = false;

  const Ball<T>& ball;
  uint32_t* keys;
  int limit, most;  // Past the first it only counts, and past the second it stops.
  int count = 0;
  bool was_unsure = false;

  BARACUDA_LANES bool reaches(T gap, uint32_t) const { return ball.reaches(gap); }

  BARACUDA_LANES bool visit(uint32_t leaf) {
    const Hits<T> hits = ball.template likely_hits_in<false>(leaf);
    each_lane_of(hits.lanes, [&](int lane, int rank) {
      if (count <= limit) keys[count + rank] = ball.template key_of<uint32_t>(hits.indices[lane]);
      was_unsure |= ball.is_unsure(hits.distances[lane]);
    });
    count += lane_count(hits.lanes);
    return count <= most;
  }

  // Drops the keys that are just outside. Few queries have any that could be.
  BARACUDA_LANES void settle() {
    if (!in_any_lane(was_unsure)) return;
    int kept = 0;
    for (int first = 0; first < count; first += kLanes) {
      PerLane<uint32_t> batch;
      sync_lanes();
      const LaneMask inside = lanes_where([&](int lane) {
        return first + lane < count && ball.holds(batch[lane] = keys[first + lane]);
      });
      sync_lanes();
      each_lane_of(inside, [&](int lane, int rank) { keys[kept + rank] = batch[lane]; });
      kept += lane_count(inside);
    }
    count = kept;
  }
};

// `buffer` holds kStashBufferSize keys, and `sort(count)` sorts its first so many.
template <class T, class Sort>
BARACUDA_LANES void stash_edges(const RadiusSearch<T>& search, uint32_t place, uint32_t* buffer,
                                const Sort& sort) {
  Ball<T> ball(search.clouds, place);
  const uint32_t index = ball.index();
  constexpr int kMost = NeighborTuning::kMaxStashedEdges;
  constexpr int kMostCounted = NeighborTuning::kEdgesBetweenReports;
  const int cap = search.max_neighbors < kMost ? search.max_neighbors : kMost;
  const int limit = search.keeps_lowest_indices ? kMost : cap;
  const int most = std::clamp<int64_t>(search.max_neighbors, limit, kMostCounted);
  StashCollector<T> collector{ball, buffer, limit, most};
  const bool is_narrow = !search.clouds.points.is_wide && ball.key_bits() <= 32;
  if (is_narrow) ball.search(collector);

  int64_t count = kUncounted;
  uint32_t start = kNone;
  if (is_narrow && collector.count <= limit) {
    collector.settle();
    count = collector.count < cap ? collector.count : cap;
    const uint64_t claimed = count > 0 ? claim(search.tile_total_of(index), count) : 0;
    if (count > 0) sort(collector.count);
    if (static_cast<int64_t>(claimed) + count <= search.tile_room) {
      start = claimed;
      uint32_t* const stash = search.tile_stash_of(index) + start;
      share_out(0, count, [&](int64_t rank) { stash[rank] = buffer[rank]; });
    }
  } else if (is_narrow && !in_any_lane(collector.was_unsure) &&
             (collector.count <= most || collector.count >= search.max_neighbors)) {
    count = std::min<int64_t>(collector.count, search.max_neighbors);
    once([&] { add_atomically(search.late_total_of(index), count); });
  }
  once([&] {
    search.offsets[index] = count;
    search.stash_starts[index] = start;
    if (start == kNone) search.unstashed[add_atomically(&search.status->unstashed, 1)] = place;
  });
}

template <class T>
BARACUDA_LANES void write_stashed(const RadiusSearch<T>& search, const EdgeList& out,
                                  uint32_t index) {
  const uint32_t start = search.stash_starts[index];
  const EdgeRow<T> row(search, out, index);
  if (start != kNone && row.room > 0) row.write(search.tile_stash_of(index) + start);
}

}  // namespace baracuda::neighbors
