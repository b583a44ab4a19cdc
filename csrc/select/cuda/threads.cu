// Tiny rows. A thread holds a row in registers and ranks each key by counting those before it.
#include "common/launch.cuh"
#include "primitives/words.h"
#include "select/plan.h"

namespace baracuda::gpu {
namespace {

template <class Bits>
__global__ __launch_bounds__(kBlockThreads) void select_in_threads(
    const __grid_constant__ Spans spans, const __grid_constant__ Picked out,
    WordOrder<Bits> order) {
  await_earlier_kernels();
  constexpr int kItems = SelectTuning::kMaxThreadRow;
  const int64_t row = global_thread();
  if (row >= spans.rows()) return;
  const Bits* const data = static_cast<const Bits*>(spans.data) + spans.origin(row);
  const int length = spans.length;
  Bits values[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (i % 4 == 0 && i >= length) break;
    values[i] = data[min(i, length - 1) * spans.inner];
  }

  // Four bits for each key's rank, which starts as its position. A key that overtakes an earlier
  // one gains a place, and the other loses one.
  uint32_t ranks[2] = {0x76543210, 0xfedcba98};
  typename WordOrder<Bits>::Key keys[kItems];
  int numbers = length;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (i >= length) break;
    keys[i] = order.key(values[i]);
    numbers -= order.exact.is_nan(values[i]);
#pragma unroll
    for (int j = 0; j < i; ++j) {
      if (keys[i] < keys[j]) ranks[j / 8] += 1u << j % 8 * 4, ranks[i / 8] -= 1u << i % 8 * 4;
    }
  }

  const int64_t origin = out.origin(row);
#pragma unroll 1
  for (int slot = 0; slot < out.picks.count; ++slot) {
    const Pick pick = out.picks.at(slot, length, numbers);
    // The subtraction sets the top bit of the lowest field that is zero.
    constexpr uint64_t kOnes = 0x1111111111111111;
    const uint64_t differences = (uint64_t{ranks[1]} << 32 | ranks[0]) ^ kOnes * (pick.rank & 15);
    const int position = (__ffsll((differences - kOnes) & ~differences & kOnes << 3) - 1) / 4;
    const bool is_none = pick.rank == Pick::kNone;
    out.put(origin, slot, is_none ? Bits{0} : data[position * spans.inner], is_none ? -1 : position,
            pick.weight);
  }
}

}  // namespace

void select_by_threads(const Stream& stream, const SelectProblem& p, const SelectArgs& args) {
  switch_bits(size_of(p.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    launch_threads(stream, select_in_threads<Bits>, p.rows(), spans_of(p, args.input), args.out,
                   WordOrder<Bits>(p.dtype, args.descending, p.length));
  });
}

}  // namespace baracuda::gpu
