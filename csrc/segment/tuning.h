// The thresholds and costs behind every choice in the segment family's kernels.
#pragma once

#include "common/basics.h"

namespace baracuda {

// On the GPU.
struct SegmentTuning {
  // A row that straddles sectors, or ends inside a vector, is added to a padded copy of the table
  // once this much work repays the copy's two launches and its traffic.
  static constexpr int64_t kMinElementsToPad = 1 << 22;
  static constexpr int kMinReuseToPad = 8;
  // A float32 cell counts exactly up to here, so a mean takes its rows in rounds of this many.
  static constexpr int64_t kRowsPerRound = 1 << 24;
  // A table that outgrows L2 may be filled a window at a time. Each window reads all the rows.
  static constexpr int kMaxAtomicWindows = 8;

  static constexpr int kMinColumnsToPack = 4;  // of a transposed source, on either device

  // The exact variant.
  static constexpr int kMaxExactColumns = 8;
  static constexpr int64_t kMaxExactRows = 1 << 30;  // beyond which there are over 32 bins
  static constexpr int64_t kMaxExactBytes = 192 << 20;
  static constexpr int kLogUsualMagnitude = 4;
  static constexpr int kExactBlocksPerMultiprocessor = 32;
  static constexpr int kExactBatch = 2;  // loads in flight
  static constexpr int kCachedBins = 1024;

  // The tiled reduction. Tiles are sized so that their threads fill the card a whole number of
  // times.
  static constexpr int kBatchRows = 8;  // loads in flight
  // In narrower rows, a thread with several columns leaves its warp too few neighbours to load.
  static constexpr int kMinColumnsToSpread = 16;
  static constexpr int kMinTileRows = 16;
  static constexpr int kMaxTileRows = 256;
  static constexpr int kMaxRowBytesInRounds = 16;
  static constexpr int kMinRounds = 3;
  static constexpr int kMinRoundRowsPerSegment = 2;
  static constexpr int kCarryTileRows = 32;
  static constexpr int kResidentTileThreads = 512;
  // Narrower or smaller tables are cleared whole, which is cheaper than finding their empty
  // segments.
  static constexpr int kMinRowBytesToSeekEmpties = 128;
  static constexpr int kMinTableBytesToSeekEmpties = 16 << 20;
  static constexpr int kMaxSegmentsPerRowToSeekEmpties = 2;
};

// What the two reductions cost on an H100, in picoseconds. Only their ratios matter.
struct SegmentCosts {
  static constexpr double kLaunch = 2e6;
  static constexpr double kStreamedByte = 0.42;
  static constexpr double kRandomRow = 38;  // from DRAM, however short

  static constexpr double kAtomicRow = 13;   // in L2, however short
  static constexpr double kAtomicMiss = 70;  // on top of that
  // A longer row that misses L2 is read and written back, and not in the order that DRAM likes.
  static constexpr double kMissedByte = 2.8 * kStreamedByte;
  static constexpr double kVisitedRow = 2;  // apart from its bytes, in each window
  static constexpr double kVectorAtomicByte = 0.58;
  static constexpr double kScalarAtomicByte = 0.85;

  static constexpr double kFinishedCell = 15;  // of the exact variant
  static constexpr double kHistogramRow = 5;

  static constexpr double kTileSetUp = 20e6;
  static constexpr double kGroupingSetUp = 15e6;
  static constexpr double kCountedId = 10;
  static constexpr double kScatteredId = 8;  // for each pass
};

struct CpuSegmentTuning {
  // The direct variant cuts the rows into parts, as short as the cost of their tables allows.
  static constexpr int64_t kPartRowsPerSegment = 8;
  static constexpr int64_t kMinPartRows = 1 << 12;
  static constexpr int64_t kMaxPartRows = INT32_MAX;  // a part counts its rows in 32 bits

  // Grouping costs by rows, so the wider they are, the smaller a table must be to beat it.
  static constexpr int64_t kNarrowColumns = 8;
  static constexpr int64_t kMaxCellsPerRow = 2;  // a narrow segment counts as one cell
  // One thread may as well sum this many elements alone.
  static constexpr int64_t kSerialElements = 1 << 18;

  // A float32 sum of one sign that is rounded this often is still within 1e-5 of the truth.
  static constexpr int kMaxRoundings = 128;
  static constexpr int64_t kMinRoundRows = 32;
  // Ids share counters by a hash, with up to this many rows to each on average.
  static constexpr int kRowsPerCounter = 32;
  static constexpr int64_t kMaxCountingThreads = 4;  // each has its own counters
};

}  // namespace baracuda
