// What the CPU kernels share in reading rows by edge.
#pragma once

#include "graph/messages.h"
#include "graph/tuning.h"
#include "primitives/cpu/parallel.h"

namespace baracuda::cpu {

// Asks for the source's row of an edge a few places on, which the hardware cannot foresee. One near
// this edge's own row is as a rule in the cache already.
template <class T>
BARACUDA_INLINE void prefetch_source(const Adjacency& graph, const Rows& rows, int64_t first,
                                     int64_t columns, int64_t place) {
  if (place + GraphTuning::kCpuLookAhead >= graph.edge_count) return;
  const T* own = rows.row<T>(graph.source_at(place));
  const T* later = rows.row<T>(graph.source_at(place + GraphTuning::kCpuLookAhead));
  if (columns * sizeof(T) > 64 && std::abs(later - own) * sizeof(T) < GraphTuning::kCpuNearBytes)
    return;
  const char* row = reinterpret_cast<const char*>(later + first);
  const int64_t bytes = std::min<int64_t>(columns * sizeof(T), GraphTuning::kCpuPrefetchBytes);
  for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(row + byte);
}

// A short loop that stays a loop until it is vectorised. Unrolled first, it often would not be.
template <int kCount, class Body>
BARACUDA_INLINE void for_each_column(const Body& body) {
  if constexpr (kCount > 16) {
    for (int c = 0; c < kCount; ++c) body(c);
  } else {
#pragma GCC unroll 2
    for (int c = 0; c < kCount; ++c) body(c);
  }
}

// The first target with at least `work` edges and targets before it.
inline int64_t target_after(const Adjacency& graph, int64_t work) {
  int64_t low = 0, high = graph.target_count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (graph.places_of(middle).begin + middle < work) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace baracuda::cpu
