// A stable least-significant-digit radix sort of many rows at once, which returns positions too.
//
// One pass counts every digit of every row. Each further pass reads and writes the keys once: a
// block ranks a tile, and learns where its bins go from the counts that earlier tiles of the row
// publish (Adinets and Merrill's "onesweep"). Digits that a row's keys share cost no pass, and a
// row already in order is only copied.
//
// An `Io` gives the two ends:
//   Key, Position, kDigitBits
//   with_input(body), key(element)   calls body with a pointer to the elements; an element's key
//   check(key)                       optional; sees the greatest of each thread's keys
//   value(key, at)                   the output for a key that came from element `at`
//   unchanged(element)               the same, from the element itself
//   values, indices                  whole rows, which are scratch until the last pass
//   result(row)                      that pass's RowResult, as a rule in those same arrays
#pragma once

#include "common/launch.cuh"
#include "common/vector.cuh"
#include "fill/kernels.h"
#include "primitives/cuda/scan.cuh"
#include "primitives/radix_plan.h"

namespace baracuda::gpu {
namespace radix {

constexpr int kThreads = RadixTuning::kThreads;
constexpr int kWarps = kThreads / 32;

template <class Io, class = void>
constexpr bool kChecksKeys = false;
template <class Io>
constexpr bool kChecksKeys<Io, std::void_t<decltype(&Io::check)>> = true;

template <class Key>
struct RowResult {
  Key* values;
  MutableIndices indices;
  uint64_t length = UINT64_MAX;  // ranks past it are dropped
};

struct Params {
  RadixBuffers buffers;
  int64_t length;
  uint32_t tiles_per_row;
  int tile_keys, passes, digit_bits;

