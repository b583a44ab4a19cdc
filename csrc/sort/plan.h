// Sorts -> kernel variant, launch shape and workspace.
#pragma once

#include "primitives/network_plan.h"
#include "primitives/radix_plan.h"
#include "sort/kernels.h"
#include "sort/tuning.h"

namespace baracuda {

// A block sorts 2^log_rows rows, each padded to `slots` slots, whose numbers take log_slots bits.
struct NetworkShape {
  NetworkShape(const SortProblem& p, const Target& target) {
    using Tuning = SortTuning;
    const int element_size = size_of(p.dtype);
    const bool is_short = p.length <= Tuning::kShortRow, strided = p.inner > 1;
    items = is_short ? Tuning::kShortItems : Tuning::long_items(element_size);
    log_slots = ceil_log2(std::max<int64_t>(p.length, items));
    const int64_t row_threads = (int64_t{1} << log_slots) / items;
    if (!is_short)
      items = round_up(ceil_div(p.length, row_threads), Tuning::item_step(element_size));
    slots = items * row_threads;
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
  int64_t slots, threads, value_pitch, word_pitch, shared_bytes;
  bool fits;
};

// A block sorts a run in buckets. Its shared memory holds a header, counters, and the keys' slots.
struct BucketShape {
  using Tuning = BucketTuning;

  BucketShape(int64_t length, DType dtype, const Target& target)
      : run_length(length), key_size(size_of(dtype)) {
    const int64_t warps = ceil_div(length, 32 * Tuning::items(key_size));
    if (key_size == 1 || length == 0 || 32 * warps > Tuning::kMaxThreads) return;
    // The most buckets whose counters keep no block off a multiprocessor.
    const auto words_for = [&](int keys_per_bucket) { return length / keys_per_bucket / 2 + 2; };
    bucket_words = words_for(Tuning::kMaxKeysPerBucket);
    const int64_t blocks = lay_out(warps, target);
    if (blocks == 0) return;
    const int64_t room = (target.shared_bytes + Tuning::kReservedBytes) / blocks / 128 * 128;
    const int64_t spare_words = (room - Tuning::kReservedBytes - shared_bytes) / 16 * 4;
    bucket_words = std::min(words_for(Tuning::kMinKeysPerBucket),
                            bucket_words + std::max<int64_t>(spare_words, 0));
    lay_out(warps, target);
    fits = true;
  }

  // Gives threads fewer keys each, if a launch of `blocks` would leave room for more threads.
  void take_idle_warps(int64_t blocks, const Target& target) {
    const int64_t least = threads / 32;
    blocks = std::min(lay_out(least, target), ceil_div(blocks, target.multiprocessors));
    const int64_t warps = std::max(Tuning::kMaxThreads / 32 / blocks, least);
    if (lay_out(warps, target) < blocks) lay_out(least, target);
  }

  uint32_t run_length, key_size;
  uint32_t threads, stretch, bucket_words, digit_pitch, slot_offset, shared_bytes;
  bool fits = false;

 private:
  // Returns the blocks that a multiprocessor has room for.
  int64_t lay_out(int64_t warps, const Target& target) {
    constexpr int kStep = 32 * Tuning::kBatch;
    stretch = round_up(ceil_div(run_length, warps), kStep);
    threads = 32 * ceil_div(run_length, stretch);
    digit_pitch = 2 * (ceil_div(threads, 64) | 1);  // an odd number of words spreads over banks
    const int64_t words =
        std::max(Tuning::kBins + 1 + bucket_words, Tuning::kDigits * digit_pitch / 2);
    slot_offset = Tuning::kHeaderBytes + round_up(words, 4) * sizeof(uint32_t);
    shared_bytes = slot_offset + round_up(run_length, kStep) * (key_size + sizeof(uint16_t));
    return std::min<int64_t>(
        Tuning::kMaxThreads / threads,
        (target.shared_bytes + Tuning::kReservedBytes) / (shared_bytes + Tuning::kReservedBytes));
  }
};

inline bool has_wide_positions(const SortProblem& p) { return p.length - 1 > INT32_MAX; }

inline RadixProblem radix_problem(const SortProblem& p, const Target& target) {
  const int key_size = size_of(p.dtype), position_size = has_wide_positions(p) ? 8 : 4;
  return {p.rows(), p.length, key_size, position_size, 8 * key_size, SortTuning::kRadixDigitBits,
          target};
}

inline bool sorts_by_prefix(const RadixProblem& p) {
  return p.key_size == 8 && p.length >= SortTuning::kPrefixSample &&
         p.rows * p.length >= SortTuning::kMinPrefixElements;
}

struct PrefixRow {
  uint64_t varying_bits;
  int skipped_bits;
};

struct RadixSortBuffers {
  RadixSortBuffers(Workspace& workspace, const RadixProblem& p)
      : radix(workspace, p),
        prefix_rows(workspace.take<PrefixRow>(sorts_by_prefix(p) ? p.rows : 0)),
        retries(workspace.take<RowSummary>(sorts_by_prefix(p) ? p.rows : 0)) {}

