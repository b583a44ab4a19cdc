// Selections -> kernel variant, launch shape and workspace.
#pragma once

#include "select/kernels.h"
#include "select/tuning.h"
#include "sort/plan.h"

namespace baracuda {

inline Spans spans_of(const SortProblem& p, const void* data = nullptr) { return {p, data}; }

// How far past `rank` a bracket must reach in a sample of `size` keys.
BARACUDA_INLINE float sample_margin(float rank, float size, float deviations) {
  return deviations * (sqrtf(fmaxf(rank * (1 - rank / size), 0)) + 1.2f);
}

// The words that a bracket from a sample keeps, of `length`: `spread` standard deviations more than
// are expected.
inline int64_t kept_words(const Picks& picks, int64_t length, int64_t sample, float deviations,
                          float spread = 0) {
  const bool is_known = picks.kind == Picks::Kind::kRanks;
  const float scale = float(sample) / length;
  const float rank = is_known ? (picks.first + picks.count) * scale : sample / 2;
  // A bracket ends at the edge of a bin, a little further out than asked.
  const float margin = 1.1f * sample_margin(std::min<float>(rank, sample), sample, deviations);
  const float inside =
      (is_known ? std::min(margin, picks.first * scale) : margin) + picks.count * scale + margin;
  return (inside + spread * (sqrtf(inside) + 1)) / scale;
}

// A block samples `sample` keys of a span, and has room for `capacity` words.
struct SampledShape {
  SampledShape(const Spans& spans, const Picks& picks, const Target& target) {
    using Tuning = SelectTuning;
    const int64_t most = Tuning::max_capacity(size_of(spans.dtype));
    const int64_t largest = Tuning::max_sample(size_of(spans.dtype));
    const bool is_long = spans.length > Tuning::kMaxUnsplit;
    deviations = is_long ? Tuning::kLongRowDeviations : Tuning::kBlockDeviations;
    const auto kept = [&](int64_t size, float spread = 0) {
      return kept_words(picks, spans.length, size, deviations, spread);
    };
    sample = Tuning::kMinSample;
    while (sample < largest && (Tuning::kKeptCost * (kept(sample) - kept(2 * sample)) > sample ||
                                kept(sample, Tuning::kRoomDeviations) > most))
      sample = std::min(2 * sample, largest);
    const int64_t room = kept(sample, Tuning::kRoomDeviations);
    const bool loads_whole =
        spans.length <= std::min(most, sample + Tuning::kKeptCost * kept(sample));
    capacity = std::min(round_up(loads_whole ? spans.length : std::max(sample, room), 64), most);

    const bool fills_card = spans.rows() >= target.multiprocessors;
    const bool splits = is_long && (spans.offsets || !fills_card || room > most);
    if (splits || spans.offsets) sample = largest, capacity = most;
    for (int64_t left = spans.length; splits && left > Tuning::kMaxUnsplit; ++levels) {
      // Ranks move towards the middle of each list, and those of a short segment start there.
      const bool is_prefix = picks.kind == Picks::Kind::kRanks && picks.first == 0;
      left = kept_words(is_prefix ? picks : Picks{Picks::Kind::kMedian}, left, sample,
                        Tuning::kSplitDeviations);
    }

    // Few threads share the steps around the pass best. There are more only to fill the card, or to
    // keep it full when shared memory limits the blocks.
    const int64_t to_fill =
        int64_t{target.multiprocessors} * Tuning::kResidentThreads / spans.rows();
    const int64_t wanted =
        std::max({capacity / Tuning::kWordsPerThread, spans.length / Tuning::kMaxThreadKeys,
                  std::min(to_fill, spans.length / Tuning::kMinThreadKeys)});
    const bool has_few_blocks = to_fill > Tuning::kUsualBlockThreads && !spans.offsets;
    threads =
        std::clamp<int64_t>(int64_t{1} << ceil_log2(wanted), 32,
                            has_few_blocks ? Tuning::kMaxBlockThreads : Tuning::kUsualBlockThreads);
    slot_length = spans.offsets ? Tuning::kMaxSortedSegment : spans.length;
    line_slots = ceil_div(spans.length, slot_length);
  }

  int64_t sample, capacity, threads;
  float deviations;
  int levels = 0;
  // A span belongs to the first multiple of `slot_length` in it, which spares a list of spans.
  int64_t slot_length, line_slots;
};

// What the blocks that filter a span share. Its words have at most 128 bits.
struct alignas(16) SplitSpan {
  unsigned __int128 low, high;
  uint32_t is_done, below, count, nans, first_nan;
};

struct SampledBuffers {
  SampledBuffers(Workspace& workspace, const Spans& spans, const SampledShape& shape) {
    for (int level = 0; level < shape.levels; ++level) {
      const int64_t room = spans.rows() * spans.length >> (level + 1) * SelectTuning::kLogShrink;
      levels[level] = {workspace.take<SplitSpan>(spans.rows() * shape.line_slots),
                       workspace.take(room * size_of(spans.dtype)), workspace.take<uint32_t>(room)};
    }
  }

  struct Level {
    SplitSpan* states;
    void* keys;
    uint32_t* positions;
  } levels[SelectTuning::kMaxLevels] = {};
};

inline size_t sampled_bytes(const Spans& spans, const Picks& picks, const Target& target) {
  return bytes_for<SampledBuffers>(spans, SampledShape(spans, picks, target));
}

// One bit for each key, and the bits that are set in each tile.
struct CompactBuffers {
  CompactBuffers(Workspace& workspace, const Spans& spans)
      : tile(round_up(ceil_div(spans.length, SelectTuning::kMaxCompactTiles),
                      SelectTuning::kMinCompactTile)),
        tiles(ceil_div(spans.length, tile)),
        marks(workspace.take<uint32_t>(spans.rows() * tiles * tile / 32)),
        counts(workspace.take<uint32_t>(spans.rows() * tiles)) {}