  template <class Key>
  __device__ uint32_t digit(Key key, int pass) const {
    return static_cast<uint32_t>(key >> pass * digit_bits) & ((1u << digit_bits) - 1);
  }
};

template <class Io>
__global__ __launch_bounds__(kThreads) void count_digits(const __grid_constant__ Io io,
                                                         const __grid_constant__ Params p,
                                                         uint32_t blocks_per_row, int block_keys) {
  await_earlier_kernels();
  using Key = typename Io::Key;
  using Position = typename Io::Position;
  constexpr int kMaxPasses = ceil_div(8 * sizeof(Key), Io::kDigitBits), kBatch = 8;
  __shared__ uint32_t counts[kMaxPasses << Io::kDigitBits];
  __shared__ unsigned long long block_varying;
  const int bins = p.passes << p.digit_bits;
#pragma unroll 1
  for (int i = threadIdx.x; i < bins; i += kThreads) counts[i] = 0;
  if (threadIdx.x == 0) block_varying = 0;
  __syncthreads();

  const int64_t row = blockIdx.x / blocks_per_row;
  const int64_t offset = int64_t{blockIdx.x % blocks_per_row} * block_keys;
  const int64_t start = row * p.length + offset;
  const int count = min(p.length - offset, int64_t{block_keys});
  Key varying = 0;
  [[maybe_unused]] Key greatest = 0;
  bool unsorted = false;
  io.with_input([&](const auto* input) {
    const Key first = io.key(input[row * p.length]);
    input += start;
    for (int base = 0; base < count; base += kBatch * kThreads) {
      const auto at = [&](int k) { return base + k * kThreads + static_cast<int>(threadIdx.x); };
      const auto load = [&](Key(&keys)[kBatch], int back) {
        const int least = offset > 0 ? -1 : 0;
#pragma unroll
        for (int k = 0; k < kBatch; ++k)
          keys[k] = io.key(input[max(min(at(k), count - 1) - back, least)]);
      };
      Key keys[kBatch];
      load(keys, 0);
#pragma unroll
      for (int k = 0; k < kBatch; ++k) varying |= keys[k] ^ first;
      if constexpr (kChecksKeys<Io>) {
#pragma unroll
        for (int k = 0; k < kBatch; ++k) greatest = max(greatest, keys[k]);
      }
#pragma unroll 1
      for (int pass = 0; pass < p.passes; ++pass) {
        uint32_t* const own = counts + (pass << p.digit_bits);
#pragma unroll
        for (int k = 0; k < kBatch; ++k) atomicAdd(own + p.digit(keys[k], pass), 1u);
      }
      if (unsorted) continue;
      Key previous[kBatch];
      load(previous, 1);
#pragma unroll
      for (int k = 0; k < kBatch; ++k) unsorted |= previous[k] > keys[k];
      unsorted = __any_sync(kWholeWarp, unsorted);
    }
    // Threads past the end counted the last key again: a branch at each key would cost far more.
    if (threadIdx.x < p.passes) {
      atomicSub(
          counts + (threadIdx.x << p.digit_bits) + p.digit(io.key(input[count - 1]), threadIdx.x),
          round_up(count, kBatch * kThreads) - count);
    }
  });

  unsigned long long warp_varying = varying;
  for (int d = 16; d > 0; d /= 2) warp_varying |= __shfl_xor_sync(kWholeWarp, warp_varying, d);
  if (threadIdx.x % 32 == 0) atomicOr(&block_varying, warp_varying);
  unsorted = __syncthreads_or(unsorted);
  if (threadIdx.x == 0) {
    atomicOr(&p.buffers.summaries[row].varying_bits, block_varying);
    if (unsorted) atomicOr(&p.buffers.summaries[row].unsorted, 1ull);
  }
  Position* histogram = static_cast<Position*>(p.buffers.histograms) + row * bins;
  for (int i = threadIdx.x; i < bins; i += kThreads) {
    if (counts[i]) atomicAdd(&histogram[i], Position{counts[i]});
  }
  if constexpr (kChecksKeys<Io>) io.check(greatest);
}

// The lanes whose digit equals this one's.
template <int kBits>
__device__ __forceinline__ uint32_t lanes_with(uint32_t digit) {
  uint32_t peers = kWholeWarp;
#pragma unroll
  for (int bit = 0; bit < kBits; ++bit) {
    // In C++ this compiles to twice the instructions.
    uint32_t alike;
    asm volatile(
        "{ .reg .pred set;"
        "  and.b32 %0, %1, %2;"
        "  setp.ne.u32 set, %0, 0;"
        "  vote.sync.ballot.b32 %0, set, 0xffffffff;"
        "  @!set not.b32 %0, %0; }"
        : "=&r"(alike)
        : "r"(digit), "r"(1u << bit));
    peers &= alike;
  }
  return peers;
}

// One bin's published counts, a word for each tile: 0 until the tile is ranked, then its own count
// plus one, then, marked kTotal, the end of its keys in the row.
template <class Position>
struct BinChain {
  static constexpr Position kTotal = Position{1} << (8 * sizeof(Position) - 1);
  static constexpr int kWindow = 4;

  volatile Position* own;  // a word is its own message, so nothing needs ordering around it
  uint32_t stride;

  __device__ void publish_count(Position count) const { *own = count + 1; }
  __device__ void publish_end(Position end) const { *own = end | kTotal; }

  // This relies on blocks starting in order of their index, so that the tiles waited for are
  // running or done. Every card does so, though CUDA does not promise it. Taking tiles from a
  // counter would need no such trust, but slows 16-bit sorts and wide sums by 2 to 3% on an H100.
  __device__ Position start(uint32_t tile) const {
    Position sum = 0;
    for (uint32_t back = 1;;) {
      Position words[kWindow];
#pragma unroll
      for (int k = 0; k < kWindow; ++k) words[k] = *(own - uint64_t{min(back + k, tile)} * stride);
#pragma unroll
      for (int k = 0; k < kWindow; ++k) {
        if (words[k] & kTotal) return sum + (words[k] ^ kTotal);
        if (words[k] == 0) break;
        sum += words[k] - 1;
        ++back;
      }
    }
  }
};

template <class Io>
struct Tile {
  using Key = typename Io::Key;
  using Position = typename Io::Position;
  static constexpr int kItems = radix_items(sizeof(Key), sizeof(Position));
  static constexpr int kSize = kItems * kThreads, kBins = 1 << Io::kDigitBits;

