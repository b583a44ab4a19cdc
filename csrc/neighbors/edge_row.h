// A query's part of the output of a radius search.
#pragma once

#include "neighbors/kernels.h"

namespace baracuda::neighbors {

template <class T>
struct EdgeRow {
  BARACUDA_LANES EdgeRow(const RadiusSearch<T>& search, const EdgeList& out, uint32_t query)
      : clouds(search.clouds),
        out(out),
        query(query),
        begin(search.offsets[query]),
        count(search.offsets[query + 1] - begin),
        room(std::min(count, out.capacity - begin)) {}

  // `keys` ascend, and may lie where the sources go.
  template <class Key>
  BARACUDA_LANES void write(const Key* keys) const {
    int64_t *const sources = out.sources + begin, *const targets = out.targets + begin;
    if (!out.shifts) {
      return share_out(0, room, [=, query = query](int64_t rank) {
        sources[rank] = keys[rank];
        targets[rank] = query;
      });
    }
    const ImageRange images = clouds.queries.images[query].range;
    const Wrap own = clouds.queries.wraps[query];
    share_out(0, room, [&](int64_t rank) {
      const Key key = keys[rank];
      const uint32_t source = key >> images.bits();
      sources[rank] = source;
      targets[rank] = query;
      const Shift image = images.image_of(key);
      const Wrap other = clouds.points.wraps[source];
      for (int a = 0; a < kAxes; ++a) {
        out.shifts[kAxes * (begin + rank) + a] = image.cells[a] + own.cells[a] - other.cells[a];
      }
    });
  }

  const Clouds<T>& clouds;
  const EdgeList& out;
  uint32_t query;
  int64_t begin, count;
  int64_t room;  // how many edges the capacity leaves it, if that is positive
};

BARACUDA_INLINE void pad_edge(const EdgeList& out, int64_t edge) {
  out.sources[edge] = out.targets[edge] = -1;
  for (int a = 0; a < kAxes && out.shifts; ++a) out.shifts[kAxes * edge + a] = 0;
}

}  // namespace baracuda::neighbors
