// The softmax of attention scores at each target, and its gradient, in one launch each. A team of
// threads takes one head of one target, however long, so this is for graphs of modest size.
#pragma once

#include <cmath>

#include "graph/kernels.h"

namespace baracuda {

// Without `own`, an edge's score is `factor` times its row of `scores`. With it, the score is
// GAT's: the leaky_relu, with slope `factor`, of its source's row of `scores` plus its target's of
// `own`.
struct ShareArgs {
  Adjacency graph;
  int64_t heads;
  DType dtype;
  const void *scores, *own;
  double factor;
  const void *shares = nullptr, *grad = nullptr;  // for the gradient
  void* out = nullptr;                            // a row for each edge
  void* out_own = nullptr;                        // a row for each target
};

enum class ShareStep {
  kSoftmax,   // out: the shares
  kGradient,  // out: that of each edge's row, or sum of rows; out_own: their sums
  kSums,      // out_own: the sums of `grad`
};

// One head of one target. After the last target comes one that has the skipped edges.
//
// A Team has each thread's `rank`, a `kSize`, a type for a `Total`, and `combine`, which gives
// every thread the same result.
template <class T, ShareStep kStep>
struct ShareItem {
  using A = Accumulator<T>;

  const ShareArgs& args;
  int64_t target, head;
  Places places{0, 0};

  BARACUDA_INLINE ShareItem(const ShareArgs& args, int64_t item)
      : args(args), target(item / args.heads), head(item % args.heads) {
    const Adjacency& graph = args.graph;
    if (target < graph.target_count) places = graph.places_of(target);
    if (target == graph.target_count && kStep != ShareStep::kSums) {
      places = {Adjacency::at_most(graph.offsets[target], graph.edge_count), graph.edge_count};
    }
  }

  template <class Team>
  BARACUDA_INLINE void run(const Team& team) const {
    const bool is_target = target < args.graph.target_count;
    const A own = args.own && is_target ? read(args.own, target) : A{0};
    A total = 0;
    if constexpr (kStep == ShareStep::kSoftmax) {
      A top = -INFINITY;
      for_each(team, [&](uint32_t place, int64_t) { top = std::fmax(top, score(place, own)); });
      top = team.combine(top, [](A a, A b) { return std::fmax(a, b); });
      const auto power = [&](uint32_t place, int64_t) { return std::exp(score(place, own) - top); };
      const A powers = sum(team, power);
      for_each(team, [&](uint32_t place, int64_t edge) {
        write(args.out, edge, is_target ? power(place, edge) / powers : A{0});
      });
    } else if constexpr (kStep == ShareStep::kGradient) {
      const A mean = sum(team, [&](uint32_t, int64_t edge) {
        return read(args.shares, edge) * read(args.grad, edge);
      });
      total = sum(team, [&](uint32_t place, int64_t edge) {
        const A by_score = read(args.shares, edge) * (read(args.grad, edge) - mean);
        const A gradient = is_target ? by_score * slope(place, own) : A{0};
        write(args.out, edge, gradient);
        return gradient;
      });
    } else {
      total = sum(team, [&](uint32_t, int64_t edge) { return read(args.grad, edge); });
    }
    if (args.out_own && is_target && team.rank() == 0) write(args.out_own, target, total);
  }

 private:
  BARACUDA_INLINE A read(const void* rows, int64_t row) const {
    return static_cast<A>(static_cast<const T*>(rows)[row * args.heads + head]);
  }
  BARACUDA_INLINE void write(void* rows, int64_t row, A value) const {
    static_cast<T*>(rows)[row * args.heads + head] = static_cast<T>(value);
  }

  BARACUDA_INLINE A score(uint32_t place, A own) const {
    const A factor = static_cast<A>(args.factor);
    if (!args.own) return read(args.scores, args.graph.edge_at(place)) * factor;
    const A both = read(args.scores, args.graph.source_at(place)) + own;
    return both > 0 ? both : both * factor;
  }
  BARACUDA_INLINE A slope(uint32_t place, A own) const {
    const bool is_steep = args.own && read(args.scores, args.graph.source_at(place)) + own > 0;
    return is_steep ? A{1} : static_cast<A>(args.factor);
  }

  template <class Team, class Visit>
  BARACUDA_INLINE void for_each(const Team& team, const Visit& visit) const {
    for (uint32_t place = places.begin + team.rank(); place < places.end; place += Team::kSize) {
      visit(place, args.graph.edge_at(place));
    }
  }
  template <class Team, class Term>
  BARACUDA_INLINE A sum(const Team& team, const Term& term) const {
    using Total = typename Team::template Total<A>;
    Total total = 0;
    for_each(team, [&](uint32_t place, int64_t edge) { total += term(place, edge); });
    return static_cast<A>(team.combine(total, [](Total a, Total b) { return a + b; }));
  }
};

inline int64_t share_items(const ShareArgs& args) {
  return (int64_t{args.graph.target_count} + 1) * args.heads;
}

// Calls `body` with a null pointer to the ShareItem of this step and dtype.
template <class Body>
void switch_share_item(ShareStep step, DType dtype, const Body& body) {
  switch_float(dtype, [&](auto zero) {
    using T = decltype(zero);
    if (step == ShareStep::kSoftmax) body(static_cast<ShareItem<T, ShareStep::kSoftmax>*>(nullptr));
    if (step == ShareStep::kGradient)
      body(static_cast<ShareItem<T, ShareStep::kGradient>*>(nullptr));
    if (step == ShareStep::kSums) body(static_cast<ShareItem<T, ShareStep::kSums>*>(nullptr));
  });
}

namespace cpu {
void share(ShareStep step, const ShareArgs& args);
}
namespace gpu {
void share(const Stream& stream, ShareStep step, const ShareArgs& args);
}

}  // namespace baracuda
