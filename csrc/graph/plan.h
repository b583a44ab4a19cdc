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

inline int64_t partial_rows(const GraphSize& size) {
  return stretch_count(size) + std::min(stretch_count(size), size.targets);
}

inline int64_t row_vectors(const GraphProblem& p) { return p.heads * head_vectors(p); }

// Whether the sources' table is read in slabs of columns.
inline bool is_swept(const GraphProblem& p, const Target& target) {
  using Tuning = GraphTuning;
  const double piece_share = 1.0 * p.size.sources * Tuning::kPieceBytes / target.l2_bytes;
  const double share = piece_share * row_vectors(p) / Tuning::kBatch;
  const bool copies = row_vectors(p) % Tuning::kBatch != 0;
  return row_vectors(p) > Tuning::kBatch && piece_share <= Tuning::kMaxPieceShare &&
         share > (copies ? Tuning::kMinCopiedShare : 1) &&
         p.size.edges >=
             (copies ? Tuning::kMinCopiedDegree : Tuning::kMinSweptDegree) * p.size.sources;
}

// Weights for each column are most of the traffic, and stream best in whole rows.
inline bool is_swept(const AggregateProblem& p, const Target& target) {
  return p.weighting != Weighting::kColumn && is_swept(static_cast<const GraphProblem&>(p), target);
}

// The vectors of a row in one slab: a power of two of pieces, or else all.
template <class Problem>
int64_t slab_vectors(const Problem& p, double share, const Target& target) {
  if (!is_swept(p, target)) return row_vectors(p);
  const int64_t fitting = share * target.l2_bytes / (p.size.sources * GraphTuning::kPieceBytes);
  return int64_t{GraphTuning::kBatch} << std::max(ceil_log2(fitting + 1) - 1, 0);
}

// The neighbouring pieces that a batch's lanes take: `span` of them if that pays, or else one.
inline int span_of(const GraphProblem& p, int64_t slab, int span, const Target& target) {
  using Tuning = GraphTuning;
  const int64_t warps = (p.size.targets + stretch_count(p.size)) * row_vectors(p) / (32 * span);
  const bool pays = slab == row_vectors(p) && slab >= Tuning::kMinSpannedVectors &&
                    warps >= Tuning::kMinSpannedWarps * target.multiprocessors;
  return pays && head_vectors(p) % (span * Tuning::kBatch) == 0 ? span : 1;
}

// The lanes that share an item, out of `lanes` for all its columns: as many as leave no more than
// a quarter of them idle.
inline int team_lanes(int64_t lanes) {
  const int64_t batches = ceil_div(lanes, GraphTuning::kBatch);
  int together = 32 / GraphTuning::kBatch;
  while (4 * batches < 3 * round_up(batches, together)) together /= 2;
  return together * GraphTuning::kBatch;
}

// How a row is cut into strips, each for a team of lanes that hold `span` vectors each.
struct Strips {
  int team, span;
  int64_t count, in_slab;
};

// Blocks go through the items once for each slab: first the later items of long targets, then the
// first items of all. A launch would end on the long items of its last windows, so the first block
// of each of `lead_windows` of them comes early.
struct Walk {
  Walk(const GraphSize& size, const Strips& strips, const Target& target,
       int most_threads = GraphTuning::kManyThreads)
      : team_shift(ceil_log2(strips.team)), slab_strips(std::min(strips.count, strips.in_slab)) {
    using Tuning = GraphTuning;
    const int64_t windows =
        size.targets < Tuning::kWindowTargets ? 0 : ceil_div(size.targets, Tuning::kWindowTargets);
    const int64_t warps = size.targets * strips.count * strips.team / 32;
    const int64_t enough = int64_t{Tuning::kMinWarpsPerMultiprocessor} * target.multiprocessors;
    const auto suits = [&](int rounds) {
      return windows > 0 && rounds * strips.span * 32 * 16 <= Tuning::kWarpRowBytes &&
             rounds <= strips.team && rounds * size.edges <= Tuning::kRoundEdges * size.targets &&
             warps / rounds >= enough;
    };
    while (suits(2 << round_shift)) ++round_shift;
    const bool many =
        strips.span > 1 && size.edges >= Tuning::kMinDegreeForManyThreads * size.targets;
    threads = std::min(many ? Tuning::kManyThreads : Tuning::kFewThreads, most_threads);
    const int block_visits = threads / strips.team << round_shift;
    window_blocks = Tuning::kWindowTargets / block_visits;
    lead_windows = std::min<int64_t>(windows, target.multiprocessors);
    stretch_blocks = ceil_div(stretch_count(size), threads / strips.team);
    item_blocks =
        stretch_blocks + (windows ? windows * window_blocks : ceil_div(size.targets, block_visits));
    blocks = item_blocks * round_up(strips.count, slab_strips);
  }

