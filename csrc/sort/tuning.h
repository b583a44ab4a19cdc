// The thresholds behind every choice in the sort family's GPU kernels.
#pragma once

#include "common/basics.h"

namespace baracuda {

struct SortTuning {
  // The network. Rows up to kShortRow take kShortItems keys a thread, so as not to pad them.
  static constexpr int kShortRow = 16;
  static constexpr int kShortItems = 8;
  static constexpr int kMaxThreads = 512;
  static constexpr int kMinThreads = 32;
  static constexpr int kMinThreadsShortOrStrided = 128;
  static constexpr int kStridedRows = 8;  // neighbouring columns a block takes, to fill sectors
  // A block with fewer columns than this wastes most of each sector, so they are transposed first.
  static constexpr int kMinStridedRows = 4;
  static constexpr int64_t kMinElementsToTranspose = 1 << 20;
  static constexpr int long_items(int element_size) { return element_size == 8 ? 16 : 32; }
  // Between two powers of two, threads take fewer keys, in steps of this many, to save padding.
  static constexpr int item_step(int element_size) {
    return element_size == 2 || element_size == 4 ? 4 : long_items(element_size);
  }
  // Caps the registers of 32-bit keys, of which the compiler would take more than they repay.
  static constexpr int resident_threads(int element_size, int items) {
    if (element_size != 4 || items == kShortItems) return kMaxThreads;
    return items <= 24 ? 768 : 640;
  }

  static constexpr int kRadixDigitBits = 8;
  // 64-bit keys are sorted by a prefix, once the passes saved outweigh the launches added.
  static constexpr int64_t kMinPrefixElements = 1 << 20;
  static constexpr int kPrefixExtraBits = 14;
  static constexpr int kPrefixSample = 2048;
  static constexpr int kPrefixRepairItems = 8;

  // Merging. A tile must leave room for one stride of each run, which is at most a quarter of it.
  static constexpr int kSampleStride = 16;
  static constexpr int kLogSlotsPerRun = 6;
  static constexpr int kLogMinTile = 10;
  static constexpr int kLogMaxTile = 12;
  static constexpr int log_max_run(int element_size) { return element_size == 8 ? 12 : 13; }
  static constexpr int kMaxMergePasses = 8;
  // Merging has the longer chain of small launches. With this many keys it wins all the same:
  // against a network row that is mostly padding, and against radix passes over 32-bit keys.
  static constexpr int64_t kMinElementsToMerge = 1 << 22;
  static constexpr int64_t kAlwaysMergedRow = 1 << 17;
  static constexpr int64_t kMaxRowWithoutWorkspace = 4096;
  static constexpr double least_network_fill(int threads) {
    return threads < kMaxThreads ? 0.6 : 0.85;
  }

  // A few rows of this length fill the card, so they take turns at a workspace of bounded size.
  static constexpr int64_t kHugeRow = 1000000;
  static constexpr int kHugeRowWorkspaceBytes = 18;  // for each element of one row
};

}  // namespace baracuda
