// What the CPU kernels share in reading rows by edge.
#pragma once

#include "graph/messages.h"
#include "graph/tuning.h"
#include "primitives/cpu/parallel.h"

namespace baracuda::cpu {

// Asks for the source's row of an edge a few places on, which the hardware cannot foresee.
template <class T>
BARACUDA_INLINE void prefetch_source(const Adjacency& graph, const Rows& rows, int64_t columns,
                                     int64_t place) {
  place += GraphTuning::kCpuLookAhead;
  if (place >= graph.edge_count) return;
  const char* row = reinterpret_cast<const char*>(rows.row<T>(graph.source_at(place)));
  const int64_t bytes = std::min<int64_t>(columns * sizeof(T), GraphTuning::kCpuPrefetchBytes);
  for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(row + byte);
}

// Writes one element of a result that has the rows' type, or is widened.
template <class T>
BARACUDA_INLINE void write_result(void* out, bool widens, int64_t at, Accumulator<T> value) {
  if (kIsHalf<T> && widens) {
    static_cast<Accumulator<T>*>(out)[at] = value;
  } else {
    static_cast<T*>(out)[at] = static_cast<T>(value);
  }
}

}  // namespace baracuda::cpu