  union {
    Position positions[kSize];
    alignas(16) uint16_t counters[kWarps][kBins];
  };
  Position bin_offsets[kBins];  // from a rank in the tile to a rank in the row
  alignas(16) Position row_totals[kWarps];
  alignas(16) uint32_t tile_totals[kWarps];
  Key keys[kSize];  // only `tile_keys` of them are allocated
};

// A row between two passes. Where there is room, each key lies beside its position: a bin's part of
// a tile is then one write of twice the length, which DRAM takes faster.
template <class Io>
struct Entries {
  using Key = typename Io::Key;
  using Position = typename Io::Position;
  static constexpr bool kCanPair = sizeof(Key) == 4 && sizeof(Position) == 4;

  // The last pass reads the workspace, since it writes the outputs.
  __device__ Entries(const Io& io, const Params& p, int64_t start, int passes_left) {
    const bool in_outputs = passes_left % 2;
    paired = kCanPair && (!in_outputs || io.indices.wide);
    if (in_outputs) {
      positions = static_cast<Position*>(io.indices.from(start).data);
      keys = paired ? reinterpret_cast<Key*>(positions) : io.values + start;
    } else {
      positions = static_cast<Position*>(p.buffers.positions) + start;
      keys = static_cast<Key*>(p.buffers.keys) + (paired ? 2 * start : start);
    }
    if (paired) positions = reinterpret_cast<Position*>(keys + 1);
  }

  // Calls body(stride), with the stride of both arrays as a constant.
  template <class Body>
  __device__ __forceinline__ void with_stride(const Body& body) const {
    if constexpr (kCanPair) {
      if (paired) return body(std::integral_constant<int, 2>{});
    }
    body(std::integral_constant<int, 1>{});
  }

  Key* keys;
  Position* positions;
  bool paired;
};

// Calls put(rank, value_of(key, position), position) for the ranks below `length`. Threads past the
// tile's end read its last element, so that a batch of loads needs no branch.
template <class Io, class Value, class Put>
__device__ __forceinline__ void write_tile(const Tile<Io>& tile, const Params& p, int pass,
                                           int count, uint64_t length, const Value& value_of,
                                           const Put& put) {
  constexpr int kBatch = Tile<Io>::kItems % 5 == 0 ? 5 : 4;
#pragma unroll 1
  for (int base = threadIdx.x; base < count; base += kBatch * kThreads) {
    typename Io::Key keys[kBatch];
    typename Io::Position positions[kBatch], ranks[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int i = min(base + k * kThreads, count - 1);
      positions[k] = tile.positions[i];
      ranks[k] = tile.bin_offsets[p.digit(tile.keys[i], pass)] + i;
      keys[k] = value_of(tile.keys[i], positions[k]);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (base + k * kThreads < count && ranks[k] < length) put(ranks[k], keys[k], positions[k]);
    }
  }
}

template <class Io>
__device__ __forceinline__ void copy_in_order(const Io& io, uint32_t row, int64_t start,
                                              int64_t offset, int count) {
  constexpr int kItems = Tile<Io>::kItems;
  typename Io::Key values[kItems];
  io.with_input([&](const auto* input) {
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      values[k] = io.unchanged(input[start + offset + min(threadIdx.x + k * kThreads, count - 1)]);
    }
  });
  const auto out = io.result(row);
  const auto is_kept = [&](int i) { return i < count && uint64_t(offset + i) < out.length; };
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    const int i = threadIdx.x + k * kThreads;
    if (is_kept(i)) out.values[offset + i] = values[k];
  }
  for (int i = threadIdx.x; is_kept(i); i += kThreads) out.indices.set(offset + i, offset + i);
}