  RadixBuffers radix;
  PrefixRow* prefix_rows;
  RowSummary* retries;
};

// A merging block also holds the positions that its keys bring.
struct TileShape {
  TileShape(int log_slots, DType dtype, const Target& target) {
    const NetworkShape network({1, int64_t{1} << log_slots, 1, dtype}, target);
    threads = network.threads;
    shared_bytes = network.shared_bytes + (sizeof(uint32_t) << log_slots);
  }

  int64_t threads, shared_bytes;
};

// Each of a row's `groups` merges `runs` runs, in `tiles` tiles of up to 2^log_slots keys.
struct MergePass {
  int log_slots;
  uint32_t groups, tiles, runs, run_length, group_samples, tile_samples;

  uint32_t row_samples() const { return groups * group_samples; }
  SortProblem sample_problem(const SortProblem& p) const {
    return {p.rows() * groups, group_samples, 1, p.dtype};
  }
};

// The fewest passes, over first runs of about equal length.
struct MergeShape {
  MergeShape(const SortProblem& p, const Target& target) {
    using Tuning = SortTuning;
    int log_max_run = ceil_log2(p.length) - 1, log_max_tile = Tuning::kLogMaxTile;
    while (!BucketShape(int64_t{1} << log_max_run, p.dtype, target).fits) --log_max_run;
    while (TileShape(log_max_tile, p.dtype, target).shared_bytes > target.shared_bytes)
      --log_max_tile;
    const int log_length = ceil_log2(p.length);
    const int log_max_runs = log_max_tile - Tuning::kLogSlotsPerRun;
    int merges = ceil_div(log_length - log_max_run, log_max_runs);
    const int log_wanted_run = std::clamp(ceil_log2(ceil_div(p.elements(), target.multiprocessors)),
                                          Tuning::kLogMinRun, Tuning::kLogWantedRun);
    const int log_run =
        std::min(std::max(log_wanted_run, log_length - merges * log_max_runs), log_max_run);
    int64_t runs_left = ceil_div(p.length, 1 << log_run);
    int64_t run_length = first_run = round_up(ceil_div(p.length, runs_left), Tuning::kRunStep);
    runs_left = ceil_div(p.length, run_length);
    for (; runs_left > 1; --merges) {
      MergePass& pass = passes[count++];
      pass.groups = ceil_div(runs_left, 1 << ceil_div(ceil_log2(runs_left), merges));
      pass.runs = ceil_div(runs_left, pass.groups);
      pass.run_length = run_length;
      pass.log_slots =
          std::max(ceil_log2(pass.runs) + Tuning::kLogSlotsPerRun, Tuning::kLogMinTile);
      runs_left = pass.groups;
      run_length = std::min(run_length * pass.runs, p.length);
      pass.group_samples = run_length / Tuning::kSampleStride;
      pass.tile_samples = (1 << pass.log_slots) / Tuning::kSampleStride - (pass.runs - 1);
      pass.tiles = ceil_div(run_length, pass.tile_samples * Tuning::kSampleStride);
    }
  }

