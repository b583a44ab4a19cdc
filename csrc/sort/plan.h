// Sort problems -> kernel variant, launch shape and workspace.
#pragma once

#include "sort/kernels.h"
#include "sort/radix_plan.h"

namespace baracuda {

struct SortTuning {
  // The network. Rows up to kShortRow take kShortItems keys a thread, so as not to pad them.
  static constexpr int kShortRow = 16;
  static constexpr int kShortItems = 8;
  static constexpr int kMaxThreads = 512;
  static constexpr int kMinThreads = 32;
  static constexpr int kMinThreadsShortOrStrided = 128;
  static constexpr int kStridedRows = 8;  // neighbouring columns a block takes, to fill sectors
  static constexpr int kRepairPatience = 4;
  static constexpr int long_items(int element_size) { return element_size == 8 ? 16 : 32; }

  static constexpr int kRadixDigitBits = 8;
  // 64-bit keys are sorted by a prefix, once the passes saved outweigh the launches added.
  static constexpr int64_t kMinPrefixElements = 1 << 20;
  static constexpr int kPrefixExtraBits = 14;
  static constexpr int kPrefixSample = 2048;
  static constexpr int kPrefixRepairItems = 8;
  // A few rows of this length fill the card, so they take turns at a workspace of bounded size.
  static constexpr int64_t kHugeRow = 1000000;
  static constexpr int kHugeRowWorkspaceBytes = 18;  // for each element of one row

  // The backward pass.
  static constexpr int kMoveTile = 2048;  // elements a block takes, unless a row is longer
  static constexpr int kMoveColumns = 32;
  static constexpr int kMinStagedColumnBytes = 16;
  static constexpr int kPreferredStagedBytes = 64 << 10;
  static constexpr int kMaxWindows = 3;  // each window of a row reads all of the row's indices
  static constexpr int64_t kLongStagedRow = 1 << 15;
  static constexpr int64_t kMaxStagedTile = 1 << 19;
  // Longer permutations are dealt into buckets, each of which fills one window of the row.
  static constexpr int64_t kMinBucketedElements = 5 << 18;
  static constexpr int kLogMinBucket = 12;
  static constexpr int kLogBucketsWanted = 8;
  static constexpr int kLogBucketInL2 = 19;
  static constexpr int kMaxBuckets = 2048;  // in a row
};

// In shared memory a thread's items are followed by 16 spare bytes, which spreads threads over
// banks.
constexpr int padded_chunk_bytes(int items, int element_size) {
  return items * element_size + (items * element_size > 16 ? 16 : 0);
}

// A block sorts 2^log_rows rows, each padded to 2^log_slots slots.
struct NetworkShape {
  NetworkShape(const SortProblem& p, const Target& target) {
    using Tuning = SortTuning;
    const int element_size = size_of(p.dtype);
    const bool is_short = p.length <= Tuning::kShortRow, strided = p.inner > 1;
    items = is_short ? Tuning::kShortItems : Tuning::long_items(element_size);
    log_slots = ceil_log2(std::max<int64_t>(p.length, items));
    const int64_t row_threads = (int64_t{1} << log_slots) / items;
    // 16 more bytes a row spread the rows of a strided tile over banks.
    const int row_padding = strided && row_threads > 1 ? 16 : 0;
    value_pitch = row_threads * padded_chunk_bytes(items, element_size) + row_padding;
    word_pitch = row_threads * padded_chunk_bytes(items, sizeof(uint32_t)) + row_padding;

    const int64_t wanted = std::max<int64_t>(
        row_threads * (strided ? Tuning::kStridedRows : 1),
        is_short || strided ? Tuning::kMinThreadsShortOrStrided : Tuning::kMinThreads);
    for (log_rows = ceil_log2(wanted / row_threads);; --log_rows) {
      threads = row_threads << log_rows;
      shared_bytes = (value_pitch + word_pitch) << log_rows;
      fits = threads <= Tuning::kMaxThreads && shared_bytes <= target.shared_bytes;
      if (fits || log_rows == 0) break;
    }
  }

  int items, log_slots, log_rows;
  int64_t threads, value_pitch, word_pitch, shared_bytes;
  bool fits;
};

// The rows that are sorted at once.
inline RadixProblem radix_problem(const SortProblem& p) {
  const int key_size = size_of(p.dtype), position_size = p.length - 1 > INT32_MAX ? 8 : 4;
  const int64_t most_rows = p.length < SortTuning::kHugeRow ? p.rows()
                                                            : SortTuning::kHugeRowWorkspaceBytes /
                                                                  (key_size + position_size + 1);
  return {std::min(p.rows(), most_rows), p.length, key_size, position_size, 8 * key_size,
          SortTuning::kRadixDigitBits};
}

inline bool sorts_by_prefix(const RadixProblem& p) {
  return p.key_size == 8 && p.length >= SortTuning::kPrefixSample &&
         p.rows * p.length >= SortTuning::kMinPrefixElements;
}

struct PrefixRow {
  uint64_t varying_bits;
  int skipped_bits;
};

struct LongSortBuffers {
  LongSortBuffers(Workspace& workspace, const SortProblem& p) : radix(workspace, radix_problem(p)) {
    const int64_t prefixed = sorts_by_prefix(radix_problem(p)) ? radix_problem(p).rows : 0;
    prefix_rows = workspace.take<PrefixRow>(prefixed);
    retries = workspace.take<RowSummary>(prefixed);
    const int64_t elements = p.inner > 1 ? p.elements() : 0;
    values = workspace.take(elements * size_of(p.dtype));
    positions = workspace.take(elements * radix_problem(p).position_size);
  }

