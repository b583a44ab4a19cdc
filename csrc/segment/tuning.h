// The thresholds and costs behind every choice in the segment family's GPU kernels.
#pragma once

#include "common/basics.h"

namespace baracuda {

struct SegmentTuning {
  // A row that straddles sectors, or ends inside a vector, is added to a padded copy of the table
  // once this much work repays the copy's two launches and its traffic.
  static constexpr int64_t kMinElementsToPad = 1 << 22;
  static constexpr int kMinReuseToPad = 8;
  // A float32 cell counts exactly up to here, so a mean takes its rows in rounds of this many.
  static constexpr int64_t kRowsPerRound = 1 << 24;
  // A table that outgrows L2 may be filled a window at a time. Each window reads all the rows.
  static constexpr int kMaxAtomicWindows = 8;

  // The atomic kernel. A small cache catches the hot segments; a large one must hold the table.
  static constexpr int kSmallCacheBytes = 12 << 10;
  static constexpr int kLargeCacheBytes = 192 << 10;
  static constexpr int kLargeCacheThreads = 1024;
  static constexpr int kRowsPerCachedSegment = 4;  // in a block, for a copy of the table to pay
  static constexpr int kRowsPerHotSlot = 4;
  static constexpr int kMinRepeatsToCache = 4;  // among one id for each thread
  static constexpr int kMaxCacheCopies = 32;
  static constexpr int kAtomicBlocksPerMultiprocessor = 64;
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

  // Counting in shared memory. Every block adds its counters to the table, and enough rows must
  // repay that.
  static constexpr int kMaxHistogramBytes = 208 << 10;
  static constexpr int kMaxHistogramWindows = 4;
  static constexpr int kMinHistogramRows = 8192;  // for each block
  static constexpr int kCountersPerHistogramRow = 4;

  // Grouping.
  static constexpr int64_t kMaxRankedIds = 4096;  // compared all against all, in one launch
  static constexpr int kRadixDigitBits = 9;

  // The tiled reduction. Tiles are sized so that their threads fill the card a whole number of
  // times.
  static constexpr int kBatchRows = 8;  // loads in flight
  static constexpr int kMinTileRows = 16;
  static constexpr int kMaxTileRows = 256;
  static constexpr int kMaxRowBytesInRounds = 16;
  static constexpr int kMinRounds = 3;
  static constexpr int kCarryTileRows = 32;
  static constexpr int kResidentTileThreads = 512;
  // Narrower or smaller tables are cleared whole, which is cheaper than finding their empty
  // segments.
  static constexpr int kMinRowBytesToSeekEmpties = 128;
  static constexpr int kMinTableBytesToSeekEmpties = 16 << 20;

  // Gathering in order of id reads a table that outgrows L2 once, but scatters the rows it writes.
  static constexpr double kGatheredShareOfL2 = 0.75;  // the output passes through it too
  static constexpr int kMinScatteredRowBytes = 128;
  static constexpr int kMinGatheredBytesToGroup = 1024;  // for each segment
  // A sweep's blocks drift apart by a share of the table, which must still fit in L2.
  static constexpr int kMaxSweptTableInL2s = 4;
  static constexpr int kMinSweepRows = 256;  // for each block
  static constexpr int kMaxSweepBytes = 192 << 10;
  // With this many rows a segment, the table is divided once and not at each row. Rows shorter than
  // this need fewer in proportion, and whole wide vectors gain nothing.
  static constexpr int kMinReuseToDivideFirst = 4;
  static constexpr int kShortDividedRowBytes = 64;
};

// What the two reductions cost on an H100, in picoseconds. Only their ratios matter.
struct SegmentCosts {
  static constexpr double kLaunch = 2e6;
  static constexpr double kStreamedByte = 0.42;
  static constexpr double kRandomRow = 38;  // from DRAM, however short

  static constexpr double kAtomicRow = 13;   // in L2, however short
  static constexpr double kAtomicMiss = 70;  // on top of that
  static constexpr double kVisitedRow = 2;   // apart from its bytes, in each window
  static constexpr double kVectorAtomicByte = 0.58;
  static constexpr double kScalarAtomicByte = 0.85;

  static constexpr double kGroupingSetUp = 35e6;
  static constexpr double kCountedId = 10;
  static constexpr double kScatteredId = 8;  // for each pass
};

}  // namespace baracuda
