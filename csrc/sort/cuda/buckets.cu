// Sorts a run that fits shared memory by estimating each key's rank.
//
// A coarse histogram of a sample, interpolated within its bins, sends each key to a bucket of a few
// keys. A key's rank is then its bucket's start plus the count of smaller keys in it. The cost of a
// key does not grow with the run, and no length is padded to a power of two. Where keys crowd into
// few buckets, the block sorts by digits instead, which bounds the cost of any input.
#include "common/ordered_key.h"
#include "primitives/cuda/prefetch.cuh"
#include "primitives/cuda/radix.cuh"
#include "sort/cuda/counters.cuh"
#include "sort/plan.h"

namespace baracuda::gpu {
namespace {

using Tuning = BucketTuning;

template <class Bits>
using KeyOf = std::conditional_t<sizeof(Bits) == 8, unsigned long long, uint32_t>;

template <class Bits>
struct Params {
  BucketShape shape;
  KeyOrder<Bits> order;
  const Bits* input;
  int64_t elements;
  uint32_t length, runs, blocks_ahead;
  SortedPrefix out;
  RunSamples samples;
};

// A key and its position, in the order of which no two tie.
template <class Key>
struct Entry {
  Key key;
  uint32_t position;
};

// count -= a < b, where the second pair breaks a tie. A chain of borrows takes half the
// instructions that comparisons compile to.
__device__ __forceinline__ void borrow(uint32_t& count, uint32_t a, uint32_t b) {
  asm("{ .reg .u32 t; sub.cc.u32 t, %1, %2; subc.u32 %0, %0, 0; }" : "+r"(count) : "r"(a), "r"(b));
}
__device__ __forceinline__ void borrow(uint32_t& count, uint32_t a, uint32_t a_tie, uint32_t b,
                                       uint32_t b_tie) {
  asm("{ .reg .u32 t; sub.cc.u32 t, %3, %4; subc.cc.u32 t, %1, %2; subc.u32 %0, %0, 0; }"
      : "+r"(count)
      : "r"(a), "r"(b), "r"(a_tie), "r"(b_tie));
}
__device__ __forceinline__ void borrow(uint32_t& count, unsigned long long a, uint32_t a_tie,
                                       unsigned long long b, uint32_t b_tie) {
  count -= a < b || (a == b && a_tie < b_tie);
}

// The entries in shared memory. A short key shares a word with its position.
template <class Bits>
struct Slots {
  using Key = KeyOf<Bits>;
  static constexpr bool kPacked = sizeof(Bits) == 2;
  static constexpr int kGroup = 4;

  Key* keys;
  uint16_t* positions;

  __device__ void put(uint32_t slot, Entry<Key> entry) const {
    keys[slot] = kPacked ? entry.key << 16 | entry.position : entry.key;
    if (!kPacked) positions[slot] = entry.position;
  }
  __device__ Entry<Key> get(uint32_t slot) const {
    if (kPacked) return {keys[slot] >> 16, static_cast<uint16_t>(keys[slot])};
    return {keys[slot], positions[slot]};
  }
  // Counts those of the kGroup slots from `first` on that come before the entry.
  __device__ void count_below(uint32_t first, Entry<Key> entry, uint32_t& negated_rank) const {
    const auto held = vector_at<kGroup>(keys + first);
    if constexpr (kPacked) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i)
        borrow(negated_rank, held[i], entry.key << 16 | entry.position);
    } else {
      const auto pairs = vector_at<kGroup / 2>(reinterpret_cast<uint32_t*>(positions + first));
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        borrow(negated_rank, held[i], i % 2 ? pairs[i / 2] : pairs[i / 2] << 16, entry.key,
               entry.position << 16);
      }
    }
  }
};

// Maps entries to buckets without changing their order. Ties are spread by their positions, in the
// bits below those that vary, and always for the commonest key, which has a bin to itself.
template <class Key>
struct Estimate {
  struct Place {
    uint32_t bin, fraction;  // of 2^16
  };

