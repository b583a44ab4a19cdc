// The thresholds of the GPU kernels that add rows into a table with atomics, or gather from one.
#pragma once

#include "common/basics.h"

namespace baracuda {

// What memory and L2 transfer at least, and what a thread loads at most.
constexpr int kSectorBytes = 32;
constexpr int kVectorBytes = 16;

struct RowTuning {
  // The atomic kernel. A small cache catches the hot segments; a large one must hold the table.
  static constexpr int kSmallCacheBytes = 12 << 10;
  static constexpr int kLargeCacheBytes = 192 << 10;
  static constexpr int kLargeCacheThreads = 1024;
  static constexpr int kRowsPerCachedSegment = 4;  // in a block, for a copy of the table to pay
  static constexpr int kRowsPerHotSlot = 4;
  static constexpr int kMinRepeatsToCache = 4;  // among one id for each thread
  static constexpr int kMaxCacheCopies = 32;
  static constexpr int kAtomicBlocksPerMultiprocessor = 64;
  // Fewer where each block has a copy of the table to write out.
  static constexpr int kCachingBlocksPerMultiprocessor = 4;
  // L2 sets the pace, and more loads in flight only delay the first atomics.
  static constexpr int kAtomicBatchRows = 2;
  static constexpr int kMinAtomicRowsPerThread = 4;

  // The atomic and gather kernels' blocks.
  static constexpr int kRowBlockThreads = 256;
  static constexpr int kAtomicSlabUnits = 128;  // for rows wider than a block
  // A gather takes wide rows in slabs of columns, so that the table's slab is a small part of L2.
  static constexpr int kSlabsInL2 = 12;
  static constexpr int kMinSlabBytes = 512;
  static constexpr int kMinRowBytesInSlabs = 2048;
  // Where rows are adjacent, a block takes one column, unless columns are as short as this.
  // The limit is lower where a warp's accesses would spread over the sectors of many segments.
  static constexpr int max_short_column(int64_t segments) { return segments <= 128 ? 2048 : 768; }
  static constexpr int kMinShortColumnThreads = 4096;  // for each multiprocessor
  static constexpr int kMaxShortColumnRounds = 8;
  static constexpr int kMaxSweepBytes = 192 << 10;  // of shared memory
};

}  // namespace baracuda
