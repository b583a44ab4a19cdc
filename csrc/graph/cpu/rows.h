// What the CPU kernels share in reading rows by edge.
#pragma once

#include "graph/messages.h"
#include "graph/tuning.h"
#include "primitives/cpu/parallel.h"

namespace baracuda::cpu {

template <int kCount, class Body>
BARACUDA_INLINE void unrolled(const Body& body) {
  if constexpr (kCount > 1) unrolled<kCount - 1>(body);
  body(kCount - 1);
}

// Asks for the start of the sources' rows a few places on, which the hardware cannot foresee. That
// does not pay for a table that stays in the cache, nor for rows near the present one.
struct Prefetcher {
  using Tuning = GraphTuning;

  Prefetcher(const Adjacency& graph, const Rows& rows, int64_t wanted)
      : bytes(std::min<int64_t>(wanted, Tuning::kCpuPrefetchBytes)),
        pays(wanted > 0 && rows.row_bytes > 16 &&
             graph.source_count * rows.row_bytes > Tuning::kCpuCachedBytes) {}

  // On behalf of kPlaces places from `place` on, whose own row is `present`.
  template <int kPlaces>
  BARACUDA_INLINE void ask(const Adjacency& graph, const Rows& rows, const void* present,
                           int64_t place) const {
    const int64_t ahead = place + Tuning::kCpuLookAhead;
    if (!pays || ahead + kPlaces > graph.edge_count) return;
    const char* later[kPlaces];
    for (int k = 0; k < kPlaces; ++k) later[k] = rows.row<char>(graph.source_at(ahead + k));
    if (bytes > 64) {
      if (std::abs(later[0] - static_cast<const char*>(present)) < Tuning::kCpuNearBytes) return;
      for (int64_t byte = 64; byte < bytes; byte += 64) {
        for (const char* row : later) __builtin_prefetch(row + byte);
      }
    }
    for (const char* row : later) {
      __builtin_prefetch(row);
      __builtin_prefetch(row + bytes - 1);  // A row need not start on a cache line.
    }
  }

  int64_t bytes;
  bool pays;
};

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
