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
  static constexpr int kRepairRounds = 8;
  static constexpr int long_items(int element_size) { return element_size == 8 ? 16 : 32; }

  static constexpr int kRadixDigitBits = 8;

  // The backward pass.
  static constexpr int kMoveTile = 2048;  // elements a block takes, unless a row is longer
  static constexpr int kMoveColumns = 32;
  static constexpr int kMinStagedColumnBytes = 16;
  static constexpr int kPreferredStagedBytes = 64 << 10;
  static constexpr int kMaxWindows = 3;  // each window of a row reads all of the row's indices
  static constexpr int64_t kMaxStagedTile = 1 << 19;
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

inline RadixProblem radix_problem(const SortProblem& p) {
  const int element_size = size_of(p.dtype);
  return {p.rows(),         p.length,
          element_size,     p.length - 1 > INT32_MAX ? 8 : 4,
          8 * element_size, SortTuning::kRadixDigitBits};
}

struct LongSortBuffers {
  LongSortBuffers(Workspace& workspace, const SortProblem& p) : radix(workspace, radix_problem(p)) {
    const int64_t elements = p.inner > 1 ? p.elements() : 0;
    values = workspace.take(elements * size_of(p.dtype));
    positions = workspace.take(elements * radix_problem(p).position_size);
  }

  RadixBuffers radix;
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
    columns = std::clamp<int64_t>(p.inner, 1, Tuning::kMoveColumns);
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

inline Candidates plan_put(const MoveProblem& p, const Target& target) {
  if (target.cuda && MoveShape(p, target, Variant::kStaged).fits) {
    return {{Variant::kStaged}, {Variant::kDirect}};
  }
  return only_plan(target);
}

}  // namespace baracuda
