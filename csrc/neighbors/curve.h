// The order of sites: by example, and then along curves that fill space, so that 32 in a row are
// near each other. No result depends on it, so the two devices may differ.
//
// First comes Hilbert's curve through a grid around most of the sites. It makes compact leaves, and
// is one comparison of keys. Sites that share a grid cell, as a tight cluster's do, follow Morton's
// curve, which can be found from the floats themselves at any scale (Connor and Kumar, 2010).
#pragma once

#include "neighbors/lanes.h"
#include "neighbors/sites.h"

namespace baracuda::neighbors {

constexpr int kGridBits = 10;  // along each axis

// The place of a grid cell along Hilbert's curve (Skilling, 2004).
BARACUDA_INLINE uint32_t along_hilbert_curve(uint32_t (&cell)[kAxes]) {
  uint32_t place = 0, parity = 0;
  for (int bit = kGridBits - 1; bit >= 0; --bit) {
    const uint32_t lower = (1u << bit) - 1;
    for (int axis = 0; axis < kAxes; ++axis) {
      // A set bit mirrors the finer digits of the first axis. A clear one exchanges them with its
      // own.
      const uint32_t is_set = cell[axis] >> bit & 1;
      const uint32_t exchanged = (cell[0] ^ cell[axis]) & lower & (is_set - 1);
      cell[0] ^= exchanged | (lower & -is_set);
      cell[axis] ^= exchanged;
      parity ^= is_set;
      place = place << 1 | parity;
    }
  }
  return place;
}

template <class T>
struct Grid {
  T low[kAxes], cells_per_unit;

  // From a sample of the sites, less its extremes, so that a few outliers do not stretch it.
  BARACUDA_LANES static Grid around(const Site<T>* sites, uint32_t count) {
    constexpr int kLaneSamples = 8, kIgnored = 2;
    PerLane<T> lows[kAxes], negated_highs[kAxes];
    each_lane([&](int lane) {
      for (int a = 0; a < kAxes; ++a) lows[a][lane] = negated_highs[a][lane] = kInfinity<T>;
      for (int i = 0; i < kLaneSamples; ++i) {
        const Site<T> site = sites[uint64_t{count} * (i * kLanes + lane) / (kLaneSamples * kLanes)];
        for (int a = 0; a < kAxes && site.example() != kNone; ++a) {
          lows[a][lane] = std::fmin(lows[a][lane], site.at[a]);
          negated_highs[a][lane] = std::fmin(negated_highs[a][lane], -site.at[a]);
        }
      }
    });
    const auto trimmed_least = [](PerLane<T> values) {
      for (int i = 0; i < kIgnored; ++i) {
        const T least = least_of(values);
        values.set(first_lane(lanes_where([&](int lane) { return values[lane] == least; })),
                   kInfinity<T>);
      }
      return least_of(values);
    };
    Grid grid;
    T side = 0;
    for (int a = 0; a < kAxes; ++a) {
      grid.low[a] = trimmed_least(lows[a]);
      side = larger(side, -trimmed_least(negated_highs[a]) - grid.low[a]);
    }
    grid.cells_per_unit = (1 << kGridBits) / side;
    return grid;
  }

  // Completes a site's key. One that is outside the grid goes to the nearest cell.
  BARACUDA_INLINE void place(Site<T>& site) const {
    constexpr uint32_t kLast = (1 << kGridBits) - 1;
    uint32_t cell[kAxes];
    for (int a = 0; a < kAxes; ++a) {
      const T cells = (site.at[a] - low[a]) * cells_per_unit;  // NaN in a grid of no size
      cell[a] = cells >= kLast ? kLast : cells > 0 ? static_cast<uint32_t>(cells) : 0;
    }
    site.key |= along_hilbert_curve(cell) << (32 - kAxes * kGridBits);
  }
};

// Grows with the place value of the first binary digit in which two numbers differ.
template <class T>
BARACUDA_INLINE BitsOf<T> parting_digit(T first, T second) {
  using Bits = BitsOf<T>;
  const Bits exponent = bit_cast<Bits>(T{kInfinity<T>});
  const Bits a = bit_cast<Bits>(first), b = bit_cast<Bits>(second), differing = a ^ b;
  const Bits scale_a = a & exponent, scale_b = b & exponent;
  // Under one exponent, this subtraction leaves the differing digits, and normalises them.
  const Bits within = bit_cast<Bits>(bit_cast<T>(scale_a | differing) - bit_cast<T>(scale_a));
  const Bits across = scale_a > scale_b ? scale_a : scale_b;
  const bool signs_differ = differing >> (8 * sizeof(T) - 1);
  return signs_differ ? exponent : scale_a != scale_b ? across : within & exponent;
}

// No two sites tie. On Morton's curve, the axis on which they part first decides.
template <class T>
BARACUDA_INLINE bool precedes(const Site<T>& a, const Site<T>& b) {
  if (a.key != b.key) return a.key < b.key;
  T ours = a.at[0], theirs = b.at[0];
  BitsOf<T> highest = parting_digit(ours, theirs);
  for (int axis = 1; axis < kAxes; ++axis) {
    const BitsOf<T> digit = parting_digit(a.at[axis], b.at[axis]);
    const bool decides = digit > highest;
    ours = decides ? a.at[axis] : ours;
    theirs = decides ? b.at[axis] : theirs;
    highest = decides ? digit : highest;
  }
  return (ours < theirs) | ((ours == theirs) & (a.index < b.index));
}

// How many of `count` sorted sites satisfy `is_before`, which holds for a prefix of them.
template <class T, class Test>
BARACUDA_INLINE uint32_t count_before(const Site<T>* sites, uint32_t count, const Test& is_before) {
  if (count == 0 || !is_before(sites[0])) return 0;
  if (is_before(sites[count - 1])) return count;
  uint32_t low = 1, high = count - 1;
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    if (is_before(sites[middle])) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace baracuda::neighbors
