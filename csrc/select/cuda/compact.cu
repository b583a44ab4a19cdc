// Copies out the keys of a row up to a given one, in the order of their positions. One pass marks
// them with a bit each, so the second reads little else.
#include "primitives/cuda/scan.cuh"
#include "primitives/words.h"
#include "select/plan.h"

namespace baracuda::gpu {
namespace {

constexpr int kWarps = kBlockThreads / 32;

// A warp marks 32 words' worth of keys at a time, and each lane keeps one of the words.
template <class Bits>
__global__ __launch_bounds__(kBlockThreads) void mark_prefix(const Bits* input, uint32_t length,
                                                             WordOrder<Bits> order, Picked last,
                                                             CompactBuffers buffers) {
  await_earlier_kernels();
  constexpr int kBatch = 16;
  __shared__ uint32_t totals[kWarps];
  order.position_bits = 32;  // as a constant, it makes a word a pair of registers
  const uint32_t tiles = buffers.tiles, row = blockIdx.x / tiles, lane = threadIdx.x % 32;
  const uint32_t start = blockIdx.x % tiles * buffers.tile;
  const Bits* const data = input + int64_t{row} * length;
  const auto bound = order.word(order.key(static_cast<Bits*>(last.values)[row]), last.indices[row]);
  uint32_t* const marks = buffers.marks + blockIdx.x * (buffers.tile / 32);
  uint32_t count = 0;
  for (uint32_t word = threadIdx.x; word < buffers.tile / 32; word += kBlockThreads) {
    const int64_t first = int64_t{start} + (word - lane) * 32;
    uint32_t own = 0;
#pragma unroll 1
    for (int base = 0; base < 32 && first + base * 32 < length; base += kBatch) {
      const auto position = [&](int i) { return uint32_t(first) + (base + i) * 32 + lane; };
      Bits values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) values[i] = data[min(position(i), length - 1)];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const bool is_in = order.word(order.key(values[i]), position(i)) <= bound;
        const uint32_t mask = __ballot_sync(kWholeWarp, is_in && position(i) < length);
        if (lane == base + i) own = mask;
      }
    }
    marks[word] = own;
    count += __popc(own);
  }
  const uint32_t before = exclusive_sum(count, totals);
  if (threadIdx.x == kBlockThreads - 1) buffers.counts[blockIdx.x] = before + count;
}

// The block lists the marked positions of kBlockThreads words, so that its stores coalesce.
template <class Bits>
__global__ __launch_bounds__(kBlockThreads) void copy_marked(const Bits* input, uint32_t length,
                                                             const __grid_constant__ Picked out,
                                                             CompactBuffers buffers) {
  await_earlier_kernels();
  __shared__ uint32_t totals[kWarps], total;
  __shared__ uint16_t listed[kBlockThreads * 32];
  if (buffers.counts[blockIdx.x] == 0) return;
  const uint32_t tiles = buffers.tiles, row = blockIdx.x / tiles, tile = blockIdx.x % tiles;
  const auto share = [&](uint32_t value) {
    const uint32_t before = exclusive_sum(value, totals);
    if (threadIdx.x == kBlockThreads - 1) total = before + value;
    __syncthreads();
    return before;
  };
  uint32_t written = 0;
  for (uint32_t earlier = threadIdx.x; earlier < tile; earlier += kBlockThreads)
    written += buffers.counts[blockIdx.x - tile + earlier];
  share(written);
  written = total;

  const int64_t origin = out.origin(row);
  const uint32_t* const marks = buffers.marks + blockIdx.x * (buffers.tile / 32);
  for (uint32_t word = 0; word < buffers.tile / 32; word += kBlockThreads) {
    uint32_t own = marks[word + threadIdx.x];
    for (uint32_t place = share(__popc(own)); own; own &= own - 1)
      listed[place++] = threadIdx.x * 32 + __ffs(own) - 1;
    __syncthreads();
    const uint32_t count = total;
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < count; i += kBlockThreads) {
      const int64_t position = tile * buffers.tile + word * 32 + listed[i];
      out.put(origin, written + i, input[int64_t{row} * length + position], position);
    }
    written += count;
  }
}

}  // namespace

void compact_prefix(const Stream& stream, const Spans& spans, bool descending, const Picked& last,
                    const Picked& out, void* scratch) {
  Workspace workspace(scratch);
  const CompactBuffers buffers(workspace, spans);
  switch_bits(size_of(spans.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    const auto* input = static_cast<const Bits*>(spans.data);
    const int64_t blocks = spans.rows() * buffers.tiles;
    const uint32_t length = spans.length;
    launch(stream, mark_prefix<Bits>, blocks, kBlockThreads, 0, input, length,
           WordOrder<Bits>(spans.dtype, descending, length), last, buffers);
    launch(stream, copy_marked<Bits>, blocks, kBlockThreads, 0, input, length, out, buffers);
  });
}

}  // namespace baracuda::gpu
