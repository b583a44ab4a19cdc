// How the GPU's threads lie over a graph and its columns, and the scratch that they need.
#pragma once

#include <algorithm>

#include "common/workspace.h"
#include "graph/kernels.h"
#include "graph/tuning.h"

namespace baracuda {

inline int64_t head_vectors(const GraphProblem& p) {
  return ceil_div(p.width * size_of(p.dtype), 16);
}
inline int64_t padded_width(const GraphProblem& p) {
  return head_vectors(p) * 16 / size_of(p.dtype);
}

// Stretches of kItemEdges places. At most one item that is not its target's first starts in each.
inline int64_t stretch_count(const GraphSize& size) {
  return size.edges > GraphTuning::kItemEdges ? ceil_div(size.edges, GraphTuning::kItemEdges) : 0;
}

// The pieces of each row that L2 should hold at a time, or 0 to read rows whole.
inline int64_t slab_pieces(const GraphProblem& p, const Target& target) {
  if (const int k = knob("G_SLAB", -1); k >= 0) return k;  // KNOB
  const int64_t fitting = GraphTuning::kSlabShareOfL2 * target.l2_bytes /
                          (std::max<int64_t>(p.size.sources, 1) * GraphTuning::kPieceBytes);
  const bool pays = fitting * GraphTuning::kBatch < p.heads * head_vectors(p) &&
                    p.size.edges >= GraphTuning::kMinSweptDegree * p.size.sources;
  return pays && fitting > 0 ? int64_t{1} << (ceil_log2(fitting + 1) - 1) : 0;
}

// The lanes that share an item: as many as leave no more than a quarter of them idle.
inline int team_lanes(int64_t vectors) {
  const int64_t pieces = ceil_div(vectors, GraphTuning::kBatch);
  int span = knob("G_SPAN", 4);  // KNOB
  while (4 * pieces < 3 * round_up(pieces, span)) span /= 2;
  return span * GraphTuning::kBatch;
}

// A team of lanes takes one strip of the columns of one item. Blocks go through the items once for
// each slab of `slab_strips` strips: first the later items of long targets, then all first items.
struct Walk {
  Walk(const GraphSize& size, int team, int64_t strips, int64_t strips_at_once,
       const Target& target)
      : team_shift(ceil_log2(team)), slab_strips(std::min(strips, strips_at_once)) {
    const int teams = 32 / team;
    const int64_t enough =
        int64_t{knob("G_WARPS", GraphTuning::kMinWarpsPerMultiprocessor)} * target.multiprocessors;
    while ((teams << round_shift) < 32 &&
           (size.edges << (round_shift + 1)) <=
               knob("G_ROUND", GraphTuning::kRoundEdges) * size.targets &&
           size.targets >= GraphTuning::kWindowTargets &&
           (size.targets * strips / teams >> (round_shift + 1)) >= enough) {
      ++round_shift;
    }
    threads = knob("G_THREADS", GraphTuning::kThreads);
    const int block_teams = threads / team;
    const int64_t visits = round_up(size.targets, round_shift ? GraphTuning::kWindowTargets : 1);
    stretch_blocks = ceil_div(stretch_count(size), block_teams);
    item_blocks = stretch_blocks + ceil_div(visits, block_teams << round_shift);
    blocks = item_blocks * round_up(strips, slab_strips);
  }

  int team_shift, round_shift = 0, threads;
  uint32_t slab_strips, stretch_blocks, item_blocks;
  int64_t blocks;
};

inline Walk aggregate_walk(const AggregateProblem& p, const Target& target) {
  const int64_t vectors = p.heads * head_vectors(p);
  // Weights for each column are most of the traffic, and stream best in whole rows.
  const int64_t slab =
      p.weighting == Weighting::kColumn ? 0 : slab_pieces(p, target) * GraphTuning::kBatch;
  const int team = team_lanes(slab ? std::min(slab, vectors) : vectors);
  return {p.size, team, ceil_div(vectors, team), ceil_div(slab ? slab : vectors, team), target};
}

// Whether the lanes of a piece are all in one head, and so can share its weights.
inline bool shares_weights(const GraphProblem& p) {
  return p.heads == 1 || head_vectors(p) % GraphTuning::kBatch == 0;
}

// Whether weights that are already in order can be read where they are.
inline bool reads_weights_in_place(const AggregateProblem& p) {
  return p.weight_dtype == accumulator_of(p.dtype) && (p.heads == 1 || !shares_weights(p));
}

struct AggregateBuffers {
  AggregateBuffers(Workspace& workspace, const AggregateProblem& p) {
    const int64_t size = size_of(accumulator_of(p.dtype)), stretches = stretch_count(p.size);
    const int64_t state_size = p.fold == Fold::kExtremum ? 2 * size : size;
    const int64_t slots = stretches + std::min(stretches, p.size.targets);
    partials = workspace.take(slots * p.heads * padded_width(p) * state_size);
    weights = workspace.take(p.weighting == Weighting::kHead ? p.size.edges * p.heads * size : 0);
  }

  void* partials;  // a row of states for each item of a target that has several
  void* weights;   // [head][place] if shares_weights(), else [place][head]
};

inline bool dots_directly(const GraphProblem& p, Term term) {
  return term == Term::kGated || p.width * size_of(p.dtype) < 8 || p.width == 1 ||
         p.columns() * size_of(p.dtype) <= knob("G_DIRECT", GraphTuning::kMaxDirectRowBytes) ||
         p.size.sources == 0 || p.size.targets == 0;
}

// The dots of a head are summed over passes, each a launch that reads `pass_vectors` of its
// columns.
struct DotShape {
  DotShape(const GraphProblem& p, const Target& target) {
    const int64_t vectors = head_vectors(p), slab = slab_pieces(p, target) * GraphTuning::kBatch;
    pass_vectors = slab ? std::min(slab, vectors) : vectors;
    if (pass_vectors > GraphTuning::kBatch) {
      team = head_lanes = team_lanes(pass_vectors);
    } else {
      head_lanes = 1 << ceil_log2(pass_vectors);
      team = team_lanes(slab ? std::min(slab, p.heads * head_lanes) : p.heads * head_lanes);
    }
    pass_vectors = std::min<int64_t>(pass_vectors, head_lanes * GraphTuning::kMaxDotSteps);
    strips = ceil_div(p.heads * head_lanes, team);
    strips_at_once =
        slab ? std::max<int64_t>(slab / std::max<int64_t>(team, pass_vectors), 1) : strips;
  }

  int team, head_lanes;
  int64_t pass_vectors, strips, strips_at_once;
};

// The dots, as [head][place].
inline size_t dot_bytes(const GraphProblem& p) {
  return p.size.edges * p.heads * size_of(accumulator_of(p.dtype));
}

}  // namespace baracuda
