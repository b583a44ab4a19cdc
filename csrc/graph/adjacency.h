// A graph's edges grouped by target. Users store this layout in files, so it cannot change, and
// kernels bound every value that they read from it.
#pragma once

#include "common/basics.h"

namespace baracuda {

// Nodes and edges are counted in 32 bits, unsigned.
constexpr int64_t kMaxGraphSize = int64_t{UINT32_MAX} - 1024;

constexpr int kLongTarget = 128;

// Reads int32 or int64 values below 2^32 by their low words, which needs no branch on the width.
struct LowWords {
  BARACUDA_INLINE LowWords(Indices indices)
      : words_(static_cast<const uint32_t*>(indices.data)), wide_(indices.wide) {}

  BARACUDA_INLINE const uint32_t* address(int64_t i) const { return words_ + (i << wide_); }
  BARACUDA_INLINE uint32_t operator[](int64_t i) const { return *address(i); }

 private:
  const uint32_t* words_;
  int wide_;
};

// The parts of one flat array. A "place" counts the edges in stable order of their targets, with
// the skipped ones last.
template <class Array>
struct AdjacencyParts {
  static constexpr int64_t size(int64_t edges, int64_t targets) {
    return 3 * edges + 2 * targets + 3;
  }

  template <class Flat>
  AdjacencyParts(Flat flat, int64_t edge_count, int64_t target_count)
      : targets(flat),
        edges(flat.from(edge_count)),
        sources(flat.from(2 * edge_count)),
        offsets(flat.from(3 * edge_count)),
        visits(flat.from(3 * edge_count + target_count + 1)),
        reordered(flat.from(3 * edge_count + 2 * target_count + 1)),
        has_long(flat.from(3 * edge_count + 2 * target_count + 2)) {}

  Array targets, edges, sources;  // for each place; the first two are a Grouping
  Array offsets;                  // each target's first place, then the first skipped one
  Array visits;                   // the targets, in the order that suits the GPU
  Array reordered;                // one flag: some edge's place is not its number
  Array has_long;                 // another: some target has more than kLongTarget edges
};
using MutableAdjacency = AdjacencyParts<MutableIndices>;

struct GraphSize {
  int64_t sources, targets, edges;
};

struct Places {
  uint32_t begin, end;
};

// For kernels to read. A graph that reaches them has a source, or else no edge.
struct Adjacency : AdjacencyParts<LowWords> {
  Adjacency(Indices flat, const GraphSize& size)
      : AdjacencyParts(flat, size.edges, size.targets),
        source_count(size.sources),
        target_count(size.targets),
        edge_count(size.sources > 0 ? size.edges : 0) {}

  uint32_t source_count, target_count, edge_count;

  BARACUDA_INLINE static uint32_t at_most(uint32_t value, uint32_t most) {
    return value < most ? value : most;
  }
  BARACUDA_INLINE uint32_t source_at(int64_t place) const {
    return at_most(sources[place], source_count - 1);
  }
  BARACUDA_INLINE uint32_t edge_at(int64_t place) const {
    return at_most(edges[place], edge_count - 1);
  }
  BARACUDA_INLINE Places places_of(uint32_t target) const {
    const uint32_t end = at_most(offsets[target + 1], edge_count);
    return {at_most(offsets[target], end), end};
  }
};

}  // namespace baracuda
