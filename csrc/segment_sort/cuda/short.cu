// Short segments, and skipped rows. A block takes the segments that start in its tile of the
// grouped order, and a thread finds a key's rank by counting, so nothing is padded.
#include "common/launch.cuh"
#include "primitives/words.h"
#include "segment_sort/plan.h"

namespace baracuda::gpu {
namespace {

using Tuning = SegmentSortTuning;
constexpr int kItems = Tuning::kShortItems;
constexpr int kSlots = kBlockThreads * kItems;
constexpr int kTile = kSlots - Tuning::kMaxShort;

template <class Bits>
__global__ __launch_bounds__(kBlockThreads) void rank_by_counting(
    const __grid_constant__ SegmentSortJob job, WordOrder<Bits> order, uint32_t lines) {
  await_earlier_kernels();
  using Word = typename WordOrder<Bits>::Word;
  __shared__ Word words[kSlots];
  order.position_bits = 32;  // as a constant, it makes a word a pair of registers
  const Spans& spans = job.spans;
  const Picks& picks = job.out.picks;
  // Neighbouring blocks take neighbouring columns, which share sectors.
  const uint32_t line = blockIdx.x % lines, first = blockIdx.x / lines * kTile;
  const uint32_t last = spans.length - 1;
  const Bits* const data = static_cast<const Bits*>(spans.data) + spans.origin(line);
  const auto slot_of = [&](int i) -> uint32_t { return threadIdx.x + i * kBlockThreads; };

  // Each stage's loads are in flight together. A skipped row counts as a segment of its own.
  int64_t segments[kItems];
  uint32_t starts[kItems], lengths[kItems], rows[kItems];
  Bits values[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) segments[i] = spans.ids[min(first + slot_of(i), last)];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const bool is_skipped = !in_range(segments[i], spans.num_segments);
    const int64_t* const offsets = spans.offsets + (is_skipped ? 0 : segments[i]);
    const uint32_t start = offsets[0], end = offsets[spans.num_segments > 0];
    starts[i] = is_skipped ? slot_of(i) : start - first;
    lengths[i] = is_skipped ? job.is_whole : end - start;
  }
  bool has_work = false;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const bool is_own = starts[i] < kTile && lengths[i] <= Tuning::kMaxShort &&
                        slot_of(i) - starts[i] < lengths[i] && first + slot_of(i) <= last;
    if (!is_own) lengths[i] = 0;
    has_work |= is_own;
  }
  if (!__syncthreads_or(has_work)) return;
#pragma unroll
  for (int i = 0; i < kItems; ++i) rows[i] = spans.row(min(first + slot_of(i), last));
#pragma unroll
  for (int i = 0; i < kItems; ++i) values[i] = data[rows[i] * spans.inner];
#pragma unroll
  for (int i = 0; i < kItems; ++i) words[slot_of(i)] = order.word(order.key(values[i]), slot_of(i));
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (lengths[i] == 0) continue;
    const Word own = order.word(order.key(values[i]), slot_of(i));
    const Word* const others = words + starts[i];
    uint32_t rank = 0;
#pragma unroll 4
    for (uint32_t j = 0; j < lengths[i]; ++j) rank += others[j] < own;
    const int64_t origin = job.origin(line, segments[i], first + starts[i]);
    if (!picks.depend_on_nans()) {
      if (rank < picks.count) job.out.put(origin, rank, values[i], rows[i]);
      continue;
    }
    uint32_t numbers = lengths[i];
    if (order.exact.floating) {
#pragma unroll 4
      for (uint32_t j = 0; j < lengths[i]; ++j)
        numbers -= others[j] >= order.word(order.kLastKey, 0);
    }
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

void sort_short_segments(const Stream& stream, const SegmentSortJob& job) {
  const Spans& spans = job.spans;
  switch_bits(size_of(spans.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    launch(stream, rank_by_counting<Bits>, spans.rows() * ceil_div(spans.length, kTile),
           kBlockThreads, 0, job, WordOrder<Bits>(spans.dtype, job.descending, spans.length),
           static_cast<uint32_t>(spans.rows()));
  });
}

}  // namespace baracuda::gpu