// A block owns a tile, a warp a stretch of it, and a thread every 32nd key of that and one bin.
template <class Io>
__global__ __launch_bounds__(kThreads, 2) void scatter_digit(const __grid_constant__ Io io,
                                                             const __grid_constant__ Params p,
                                                             int pass) {
  await_earlier_kernels();
  using Key = typename Io::Key;
  using Position = typename Io::Position;
  constexpr int kItems = Tile<Io>::kItems;
  extern __shared__ uint4 shared[];
  Tile<Io>& tile = *reinterpret_cast<Tile<Io>*>(shared);

  const uint32_t row = blockIdx.x / p.tiles_per_row, index = blockIdx.x % p.tiles_per_row;
  const int64_t start = row * p.length, offset = int64_t{index} * p.tile_keys;
  const int count = min(p.length - offset, int64_t{p.tile_keys});

  const RowSummary summary = p.buffers.summaries[row];
  if (!summary.unsorted) {
    if (pass == 0) copy_in_order(io, row, start, offset, count);
    return;
  }
  if (p.digit(summary.varying_bits, pass) == 0) return;
  const bool is_first = (summary.varying_bits & ((1ull << pass * p.digit_bits) - 1)) == 0;
  int passes_left = 0;
  for (int later = pass + 1; later < p.passes; ++later) {
    passes_left += p.digit(summary.varying_bits, later) != 0;
  }

  // Past the row's end, a thread holds the largest key, which ranks after every real one.
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int own = warp * 32 * kItems + lane, own_count = count - own;
  const bool warp_has_keys = own - lane < count;
  Key keys[kItems];
  if (is_first) {
    io.with_input([&](const auto* input) {
      input += start + offset;
#pragma unroll
      for (int i = 0; i < kItems; ++i) keys[i] = io.key(input[min(own + 32 * i, count - 1)]);
    });
#pragma unroll
    for (int i = 0; i < kItems; ++i) keys[i] = 32 * i < own_count ? keys[i] : ~Key{0};
  } else {
    const Entries<Io> from(io, p, start, passes_left);
    from.with_stride([&](auto stride) {
      const Key* source = from.keys + stride.value * (offset + own);
#pragma unroll
      for (int i = 0; i < kItems; ++i)
        keys[i] = 32 * i < own_count ? source[stride.value * 32 * i] : ~Key{0};
    });
  }

  uint16_t* const counters = tile.counters[warp];
  for (int i = lane; i < Tile<Io>::kBins / 8; i += 32) reinterpret_cast<uint4*>(counters)[i] = {};
  uint32_t ranks[kItems];
  if (warp_has_keys) {
    const uint32_t lower_lanes = (1u << lane) - 1, higher_lanes = ~1u << lane;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const uint32_t digit = p.digit(keys[i], pass), peers = lanes_with<Io::kDigitBits>(digit);
      __syncwarp();
      ranks[i] = counters[digit] + __popc(peers & lower_lanes);
      __syncwarp();
      if (!(peers & higher_lanes)) counters[digit] = ranks[i] + 1;
    }
  }
  __syncthreads();

  const int bin = threadIdx.x, bins = 1 << p.digit_bits;
  const bool has_bin = bin < bins, is_read = has_bin && index + 1 < p.tiles_per_row;
  const BinChain<Position> chain{static_cast<Position*>(p.buffers.tile_counts) +
                                     ((int64_t{gridDim.x} * pass + blockIdx.x) * bins + bin),
                                 static_cast<uint32_t>(bins)};
  uint32_t bin_count = 0;
  if (has_bin) {
#pragma unroll
    for (int w = 0; w < kWarps; ++w) bin_count += tile.counters[w][bin];
  }
  Position row_start = 0;
  if (index == 0) {
    const auto* histogram = static_cast<const Position*>(p.buffers.histograms) +
                            (int64_t{row} * p.passes + pass) * bins;
    row_start = exclusive_sum(has_bin ? histogram[bin] : 0, tile.row_totals);
    if (is_read) chain.publish_end(row_start + bin_count);
  } else if (is_read) {
    chain.publish_count(bin_count);
  }
  const uint32_t tile_start = exclusive_sum(bin_count, tile.tile_totals);
  if (has_bin) {
    uint32_t rank = tile_start;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const uint32_t in_warp = tile.counters[w][bin];
      tile.counters[w][bin] = rank;
      rank += in_warp;
    }
  }
  __syncthreads();

  Position positions[kItems];
  if (warp_has_keys) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      ranks[i] += counters[p.digit(keys[i], pass)];
      tile.keys[ranks[i]] = keys[i];
    }
    const Entries<Io> from(io, p, start, passes_left);
    const int stored = is_first ? 0 : own_count;
    from.with_stride([&](auto stride) {
      const Position* source = from.positions + stride.value * (offset + own);
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        positions[i] = 32 * i < stored ? source[stride.value * 32 * i]
                                       : static_cast<Position>(offset + own + 32 * i);
      }
    });
  }
  if (has_bin) {
    if (index > 0) {
      row_start = chain.start(index);
      if (is_read) chain.publish_end(row_start + bin_count);
    }
    tile.bin_offsets[bin] = row_start - tile_start;
  }
  __syncthreads();  // the positions overwrite the counters
  if (warp_has_keys) {
#pragma unroll
    for (int i = 0; i < kItems; ++i) tile.positions[ranks[i]] = positions[i];
  }
  __syncthreads();

  if (passes_left > 0) {
    const Entries<Io> to(io, p, start, passes_left - 1);
    return to.with_stride([&](auto stride) {
      write_tile(
          tile, p, pass, count, UINT64_MAX, [](Key key, Position) { return key; },
          [&](Position rank, Key key, Position position) {
            if constexpr (decltype(stride)::value == 2) {
              reinterpret_cast<uint2*>(to.keys)[rank] = make_uint2(key, position);
            } else {
              to.positions[rank] = position, to.keys[rank] = key;
            }
          });
    });
  }
  const auto out = io.result(row);
  with_type(out.indices, [&](auto* indices) {
    write_tile(
        tile, p, pass, count, out.length,
        [&](Key key, Position position) { return io.value(key, start + position); },
        [&](Position rank, Key value, Position position) {
          indices[rank] = position, out.values[rank] = value;
        });
  });
}

