// Short segments, and skipped rows. A block takes the segments that start in its tile of the
// grouped order, and a thread finds a key's rank by counting, so nothing is padded.
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "primitives/words.h"
#include "segment_sort/plan.h"

namespace baracuda::gpu {
namespace {

using Tuning = SegmentSortTuning;
constexpr int kItems = Tuning::kShortItems;
constexpr int kSlots = kBlockThreads * kItems;
constexpr int kGroup = 4;
constexpr int kTile = kSlots - Tuning::kMaxShort;

template <class Bits>
__global__
__launch_bounds__(kBlockThreads, resident_blocks(sizeof(Bits) == 8 ? 3 : 4)) void rank_by_counting(
    const __grid_constant__ SegmentSortJob job, WordOrder<Bits> order, uint32_t lines,
    const PieceBuffers::Counters* counters) {
  await_earlier_kernels();
  using Word = typename WordOrder<Bits>::Word;
  __shared__ alignas(16) Word words[kSlots];
  order.position_bits = ceil_log2(kSlots);
  const Spans& spans = job.spans;
  const Picks& picks = job.out.picks;
  // Neighbouring blocks take neighbouring columns, which share sectors.
  const uint32_t line = blockIdx.x % lines, first = blockIdx.x / lines * kTile;
  const uint32_t last = spans.length - 1;
  if (!counters->has_short && !(job.is_whole && first + kSlots > spans.offsets[spans.num_segments]))
    return;
  const Bits* const data = static_cast<const Bits*>(spans.data) + spans.origin(line);
  const auto slot_of = [&](int i) -> uint32_t { return threadIdx.x + i * kBlockThreads; };

  // Each stage's loads are in flight together. A skipped row counts as a segment of its own.
  uint32_t segments[kItems], starts[kItems], lengths[kItems], rows[kItems];
  Bits values[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    segments[i] = spans.id(min(first + slot_of(i), last));
    rows[i] = spans.row(min(first + slot_of(i), last));
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const bool is_skipped = segments[i] >= static_cast<uint32_t>(spans.num_segments);
    const int64_t* const offsets = spans.offsets + (is_skipped ? 0 : segments[i]);
    const uint32_t start = offsets[0], end = offsets[spans.num_segments > 0];
    starts[i] = is_skipped ? slot_of(i) : start - first;
    lengths[i] = is_skipped ? job.is_whole : end - start;
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const bool is_own = starts[i] < kTile && lengths[i] <= Tuning::kMaxShort &&
                        slot_of(i) - starts[i] < lengths[i] && first + slot_of(i) <= last;
    if (!is_own) lengths[i] = 0;
    values[i] = is_own ? data[rows[i] * spans.inner] : Bits{0};
  }
  // With its segment's start above each word, the words of other segments are in order already. So
  // counting may take whole groups, whatever the segment's ends.
  const auto word = [&](int i, auto key, uint32_t slot) {
    return Word{lengths[i] ? starts[i] : slot_of(i)} << (8 * sizeof(Bits) + order.position_bits) |
           order.word(key, slot);
  };
  const auto count_below = [&](int i, Word bound) {
    uint32_t count = starts[i] / kGroup * kGroup;
#pragma unroll 1
    for (uint32_t group = count; group < starts[i] + lengths[i]; group += kGroup) {
      const Vector<Word, kGroup> others = vector_at<kGroup>(words + group);
#pragma unroll
      for (int j = 0; j < kGroup; ++j) count += (others[j] - bound) >> (8 * sizeof(Word) - 1);
    }
    return count - starts[i];
  };
#pragma unroll
  for (int i = 0; i < kItems; ++i) words[slot_of(i)] = word(i, order.key(values[i]), slot_of(i));
  bool has_nan = false;
#pragma unroll
  for (int i = 0; i < kItems; ++i) has_nan |= order.exact.is_nan(values[i]);
  has_nan = __syncthreads_or(has_nan);

  const int64_t line_origin = job.line_origin(line);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (lengths[i] == 0) continue;
    const uint32_t rank = count_below(i, words[slot_of(i)]);
    const int64_t origin = line_origin + job.span_offset(segments[i], first + starts[i]);
    if (!picks.depend_on_nans()) {
      if (rank < min(picks.count, int64_t{lengths[i]}))
        job.out.put(origin, rank, values[i], rows[i]);
      continue;
    }
    const uint32_t numbers = has_nan ? count_below(i, word(i, order.kLastKey, 0)) : lengths[i];
#pragma unroll 1
    for (int slot = 0; slot < picks.count; ++slot) {
      const Pick pick = picks.at(slot, lengths[i], numbers);
      if (pick.rank == rank) job.out.put(origin, slot, values[i], rows[i], pick.weight);
      if (pick.rank == Pick::kNone && rank == 0)
        job.out.put(origin, slot, Bits{0}, -1, pick.weight);
    }
  }
}

}  // namespace

void sort_short_segments(const Stream& stream, const SegmentSortJob& job,
                         const PieceBuffers& buffers) {
  const Spans& spans = job.spans;
  switch_bits(size_of(spans.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    launch(stream, rank_by_counting<Bits>, spans.rows() * ceil_div(spans.length, kTile),
           kBlockThreads, 0, job, WordOrder<Bits>(spans.dtype, job.descending, spans.length),
           static_cast<uint32_t>(spans.rows()), buffers.counters);
  });
}

}  // namespace baracuda::gpu
