// The steps that known layers take beside the graph operators.
#include "common/launch.cuh"
#include "graph/layers.h"

namespace baracuda::gpu {
namespace {

template <class T>
__global__ void add_rows(OwnRows rows) {
  await_earlier_kernels();
  rows.add<T>(global_thread(), rows.elements, int64_t{gridDim.x} * blockDim.x);
}

__global__ void copy_list(EdgeList list, MutableIndices sources, MutableIndices targets) {
  await_earlier_kernels();
  if (const int64_t edge = global_thread(); edge < list.size.edges) {
    list.copy(edge, sources, targets);
  }
}

template <class T>
__global__ void weigh(DegreeWeights weights, int64_t edges, T* out) {
  await_earlier_kernels();
  if (const int64_t edge = global_thread(); edge < edges) weights.write(edge, out);
}

template <class T>
__global__ void spoil(Adjacency graph, int64_t heads, T* scores) {
  await_earlier_kernels();
  const int64_t target = global_thread() / heads, head = global_thread() % heads;
  if (target < graph.target_count) spoil_if_hopeless(graph, target, head, heads, scores);
}

}  // namespace

void add_own(const Stream& stream, const OwnRows& rows) {
  constexpr int kThreadElements = 4;
  switch_float(rows.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_threads(stream, add_rows<T>, ceil_div(rows.elements, kThreadElements), rows);
  });
}

void copy_edges(const Stream& stream, const EdgeList& list, MutableIndices sources,
                MutableIndices targets) {
  launch_threads(stream, copy_list, list.size.edges, list, sources, targets);
}

void weigh_edges(const Stream& stream, const DegreeWeights& weights, int64_t edges, DType dtype,
                 void* out) {
  switch_float(dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_threads(stream, weigh<T>, edges, weights, edges, static_cast<T*>(out));
  });
}

void spoil_hopeless(const Stream& stream, const Adjacency& graph, int64_t heads, DType dtype,
                    void* scores) {
  switch_float(dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_threads(stream, spoil<T>, graph.target_count * heads, graph, heads,
                   static_cast<T*>(scores));
  });
}

}  // namespace baracuda::gpu
