// What the CPU kernels share in reading rows by edge.
#pragma once

#include "graph/messages.h"
#include "graph/tuning.h"
#include "primitives/cpu/parallel.h"

namespace baracuda::cpu {

// Asks for the source's row of an edge a few places on, which the hardware cannot foresee.
template <class T>
BARACUDA_INLINE void prefetch_source(const Adjacency& graph, const Rows& rows, int64_t first,
                                     int64_t columns, int64_t place) {
  place += GraphTuning::kCpuLookAhead;
  if (place >= graph.edge_count) return;
  const char* row = reinterpret_cast<const char*>(rows.row<T>(graph.source_at(place)) + first);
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

}  // namespace baracuda::cpu