  int team_shift, round_shift = 0, threads;
  uint32_t slab_strips, stretch_blocks, item_blocks, window_blocks, lead_windows;
  int64_t blocks;
};

// Whether the lanes of a piece are all in one head, and so can share its weights.
inline bool shares_weights(const GraphProblem& p) {
  return p.heads == 1 || head_vectors(p) % GraphTuning::kBatch == 0;
}

// Sums of single numbers have a kernel of their own, which needs no padding.
inline bool sums_numbers(const AggregateProblem& p) {
  return p.fold == Fold::kSum && p.columns() == 1;
}

inline Strips aggregate_strips(const AggregateProblem& p, int max_span, const Target& target) {
  const int64_t slab = slab_vectors(p, GraphTuning::kSumSlabShare, target);
  const int span = span_of(p, slab, max_span, target), team = team_lanes(slab / span);
  return {team, span, ceil_div(row_vectors(p), team * span), ceil_div(slab, team * span)};
}

// Whether weights that are already in order can be read where they are.
inline bool reads_weights_in_place(const AggregateProblem& p) {
  return p.weight_dtype == accumulator_of(p.dtype) && (p.heads == 1 || !shares_weights(p));
}

// Whether weights may first be copied into the order of the places. One that is read only once is
// better looked up through its edge's number.
inline bool stages_weights(const AggregateProblem& p, const Target& target) {
  return p.weighting == Weighting::kHead &&
         (p.heads > 1 || !reads_weights_in_place(p) || is_swept(p, target));
}

struct AggregateBuffers {
  AggregateBuffers(Workspace& workspace, const AggregateProblem& p, const Target& target) {
    const int64_t size = size_of(accumulator_of(p.dtype));
    const int64_t state_size = p.fold == Fold::kExtremum ? 2 * size : size;
    partials = workspace.take(partial_rows(p.size) * p.heads * padded_width(p) * state_size);
    weights = workspace.take(stages_weights(p, target) ? p.size.edges * p.heads * size : 0);
  }

  void* partials;  // a row of states for each item of a target that has several
  void* weights;   // [head][place] if shares_weights(), else [place][head]
};

// Whether a thread takes a whole dot, of rows without padding.
inline bool dots_directly(const GraphProblem& p, Term term) {
  return term == Term::kGated || p.width * size_of(p.dtype) < 8 || p.width == 1 ||
         p.columns() * size_of(p.dtype) < 16 || p.size.sources == 0 || p.size.targets == 0;
}

inline bool dots_narrow_rows(const GraphProblem& p, Term term) {
  return term == Term::kProduct && row_vectors(p) <= GraphTuning::kMaxNarrowVectors;
}

// The dots of a head are summed over passes, each a launch that reads `pass_vectors` of its
// columns.
struct DotShape {
  DotShape(const GraphProblem& p, int max_span, const Target& target) {
    const int64_t slab = slab_vectors(p, GraphTuning::kDotSlabShare, target);
    pass_vectors = std::min({slab, head_vectors(p), int64_t{32} * GraphTuning::kMaxDotSteps});
    // Only lanes that take all of a pass at once have the registers for several vectors.
    const int span = span_of(p, slab, max_span, target);
    strips.span = pass_vectors <= team_lanes(pass_vectors / span) * span ? span : 1;
    const int64_t lanes = pass_vectors / strips.span;
    head_lanes = lanes > GraphTuning::kBatch ? team_lanes(lanes) : 1 << ceil_log2(lanes);
    const int64_t slab_heads = std::max<int64_t>(slab / head_vectors(p), 1);
    strips.team = lanes > GraphTuning::kBatch ? head_lanes : team_lanes(slab_heads * head_lanes);
    strips.count = ceil_div(p.heads * head_lanes, strips.team);
    strips.in_slab = ceil_div(slab_heads * head_lanes, strips.team);
  }

  bool loops() const { return pass_vectors > head_lanes * strips.span; }

  Strips strips;
  int head_lanes;
  int64_t pass_vectors;
};

// The dots, as [head][place].
inline size_t dot_bytes(const GraphProblem& p) {
  return p.size.edges * p.heads * size_of(accumulator_of(p.dtype));
}

}  // namespace baracuda
