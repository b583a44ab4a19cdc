// Which kernel serves a problem on a graph, how the GPU's threads lie over its edges and columns,
// and the scratch that they need. The graph and formula kernels share these words:
//
//   place    an edge's position once the edges are ordered by target (see adjacency.h)
//   item     up to kItemEdges of one target's edges, counted from its first
//   batch    kBatch edges of an item, which kBatch neighbouring lanes look up together
//   team     the lanes of a warp that work on one item, each on its own 16-byte vectors of a row
//   slab     the columns that all items finish before the next begin, so that they stay in L2
//   stretch  kItemEdges places, counted from place 0; the later items of targets are found by these
//   window   kWindowTargets neighbouring targets, which are visited longest first
#pragma once

#include <algorithm>

#include "common/planner.h"
#include "graph/kernels.h"
#include "graph/tuning.h"

namespace baracuda {

inline int64_t head_vectors(const GraphProblem& p) {
  return ceil_div(p.width * size_of(p.dtype), 16);
}
inline int64_t padded_width(const GraphProblem& p) {
  return head_vectors(p) * 16 / size_of(p.dtype);
}

// At most one item that is not its target's first starts in each stretch.
inline int64_t stretch_count(const GraphSize& size) {
  return size.edges > GraphTuning::kItemEdges ? ceil_div(size.edges, GraphTuning::kItemEdges) : 0;
}

inline int64_t partial_rows(const GraphSize& size) {
  return stretch_count(size) + std::min(stretch_count(size), size.targets);
}

inline int64_t row_vectors(const GraphProblem& p) { return p.heads * head_vectors(p); }

// Whether the sources' table is read in slabs of columns.
inline bool uses_slabs(const GraphProblem& p, const Target& target) {
  using Tuning = GraphTuning;
  const double line_share = 1.0 * p.size.sources * Tuning::kCacheLine / target.l2_bytes;
  const double share = line_share * row_vectors(p) / Tuning::kBatch;
  const bool copies = row_vectors(p) % Tuning::kBatch != 0;
  return row_vectors(p) > Tuning::kBatch && line_share <= Tuning::kMaxLineShare &&
         share > (copies ? Tuning::kMinCopiedShare : 1) &&
         p.size.edges >=
             (copies ? Tuning::kMinCopiedDegree : Tuning::kMinSlabDegree) * p.size.sources;
}

// Weights for each column are most of the traffic, and stream best in whole rows.
inline bool uses_slabs(const AggregateProblem& p, const Target& target) {
  return p.weighting != Weighting::kColumn &&
         uses_slabs(static_cast<const GraphProblem&>(p), target);
}

// The vectors of a row in one slab: a power of two of cache lines, or else all.
template <class Problem>
int64_t slab_vectors(const Problem& p, double share, const Target& target) {
  if (!uses_slabs(p, target)) return row_vectors(p);
  const int64_t fitting = share * target.l2_bytes / (p.size.sources * GraphTuning::kCacheLine);
  return int64_t{GraphTuning::kBatch} << std::max(ceil_log2(fitting + 1) - 1, 0);
}

// How many vectors of a row each lane takes: `most` if that pays, or else one.
inline int lane_vectors_of(const GraphProblem& p, int64_t slab, int most, const Target& target) {
  using Tuning = GraphTuning;
  const int64_t warps = (p.size.targets + stretch_count(p.size)) * row_vectors(p) / (32 * most);
  const bool pays = slab == row_vectors(p) && slab >= Tuning::kMinWideVectors &&
                    warps >= Tuning::kMinWideWarps * target.multiprocessors;
  return pays && head_vectors(p) % (most * Tuning::kBatch) == 0 ? most : 1;
}

// The lanes that share an item, out of `lanes` for all its columns: as many as leave no more than
// a quarter of them idle.
inline int team_lanes(int64_t lanes) {
  const int64_t batches = ceil_div(lanes, GraphTuning::kBatch);
  int together = 32 / GraphTuning::kBatch;
  while (4 * batches < 3 * round_up(batches, together)) together /= 2;
  return together * GraphTuning::kBatch;
}

// How a row's columns are shared out among teams.
struct Teams {
  int lanes, lane_vectors;
  int64_t in_row, in_slab;
};

// Blocks go through the items once for each slab: first the later items of long targets, then the
// first items of all. A launch would end on the long items of its last windows, so the first block
// of each of `lead_windows` of them comes early.
struct Walk {
  Walk(const GraphSize& size, const Teams& teams, const Target& target,
       int most_threads = GraphTuning::kManyThreads)
      : team_shift(ceil_log2(teams.lanes)), slab_teams(std::min(teams.in_row, teams.in_slab)) {
    using Tuning = GraphTuning;
    const int64_t windows =
        size.targets < Tuning::kWindowTargets ? 0 : ceil_div(size.targets, Tuning::kWindowTargets);
    const int64_t warps = size.targets * teams.in_row * teams.lanes / 32;
    const int64_t enough = int64_t{Tuning::kMinWarpsPerMultiprocessor} * target.multiprocessors;
    const auto suits = [&](int rounds) {
      return windows > 0 && rounds * teams.lane_vectors * 32 * 16 <= Tuning::kWarpRowBytes &&
             rounds <= teams.lanes && rounds * size.edges <= Tuning::kRoundEdges * size.targets &&
             warps / rounds >= enough;
    };
    while (suits(2 << round_shift)) ++round_shift;
    const bool many =
        teams.lane_vectors > 1 && size.edges >= Tuning::kMinDegreeForManyThreads * size.targets;
    threads = std::min(many ? Tuning::kManyThreads : Tuning::kFewThreads, most_threads);
    const int block_visits = threads / teams.lanes << round_shift;
    window_blocks = Tuning::kWindowTargets / block_visits;
    lead_windows = std::min<int64_t>(windows, target.multiprocessors);
    stretch_blocks = ceil_div(stretch_count(size), threads / teams.lanes);
    item_blocks =
        stretch_blocks + (windows ? windows * window_blocks : ceil_div(size.targets, block_visits));
    blocks = item_blocks * round_up(teams.in_row, slab_teams);
  }