  RadixBuffers radix;
  PrefixRow* prefix_rows;
  RowSummary* retries;
  // Strided rows are sorted as a transposed copy, into these.
  void* values;
  void* positions;
};

inline Candidates plan_sort(const SortProblem& p, const Target& target) {
  const bool empty = p.elements() == 0;
  if (!target.cuda) return Plan{Variant::kThreaded, empty ? 0 : cpu::sort_workspace(p)};
  Candidates plans;
  if (empty || NetworkShape(p, target).fits) plans.add({Variant::kNetwork});
  plans.add({Variant::kRadix, empty ? 0 : bytes_for<LongSortBuffers>(p)});
  return plans;
}

// A block takes `outers` x `positions` x `columns` elements of the indexed array. When staged, it
// holds `window` positions of the table in shared memory.
struct MoveShape {
  MoveShape(const MoveProblem& p, const Target& target, Variant variant) {
    using Tuning = SortTuning;
    const int element_size = size_of(p.dtype);
    const int64_t longest = std::max<int64_t>({p.length, p.table_length, 1});
    columns = std::clamp<int64_t>(
        p.inner, 1,
        std::max<int64_t>(Tuning::kMoveTile >> ceil_log2(longest), Tuning::kMoveColumns));
    window = std::max<int64_t>(p.table_length, 1);
    positions = std::max<int64_t>(p.length, 1);
    if (variant == Variant::kStaged) {
      const auto narrow = [&](int64_t limit, int least_bytes) {
        while (columns * window * element_size > limit &&
               columns * element_size >= 2 * least_bytes) {
          columns /= 2;
        }
      };
      narrow(Tuning::kPreferredStagedBytes, 2 * Tuning::kMinStagedColumnBytes);
      narrow(target.shared_bytes, Tuning::kMinStagedColumnBytes);
      windows = ceil_div(window, target.shared_bytes / (columns * element_size));
      window = ceil_div(window, windows);
    } else {
      positions = std::min(positions, Tuning::kMoveTile / columns);
    }
    outers = columns == p.inner ? std::max<int64_t>(Tuning::kMoveTile / (longest * columns), 1) : 1;
    fits = windows <= Tuning::kMaxWindows && positions * columns <= Tuning::kMaxStagedTile;
  }

  int64_t outers, positions, columns, window, windows = 1;
  bool fits;
};

struct BucketShape {
  BucketShape(const MoveProblem& p, const Target& target) {
    using Tuning = SortTuning;
    // A place in a staged bucket has 16 bits.
    const int log_most = std::min(ceil_log2(target.shared_bytes / size_of(p.dtype) + 1) - 1, 16);
    log_size = std::clamp(ceil_log2(p.length) - Tuning::kLogBucketsWanted, Tuning::kLogMinBucket,
                          log_most);
    staged = p.length <= int64_t{Tuning::kMaxBuckets} << log_size;
    if (!staged)
      log_size = std::max(ceil_log2(p.length) - Tuning::kLogBucketsWanted, Tuning::kLogBucketInL2);
    per_row = ceil_div(p.length, int64_t{1} << log_size);
    fits = !p.zero_unwritten && p.inner == 1 && !needs_wide_positions(p.length);
  }

  int log_size;
  int64_t per_row;
  bool staged;  // or too large for shared memory, and scattered in L2
  bool fits;
};

struct BucketBuffers {
  BucketBuffers(Workspace& workspace, const MoveProblem& p, const Target& target)
      : filled(workspace.take<uint32_t>(p.outer * BucketShape(p, target).per_row)),
        values(workspace.take(p.elements() * size_of(p.dtype))),
        places(workspace.take(p.elements() * (BucketShape(p, target).staged ? 2 : 4))) {}

  uint32_t* filled;
  void* values;
  void* places;
};

inline Candidates plan_put(const MoveProblem& p, const Target& target) {
  if (!target.cuda) return only_plan(target);
  const MoveShape staged(p, target, Variant::kStaged);
  // A few long rows would leave most of the card idle while their blocks work through them.
  const bool few_long_rows = p.length > SortTuning::kLongStagedRow &&
                             2 * p.rows() * staged.windows < target.multiprocessors;
  Candidates plans;
  if (staged.fits && !few_long_rows) {
    plans.add({Variant::kStaged});
  } else if (BucketShape(p, target).fits && p.elements() >= SortTuning::kMinBucketedElements) {
    plans.add({Variant::kBucketed, bytes_for<BucketBuffers>(p, target)});
  }
  plans.add({Variant::kDirect});
  return plans;
}

}  // namespace baracuda