// Clears the scratch and counts the digits.
template <class Io>
Params count(const Stream& stream, const RadixProblem& problem, const Io& io,
             const RadixBuffers& buffers) {
  const Params params{buffers,
                      problem.length,
                      static_cast<uint32_t>(problem.tiles_per_row()),
                      problem.tile_keys(),
                      problem.passes(),
                      problem.digit_bits()};
  clear(stream, buffers.summaries,
        static_cast<char*>(buffers.keys) - reinterpret_cast<char*>(buffers.summaries));
  const int64_t block_keys = problem.histogram_keys();
  const int64_t blocks_per_row = ceil_div(problem.length, block_keys);
  launch(stream, count_digits<Io>, problem.rows * blocks_per_row, kThreads, 0, io, params,
         blocks_per_row, block_keys);
  return params;
}

// Sorts each row by the digits that its summary marks as varying.
template <class Io>
void scatter(const Stream& stream, int64_t rows, const Io& io, const Params& params) {
  constexpr size_t kBeforeKeys = offsetof(Tile<Io>, keys);
  static_assert(kBeforeKeys <= sizeof(Tile<Io>::positions) + RadixTuning::kBinBytes);
  for (int pass = 0; pass < params.passes; ++pass) {
    launch(stream, scatter_digit<Io>, rows * params.tiles_per_row, kThreads,
           kBeforeKeys + params.tile_keys * sizeof(typename Io::Key), io, params, pass);
  }
}

}  // namespace radix

template <class Io>
void radix_sort(const Stream& stream, const RadixProblem& problem, const Io& io,
                const RadixBuffers& buffers) {
  radix::scatter(stream, problem.rows, io, radix::count(stream, problem, io, buffers));
}

}  // namespace baracuda::gpu
