// The first few ranks of short rows. A power of two of lanes, in one warp or in the few of a block,
// holds a row in registers.
//
// If k of the lanes' minima are at most some bound, so are k keys of the row, and as a rule few
// more. Only those are ranked. If they are too many even with ties cut short, the k-th of those
// that fit is a tighter bound.
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "primitives/words.h"
#include "select/plan.h"

namespace baracuda::gpu {
namespace {

using Tuning = SelectTuning;
constexpr int kWarps = Tuning::kWarpBlockThreads / 32;

template <class Bits>
struct Params {
  const Bits* input;
  Picked out;
  WordOrder<Bits> order;
  int64_t rows;
  int length, log_lanes;
  bool vectors;
};

// A bound that `wanted` of the lanes' keys reach. Each lane brings two, which are sorted apart.
template <bool kWholeBlock, class Key>
__device__ __forceinline__ Key bound_of_minima(Key even, Key odd, int wanted, int lanes) {
  const auto meet = [&](int distance, bool upper) {
    const Key other_even = __shfl_xor_sync(kWholeWarp, even, distance);
    const Key other_odd = __shfl_xor_sync(kWholeWarp, odd, distance);
    even = upper ? max(even, other_even) : min(even, other_even);
    odd = upper ? max(odd, other_odd) : min(odd, other_odd);
  };
#pragma unroll
  for (int span = 2; span <= 32; span *= 2) {
    if (!kWholeBlock && span > lanes) break;
    meet(span - 1, threadIdx.x & span / 2);
#pragma unroll
    for (int stride = span / 4; stride > 0; stride /= 2) meet(stride, threadIdx.x & stride);
  }
  const Key both = max(even, odd);
  if constexpr (!kWholeBlock) return __shfl_sync(kWholeWarp, both, (wanted - 1) / 2, lanes);
  // Each warp may bring its share of the keys or, as in a sorted row, one warp all of them.
  __shared__ Key of_share[kWarps], of_all[kWarps];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, last_warp = lanes / 32 - 1;
  __syncthreads();
  if (lane == (wanted - 1) >> (__popc(last_warp) + 1)) of_share[warp] = both;
  if (lane == (wanted - 1) / 2) of_all[warp] = both;
  __syncthreads();
  Key shared = 0, alone = ~Key{0};
#pragma unroll
  for (int w = 0; w < kWarps; ++w)
    shared = max(shared, of_share[w & last_warp]), alone = min(alone, of_all[w & last_warp]);
  return min(shared, alone);
}

template <class Bits, int kItems, bool kWholeBlock>
__global__ __launch_bounds__(Tuning::kWarpBlockThreads,
                             kItems == Tuning::max_lane_items(sizeof(Bits))
                                 ? 5
                                 : 7) void select_in_warps(const __grid_constant__ Params<Bits> p) {
  await_earlier_kernels();
  using Key = typename WordOrder<Bits>::Key;
  using Word = typename WordOrder<Bits>::Word;
  constexpr int kWidth = kVectorWidth<Bits> < 4 ? kVectorWidth<Bits> : 4;
  constexpr int kRoom = Tuning::kCandidatesPerLane;
  __shared__ alignas(16) Word all_candidates[Tuning::kWarpBlockThreads * kRoom];
  __shared__ Word all_ranked[Tuning::kWarpBlockThreads];

  WordOrder<Bits> order = p.order;
  order.position_bits = 32;  // as a constant, it makes a word a pair of registers
  const int lanes = 1 << p.log_lanes, lane = threadIdx.x & (lanes - 1);
  const int warp_lanes = kWholeBlock ? 32 : lanes;
  const auto meet = [] { kWholeBlock ? __syncthreads() : __syncwarp(); };
  const int wanted = p.out.picks.first + p.out.picks.count;
  Word* const candidates = all_candidates + (threadIdx.x - lane) * kRoom;
  Word* const ranked = all_ranked + (threadIdx.x - lane);
  // Spare lanes repeat the last row, so that whole warps stay together.
  const int64_t own_row = global_thread() >> p.log_lanes, row = min(own_row, p.rows - 1);
  const Bits* const data = p.input + row * p.length;
  const auto position = [&](int i) { return (i / kWidth * lanes + lane) * kWidth + i % kWidth; };

  Vector<Bits, kWidth> loaded[kItems / kWidth];
  if (p.vectors) {
#pragma unroll
    for (int i = 0; i < kItems; i += kWidth)
      loaded[i / kWidth] = vector_at<kWidth>(data + min(position(i), p.length - kWidth));
  } else {
#pragma unroll
    for (int i = 0; i < kItems; i += kWidth) {
      loaded[i / kWidth] =
          Vector<Bits, kWidth>::of([&](int j) { return data[min(position(i + j), p.length - 1)]; });
    }
  }
  Key keys[kItems];
  uint32_t present = ~0u;
#pragma unroll
  for (int i = 0; i < kItems; ++i) keys[i] = order.key(loaded[i / kWidth][i % kWidth]);
  if (p.length < kItems * lanes) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (position(i) >= p.length) keys[i] = order.kLastKey, present &= ~(1u << i);
    }
  }