  int64_t first_run;
  MergePass passes[SortTuning::kMaxMergePasses];
  int count = 0;
};

inline bool can_merge(const SortProblem& p) {
  return size_of(p.dtype) >= 4 && p.length > 1 << SortTuning::kLogMinTile && !has_wide_positions(p);
}

// Whether the network reads and writes the rows where they are.
inline bool network_takes_strides(const SortProblem& p, const NetworkShape& shape) {
  using Tuning = SortTuning;
  return p.inner < Tuning::kMinStridedRows || p.length <= Tuning::kMaxRowWithoutWorkspace ||
         p.elements() < Tuning::kMinElementsToTranspose ||
         1 << shape.log_rows >= Tuning::kMinStridedRows;
}

inline bool prefers_network(const SortProblem& p, const NetworkShape& shape) {
  using Tuning = SortTuning;
  if (p.inner > 1) return network_takes_strides(p, shape);
  if (p.length > Tuning::kMaxNetworkRow) return false;
  return p.length <= Tuning::kMaxNetworkRow / 2 || p.elements() < Tuning::kManyElements ||
         p.length >= Tuning::kLeastNetworkFill * shape.slots;
}

inline Variant fastest_sort(const SortProblem& p, const Target& target) {
  using Tuning = SortTuning;
  const NetworkShape network(p, target);
  if (network.fits && prefers_network(p, network)) return Variant::kNetwork;
  // The two radix passes of 16-bit keys spread a few long rows over the card.
  const bool spreads = size_of(p.dtype) == 2 && !network.fits &&
                       p.rows() * Tuning::kMaxIdleMultiprocessors < target.multiprocessors;
  if (!spreads && BucketShape(p.length, p.dtype, target).fits) return Variant::kBucketed;
  if (network.fits) return Variant::kNetwork;
  const bool many = p.elements() >= Tuning::kManyElements;
  // Integers mostly use few of their digits, and the radix sort skips the rest.
  if (!can_merge(p) || !is_float(p.dtype)) return Variant::kRadix;
  const bool merges = size_of(p.dtype) == 8 || p.length <= Tuning::kAlwaysMergedRow ||
                      (many && p.length < Tuning::kHugeRow && MergeShape(p, target).count == 1);
  return merges ? Variant::kMerge : Variant::kRadix;
}

// Whether a block reads and writes the rows where they are, and so needs no workspace.
inline bool sorts_in_one_launch(Variant variant, const SortProblem& p, const Target& target) {
  if (variant == Variant::kNetwork) return network_takes_strides(p, NetworkShape(p, target));
  return variant == Variant::kBucketed && p.inner == 1;
}

inline size_t sort_bytes(Variant variant, const SortProblem& p, const Target& target);

struct MergeBuffers {
  MergeBuffers(Workspace& workspace, const SortProblem& p, const Target& target) {
    const MergeShape shape(p, target);
    int64_t row_samples = 0, row_cuts = 0;
    size_t scratch_bytes = 0;
    for (int index = 0; index < shape.count; ++index) {
      const MergePass& pass = shape.passes[index];
      row_samples = std::max<int64_t>(row_samples, pass.row_samples());
      row_cuts = std::max(row_cuts, int64_t{pass.groups} * (pass.tiles + 1) * pass.runs);
      const SortProblem sampled = pass.sample_problem(p);
      scratch_bytes =
          std::max(scratch_bytes, sort_bytes(fastest_sort(sampled, target), sampled, target));
    }
    values = workspace.take(p.elements() * size_of(p.dtype));
    positions = workspace.take(p.elements() * sizeof(uint32_t));
    cuts = workspace.take<uint32_t>(p.rows() * row_cuts);
    samples = workspace.take(p.rows() * row_samples * size_of(p.dtype));
    sorted_samples = workspace.take(p.rows() * row_samples * size_of(p.dtype));
    sample_order = workspace.take<int32_t>(p.rows() * row_samples);
    sample_scratch = workspace.take(scratch_bytes);
  }

  void* values;
  void* positions;
  uint32_t* cuts;
  void* samples;
  void* sorted_samples;
  int32_t* sample_order;
  void* sample_scratch;
};

inline size_t turn_bytes(Variant variant, const SortProblem& p, const Target& target) {
  if (variant == Variant::kNetwork || variant == Variant::kBucketed) return 0;
  return variant == Variant::kMerge ? bytes_for<MergeBuffers>(p, target)
                                    : bytes_for<RadixSortBuffers>(radix_problem(p, target));
}

// The rows that the workspace has room for.
inline int64_t rows_per_turn(Variant variant, const SortProblem& p, const Target& target) {
  if (p.length < SortTuning::kHugeRow) return p.rows();
  const int64_t rows = SortTuning::kHugeRowWorkspaceBytes * p.length /
                       turn_bytes(variant, {1, p.length, 1, p.dtype}, target);
  return std::clamp<int64_t>(rows, 1, p.rows());
}

struct LongSortBuffers {
  LongSortBuffers(Workspace& workspace, Variant variant, const SortProblem& p,
                  const Target& target) {
    turn = workspace.take(
        turn_bytes(variant, {rows_per_turn(variant, p, target), p.length, 1, p.dtype}, target));
    const int64_t elements = p.inner > 1 ? p.elements() : 0;
    values = workspace.take(elements * size_of(p.dtype));
    positions = {workspace.take(elements * (has_wide_positions(p) ? 8 : 4)), has_wide_positions(p)};
  }

  void* turn;
  // Strided rows are sorted as a transposed copy, into these.
  void* values;
  MutableIndices positions;
};

inline size_t sort_bytes(Variant variant, const SortProblem& p, const Target& target) {
  if (p.elements() == 0 || sorts_in_one_launch(variant, p, target)) return 0;
  return bytes_for<LongSortBuffers>(variant, p, target);
}

inline Candidates plan_sort(const SortProblem& p, const Target& target) {
  const bool empty = p.elements() == 0;
  if (!target.cuda) return Plan{cpu::sort_variant(p), empty ? 0 : cpu::sort_workspace(p)};
  const Variant fastest = empty ? Variant::kNetwork : fastest_sort(p, target);
  Candidates plans(Plan{fastest, sort_bytes(fastest, p, target)});
  const auto offer = [&](Variant variant, bool can_solve) {
    if (can_solve && variant != fastest) plans.add({variant, sort_bytes(variant, p, target)});
  };
  offer(Variant::kNetwork, NetworkShape(p, target).fits);
  offer(Variant::kBucketed, BucketShape(p.length, p.dtype, target).fits);
  offer(Variant::kMerge, can_merge(p));
  offer(Variant::kRadix, true);
  return plans;
}

}  // namespace baracuda
