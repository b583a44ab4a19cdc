// Lines with their data. Each is one span of keys or, given a grouping, one span for each segment.
#pragma once

#include <algorithm>

#include "common/lines.h"

namespace baracuda {

// Part of a line, in grouped order.
struct Span {
  int64_t segment, start, length;
};

struct Spans : Lines {
  // GPU kernels count places in a line in 32 bits, with room to step past its end.
  static constexpr int64_t kMaxGpuLength = (int64_t{1} << 32) - (1 << 20);

  const void* data;
  // The grouping, if any: ids in ascending order, the row that each came from, and where each
  // segment starts. Skipped rows come last.
  Indices ids = {}, order = {};
  const int64_t* offsets = nullptr;
  int64_t num_segments = 1;

  // The offset of a line's first element.
  BARACUDA_INLINE int64_t origin(int64_t line) const {
    if (inner == 1) return line * length;
    const int64_t matrix = line / inner;
    return matrix * length * inner + (line - matrix * inner);
  }

  // A span's row in a result of shape [outer, num_segments, slots, inner].
  BARACUDA_INLINE int64_t result_row(int64_t line, int64_t segment) const {
    if (inner == 1) return line * num_segments + segment;
    const int64_t matrix = line / inner;
    return (matrix * num_segments + segment) * inner + (line - matrix * inner);
  }

  // The row at a place in grouped order. A grouping may come from a file, so neither this nor
  // span() trusts it to stay in bounds.
  BARACUDA_INLINE int64_t row(int64_t place) const {
    if (!order.data) return place;
#ifdef __CUDA_ARCH__
    return min(*low_half(order, place), uint32_t(length - 1));
#else
    return std::min<uint64_t>(order[place], length - 1);
#endif
  }

  // On a GPU the low half of an int64 is enough, and spares a branch between the loads of a batch.
  BARACUDA_INLINE static const uint32_t* low_half(Indices list, uint32_t place) {
    return reinterpret_cast<const uint32_t*>(static_cast<const char*>(list.data) +
                                             uint64_t{place} * uint32_t(list.element_size()));
  }
  BARACUDA_INLINE uint32_t id(uint32_t place) const { return *low_half(ids, place); }

  BARACUDA_INLINE Span span(int64_t segment) const {
    if (!offsets) return {0, 0, length};
    const int64_t start = offsets[segment], end = offsets[segment + 1];
    const bool is_sound = 0 <= start && start <= end && end <= length;
    return {segment, is_sound ? start : 0, is_sound ? end - start : 0};
  }

  // The span that holds a place. It is empty for a skipped row.
  BARACUDA_INLINE Span span_at(int64_t place) const {
    const int64_t segment = offsets ? ids[place] : 0;
    if (!in_range(segment, num_segments)) return {};
    const Span found = span(segment);
    return in_range(place - found.start, found.length) ? found : Span{};
  }

  // Only for the CPU, where the offsets can be read.
  int64_t longest() const {
    int64_t most = 0;
    for (int64_t segment = 0; segment < num_segments; ++segment)
      most = std::max(most, span(segment).length);
    return most;
  }
};

}  // namespace baracuda