  Key minima[2] = {keys[0], keys[1]};
#pragma unroll
  for (int i = 2; i < kItems; ++i) minima[i % 2] = min(minima[i % 2], keys[i]);
  const Key bound = bound_of_minima<kWholeBlock>(minima[0], minima[1], wanted, lanes);
  uint32_t hits = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (keys[i] <= bound) hits |= 1u << i;
  }
  hits &= present;
  const auto drop_after = [&](Word last) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (order.word(keys[i], position(i)) > last) hits &= ~(1u << i);
    }
  };

  // This lane's hits end at `end` among the row's `total`.
  int end, total;
  const auto count_hits = [&] {
    end = __popc(hits);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance >= warp_lanes) break;
      const int lower = __shfl_up_sync(kWholeWarp, end, distance, warp_lanes);
      if (lane % 32 >= distance) end += lower;
    }
    total = __shfl_sync(kWholeWarp, end, warp_lanes - 1, warp_lanes);
    if constexpr (kWholeBlock) {
      __shared__ int totals[kWarps];
      if (lane % 32 == 0) totals[lane / 32] = total;
      __syncthreads();
      total = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        if (w < lane / 32) end += totals[w];
        if (w < lanes / 32) total += totals[w];
      }
    }
  };
  count_hits();
  const int room = kRoom * lanes;
  if (__any_sync(kWholeWarp, total > room)) {
    // The same bound again, on the positions of the keys that tie with the first.
    uint32_t firsts[2] = {UINT32_MAX, UINT32_MAX};
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (hits >> i & 1) firsts[i % 2] = min(firsts[i % 2], keys[i] < bound ? 0u : position(i));
    }
    drop_after(
        order.word(bound, bound_of_minima<kWholeBlock>(firsts[0], firsts[1], wanted, lanes)));
    count_hits();
  }

  while (true) {
    // Ranking reads whole groups of candidates, so the spare places must lose to every word.
#pragma unroll
    for (int i = 0; i < kRoom; ++i) candidates[lane * kRoom + i] = ~Word{0};
    meet();
    Word* next = candidates + (end - __popc(hits));
    uint32_t stored = hits;
#pragma unroll 1
    for (int extra = min(end - room, __popc(hits)); extra > 0; --extra)
      stored &= ~(0x80000000 >> __clz(stored));
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (stored >> i & 1) *next++ = order.word(keys[i], position(i));
    }
    meet();

    const int count = total <= room ? total : max(kRoom * wanted, 2 * lanes);
    // A lane ranks two candidates. A block has lanes to spare, so several share the comparisons.
    constexpr int kParts = kWholeBlock ? 4 : 1;
    constexpr int kTogether =
        kWholeBlock ? 64 / kParts : 1;  // a warp that shuffles must stay whole
#pragma unroll 1
    for (int own = lane / kParts * 2; (own & -kTogether) < count; own += lanes / kParts * 2) {
      const Vector<Word, 2> words = vector_at<2>(candidates + own);
      int ranks[2] = {};
#pragma unroll 1
      for (int group = lane % kParts * kRoom; group < count; group += kParts * kRoom) {
        const Vector<Word, kRoom> others = vector_at<kRoom>(candidates + group);
#pragma unroll
        for (int i = 0; i < 2 * kRoom; ++i) ranks[i % 2] += others[i / 2] < words[i % 2];
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int distance = 1; distance < kParts; distance *= 2)
          ranks[i] += __shfl_xor_sync(kWholeWarp, ranks[i], distance);
        if (ranks[i] < wanted && own < count && lane % kParts == 0) ranked[ranks[i]] = words[i];
      }
    }
    meet();
    if (!__any_sync(kWholeWarp, total > room)) break;
    drop_after(ranked[wanted - 1]);
    count_hits();
  }

  if (own_row >= p.rows || lane >= p.out.picks.count) return;
  const Word word = ranked[p.out.picks.first + lane];
  const uint32_t found = order.position(word);
  p.out.put(p.out.origin(row), lane, order.value(word, [&] { return data[found]; }), found);
}

}  // namespace

void select_by_warps(const Stream& stream, const SelectProblem& p, const SelectArgs& args) {
  switch_bits(size_of(p.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    constexpr int kMost = Tuning::max_lane_items(sizeof(Bits));
    // The fewest lanes that will do: a warp's fixed cost is shared by all its rows.
    const int log_lanes = ceil_log2(std::max<int64_t>(
        {Tuning::kMinLanes, p.picks.first + p.picks.count, ceil_div(p.length, kMost)}));
    const int64_t items = ceil_div(p.length, 1 << log_lanes);
    const Params<Bits> params{static_cast<const Bits*>(args.input),
                              args.out,
                              {p.dtype, args.descending, p.length},
                              p.rows(),
                              static_cast<int>(p.length),
                              log_lanes,
                              p.length % 4 == 0 && is_aligned(args.input, 16)};
    const bool is_whole_block = log_lanes > 5;
    const auto kernel =
        is_whole_block
            ? (items <= 16 ? select_in_warps<Bits, 16, true> : select_in_warps<Bits, kMost, true>)
        : items <= 8  ? select_in_warps<Bits, 8, false>
        : items <= 16 ? select_in_warps<Bits, 16, false>
                      : select_in_warps<Bits, kMost, false>;
    const int threads = is_whole_block ? 1 << log_lanes : Tuning::kWarpBlockThreads;
    launch(stream, kernel, ceil_div(p.rows() << log_lanes, threads), threads, 0, params);
  });
}

}  // namespace baracuda::gpu
