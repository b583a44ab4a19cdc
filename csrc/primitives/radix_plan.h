// The shape and scratch of the GPU's radix sort, which serves long rows and the grouping of ids.
#pragma once

#include <algorithm>

#include "common/basics.h"
#include "common/target.h"
#include "common/workspace.h"

namespace baracuda {

struct RadixTuning {
  static constexpr int kThreads = 512;
  static constexpr int kMaxItems = 16;
  static constexpr int kTileBytes = 64 << 10;
  static constexpr int kBinBytes = 5 << 10;  // at most, beside the tile
  // A block of the histogram pass counts a power of two of keys between these.
  static constexpr int64_t kMinHistogramKeys = 1 << 12;
  static constexpr int64_t kMaxHistogramKeys = 1 << 15;
};

constexpr int radix_items(int key_size, int position_size) {
  return std::min(RadixTuning::kMaxItems,
                  RadixTuning::kTileBytes / RadixTuning::kThreads / (key_size + position_size));
}

struct RadixProblem {
  int64_t rows, length;
  int key_size, position_size;
  int key_bits;        // the low bits that can differ
  int max_digit_bits;  // the kernel has 2^this bins
  Target target;

  int passes() const { return static_cast<int>(ceil_div(std::max(key_bits, 1), max_digit_bits)); }
  int digit_bits() const { return static_cast<int>(ceil_div(std::max(key_bits, 1), passes())); }
  // Where shared memory is short, the last warps of a block go without keys.
  int tile_keys() const {
    const int warp_keys = 32 * radix_items(key_size, position_size);
    const int most = warp_keys * RadixTuning::kThreads / 32;
    const int64_t room = target.shared_bytes - RadixTuning::kBinBytes - most * position_size;
    return std::min<int>(most, room / key_size / warp_keys * warp_keys);
  }
  int64_t tiles_per_row() const { return ceil_div(length, tile_keys()); }
  int64_t histogram_keys() const {
    return std::clamp(int64_t{1} << ceil_log2(rows * length / (4 * target.multiprocessors)),
                      RadixTuning::kMinHistogramKeys, RadixTuning::kMaxHistogramKeys);
  }
};

// What the histogram pass learns of a row, so that the others can skip work.
struct RowSummary {
  unsigned long long varying_bits;
  unsigned long long unsorted;
};

struct RadixBuffers {
  RadixBuffers(Workspace& workspace, const RadixProblem& p) {
    const int64_t counter_bytes = (int64_t{p.passes()} * p.position_size) << p.digit_bits();
    summaries = workspace.take<RowSummary>(p.rows);
    histograms = workspace.take(p.rows * counter_bytes);
    tile_counts = workspace.take(p.rows * p.tiles_per_row() * counter_bytes);
    const int64_t elements = p.passes() > 1 ? p.rows * p.length : 0;
    keys = workspace.take(elements * p.key_size);
    positions = workspace.take(elements * p.position_size);
  }

  // Everything before `keys` starts as zero.
  RowSummary* summaries;
  void* histograms;   // [row][pass][bin]
  void* tile_counts;  // [pass][row][tile][bin]
  // One side of the passes' ping-pong. The outputs serve as the other. Pairs take both arrays.
  void* keys;
  void* positions;
};

}  // namespace baracuda
