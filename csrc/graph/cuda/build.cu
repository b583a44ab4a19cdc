// The steps of building a graph that come before and after the grouping of its targets.
#include "graph/cuda/visits.cuh"
#include "graph/kernels.h"

namespace baracuda::gpu {
namespace {

__global__ void copy_ends(GraphSize size, EdgeArgs args) {
  await_earlier_kernels();
  if (const int64_t edge = global_thread(); edge < size.edges) args.copy(edge, size);
}

// A block orders a window of targets. Also clears the flags.
__global__ __launch_bounds__(kWindow) void order_visits(int64_t targets, MutableAdjacency out) {
  await_earlier_kernels();
  __shared__ VisitOrder order;
  const int64_t target = global_thread();
  if (target == 0) {
    out.reordered.set(0, 0);
    out.has_long.set(0, 0);
  }
  const bool is_target = target < targets;
  const int turn =
      order.turn(is_target, is_target ? out.offsets[target + 1] - out.offsets[target] : 0);
  if (is_target) out.visits.set(target - threadIdx.x + turn, target);
}

// Stores to one address would queue up, so a block makes one, and only while it is news.
__device__ void raise_if_any(MutableIndices flag, bool condition) {
  if (__syncthreads_or(condition) && threadIdx.x == 0 && !flag[0]) flag.set(0, 1);
}

__global__ void place_sources(GraphSize size, Indices sources, MutableAdjacency out) {
  await_earlier_kernels();
  const int64_t i = global_thread(), edge = i < size.edges ? out.edges[i] : i;
  const bool is_long = i < size.targets && out.offsets[i + 1] - out.offsets[i] > kLongTarget;
  if (i < size.edges) out.sources.set(i, sources[edge]);
  raise_if_any(out.reordered, edge != i);
  raise_if_any(out.has_long, is_long);
}

}  // namespace

void copy_edges(const Stream& stream, const GraphSize& size, const EdgeArgs& args) {
  launch_threads(stream, copy_ends, size.edges, size, args);
}

void complete_adjacency(const Stream& stream, const GraphSize& size, Indices sources,
                        const MutableAdjacency& out) {
  launch(stream, order_visits, size.targets / kWindow + 1, kWindow, 0, size.targets, out);
  launch_threads(stream, place_sources, std::max(size.edges, size.targets), size, sources, out);
}

}  // namespace baracuda::gpu