  Key low, common;
  int dropped_bits;
  uint32_t key_step, tie_step, position_step, common_bin, scale;
  const uint32_t* bins;  // in the high half, the sampled keys before it; in the low, its own

  __device__ Estimate(Key low, Key high, Key varying, Key common, uint32_t slots)
      : low(low), common(common), position_step(~0u / slots) {
    const int range_bits = 64 - __clzll(high - low | 1);
    dropped_bits = sizeof(Key) == 8 ? max(range_bits - 32, 0) : 0;
    key_step = 1u << (32 - range_bits + dropped_bits);
    asm("" : "+r"(key_step));  // or it becomes a shift, and those are the scarcer
    tie_step = position_step >> min(range_bits + 1 - __ffsll(varying), 31);
    common_bin = (spread({common, 0}) >> (32 - Tuning::kLogBins)) + 1;
  }

  __device__ uint32_t spread(Entry<Key> entry) const {
    return static_cast<uint32_t>((entry.key - low) >> dropped_bits) * key_step +
           entry.position * tie_step;
  }
  __device__ Place place(Entry<Key> entry) const {
    const uint32_t x = spread(entry);
    const bool is_common = entry.key == common;
    return {is_common ? common_bin : (x >> (32 - Tuning::kLogBins)) + (entry.key > common ? 2 : 0),
            (is_common ? entry.position * position_step : x << Tuning::kLogBins) >> 16};
  }
  __device__ uint32_t bucket(Entry<Key> entry) const {
    const Place found = place(entry);
    const uint32_t bin = bins[found.bin];
    return __umulhi(bin + found.fraction * (bin & 0xffff), scale);
  }
};

template <class Bits>
struct RunSort {
  using Key = KeyOf<Bits>;
  static constexpr int kItems = Tuning::items(sizeof(Bits)), kBatch = Tuning::kBatch;

  struct Header {
    Key lows[32], highs[32], varying[32];
    uint32_t totals[32];
  };
  static_assert(sizeof(Header) <= Tuning::kHeaderBytes);

  const Params<Bits>& p;
  char* shared;
  int64_t row;
  uint32_t start, count, slots;  // The slots past `count` hold the greatest key.
  const Bits* input;

  __device__ Header& header() const { return *reinterpret_cast<Header*>(shared); }
  __device__ uint32_t* counter_words() const {
    return reinterpret_cast<uint32_t*>(shared + Tuning::kHeaderBytes);
  }
  __device__ char* slot_memory() const { return shared + p.shape.slot_offset; }

  // A warp owns a stretch of the run, and a thread every 32nd slot of that.
  __device__ uint32_t slot(int item) const {
    return threadIdx.x / 32 * p.shape.stretch + threadIdx.x % 32 + 32 * item;
  }
  __device__ uint32_t stretch_end() const { return (threadIdx.x / 32 + 1) * p.shape.stretch; }
  // Calls body(first item) for the thread's batches of items.
  template <class Body>
  __device__ __forceinline__ void for_each_batch(const Body& body) const {
#pragma unroll
    for (int first = 0; first < kItems; first += kBatch) {
      if (slot(first) >= min(slots, stretch_end())) break;
      body(first);
    }
  }

  // Calls body(write), where write(rank, key, position) stores one result.
  template <class Body>
  __device__ __forceinline__ void with_write(const Body& body) const {
    const int64_t origin = row * p.out.length + start;
    const uint32_t kept = max(min(p.out.length - start, int64_t{count}), int64_t{0});
    Bits* values = static_cast<Bits*>(p.out.values) + origin;
    with_type(p.out.indices.from(origin), [&](auto* indices) {
      asm("" : "+l"(values));  // or each store would add the origin again
      __builtin_assume(__isGlobal(values));
      body([&](uint32_t rank, Bits key, uint32_t position) {
        if (rank >= kept) return;
        Bits value = p.order.decode(key);
        if (p.order.is_shared(key)) value = input[position];
        values[rank] = value;
        indices[rank] = start + position;
      });
    });
  }

