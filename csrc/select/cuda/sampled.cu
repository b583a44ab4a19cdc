// A few neighbouring ranks of long rows and segments, in about one read of the keys.
//
// A sample gives a bracket that very likely holds the ranks. One pass keeps the words in it, and a
// block finishes on those in shared memory. A bracket that misses costs time and nothing else: the
// block then finds a sure one by a radix select over the whole span.
//
// A span that is too much for a block is split: all blocks filter it into a shorter list, level by
// level. Lists come out in any order, which is harmless, since no two words tie.
#include "select/cuda/block_select.cuh"

namespace baracuda::gpu {
namespace {

using Tuning = SelectTuning;

template <class Bits>
struct Params {
  Spans spans;
  Picked out;
  WordOrder<Bits> order, list_order;
  SampledShape shape;
  int first_slot, level;
  SampledBuffers::Level from, to;  // none before the first level, and none after the last
};

// A block's span, and what has become of it at this level.
template <class Bits>
struct Task {
  using Word = typename WordOrder<Bits>::Word;

  const Params<Bits>& p;
  int64_t line, place;
  Span span;

  // Each line has a block for every `step` places.
  __device__ __forceinline__ Task(const Params<Bits>& p, uint32_t line_blocks, int64_t step)
      : p(p),
        line(blockIdx.x / line_blocks),
        place(blockIdx.x % line_blocks * step),
        span(p.spans.span_at(place)) {}

  __device__ int64_t slot() const {
    constexpr uint32_t kLength = Tuning::kMaxSortedSegment;
    return line * p.shape.line_slots + (static_cast<uint32_t>(span.start) + kLength - 1) / kLength;
  }
  __device__ int64_t list_start(int level) const {
    return (line * p.spans.length + span.start) >> (level + 1) * Tuning::kLogShrink;
  }
  __device__ uint32_t list_room(int level) const {
    return span.length >> (level + 1) * Tuning::kLogShrink;
  }

  __device__ __forceinline__ Source<Bits> keys() const {
    return {p.spans,
            static_cast<const Bits*>(p.spans.data) + p.spans.origin(line),
            static_cast<uint32_t>(span.length),
            p.order,
            p.out.picks.depend_on_nans() && p.order.exact.floating,
            p.spans.offsets != nullptr,
            static_cast<uint32_t>(span.start)};
  }
  __device__ __forceinline__ Source<Bits> list(uint32_t count) const {
    const int64_t start = list_start(p.level - 1);
    count = min(count, list_room(p.level - 1));
    return {p.spans, static_cast<const Bits*>(p.from.keys) + start,
            count,   p.list_order,
            false,   false,
            0,       p.from.positions + start};
  }

  __device__ int slots() const {
    const Picks& picks = p.out.picks;
    return picks.kind == Picks::Kind::kQuantiles ? 2 : min(picks.count, span.length);
  }

  // The ranks that this launch wants, of `length` keys.
  __device__ __forceinline__ Ranks ranks(uint32_t length, uint32_t nans) const {
    const Picks& picks = p.out.picks;
    const int64_t first = max(picks.at(p.first_slot, length, length - nans).rank, int64_t{0});
    return {static_cast<uint32_t>(first),
            static_cast<uint32_t>(min(first + slots(), int64_t{length}) - 1)};
  }

  __device__ bool is_nan(uint32_t nans) const {
    return nans == span.length || (nans > 0 && !p.out.picks.skips_nan);
  }

