// Launchers of the neighbour searches. T is the type of their arithmetic: float or double.
#pragma once

#include "common/target.h"
#include "graph/adjacency.h"
#include "grouping/kernels.h"
#include "neighbors/cloud.h"
#include "neighbors/tuning.h"

namespace baracuda::neighbors {

struct NearestArgs {
  int64_t k;                   // never 0
  int64_t *sources, *targets;  // [queries, k]
  uint64_t* count;             // starts as queries * k, and loses the padding
};

// A radius search counts each query's edges before it knows where to write them. Most queries leave
// theirs in a stash meanwhile (stash.h). The others are listed, and search again (radius.h).
template <class T>
struct RadiusSearch {
  using Tuning = NeighborTuning;

  RadiusSearch(Workspace& workspace, const Inputs& inputs, int64_t mean_room)
      : tiles(ceil_div(inputs.queries.count + 1, Tuning::kTileQueries)),
        tile_room(std::min<int64_t>(inputs.queries.count, Tuning::kTileQueries) * mean_room +
                  Tuning::kMaxStashedEdges),
        status(workspace.take<Status>(1)),
        tile_totals(workspace.take<uint64_t>(tiles)),
        late_totals(workspace.take<uint64_t>(tiles)),
        offsets(workspace.take<int64_t>(inputs.queries.count + 1)),
        stash(workspace.take<uint32_t>(tiles * tile_room)),
        stash_starts(workspace.take<uint32_t>(inputs.queries.count)),
        unstashed(workspace.take<uint32_t>(inputs.queries.count)),
        clouds(workspace, inputs) {}

  // `status` and the totals start as zero.
  int64_t cleared_bytes() const {
    return reinterpret_cast<char*>(offsets) - reinterpret_cast<char*>(status);
  }

  BARACUDA_INLINE uint64_t* tile_total_of(uint32_t index) const {
    return tile_totals + index / Tuning::kTileQueries;
  }
  BARACUDA_INLINE uint64_t* late_total_of(uint32_t index) const {
    return late_totals + index / Tuning::kTileQueries;
  }
  BARACUDA_INLINE uint32_t* tile_stash_of(uint32_t index) const {
    return stash + index / Tuning::kTileQueries * tile_room;
  }

  int64_t tiles, tile_room;
  Status* status;
  uint64_t* tile_totals;   // the edges of each tile of queries that asked for room in the stash
  uint64_t* late_totals;   // and its other edges
  int64_t* offsets;        // by index: each query's count or kUncounted, and later its first edge
  uint32_t* stash;         // [tile][tile_room], of keys
  uint32_t* stash_starts;  // by index: within the tile's part, or kNone
  uint32_t* unstashed;     // the places of the queries that have edges, but not in the stash
  Clouds<T> clouds;

  int64_t max_neighbors = INT64_MAX;
  bool keeps_lowest_indices = false;  // of too many neighbours, and not the nearest
  bool allows_overflow = false;  // or else counting stops at more edges than a Graph could hold
  int64_t* count = nullptr;
};

constexpr int64_t kUncounted = -1;

struct EdgeList {
  int64_t capacity;
  int64_t *sources, *targets;
  int32_t* shifts;  // only with cells
};

// The farthest of some points, or kNone if none is any distance away.
template <class T>
struct alignas(2 * sizeof(T)) Farthest {
  T distance = 0;
  uint32_t point = kNone;

  // Points must come in ascending order.
  BARACUDA_INLINE void consider(T other_distance, uint32_t other_point) {
    if (other_distance > distance) distance = other_distance, point = other_point;
  }
};

template <class T>
struct Sampling {
  Sampling(Workspace& workspace, const Points& points, const Target& target)
      : points(points),
        grouping_problem{points.batch.data ? points.count : 0, 1, points.examples,
                         points.values.dtype},
        grouping_buffers(workspace, grouping_problem, target),
        coordinates(workspace.take<T>(points.count * points.dims)),
        distances(workspace.take<T>(points.count)),
        of_blocks(workspace.take<Farthest<T>>(2 * target.multiprocessors)) {}

  Points points;
  RowProblem grouping_problem;
  GroupingBuffers grouping_buffers;
  T* coordinates;  // [dim][place]
  T* distances;    // by place: squared, to the nearest sample; negative if it cannot be chosen
  Farthest<T>* of_blocks;  // two sets, where GPU blocks share an example

  Grouping grouping;  // of the points by example; absent without a batch
  Indices starts;     // may be absent
  int64_t count = 0;  // never 0
  int64_t* samples = nullptr;
};

}  // namespace baracuda::neighbors

namespace baracuda::cpu {
template <class T>
void build_clouds(const neighbors::Clouds<T>& clouds, neighbors::Status* status);
template <class T>
void find_nearest(const neighbors::Clouds<T>& clouds, const neighbors::NearestArgs& args);
template <class T>
void count_edges(const neighbors::RadiusSearch<T>& search);
template <class T>
void write_edges(const neighbors::RadiusSearch<T>& search, const neighbors::EdgeList& out);
template <class T>
void sample_farthest(const neighbors::Sampling<T>& sampling);
}  // namespace baracuda::cpu

namespace baracuda::gpu {
template <class T>
void build_clouds(const Stream& stream, const neighbors::Clouds<T>& clouds,
                  neighbors::Status* status);
template <class T>
void find_nearest(const Stream& stream, const neighbors::Clouds<T>& clouds,
                  const neighbors::NearestArgs& args);
template <class T>
void count_edges(const Stream& stream, const neighbors::RadiusSearch<T>& search);
template <class T>
void write_edges(const Stream& stream, const neighbors::RadiusSearch<T>& search,
                 const neighbors::EdgeList& out);
template <class T>
void sample_farthest(const Stream& stream, const neighbors::Sampling<T>& sampling);

// Waits for the stream.
neighbors::Status read_status(const Stream& stream, const neighbors::Status* status);
// In place of that: pads the list, and asserts what the host would have checked.
void pad_edges(const Stream& stream, const neighbors::Status* status,
               const neighbors::EdgeList& out, bool allows_overflow);
}  // namespace baracuda::gpu