  // False, with nothing written, if the buckets are too full. Finds the bits in which keys differ.
  __device__ __forceinline__ bool sort_by_buckets(Key& varying) const {
    const Counters bins{counter_words(), Tuning::kBins};
    // A word of zeros before the buckets is where the first one starts.
    const Counters buckets{bins.words + bins.size + 1, p.shape.bucket_words};
    const Key sampled = p.order.encode(input[(2 * (threadIdx.x % 32) + 1) * count / 64]);
    Key keys[kItems];
    const Bits* const own_input = input + slot(0);
    const int own_count = min(count, stretch_end()) - slot(0);
    const Bits spare = input[0];
#pragma unroll
    for (int k = 0; k < kItems; ++k) keys[k] = 32 * k < own_count ? own_input[32 * k] : spare;
    Counters{bins.words, bins.size + 1 + buckets.size}.clear();
    Key low = sampled, high = sampled;
    for_each_batch([&](int first) {
#pragma unroll
      for (int k = first; k < first + kBatch; ++k) {
        keys[k] = p.order.encode(keys[k]);
        low = min(low, keys[k]), high = max(high, keys[k]), varying |= keys[k] ^ sampled;
      }
    });
    varying = across_block(varying, Key{0}, header().varying, cg::bit_or<Key>{});
    low = across_block(low, low, header().lows, cg::less<Key>{});
    high = across_block(high, high, header().highs, cg::greater<Key>{});
    if (stretch_end() > count) {
#pragma unroll
      for (int k = 0; k < kItems; ++k) keys[k] = 32 * k < own_count ? keys[k] : high;
    }
    if (threadIdx.x == 0) prefetch_later_run();

    const Key common = commonest(sampled);
    if (sizeof(Bits) == 2 && has_runs_of_ties(keys[0], common)) return false;
    Estimate<Key> estimate(low, high, varying, common, slots);
    estimate.scale = ((2 * buckets.size - 1) << 16) / (slots / kBatch);
    estimate.bins = bins.words;
    const auto entry = [&](int k) { return Entry<Key>{keys[k], slot(k)}; };
    // Lanes sample different items, so that no stretch of sorted keys goes unseen.
    for_each_batch([&](int first) {
      const int chosen = threadIdx.x % kBatch;
      Key key = keys[first];
#pragma unroll
      for (int k = 1; k < kBatch; ++k) key = k == chosen ? keys[first + k] : key;
      atomicAdd(bins.words + estimate.place({key, slot(first + chosen)}).bin, 1);
    });
    bins.scan(header().totals, [](uint32_t sum, uint32_t size) { return sum << 16 | size; });

    Vector<uint16_t, kBatch> homes[kItems / kBatch];
    for_each_batch([&](int first) {
      const auto found =
          Vector<uint32_t, kBatch>::of([&](int k) { return estimate.bucket(entry(first + k)); });
#pragma unroll
      for (int k = 0; k < kBatch; ++k) buckets.increment(found[k]);
      homes[first / kBatch] = Vector<uint16_t, kBatch>::of([&](int k) { return found[k]; });
    });
    uint32_t comparisons = 0;
    buckets.scan(header().totals, [&](uint32_t sum, uint32_t word) {
      comparisons += (word & 0xffff) * (word & 0xffff) + (word >> 16) * (word >> 16);
      return Counters::starts(sum, word);
    });
    comparisons = across_block(comparisons, 0u, header().totals, cg::plus<uint32_t>{});
    if (comparisons > slots * Tuning::max_comparisons(sizeof(Bits))) return false;

    const Slots<Bits> placed{reinterpret_cast<Key*>(slot_memory()),
                             reinterpret_cast<uint16_t*>(slot_memory() + slots * sizeof(Key))};
    for_each_batch([&](int first) {
      const auto to = Vector<uint32_t, kBatch>::of(
          [&](int k) { return buckets.increment(homes[first / kBatch][k]); });
#pragma unroll
      for (int k = 0; k < kBatch; ++k) placed.put(to[k], entry(first + k));
    });
    __syncthreads();

    // Each counter now holds its bucket's end. Entries of other buckets count correctly too, so
    // whole groups of slots are compared.
    with_write([&](const auto& write) {
      for (uint32_t own = threadIdx.x; own < slots; own += blockDim.x) {
        const Entry<Key> entry = placed.get(own);
        if (entry.position >= count) continue;
        const uint32_t bucket = estimate.bucket(entry), end = buckets[bucket];
        uint32_t first = buckets[bucket - 1] / placed.kGroup * placed.kGroup, negated_rank = -first;
#pragma unroll 1
        do placed.count_below(first, entry, negated_rank);
        while ((first += placed.kGroup) < end);
        write(-negated_rank, entry.key, entry.position);
      }
    });
    return true;
  }

