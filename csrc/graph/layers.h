// Launchers for the switch's known layers, and for small graphs, which take one launch.
#pragma once

#include <cmath>

#include "graph/kernels.h"

namespace baracuda {

// A layer's edges. If it has `loops`, those among the given edges are skipped, and one for each
// node follows the rest.
struct EdgeList {
  struct Ends {
    int64_t source, target;
  };

  Ids sources, targets;
  int64_t given;
  bool loops;
  GraphSize size;

  BARACUDA_INLINE Ends load(int64_t edge) const {
    return edge < given ? Ends{sources[edge], targets[edge]} : Ends{edge - given, edge - given};
  }

  // What load() gave, with both ends -1 if the edge is skipped.
  BARACUDA_INLINE Ends checked(int64_t edge, Ends ends) const {
    if (loops && edge < given && ends.source == ends.target) return {-1, -1};
    ends = {sources.resolve(ends.source, size.sources), targets.resolve(ends.target, size.targets)};
    return (ends.source | ends.target) < 0 ? Ends{-1, -1} : ends;
  }

  BARACUDA_INLINE void copy(int64_t edge, MutableIndices out_sources,
                            MutableIndices out_targets) const {
    const Ends ends = checked(edge, load(edge));
    out_sources.set(edge, ends.source);
    out_targets.set(edge, ends.target);
  }
};

// Where a small graph goes, in int32. All but `by_target` may be null.
struct SmallGraph {
  int32_t *sources, *targets, *by_target, *by_source;
};

// Each of these steps has `at<T>(i)`, which run_step() calls for every i below a count.

// For each edge, one over the root of the product of both ends' degrees.
struct GcnWeights {
  Indices sources, targets, offsets;
  int64_t nodes;
  void* out;

  template <class T>
  BARACUDA_INLINE void at(int64_t edge) const {
    using A = Accumulator<T>;
    const A product = static_cast<A>(degree(sources[edge])) * static_cast<A>(degree(targets[edge]));
    static_cast<T*>(out)[edge] = static_cast<T>(product > 0 ? 1 / std::sqrt(product) : A{0});
  }

  BARACUDA_INLINE int64_t degree(int64_t node) const {
    return in_range(node, nodes) ? offsets[node + 1] - offsets[node] : 0;
  }
};

// For each target, the share that one of its edges has in a mean, as an accumulator.
struct MeanShares {
  Indices offsets;
  void* out;

  template <class T>
  BARACUDA_INLINE void at(int64_t target) const {
    using A = Accumulator<T>;
    const int64_t degree = offsets[target + 1] - offsets[target];
    static_cast<A*>(out)[target] = 1 / static_cast<A>(degree > 0 ? degree : 1);
  }
};

// For each edge, its source's scale times its weight, if any. Only that is no accumulator.
struct ScaledWeights {
  Indices sources;
  int64_t nodes;
  const void *scales, *weights;
  void* out;

  template <class T>
  BARACUDA_INLINE void at(int64_t edge) const {
    using A = Accumulator<T>;
    const int64_t source = sources[edge];
    const A scale = in_range(source, nodes) ? static_cast<const A*>(scales)[source] : A{0};
    const A weight = weights ? static_cast<A>(static_cast<const T*>(weights)[edge]) : A{1};
    static_cast<A*>(out)[edge] = scale * weight;
  }
};

// For each head of each target: if all its scores are -inf, makes the first of them NaN.
struct HopelessScores {
  Adjacency graph;
  int64_t heads;
  void* scores;

  template <class T>
  BARACUDA_INLINE void at(int64_t item) const {
    using A = Accumulator<T>;
    const Places places = graph.places_of(item / heads);
    for (uint32_t place = places.end; place > places.begin; --place) {
      T& score = static_cast<T*>(scores)[graph.edge_at(place - 1) * heads + item % heads];
      if (static_cast<A>(score) != -INFINITY) return;
      if (place - 1 == places.begin) score = static_cast<T>(A{NAN});
    }
  }
};

// GIN's term for a node's own row. The copy of eps is for the backward pass, which must not see
// a later write to the layer's buffer.
struct OwnRows {
  const void *x, *eps;
  void *out, *eps_copy;
  int64_t elements;
  DType dtype;

  template <class T>
  BARACUDA_INLINE void add(int64_t begin, int64_t end, int64_t step) const {
    using A = Accumulator<T>;
    const T given = *static_cast<const T*>(eps), *own = static_cast<const T*>(x);
    const A scale = 1 + static_cast<A>(given);
    T* const sums = static_cast<T*>(out);
    if (begin == 0) *static_cast<T*>(eps_copy) = given;
    for (int64_t i = begin; i < end; i += step) {
      sums[i] = static_cast<T>(static_cast<A>(sums[i]) + scale * static_cast<A>(own[i]));
    }
  }
};

// What an edge sends, from its source's row x and its own entry of `by_edge`.
enum class Message {
  kWeighted,   // x times a number, if there is one, and times its source's scale
  kRectified,  // relu(x + a row); `out_edges` gets a byte for each column, set where that is 0
  kGated,      // x where such a byte is clear; `out_edges` gets the message
};

// The sum of a small graph's messages at each target. All but `x` and `out` may be null.
struct SmallHop {
  Ids sources, targets;
  GraphSize size;
  int64_t width;
  DType dtype;
  Message message;
  const void *x, *by_edge, *scales, *eps;  // eps: see OwnRows
  void *out, *out_edges, *eps_copy;
  void* shares;  // Asks for the mean, and gets its MeanShares.
};

namespace cpu {
template <class Step>
void run_step(const Step& step, int64_t count, DType dtype);
void add_own(const OwnRows& rows);
void copy_edges(const EdgeList& list, MutableIndices sources, MutableIndices targets);
}  // namespace cpu

namespace gpu {
template <class Step>
void run_step(const Stream& stream, const Step& step, int64_t count, DType dtype);
void add_own(const Stream& stream, const OwnRows& rows);
void copy_edges(const Stream& stream, const EdgeList& list, MutableIndices sources,
                MutableIndices targets);

// Each of these says whether the next takes a problem.
bool is_small(const EdgeList& list, bool both_ways, const Target& target);
void group_small(const Stream& stream, const EdgeList& list, const SmallGraph& out);
bool is_small_hop(const GraphSize& size, int64_t row_bytes, const Target& target);
void small_hop(const Stream& stream, const SmallHop& hop);
}  // namespace gpu

}  // namespace baracuda
