// Picks again the zeros that end a top-k. The warps of any other row read one value and return.
#include "common/launch.cuh"
#include "select/zeros.h"

namespace baracuda::gpu {
namespace {

template <class Bits>
struct ZeroJob {
  Lines lines;
  ZeroTiles tiles;
  const Bits* input;
  Picked out;
  Bits better;  // the zero that is picked first

  __device__ bool picked_zero(int64_t row, int64_t slot) const {
    const Bits value = static_cast<const Bits*>(out.values)[out.origin(row) + slot * out.inner];
    return (value & KeyOrder<Bits>::kMagnitude) == 0;
  }

  // This warp's row and tile. False if there is nothing to do there.
  __device__ bool find_work(int64_t& row, int64_t& tile) const {
    const int64_t warp = global_thread() / 32;
    tile = tiles.in_row > 1 ? warp / lines.rows() : 0;
    row = warp - tile * lines.rows();
    return tile < tiles.in_row && row < lines.rows() && picked_zero(row, out.picks.count - 1);
  }

  // Calls `visit(value, position)` on every lane, for 32 positions at a time and while `goes_on()`.
  // Past the tile's end the value is no zero.
  template <class GoesOn, class Visit>
  __device__ void scan(int64_t row, int64_t tile, const GoesOn& goes_on, const Visit& visit) const {
    constexpr int kBatch = 8;  // loads in flight
    const int64_t outer = row / lines.inner, end = min((tile + 1) * tiles.length, lines.length);
    const Bits* const data = input + outer * lines.length * lines.inner + row % lines.inner;
    for (int64_t start = tile * tiles.length; start < end && goes_on(); start += kBatch * 32) {
      const auto position = [&](int i) { return start + i * 32 + threadIdx.x % 32; };
      Bits values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        values[i] = position(i) < end ? data[position(i) * lines.inner] : Bits{1};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visit(values[i], position(i));
    }
  }
};

__device__ int64_t warp_sum(int64_t value) {
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

template <class Bits>
__global__ __launch_bounds__(kBlockThreads, 4) void count_zeros(const ZeroJob<Bits> job) {
  await_earlier_kernels();
  int64_t row, tile;
  if (!job.find_work(row, tile)) return;
  uint32_t better = 0, worse = 0;
  job.scan(
      row, tile, [] { return true; },
      [&](Bits value, int64_t) {
        better += value == job.better;
        worse += value == Bits(job.better ^ KeyOrder<Bits>::kSign);
      });
  uint32_t* const counts = job.tiles.counts + 2 * row * job.tiles.in_row + tile;
  better = warp_sum(better), worse = warp_sum(worse);
  if (threadIdx.x % 32 == 0) counts[0] = better, counts[job.tiles.in_row] = worse;
}

// Zeros only replace zeros, so no warp changes what another learns from the picks.
template <class Bits>
__global__ __launch_bounds__(kBlockThreads, 4) void place_zeros(const ZeroJob<Bits> job) {
  await_earlier_kernels();
  int64_t row, tile;
  if (!job.find_work(row, tile)) return;
  const int64_t k = job.out.picks.count, tiles = job.tiles.in_row, origin = job.out.origin(row);
  const int lane = threadIdx.x % 32;
  int64_t slot = 0;
  for (int64_t last = k - 1; slot < last;) {
    const int64_t middle = (slot + last) / 2;
    job.picked_zero(row, middle) ? last = middle : slot = middle + 1;
  }
  // `slot` moves through the row's counts, and this warp fills the slots of its own two.
  int64_t passed = 0;
  for (int sign = 0; sign < 2 && slot < k; ++sign) {
    const int64_t own = sign * tiles + tile;
    int64_t skipped = 0;
    for (int64_t i = passed + lane; i < own; i += 32)
      skipped += job.tiles.counts[2 * row * tiles + i];
    slot += warp_sum(skipped);
    passed = own + 1;
    if (tiles > 1 && job.tiles.counts[2 * row * tiles + own] == 0) continue;
    const Bits zero = sign ? job.better ^ KeyOrder<Bits>::kSign : job.better;
    job.scan(
        row, tile, [&] { return slot < k; },
        [&](Bits value, int64_t position) {
          const uint32_t found = __ballot_sync(kWholeWarp, value == zero);
          const int64_t place = slot + __popc(found & ((1u << lane) - 1));
          if (value == zero && place < k) job.out.put(origin, place, zero, position);
          slot += __popc(found);
        });
  }
}

}  // namespace

void rank_zeros_by_sign(const Stream& stream, const Lines& lines, const SelectArgs& args,
                        void* scratch) {
  Workspace workspace(scratch);
  const ZeroTiles tiles(workspace, lines);
  switch_bits(size_of(lines.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    if constexpr (sizeof(Bits) > 1) {
      const ZeroJob<Bits> job{lines, tiles, static_cast<const Bits*>(args.input), args.out,
                              args.descending ? zero : KeyOrder<Bits>::kSign};
      const int64_t threads = lines.rows() * tiles.in_row * 32;
      if (tiles.in_row > 1) launch_threads(stream, count_zeros<Bits>, threads, job);
      launch_threads(stream, place_zeros<Bits>, threads, job);
    }
  });
}

}  // namespace baracuda::gpu
