// The steps that known layers take beside the graph operators.
#include "graph/layers.h"

#include "primitives/cpu/parallel.h"

namespace baracuda::cpu {

void add_own(const OwnRows& rows) {
  switch_float(rows.dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(rows.elements, 1, [rows](int64_t begin, int64_t end) {
      vectorised([=] { rows.add<T>(begin, end, 1); });
    });
  });
}

void copy_edges(const EdgeList& list, MutableIndices sources, MutableIndices targets) {
  parallel_for(list.size.edges, 1, [list, sources, targets](int64_t begin, int64_t end) {
    for (int64_t edge = begin; edge < end; ++edge) list.copy(edge, sources, targets);
  });
}

void weigh_edges(const DegreeWeights& weights, int64_t edges, DType dtype, void* out) {
  switch_float(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(edges, 1, [weights, out](int64_t begin, int64_t end) {
      for (int64_t edge = begin; edge < end; ++edge) weights.write(edge, static_cast<T*>(out));
    });
  });
}

void spoil_hopeless(const Adjacency& graph, int64_t heads, DType dtype, void* scores) {
  switch_float(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(graph.target_count, heads, [&](int64_t begin, int64_t end) {
      for (int64_t target = begin; target < end; ++target) {
        for (int64_t head = 0; head < heads; ++head) {
          spoil_if_hopeless(graph, target, head, heads, static_cast<T*>(scores));
        }
      }
    });
  });
}

}  // namespace baracuda::cpu
