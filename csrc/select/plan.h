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

// The words that a bracket from a sample is expected to keep, of `length`.
inline int64_t expected_candidates(const Picks& picks, int64_t length, int64_t sample,
                                   float deviations) {
  const bool is_known = picks.kind == Picks::Kind::kRanks;
  const float rank = is_known ? float(picks.first + picks.count) / length * sample : sample / 2;
  const float margin = 1.1f * sample_margin(std::min<float>(rank, sample), sample, deviations);
  const float below = is_known ? std::min(margin, float(picks.first) / length * sample) : margin;
  return picks.count + static_cast<int64_t>((below + margin) / sample * length);
}

// A block samples `sample` keys of a span, and has room for `capacity` words.
struct SampledShape {
  SampledShape(const Spans& spans, const Picks& picks, const Target& target) {
    using Tuning = SelectTuning;
    const int64_t most = Tuning::max_capacity(size_of(spans.dtype));
    const auto kept = [&](int64_t size) {
      return expected_candidates(picks, spans.length, size, Tuning::kBlockDeviations);
    };
    // A sampled key costs about as much as one that is kept.
    sample = Tuning::kMinSample;
    while (sample < most &&
           (kept(sample) - kept(2 * sample) > sample || 3 * kept(sample) > 2 * most))
      sample = std::min(2 * sample, most);
    capacity = std::min(round_up(std::max(sample, kept(sample) * 3 / 2 + 64), 64), most);
    if (spans.length <= std::min(most, 3 * (sample + kept(sample)) / 2)) capacity = spans.length;

    const bool fills_card = spans.rows() >= 1 * target.multiprocessors;
    const bool fits = 5 * kept(sample) <= 4 * most;
    const bool splits =
        spans.length > Tuning::kMaxUnsplit && (spans.offsets || !fills_card || !fits);
    if (splits || spans.offsets) sample = capacity = most;
    for (int64_t left = spans.length; splits && left > Tuning::kMaxUnsplit; ++levels) {
      // Ranks move towards the middle of each list, and those of a short segment start there.
      const bool is_prefix = picks.kind == Picks::Kind::kRanks && picks.first == 0;
      left = expected_candidates(is_prefix ? picks : Picks{Picks::Kind::kMedian}, left, sample,
                                 Tuning::kSplitDeviations);
    }

    // Enough threads to fill the card, and to keep it full when shared memory limits the blocks.
    const int64_t to_fill = int64_t{target.multiprocessors} * 1024 / spans.rows();
    const int64_t wanted =
        std::max({capacity / 32, spans.length / 256, std::min(to_fill, spans.length / 16)});
    const int64_t limit = to_fill > 256 && !spans.offsets ? 512 : 256;
    threads = std::clamp<int64_t>(int64_t{1} << ceil_log2(wanted), 32, limit);
    slot_length = spans.offsets ? Tuning::kMaxSortedSegment : spans.length;
    line_slots = ceil_div(spans.length, slot_length);
  }

  int64_t sample, capacity, threads;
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
    transposed = workspace.take(p.inner > 1 ? p.elements() * size : 0);
    size_t bytes = variant == Variant::kSampled ? sampled_bytes(spans, p.picks, target) : 0;
    if (variant == Variant::kCompacted) {
      last = take_rows(1, true);
      last.picks.first = p.picks.count - 1;
      bytes = std::max(sampled_bytes(spans, last.picks, target), bytes_for<CompactBuffers>(spans));
      if (p.sorted) prefix = take_rows(p.picks.count, has_wide_positions(p));
    }
    if (variant == Variant::kSorted || (variant == Variant::kCompacted && p.sorted)) {
      to_sort = {p.rows(), variant == Variant::kSorted ? p.length : p.picks.count, 1, p.dtype};
      sorted = take_rows(to_sort.length, has_wide_positions(to_sort));
      bytes = std::max(bytes, sort_bytes(fastest_sort(to_sort, target), to_sort, target));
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
  if (p.length <= Tuning::kMaxThreadRow && picks.count <= Tuning::kMaxThreadSlots)
    return Variant::kDirect;
  if (is_whole_sort(p) || p.length > Spans::kMaxGpuLength) return Variant::kSorted;
  const int64_t end = picks.first + picks.count;
  if (are_ranks && p.inner == 1 && end <= Tuning::kMaxWarpRanks && 4 * end <= p.length &&
      p.length <= 32 * Tuning::max_lane_items(size)) {
    return Variant::kWarp;
  }
  const bool wants_many =
      are_ranks ? picks.count * Tuning::kSortedShare > p.length : picks.count > 2;
  if ((wants_many || p.length <= Tuning::kMaxSortedRow) && picks.count <= 4 * p.length &&
      NetworkShape(p, target).fits)
    return Variant::kNetwork;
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