  int team_shift, round_shift = 0, threads;
  uint32_t slab_teams, stretch_blocks, item_blocks, window_blocks, lead_windows;
  int64_t blocks;
};

// Whether the lanes that look up a batch are all in one head, and so can share its weights.
inline bool shares_weights(const GraphProblem& p) {
  return p.heads == 1 || head_vectors(p) % GraphTuning::kBatch == 0;
}

// Sums of single numbers have a kernel of their own, which needs no padding.
inline bool sums_numbers(const AggregateProblem& p) {
  return p.fold == Fold::kSum && p.columns() == 1;
}

inline Teams aggregate_teams(const AggregateProblem& p, int max_lane_vectors,
                             const Target& target) {
  const int64_t slab = slab_vectors(p, GraphTuning::kSumSlabShare, target);
  const int each = lane_vectors_of(p, slab, max_lane_vectors, target);
  const int lanes = team_lanes(slab / each);
  return {lanes, each, ceil_div(row_vectors(p), lanes * each), ceil_div(slab, lanes * each)};
}

// Whether weights that are already in order can be read where they are.
inline bool reads_weights_in_place(const AggregateProblem& p) {
  return p.weight_dtype == accumulator_of(p.dtype) && (p.heads == 1 || !shares_weights(p));
}

// Whether weights may first be copied into the order of the places. One that is read only once is
// better looked up through its edge's number.
inline bool stages_weights(const AggregateProblem& p, const Target& target) {
  return p.weighting == Weighting::kHead &&
         (p.heads > 1 || !reads_weights_in_place(p) || uses_slabs(p, target));
}

struct AggregateBuffers {
  AggregateBuffers(Workspace& workspace, const AggregateProblem& p, const Target& target) {
    const int64_t size = size_of(accumulator_of(p.dtype));
    const int64_t state_size = p.fold == Fold::kExtremeAndEdge ? 2 * size : size;
    partials = workspace.take(partial_rows(p.size) * p.heads * padded_width(p) * state_size);
    weights = workspace.take(stages_weights(p, target) ? p.size.edges * p.heads * size : 0);
  }

  void* partials;  // a row of states for each item of a target that has several
  void* weights;   // [head][place] if shares_weights(), else [place][head]
};

inline Candidates plan_aggregate(const AggregateProblem& p, const Target& target) {
  return Plan{Variant::kGrouped, target.cuda ? bytes_for<AggregateBuffers>(p, target) : 0};
}

// The dots of a head are summed over passes, each a launch that reads `pass_vectors` of its
// columns.
struct DotShape {
  DotShape(const GraphProblem& p, int max_lane_vectors, const Target& target) {
    const int64_t slab = slab_vectors(p, GraphTuning::kDotSlabShare, target);
    pass_vectors = std::min({slab, head_vectors(p), int64_t{32} * GraphTuning::kMaxDotSteps});
    // Only lanes that take all of a pass at once have the registers for several vectors.
    const int each = lane_vectors_of(p, slab, max_lane_vectors, target);
    teams.lane_vectors = pass_vectors <= team_lanes(pass_vectors / each) * each ? each : 1;
    const int64_t lanes = pass_vectors / teams.lane_vectors;
    head_lanes = lanes > GraphTuning::kBatch ? team_lanes(lanes) : 1 << ceil_log2(lanes);
    const int64_t slab_heads = std::max<int64_t>(slab / head_vectors(p), 1);
    teams.lanes = lanes > GraphTuning::kBatch ? head_lanes : team_lanes(slab_heads * head_lanes);
    teams.in_row = ceil_div(p.heads * head_lanes, teams.lanes);
    teams.in_slab = ceil_div(slab_heads * head_lanes, teams.lanes);
  }

  bool loops() const { return pass_vectors > head_lanes * teams.lane_vectors; }

  Teams teams;
  int head_lanes;
  int64_t pass_vectors;
};

// kDirect: a thread takes a whole dot, of rows without padding.
// kWarp: a few lanes share an edge, in the caller's order of the edges.
// kGrouped: teams walk the items, and leave the dots in the workspace as [head][place].
inline Candidates plan_dots(const GraphProblem& p, Term term, const Target& target) {
  const int size = size_of(p.dtype);
  const bool lacks_vectors = p.width == 1 || p.width * size < 8 || p.columns() * size < 16;
  const bool lacks_nodes = p.size.sources == 0 || p.size.targets == 0;
  if (!target.cuda || lacks_vectors || lacks_nodes) return only_plan();
  if (term == Term::kProduct && row_vectors(p) <= GraphTuning::kMaxNarrowVectors) {
    return Plan{Variant::kWarp};
  }
  const size_t dots = p.size.edges * p.heads;
  return Plan{Variant::kGrouped, dots * size_of(accumulator_of(p.dtype))};
}

}  // namespace baracuda