  int64_t tile, tiles;
  uint32_t *marks, *counts;
};

// Whether a long sort writes the wanted ranks itself. The radix sort of 64-bit keys repairs its
// result in place, and so needs all of it.
inline bool sorts_into_prefix(Variant variant, const SelectProblem& p, const Target& target) {
  if (variant != Variant::kSorted || p.picks.kind != Picks::Kind::kRanks || p.picks.first > 0)
    return false;
  const Variant sort = fastest_sort(p, target);
  return sort == Variant::kRadix ? size_of(p.dtype) < 8 : sort != Variant::kNetwork;
}

struct SelectBuffers {
  SelectBuffers(Workspace& workspace, Variant variant, const SelectProblem& p,
                const Target& target) {
    const int size = size_of(p.dtype);
    const Spans spans = spans_of({p.rows(), p.length, 1, p.dtype});
    const auto take_rows = [&](int64_t count, bool wide) {
      return Picked{Picks::ranks(0, count),
                    1,
                    workspace.take(p.rows() * count * size),
                    {workspace.take(p.rows() * count * (wide ? 8 : 4)), wide}};
    };
    const bool is_one_sort = sorts_into_prefix(variant, p, target);
    transposed = workspace.take(p.inner > 1 && !is_one_sort ? p.elements() * size : 0);
    size_t bytes = variant == Variant::kSampled ? sampled_bytes(spans, p.picks, target) : 0;
    if (variant == Variant::kCompacted) {
      last = take_rows(1, true);
      last.picks.first = p.picks.count - 1;
      bytes = std::max(sampled_bytes(spans, last.picks, target), bytes_for<CompactBuffers>(spans));
      if (p.sorted) prefix = take_rows(p.picks.count, has_wide_positions(p));
    }
    if (variant == Variant::kSorted || (variant == Variant::kCompacted && p.sorted)) {
      to_sort = {p.rows(), variant == Variant::kSorted ? p.length : p.picks.count, 1, p.dtype};
      if (is_one_sort) to_sort = p;
      const Variant sort = fastest_sort(to_sort, target);
      const bool needs_no_rows = is_one_sort && sorts_in_one_launch(sort, p, target);
      sorted = take_rows(needs_no_rows ? 0 : to_sort.length, has_wide_positions(to_sort));
      bytes = std::max(bytes, sort_bytes(sort, to_sort, target));
    }
    scratch = workspace.take(bytes);
  }

  void* transposed;  // strided rows, made contiguous
  Picked last, prefix, sorted;
  SortProblem to_sort{};
  void* scratch;  // for each step in turn
};

inline bool is_whole_sort(const SelectProblem& p) {
  return p.picks.kind == Picks::Kind::kRanks && p.picks.count == p.length;
}

inline Variant fastest_select(const SelectProblem& p, const Target& target) {
  using Tuning = SelectTuning;
  const Picks& picks = p.picks;
  const int size = size_of(p.dtype);
  const bool are_ranks = picks.kind == Picks::Kind::kRanks;
  if (is_whole_sort(p) || p.length > Spans::kMaxGpuLength) return Variant::kSorted;
  if (p.length <= Tuning::kMaxThreadRow &&
      picks.count <= std::max<int64_t>(Tuning::kMaxThreadSlots, p.length / 4))
    return Variant::kDirect;
  // The network's cost follows its slots, padding included.
  const int64_t end = picks.first + picks.count, slots = int64_t{1} << ceil_log2(p.length);
  if (are_ranks && p.inner == 1 && end <= Tuning::kMaxWarpRanks &&
      Tuning::kWarpShare * end <= slots &&
      p.length <= Tuning::kWarpBlockThreads * Tuning::max_lane_items(size)) {
    return Variant::kWarp;
  }
  const bool is_short =
      p.length <= (p.inner > 1 ? Tuning::kMaxSortedStridedRow : Tuning::kMaxSortedRow);
  const bool wants_many = picks.count > 2 && (!are_ranks || slots <= Tuning::kMaxSortedForRanges ||
                                              picks.count * Tuning::sorted_share(slots) >= slots);
  // A block would write a long list of quantiles by itself.
  if ((is_short || wants_many) && picks.count <= 4 * p.length && NetworkShape(p, target).fits)
    return Variant::kNetwork;
  if (picks.count <= 2 && p.length <= Tuning::max_digit_row(size)) return Variant::kRadix;
  if (!are_ranks)
    return picks.count <= 2 * Tuning::kMaxSampledQuantiles ? Variant::kSampled : Variant::kSorted;
  if (picks.count <= Tuning::max_block_ranks(size)) return Variant::kSampled;
  return 2 * picks.count <= p.length || !p.sorted ? Variant::kCompacted : Variant::kSorted;
}

inline Candidates plan_select(const SelectProblem& p, const Target& target) {
  if (!target.cuda && is_whole_sort(p)) return plan_sort(p, target);
  if (!target.cuda) return Plan{Variant::kDirect, cpu::select_workspace(spans_of(p), p.picks)};
  const Variant variant = fastest_select(p, target);
  if (variant == Variant::kDirect || variant == Variant::kNetwork) return Plan{variant};
  if (is_whole_sort(p)) return Plan{variant, sort_bytes(fastest_sort(p, target), p, target)};
  return Plan{variant, bytes_for<SelectBuffers>(variant, p, target)};
}

}  // namespace baracuda