  template <class PositionOf>
  __device__ __forceinline__ void write(uint32_t nans, const PositionOf& position_of) const {
    const Source<Bits> source = keys();
    const int64_t origin = p.out.origin(p.spans.result_row(line, span.segment));
#pragma unroll 1
    for (int slot = p.first_slot + threadIdx.x; slot < p.first_slot + slots(); slot += blockDim.x) {
      const Pick pick = p.out.picks.at(slot, span.length, span.length - nans);
      const bool is_none = pick.rank == Pick::kNone;
      const uint32_t position = is_none ? 0 : position_of(pick.rank);
      p.out.put(origin, slot, is_none ? Bits{0} : source.at(position),
                is_none ? -1 : source.row(position), pick.weight);
    }
  }
};

// A block finishes its span, or else leaves a bracket for the next level's filter.
template <class Bits>
__global__ __launch_bounds__(
    Tuning::kMaxBlockThreads,
    Tuning::kResidentThreads /
        Tuning::kMaxBlockThreads) void select_in_blocks(const __grid_constant__ Params<Bits> p) {
  await_earlier_kernels();
  using Word = typename WordOrder<Bits>::Word;
  extern __shared__ uint4 shared[];
  const Task<Bits> task(p, p.shape.line_slots, p.shape.slot_length);
  const Span& span = task.span;
  if (p.spans.offsets &&
      (span.length <= p.shape.slot_length || task.place - span.start >= p.shape.slot_length)) {
    return;
  }

  // `known` is what earlier levels found: the words below the list, and the NaNs of the whole span.
  Tally known;
  uint32_t listed = 0;
  bool splits = p.to.states, knows_nans = !task.keys().counts_nans;
  if (p.level > 0) {
    const SplitSpan& before = p.from.states[task.slot()];
    if (before.is_done) {
      if (splits && threadIdx.x == 0) p.to.states[task.slot()].is_done = true;
      return;
    }
    known = {0, before.nans, before.first_nan};
    knows_nans = true;
    const Ranks ranks = task.ranks(span.length, known.nans);
    if (before.count <= task.list_room(p.level - 1) && ranks.first >= before.below &&
        ranks.last - before.below < before.count) {
      listed = before.count;
      known.below = before.below;
    } else {
      splits = false;
    }
  }
  const Source<Bits> source = listed ? task.list(listed) : task.keys();
  splits = splits && source.length > Tuning::kMaxUnsplit && !task.is_nan(known.nans);
  if (p.to.states && !splits && threadIdx.x == 0) p.to.states[task.slot()].is_done = true;
  const auto ranks_in_source = [&] {
    const Ranks ranks = task.ranks(span.length, known.nans);
    return Ranks{ranks.first - known.below, ranks.last - known.below};
  };

  BlockSelect<Bits> block(shared, p.shape.capacity, p.order.last_word());
  if (!task.is_nan(known.nans)) {
    const bool fits = source.length <= p.shape.capacity;
    const uint32_t size =
        fits ? source.length : min(uint32_t(p.shape.sample), source.length / 64 * 16);
    // A miss is dear when one block has to make up for it, so neighbours are not trusted there.
    block.load(source, size, splits ? 1 : Tuning::kSampleClump);
    Bracket<Word> bracket{};
    if (!fits) {
      const float scale = knows_nans ? float(size) / source.length : 1;
      const Ranks ranks = knows_nans ? ranks_in_source() : task.ranks(size, block.tally.nans);
      bracket = block.guess(ranks.first * scale, ranks.last * scale,
                            splits ? Tuning::kSplitDeviations : p.shape.deviations);
    }
    if (splits) {
      if (threadIdx.x > 0) return;
      p.to.states[task.slot()] = {bracket.low, bracket.high, false,          known.below,
                                  0,           known.nans,   known.first_nan};
      return;
    }
#pragma unroll 1
    while (true) {
      if (!fits) block.filter(source, 0, source.length, bracket, [](Word) {});
      if (!knows_nans) known = {0, block.tally.nans, block.tally.first_nan};
      if (task.is_nan(known.nans) || block.holds(ranks_in_source())) break;
      bracket = block.enclose(source, source.length, ranks_in_source(),
                              (p.shape.capacity - task.slots()) / 2);
    }
  }

  const bool is_nan = task.is_nan(known.nans);
  if (!is_nan) block.sort_around(ranks_in_source());
  task.write(known.nans, [&](uint32_t rank) {
    return is_nan ? known.first_nan
                  : p.order.position(block[rank - known.below - block.tally.below]);
  });
}

// A block adds the words of one tile that lie in its span's bracket to the span's list.
template <class Bits>
__global__ __launch_bounds__(kBlockThreads,
                             4) void filter_tiles(const __grid_constant__ Params<Bits> p,
                                                  uint32_t line_blocks) {
  await_earlier_kernels();
  using Word = typename WordOrder<Bits>::Word;
  extern __shared__ uint4 shared[];
  __shared__ uint32_t reserved;
  const int log_step = ceil_log2(Tuning::kFilterTile) + p.level * Tuning::kLogShrink;
  const int64_t step = int64_t{1} << log_step;
  const Task<Bits> task(p, line_blocks, step);
  if (task.span.length <= Tuning::kMaxUnsplit) return;
  SplitSpan& state = p.to.states[task.slot()];
  if (state.is_done) return;
  const Source<Bits> source = p.level ? task.list(p.from.states[task.slot()].count) : task.keys();
  // Tiles count from the span's start, so its last block may have up to two.
  const uint32_t begin = ((task.place - task.span.start) >> log_step) * Tuning::kFilterTile;
  if (begin >= source.length) return;
  const bool is_last = task.place + step >= task.span.start + task.span.length;
  const uint32_t end = is_last ? source.length : min(begin + Tuning::kFilterTile, source.length);

  const int64_t start = task.list_start(p.level);
  const auto put = [&](uint32_t place, Word word) {
    if (place >= task.list_room(p.level)) return;
    static_cast<Bits*>(p.to.keys)[start + place] = p.order.key_bits(word);
    p.to.positions[start + place] = p.order.position(word);
  };
  BlockSelect<Bits> block(shared, Tuning::kFilterCapacity, p.order.last_word());
  block.filter(source, begin, end, {static_cast<Word>(state.low), static_cast<Word>(state.high)},
               [&](Word word) { put(atomicAdd(&state.count, 1u), word); });
  const uint32_t count = min(block.count, uint32_t{Tuning::kFilterCapacity});
  if (threadIdx.x < 32) (threadIdx.x == 0 ? block.tally : Tally{}).add_to(state);
  if (count == 0) return;
  if (threadIdx.x == 0) reserved = atomicAdd(&state.count, count);
  __syncthreads();
  for (uint32_t i = threadIdx.x; i < count; i += kBlockThreads) put(reserved + i, block[i]);
}

}  // namespace

void select_by_sampling(const Stream& stream, const Spans& spans, const Picked& out,
                        bool descending, void* scratch) {
  const SampledShape shape(spans, out.picks, stream.target);
  Workspace workspace(scratch);
  const SampledBuffers buffers(workspace, spans, shape);
  switch_bits(size_of(spans.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    // A list holds keys, which an unsigned order leaves as they are.
    Params<Bits> p{spans,
                   out,
                   {spans.dtype, descending, spans.length},
                   {DType::kUInt8, false, spans.length},
                   shape};
    const int64_t slots = out.picks.kind == Picks::Kind::kQuantiles ? out.picks.count : 1;
    for (p.first_slot = 0; p.first_slot < slots; p.first_slot += 2) {
      for (p.level = 0;; ++p.level) {
        p.from = p.to;
        p.to = p.level < shape.levels ? buffers.levels[p.level] : SampledBuffers::Level{};
        launch(stream, select_in_blocks<Bits>, spans.rows() * shape.line_slots, shape.threads,
               BlockSelect<Bits>::shared_bytes(shape.capacity), p);
        if (p.level == shape.levels) break;
        const uint32_t line_blocks =
            ceil_div(spans.length, int64_t{Tuning::kFilterTile} << p.level * Tuning::kLogShrink);
        launch(stream, filter_tiles<Bits>, spans.rows() * line_blocks, kBlockThreads,
               BlockSelect<Bits>::shared_bytes(Tuning::kFilterCapacity), p, line_blocks);
      }
    }
  });
}

}  // namespace baracuda::gpu
