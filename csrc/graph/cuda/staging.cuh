// Moves values between the caller's order of the edges and the order of their places.
#pragma once

#include "common/launch.cuh"
#include "graph/plan.h"

namespace baracuda::gpu {

constexpr int kMovedAtOnce = 4;

// Few enough blocks that they cost little when they find nothing to move.
inline int64_t moving_blocks(const Stream& stream, int64_t count) {
  return std::min<int64_t>(ceil_div(count, kBlockThreads * kMovedAtOnce),
                           8 * stream.target.multiprocessors);
}

// Calls write(place, edge, head, read(place, edge, head)) for each head of the places from `first`
// on. Neighbouring threads take neighbouring heads, as they lie in the caller's tensor.
template <class Read, class Write>
__device__ __forceinline__ void move_heads(const Adjacency& graph, int64_t first, int64_t heads,
                                           const Read& read, const Write& write) {
  const int64_t threads = int64_t{gridDim.x} * blockDim.x, count = graph.edge_count * heads;
  for (int64_t start = first * heads + global_thread(); start < count;
       start += kMovedAtOnce * threads) {
    uint32_t places[kMovedAtOnce], edges[kMovedAtOnce], head[kMovedAtOnce];
    decltype(read(0, 0, 0)) values[kMovedAtOnce];
#pragma unroll
    for (int k = 0; k < kMovedAtOnce; ++k) {
      const int64_t i = start + k * threads < count ? start + k * threads : start;
      places[k] = heads == 1 ? i : i / heads;
      head[k] = i - places[k] * heads;
    }
#pragma unroll
    for (int k = 0; k < kMovedAtOnce; ++k) edges[k] = graph.edge_at(places[k]);
#pragma unroll
    for (int k = 0; k < kMovedAtOnce; ++k) values[k] = read(places[k], edges[k], head[k]);
#pragma unroll
    for (int k = 0; k < kMovedAtOnce; ++k) {
      if (start + k * threads < count) write(places[k], edges[k], head[k], values[k]);
    }
  }
}

}  // namespace baracuda::gpu
