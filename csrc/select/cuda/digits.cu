// Single ranks of rows that a warp can hold in registers, by a radix select. It stops at the first
// digit that tells the rank's key from all others, which as a rule is the second or the third.
#include "primitives/words.h"
#include "select/cuda/bins.cuh"
#include "select/plan.h"

namespace baracuda::gpu {
namespace {

using Tuning = SelectTuning;
constexpr int kWarps = Tuning::kWarpBlockThreads / 32;
constexpr int kGroup = 8;  // items that are skipped together, past the row's end

template <class Bits, int kItems>
__global__ __launch_bounds__(Tuning::kWarpBlockThreads) void select_digits(
    const Bits* input, int64_t rows, uint32_t length, const __grid_constant__ Picked out,
    WordOrder<Bits> order) {
  await_earlier_kernels();
  using Key = typename WordOrder<Bits>::Key;
  __shared__ Bins all_bins[kWarps];
  const int64_t row = global_thread() / 32;
  if (row >= rows) return;
  Bins& bins = all_bins[threadIdx.x / 32];
  const uint32_t lane = threadIdx.x % 32;
  const Bits* const data = input + row * length;
  const auto each_item = [&](const auto& body) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (i % kGroup == 0 && i * 32 >= length) break;
      body(i);
    }
  };

  // The padding comes after every key, even after those that tie with it.
  const Bits padding = order.exact.last();
  const int own_length = length - lane;
  Key keys[kItems];
  each_item([&](int i) { keys[i] = i * 32 < own_length ? (data + lane)[i * 32] : padding; });
  Key greatest = 0;
  each_item([&](int i) { greatest = max(greatest, keys[i] = order.key(keys[i])); });
  uint32_t numbers = length;
  if (out.picks.depend_on_nans() && order.exact.floating &&
      __any_sync(kWholeWarp, greatest == order.kLastKey)) {
    uint32_t own = 0;
    each_item([&](int i) { own += keys[i] != order.kLastKey; });
    numbers = __shfl_sync(kWholeWarp, warp_inclusive_sum(own), 31);
  }
  bins.clear();

#pragma unroll 1
  for (int slot = 0; slot < out.picks.count; ++slot) {
    const Pick pick = out.picks.at(slot, length, numbers);
    int position = -1;
    if (pick.rank != Pick::kNone) {
      // The keys that are left are those with the bits of `prefix` under `mask`.
      Key prefix = 0, mask = 0;
      uint32_t rank = pick.rank;
#pragma unroll 1
      for (int shift = 8 * sizeof(Key) - Tuning::kLogBins; shift >= order.kSpareBits;
           shift -= Tuning::kLogBins) {
        __syncwarp();
        each_item([&](int i) { bins.add(min((keys[i] ^ prefix) >> shift, Key{Bins::kCount})); });
        __syncwarp();
        const Bins::Found found = bins.find(rank);
        prefix |= Key{found.digit} << shift;
        mask |= Key{Bins::kCount - 1} << shift;
        rank -= found.below;
        if (found.count == 1) break;
      }
      uint64_t left = 0;
      each_item([&](int i) {
        if (((keys[i] ^ prefix) & mask) == 0) left |= uint64_t{1} << i;
      });
      // They tie, so they rank by position: by item, and then by lane.
      uint32_t item = 0;
      for (uint32_t step = kItems / 2; rank > 0 && step > 0; step /= 2) {
        const uint64_t passed = left & ((uint64_t{1} << (item + step)) - 1);
        const uint32_t count = __shfl_sync(kWholeWarp, warp_inclusive_sum(__popcll(passed)), 31);
        if (count <= rank) rank -= count, item += step, left ^= passed;
      }
      const uint32_t lower = __ballot_sync(kWholeWarp, left >> item & 1) & ((1u << lane) - 1);
      uint32_t own = left && __popc(lower) >= rank ? (__ffsll(left) - 1) * 32 + lane : UINT32_MAX;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2)
        own = min(own, __shfl_xor_sync(kWholeWarp, own, distance));
      position = own;
    }
    if (lane == 0)
      out.put(out.origin(row), slot, position < 0 ? Bits{0} : data[position], position,
              pick.weight);
  }
}

}  // namespace

void select_by_digits(const Stream& stream, const SelectProblem& p, const SelectArgs& args) {
  switch_bits(size_of(p.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    constexpr int kMost = Tuning::max_digit_row(sizeof(Bits)) / 32;
    launch(stream, p.length <= 1024 ? select_digits<Bits, 32> : select_digits<Bits, kMost>,
           ceil_div(p.rows(), kWarps), Tuning::kWarpBlockThreads, 0,
           static_cast<const Bits*>(args.input), p.rows(), static_cast<uint32_t>(p.length),
           args.out, WordOrder<Bits>(p.dtype, args.descending, p.length));
  });
}

}  // namespace baracuda::gpu
