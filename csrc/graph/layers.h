// Launchers for the switch's known layers, and the grouping of a small graph in one launch.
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

// For each edge, one over its target's degree, or over the root of the product of both ends'.
struct DegreeWeights {
  Indices sources, targets, offsets;
  int64_t nodes;
  bool symmetric;

  template <class A>
  BARACUDA_INLINE A degree(int64_t node) const {
    return static_cast<A>(in_range(node, nodes) ? offsets[node + 1] - offsets[node] : 0);
  }

  template <class T>
  BARACUDA_INLINE void write(int64_t edge, T* out) const {
    using A = Accumulator<T>;
    const A own = degree<A>(targets[edge]);
    const A divisor = symmetric ? std::sqrt(own * degree<A>(sources[edge])) : own;
    out[edge] = static_cast<T>(divisor > 0 ? 1 / divisor : A{0});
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

// Where all of a target's scores for a head are -inf, makes the first of them NaN.
template <class T>
BARACUDA_INLINE void spoil_if_hopeless(const Adjacency& graph, int64_t target, int64_t head,
                                       int64_t heads, T* scores) {
  using A = Accumulator<T>;
  const Places places = graph.places_of(target);
  for (uint32_t place = places.end; place > places.begin; --place) {
    T& score = scores[graph.edge_at(place - 1) * heads + head];
    if (static_cast<A>(score) != -INFINITY) return;
    if (place - 1 == places.begin) score = static_cast<T>(A{NAN});
  }
}

namespace cpu {
void add_own(const OwnRows& rows);
void copy_edges(const EdgeList& list, MutableIndices sources, MutableIndices targets);
void weigh_edges(const DegreeWeights& weights, int64_t edges, DType dtype, void* out);
void spoil_hopeless(const Adjacency& graph, int64_t heads, DType dtype, void* scores);
}  // namespace cpu

namespace gpu {
void add_own(const Stream& stream, const OwnRows& rows);
void copy_edges(const Stream& stream, const EdgeList& list, MutableIndices sources,
                MutableIndices targets);
void weigh_edges(const Stream& stream, const DegreeWeights& weights, int64_t edges, DType dtype,
                 void* out);
void spoil_hopeless(const Stream& stream, const Adjacency& graph, int64_t heads, DType dtype,
                    void* scores);

// Whether group_small() takes so many edges, grouped among so many nodes.
bool is_small(int64_t edges, int64_t nodes, const Target& target);
void group_small(const Stream& stream, const EdgeList& list, const SmallGraph& out);
}  // namespace gpu

}  // namespace baracuda
