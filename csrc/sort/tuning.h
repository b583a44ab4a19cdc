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
  // The first runs are as long as fills the card, between these, unless longer ones save a pass.
  static constexpr int kLogMinRun = 12;
  static constexpr int kLogWantedRun = 14;
  static constexpr int kRunStep = 128;
  static constexpr int kPrefetchedTiles = 4;  // for each multiprocessor
  static constexpr int kMaxMergePasses = 8;
  // With this many keys, what each costs outweighs the set-up of buckets, or the longer chain of
  // small launches that merging has.
  static constexpr int64_t kManyElements = 1 << 22;
  static constexpr int64_t kAlwaysMergedRow = 1 << 17;
  static constexpr int64_t kMaxRowWithoutWorkspace = 4096;

  // Buckets are faster for longer rows, and from half this length on for rows that are padded much.
  static constexpr int64_t kMaxNetworkRow = 4096;
  static constexpr double kLeastNetworkFill = 0.97;
  static constexpr int kMaxIdleMultiprocessors = 3;  // for each one that has a row

  // A few rows of this length fill the card, so they take turns at a workspace of bounded size.
  static constexpr int64_t kHugeRow = 1000000;
  static constexpr int kHugeRowWorkspaceBytes = 18;  // for each element of one row
};

struct BucketTuning {
  static constexpr int kMaxThreads = 1024;
  static constexpr int items(int element_size) { return element_size == 8 ? 16 : 32; }
  static constexpr int kBatch = 4;
  static constexpr int kLogBins = 10;
  static constexpr int kBins = (1 << kLogBins) + 2;  // the commonest key cuts one in three
  static constexpr int kMinKeysPerBucket = 2;
  static constexpr int kMaxKeysPerBucket = 4;  // where shared memory is short
  // For each key, on average. Past this, sorting by digits is quicker.
  static constexpr int max_comparisons(int element_size) { return 16 * element_size; }
  // So it is if most 16-bit keys tie with the one that is this far from them.
  static constexpr int kTieDistance = 4;
  static constexpr int kDigits = 256;
  static constexpr int kHeaderBytes = 896;
  static constexpr int kReservedBytes = 1024;  // by CUDA, for each block
};

}  // namespace baracuda