  __device__ void prefetch_later_run() const {
    const uint32_t block = blockIdx.x + p.blocks_ahead, start = block % p.runs * p.shape.run_length;
    prefetch(p.input, p.elements, int64_t{block / p.runs} * p.length + start, p.shape.run_length);
  }

  // Positions cannot spread ties that lie side by side, as sorted 16-bit keys do. In random order,
  // at most a quarter of such pairs tie.
  __device__ bool has_runs_of_ties(Key key, Key common) const {
    const Key nearby = __shfl_xor_sync(kWholeWarp, key, Tuning::kTieDistance);
    return 2 * __syncthreads_count(key == nearby && key != common) > blockDim.x;
  }

  __device__ static Key commonest(Key key) {
    const uint32_t votes = __popc(__match_any_sync(kWholeWarp, key)) * 32 + threadIdx.x % 32;
    const uint32_t best = across_warp(votes, cg::greater<uint32_t>{});
    return __shfl_sync(kWholeWarp, key, best % 32);
  }

  // A least-significant-digit radix sort of the positions; the keys stay where they are.
  __device__ __forceinline__ void sort_by_digits(Key varying) const {
    Bits* const keys = reinterpret_cast<Bits*>(slot_memory());
    uint16_t* const positions = reinterpret_cast<uint16_t*>(keys + slots);
#pragma unroll 8
    for (uint32_t i = threadIdx.x; i < slots; i += blockDim.x) {
      const Key key = p.order.encode(input[min(i, count - 1)]);
      keys[i] = i < count ? key : ~Key{0};
      positions[i] = i;
    }

    __syncthreads();
    bool descends = false;
#pragma unroll 4
    for (uint32_t i = threadIdx.x + 1; i < count; i += blockDim.x)
      descends |= keys[i] < keys[i - 1];
    if (!__syncthreads_or(descends)) varying = 0;

    const uint32_t lane = threadIdx.x % 32, pitch = p.shape.digit_pitch;
    const Counters counters{counter_words(), Tuning::kDigits * pitch / 2};  // [digit][warp]
#pragma unroll 1
    for (int shift = 0; shift < 8 * sizeof(Bits); shift += 8) {
      if (static_cast<uint8_t>(varying >> shift) == 0) continue;
      counters.clear();
      __syncthreads();
      // No atomics, which would take turns where a warp's keys share a digit.
      uint32_t held[kItems];  // a counter, above a rank among its keys
      for_each_batch([&](int first) {
#pragma unroll
        for (int k = first; k < first + kBatch; ++k)
          held[k] = static_cast<uint8_t>(keys[positions[slot(k)]] >> shift);
#pragma unroll
        for (int k = first; k < first + kBatch; ++k) {
          // In two halves, or ptxas runs out of predicates for sm_100 and later.
          const uint32_t peers = radix::lanes_with<4>(held[k]) & radix::lanes_with<4>(held[k] >> 4);
          const uint32_t counter = held[k] * pitch + threadIdx.x / 32;
          const uint32_t rank = counters[counter] + __popc(peers & ((1u << lane) - 1));
          held[k] = counter << 16 | rank;
          __syncwarp();
          if (peers >> lane == 1) counters[counter] = rank + 1;
          __syncwarp();
        }
      });
      counters.scan(header().totals, Counters::starts);
      for_each_batch([&](int first) {
#pragma unroll
        for (int k = first; k < first + kBatch; ++k)  // now a new slot, above a position
          held[k] = (counters[held[k] >> 16] + held[k]) << 16 | positions[slot(k)];
      });
      __syncthreads();
      for_each_batch([&](int first) {
#pragma unroll
        for (int k = first; k < first + kBatch; ++k) positions[held[k] >> 16] = held[k];
      });
    }
    __syncthreads();
    with_write([&](const auto& write) {
#pragma unroll 4
      for (uint32_t rank = threadIdx.x; rank < count; rank += blockDim.x)
        write(rank, keys[positions[rank]], positions[rank]);
    });
  }

