// The thresholds behind every choice in the selection family's GPU kernels.
#pragma once

#include "common/basics.h"

namespace baracuda {

struct SelectTuning {
  // A thread takes a row.
  static constexpr int kMaxThreadRow = 16;
  static constexpr int kMaxThreadSlots = 2;

  // Some lanes of a warp, or a few warps, take a row, at least one for each rank.
  static constexpr int kMaxWarpRanks = 64;
  static constexpr int kWarpShare = 16;  // of a row that they select at most
  static constexpr int kMinLanes = 4;
  static constexpr int kCandidatesPerLane = 4;
  static constexpr int kWarpBlockThreads = 128;
  static constexpr int max_lane_items(int element_size) { return element_size == 8 ? 16 : 32; }

  // A warp takes a row, and finds each rank by its digits.
  static constexpr int max_digit_row(int element_size) { return element_size == 8 ? 1024 : 2048; }

  // The sorting network beats selection on short rows, and for a large share of a row.
  static constexpr int kMaxSortedRow = 128;
  static constexpr int kMaxSortedStridedRow = 256;
  static constexpr int kMaxSortedForRanges = 1024;
  static constexpr int sorted_share(int64_t slots) { return slots <= 4096 ? 16 : 8; }
  static constexpr int kMaxSortedSegment = 4096;
  static constexpr int kMaxSampledQuantiles = 6;  // each one reads the row again

  // A block takes a row, and holds this many words of it.
  static constexpr int max_capacity(int element_size) { return element_size == 8 ? 3072 : 5632; }
  static constexpr int max_sample(int element_size) { return element_size == 8 ? 3072 : 4096; }
  static constexpr int max_block_ranks(int element_size) { return max_sample(element_size) / 2; }
  static constexpr int kUsualBlockThreads = 256, kMaxBlockThreads = 512;
  static constexpr int kResidentThreads = 1024;  // of a multiprocessor, at 64 registers each
  static constexpr int kWordsPerThread = 20, kMinThreadKeys = 16, kMaxThreadKeys = 512;
  static constexpr int kLogBins = 8;
  static constexpr int kFinalSlack = 16;  // narrowing stops with this many words to spare
  static constexpr int kMaxCountedWords = 96;
  static constexpr int kMinSample = 128;
  static constexpr int kKeptCost = 3;      // of a word that passes the filter, in sampled keys
  static constexpr int kSampleClump = 16;  // neighbours sampled together, to use whole sectors
  // A bracket reaches this many standard deviations, and a few more samples, past the ranks.
  // Missing costs a block some more passes over its row.
  static constexpr float kBlockDeviations = 3.3f;
  static constexpr float kLongRowDeviations = 4.2f;
  static constexpr float kSplitDeviations = 5;
  static constexpr float kRoomDeviations = 5;  // of the words in a bracket, that the buffer holds

  // All blocks share a longer row, and filter it into a shorter list, level by level.
  static constexpr int kMaxUnsplit = 1 << 15;
  static constexpr int kLogShrink = 3;  // a list has room for this share of the one before it
  static constexpr int kMaxLevels = 6;
  static constexpr int kFilterTile = 1 << 14;
  static constexpr int kFilterCapacity = 2048;

  // Longer prefixes are copied out, in at most this many tiles a row, and then sorted.
  static constexpr int kMaxCompactTiles = 2048;
  static constexpr int kMinCompactTile = 1 << 13;
};

}  // namespace baracuda
