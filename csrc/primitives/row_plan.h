// Launch shapes of the GPU kernels that add rows into a table with atomics, or gather from one.
#pragma once

#include <algorithm>

#include "primitives/row_problem.h"
#include "primitives/row_tuning.h"

namespace baracuda {

// How a block lies over rows of `units` vectors: `rows` rows of `lanes` threads. A thread keeps its
// column, and threads that are neighbours touch memory that is.
struct RowBlock {
  // A row of over `whole_units` is cut into slabs of about `slab_units`, each with its own blocks.
  RowBlock(int64_t units, int whole_units, int slab_units, int wanted_threads) {
    lanes = units <= whole_units ? units : ceil_div(units, ceil_div(units, slab_units));
    if (units > whole_units && slab_units > 1) lanes = round_up(lanes, 32);
    column_blocks = ceil_div(units, lanes);
    rows = std::min<int>(ceil_div(wanted_threads, lanes), 1024 / lanes);
    if (rows > 16) rows -= rows % 8;  // so that each step down starts on a sector
  }

  int threads() const { return round_up(rows * lanes, 32); }

  int64_t column_blocks;
  int lanes, rows;
};

inline bool has_short_columns(const RowProblem& p) {
  return p.rows_adjacent && p.rows <= RowTuning::max_short_column(p.segments);
}

// Among short columns a thread keeps one row, and so one id, and takes every `step`th column.
// Threads that are neighbours touch memory that is, from one column into the next.
struct ShortColumns {
  static constexpr int kBatch = 8;  // loads in flight

  ShortColumns(int rows, int64_t columns, const Target& target) : rows(rows), columns(columns) {
    using Tuning = RowTuning;
    const int64_t rounds =
        rows * columns / kBatch / (Tuning::kMinShortColumnThreads * target.multiprocessors);
    step =
        ceil_div(columns, kBatch * std::clamp<int64_t>(rounds, 1, Tuning::kMaxShortColumnRounds));
  }

  int64_t threads() const { return rows * step; }

  int rows;
  int64_t columns, step;
};

// A block of the atomic kernel takes `chunk_rows` rows. Its cache holds `copies` copies of the
// table where that pays, and otherwise `slots` segments, first come first served.
struct AtomicShape {
  static constexpr int kOwnerBytes = sizeof(uint32_t);  // the id that holds a slot

  AtomicShape(const RowProblem& p, const Target& target, int64_t units, int unit_bytes)
      : block(block_of(p, units, RowTuning::kRowBlockThreads)) {
    using Tuning = RowTuning;
    const int64_t slot_bytes = block.lanes * unit_bytes, copy_bytes = p.segments * slot_bytes;
    const auto spread = [&](int blocks_per_multiprocessor) {
      const int64_t blocks = int64_t{blocks_per_multiprocessor} * target.multiprocessors;
      chunk_rows = round_up(ceil_div(p.rows, std::max<int64_t>(blocks / block.column_blocks, 1)),
                            block.rows * Tuning::kMinAtomicRowsPerThread);
      chunks = ceil_div(p.rows, chunk_rows);
    };
    // A cache is written out in whole sectors, so short rows repay it sooner.
    const int64_t rows_to_repay = ceil_div(
        p.segments * std::min<int64_t>(slot_bytes, kSectorBytes) * Tuning::kRowsPerCachedSegment,
        kSectorBytes);
    const bool large =
        copy_bytes > Tuning::kSmallCacheBytes &&
        copy_bytes <= std::min<int64_t>(Tuning::kLargeCacheBytes, target.shared_bytes) &&
        p.rows >= rows_to_repay &&
        p.rows * block.column_blocks >= rows_to_repay * target.multiprocessors;
    if (large) {
      block = block_of(p, units, Tuning::kLargeCacheThreads);
      spread(block.column_blocks > 1 ? Tuning::kCachingBlocksPerMultiprocessor : 1);
      copies = 1;
    } else {
      spread(copy_bytes <= Tuning::kSmallCacheBytes ? Tuning::kCachingBlocksPerMultiprocessor
                                                    : Tuning::kAtomicBlocksPerMultiprocessor);
      copies = std::min<int64_t>({Tuning::kSmallCacheBytes / copy_bytes, Tuning::kMaxCacheCopies,
                                  chunk_rows / rows_to_repay});
    }
    slots = copies > 0 ? copies * p.segments
                       : std::min(Tuning::kSmallCacheBytes / (slot_bytes + kOwnerBytes),
                                  chunk_rows / Tuning::kRowsPerHotSlot);
    shared_bytes = slots * (slot_bytes + (copies > 0 ? 0 : kOwnerBytes));
  }

  static RowBlock block_of(const RowProblem& p, int64_t units, int threads) {
    if (p.rows_adjacent) return {units, 1, 1, threads};
    return {units, RowTuning::kRowBlockThreads, RowTuning::kAtomicSlabUnits, threads};
  }

  RowBlock block;
  int64_t chunks, chunk_rows, shared_bytes;
  int slots, copies;
};

// How much of a row is gathered at a time. Slabs must not share sectors, and are of use only where
// rows of the table are read again.
inline int64_t slab_bytes(const RowProblem& p, const Target& target) {
  using Tuning = RowTuning;
  const int64_t whole = row_bytes(p);
  if (whole < Tuning::kMinRowBytesInSlabs || whole % kSectorBytes != 0 || p.rows < p.segments ||
      p.segments * Tuning::kMinSlabBytes > usable_l2_bytes(target)) {
    return whole;
  }
  const int64_t slabs = ceil_div(table_bytes(p), target.l2_bytes / Tuning::kSlabsInL2);
  return ceil_div(whole, std::clamp<int64_t>(slabs, 1, whole / Tuning::kMinSlabBytes));
}

// A thread takes `batch` rows.
inline RowBlock gather_block(const RowProblem& p, const Target& target, int64_t units, int batch) {
  constexpr int kThreads = RowTuning::kRowBlockThreads;
  if (p.rows_adjacent) {
    const int64_t threads = ceil_div(p.rows, batch * ceil_div(p.rows, batch * kThreads));
    return {units, 1, 1, static_cast<int>(round_up(threads, 32))};
  }
  const int slab_units =
      std::min<int64_t>(ceil_div(slab_bytes(p, target), row_bytes(p) / units), kThreads);
  return {units, slab_units, slab_units, kThreads};
}

// Blocks of the swept gather come in whole waves, and each takes `share` rows. A block has one
// bucket of ids for each thread.
struct SweepShape {
  static constexpr int kThreads = 1024;
  static constexpr int kBytesPerRow = sizeof(uint32_t) + sizeof(uint16_t);
  struct Scan {
    uint32_t starts[kThreads], totals[kThreads / 32];
  };

  SweepShape(const RowProblem& p, const Target& target) {
    const int64_t bytes =
        std::min<int64_t>(RowTuning::kMaxSweepBytes, target.shared_bytes - sizeof(Scan));
    const int64_t waves = ceil_div(p.rows, bytes / kBytesPerRow * target.multiprocessors);
    share = ceil_div(p.rows, std::max<int64_t>(waves, 1) * target.multiprocessors);
    log_bucket = ceil_log2(ceil_div(p.segments + 1, kThreads));
    fits = !p.rows_adjacent && !needs_wide_positions(p.segments) && share * p.columns <= INT32_MAX;
  }

  int64_t shared_bytes() const { return sizeof(Scan) + share * kBytesPerRow; }

  int64_t share;
  int log_bucket;
  bool fits;
};

}  // namespace baracuda