  // The row's last run also pads the samples.
  __device__ void write_samples() const {
    constexpr uint32_t kStride = SortTuning::kSampleStride;
    const Bits* const sorted = static_cast<const Bits*>(p.out.values) + row * p.length;
    const uint32_t end = start + count, last = end == p.length ? p.samples.per_row : end / kStride;
    __syncthreads();
    for (uint32_t sample = start / kStride + threadIdx.x; sample < last; sample += blockDim.x) {
      static_cast<Bits*>(p.samples.data)[row * p.samples.per_row + sample] =
          sample < end / kStride ? sorted[(sample + 1) * kStride - 1] : p.order.last();
    }
  }
};

template <class Bits>
__global__ __launch_bounds__(Tuning::kMaxThreads) void sort_run(
    const __grid_constant__ Params<Bits> p) {
  await_earlier_kernels();
  extern __shared__ uint4 shared[];
  const int64_t row = blockIdx.x / p.runs;
  const uint32_t start = (blockIdx.x - row * p.runs) * p.shape.run_length;
  const uint32_t count = min(p.length - start, p.shape.run_length);
  const RunSort<Bits> sort{p,
                           reinterpret_cast<char*>(shared),
                           row,
                           start,
                           count,
                           static_cast<uint32_t>(round_up(count, 32 * Tuning::kBatch)),
                           p.input + row * p.length + start};
  KeyOf<Bits> varying = 0;
  if (!sort.sort_by_buckets(varying)) sort.sort_by_digits(varying);
  if (p.samples.data) sort.write_samples();
}

template <class Bits>
void sort_runs(const Stream& stream, const SortProblem& problem, const SortArgs& args,
               int64_t run_length, RunSamples samples) {
  const uint32_t runs = ceil_div(problem.length, run_length);
  BucketShape shape(run_length, problem.dtype, stream.target);
  shape.take_idle_warps(problem.rows() * runs, stream.target);
  launch(stream, sort_run<Bits>, problem.rows() * runs, shape.threads, shape.shared_bytes,
         Params<Bits>{shape,
                      {problem.dtype, args.descending},
                      static_cast<const Bits*>(args.input),
                      problem.elements(),
                      static_cast<uint32_t>(problem.length),
                      runs,
                      static_cast<uint32_t>(stream.target.multiprocessors),
                      args.result(problem.length),
                      samples});
}

}  // namespace

void sort_by_buckets(const Stream& stream, const SortProblem& problem, const SortArgs& args,
                     int64_t run_length, RunSamples samples) {
  const int size = size_of(problem.dtype);
  (size == 2   ? sort_runs<uint16_t>
   : size == 4 ? sort_runs<uint32_t>
               : sort_runs<uint64_t>)(stream, problem, args, run_length, samples);
}

}  // namespace baracuda::gpu
