// The first few ranks of short rows. A power of two of lanes holds a row in registers.
//
// If k of the lanes' minima are at most some bound, so are k keys of the row, and as a rule few
// more. Only those are ranked. When there are too many, as with ties, the k-th of those that fit is
// a tighter bound.
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "primitives/words.h"
#include "select/plan.h"

namespace baracuda::gpu {
namespace {

using Tuning = SelectTuning;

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
template <class Key>
__device__ __forceinline__ Key bound_of_minima(Key even, Key odd, int wanted, int lanes) {
  const auto meet = [&](int distance, bool upper) {
    const Key other_even = __shfl_xor_sync(kWholeWarp, even, distance);
    const Key other_odd = __shfl_xor_sync(kWholeWarp, odd, distance);
    even = upper ? max(even, other_even) : min(even, other_even);
    odd = upper ? max(odd, other_odd) : min(odd, other_odd);
  };
#pragma unroll
  for (int span = 2; span <= 32; span *= 2) {
    if (span > lanes) break;
    meet(span - 1, threadIdx.x & span / 2);
#pragma unroll
    for (int stride = span / 4; stride > 0; stride /= 2) meet(stride, threadIdx.x & stride);
  }
  return __shfl_sync(kWholeWarp, max(even, odd), (wanted - 1) / 2, lanes);
}

template <class Bits, int kItems>
__global__ __launch_bounds__(Tuning::kWarpBlockThreads) void select_in_warps(
    const __grid_constant__ Params<Bits> p) {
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
  const Key bound = bound_of_minima(minima[0], minima[1], wanted, lanes);
  uint32_t hits = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (keys[i] <= bound) hits |= 1u << i;
  }
  hits &= present;

  while (true) {
    // Ranking reads whole groups of candidates, so the spare places must lose to every word.
#pragma unroll
    for (int i = 0; i < kRoom; ++i) candidates[lane * kRoom + i] = ~Word{0};
    __syncwarp();
    int end = __popc(hits);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance >= lanes) break;
      const int lower = __shfl_up_sync(kWholeWarp, end, distance, lanes);
      if (lane >= distance) end += lower;
    }
    const int total = __shfl_sync(kWholeWarp, end, lanes - 1, lanes), room = kRoom * lanes;
    Word* next = candidates + (end - __popc(hits));
    uint32_t stored = hits;
#pragma unroll 1
    for (int extra = min(end - room, __popc(hits)); extra > 0; --extra)
      stored &= ~(0x80000000 >> __clz(stored));
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (stored >> i & 1) *next++ = order.word(keys[i], position(i));
    }
    __syncwarp();

    const int count = total <= room ? total : max(kRoom * wanted, 2 * lanes);
#pragma unroll 1
    for (int own = 2 * lane; own < count; own += 2 * lanes) {
      const Vector<Word, 2> words = vector_at<2>(candidates + own);
      int ranks[2] = {};
#pragma unroll 1
      for (int group = 0; group < count; group += kRoom) {
        const Vector<Word, kRoom> others = vector_at<kRoom>(candidates + group);
#pragma unroll
        for (int i = 0; i < 2 * kRoom; ++i) ranks[i % 2] += others[i / 2] < words[i % 2];
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (ranks[i] < wanted) ranked[ranks[i]] = words[i];
      }
    }
    __syncwarp();
    if (!__any_sync(kWholeWarp, total > room)) break;
    const Word last = ranked[wanted - 1];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (order.word(keys[i], position(i)) > last) hits &= ~(1u << i);
    }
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
    const auto kernel = items <= 8    ? select_in_warps<Bits, 8>
                        : items <= 16 ? select_in_warps<Bits, 16>
                                      : select_in_warps<Bits, kMost>;
    launch(stream, kernel, ceil_div(p.rows() << log_lanes, Tuning::kWarpBlockThreads),
           Tuning::kWarpBlockThreads, 0, params);
  });
}

}  // namespace baracuda::gpu
