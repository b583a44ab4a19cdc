// The edges of any query of a radius search, on both devices: one walk counts them, and another
// writes them.
#pragma once

#include "neighbors/ball.h"
#include "neighbors/edge_row.h"
#include "neighbors/ranking.h"

namespace baracuda::neighbors {

template <class T>
struct EdgeCounter {
  static constexpr bool kNarrows = false;

  const RadiusSearch<T>& search;
  const Ball<T>& ball;
  int64_t reported = 0;
  int unreported = 0;

  BARACUDA_LANES int64_t count() const { return reported + unreported; }
  BARACUDA_LANES bool reaches(T gap, uint32_t) const { return ball.reaches(gap); }

  BARACUDA_LANES bool visit(uint32_t leaf) {
    unreported += lane_count(ball.hits_in(leaf).lanes);
    if (count() >= search.max_neighbors) return false;
    if (unreported < NeighborTuning::kEdgesBetweenReports) return true;
    // Counting all the edges of an absurd radius would take hours.
    const LaneMask too_many = lanes_among(search.allows_overflow ? 0 : 1, [&](int) {
      return add_atomically(&search.status->reported, unreported) > kMaxGraphSize;
    });
    reported += unreported;
    unreported = 0;
    return !too_many;
  }
};

template <class T>
BARACUDA_LANES void count_unstashed(const RadiusSearch<T>& search, uint32_t place) {
  Ball<T> ball(search.clouds, place);
  if (!lanes_where([&](int) { return search.offsets[ball.index()] == kUncounted; })) return;
  EdgeCounter<T> counter{search, ball};
  ball.search(counter);
  const int64_t count = std::min(counter.count(), search.max_neighbors);
  once([&] {
    search.offsets[ball.index()] = count;
    add_atomically(search.late_total_of(ball.index()), count);
  });
}

// A query's keys: in a buffer if they are few and fit 32 bits, and otherwise where its sources go.
struct KeyList {
  uint32_t* narrow;
  uint64_t* wide;

  BARACUDA_LANES void put(int64_t rank, uint64_t key) const {
    if (wide) {
      wide[rank] = key;
    } else {
      narrow[rank] = key;
    }
  }
};

// Lists the keys of all a query's edges, in the order that it finds them.
template <class T>
struct EdgeCollector {
  static constexpr bool kNarrows = false;

  const Ball<T>& ball;
  KeyList keys;
  uint32_t count, next = 0;

  BARACUDA_LANES bool reaches(T gap, uint32_t) const { return ball.reaches(gap); }

  BARACUDA_LANES bool visit(uint32_t leaf) {
    const Hits<T> hits = ball.hits_in(leaf);
    each_lane_of(hits.lanes, [&](int lane, int rank) {
      keys.put(next + rank, ball.key_of(hits.indices[lane]));
    });
    next += lane_count(hits.lanes);
    return next < count;
  }
};

// Ranks a query's edges by distance and key, or else those up to `ceiling` by key alone.
template <class T>
struct EdgeSelector {
  static constexpr bool kNarrows = true;
  using Entry = Rank<T, uint64_t>;

  const Ball<T>& ball;
  bool by_distance;
  Entry ceiling;
  Ranking<T, uint64_t> ranking;

  BARACUDA_LANES bool reaches(T gap, uint32_t least_index) const {
    const T least = by_distance ? ball.least_true_distance(gap) : 0;
    return ball.reaches(gap) & ranking.admits(least, ball.key_of(least_index));
  }

  BARACUDA_LANES bool visit(uint32_t leaf) {
    const Hits<T> hits = ball.hits_in(leaf);
    const LaneMask promising = lanes_among(
        hits.lanes, [&](int lane) { return reaches(hits.distances[lane], hits.indices[lane]); });
    ranking.offer(promising, [&](int lane) {
      const uint32_t index = hits.indices[lane];
      const Entry entry =
          Entry::of(ball.true_distance(hits.distances[lane], index), ball.key_of(index));
      return by_distance ? entry : ceiling < entry ? Entry::none() : Entry::of(0, entry.tag);
    });
    return true;
  }
};

// Lists the keys of the first `room` of the `count` edges that a query keeps.
template <class T>
BARACUDA_LANES void select_edges(const RadiusSearch<T>& search, Ball<T>& ball, int64_t count,
                                 int64_t room, const KeyList& keys) {
  bool by_distance = count == search.max_neighbors && !search.keeps_lowest_indices;
  // Where the list is cut short, a first turn only finds the worst edge that the query keeps.
  for (auto ceiling = Rank<T, uint64_t>::none();; by_distance = false) {
    EdgeSelector<T> selector{ball, by_distance, ceiling, {}};
    const int64_t wanted = by_distance ? count : room;
    for (int64_t found = 0; found < wanted; found += kLanes) {
      selector.ranking.start(wanted - found);
      ball.search(selector);
      selector.ranking.finish([&](int rank, uint64_t key) {
        if (wanted == room) keys.put(found + rank, key);
      });
    }
    if (wanted == room) return;
    ceiling = selector.ranking.worst();
  }
}

// `buffer` holds kSharedEdges keys, and `sort(keys, count, bits)` takes those of either type.
template <class T, class Sort>
BARACUDA_LANES void write_unstashed(const RadiusSearch<T>& search, const EdgeList& out,
                                    uint32_t place, uint32_t* buffer, const Sort& sort) {
  Ball<T> ball(search.clouds, place);
  const EdgeRow<T> row(search, out, ball.index());
  if (row.room <= 0) return;
  const bool is_narrow = row.room <= NeighborTuning::kSharedEdges && ball.key_bits() <= 32;
  const KeyList keys{buffer,
                     is_narrow ? nullptr : reinterpret_cast<uint64_t*>(out.sources + row.begin)};
  if (row.room == row.count && row.count < search.max_neighbors) {
    EdgeCollector<T> collector{ball, keys, static_cast<uint32_t>(row.count)};
    ball.search(collector);
  } else {
    select_edges(search, ball, row.count, row.room, keys);
  }
  const auto finish = [&](auto* listed) {
    sort(listed, row.room, ball.key_bits());
    row.write(listed);
  };
  is_narrow ? finish(keys.narrow) : finish(keys.wide);
}

}  // namespace baracuda::neighbors
