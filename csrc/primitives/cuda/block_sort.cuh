// Sorts a row that lies in shared memory, exactly and stably, with a network of 32-bit words.
//
// A word is a prefix of the key above the slot's position, so no two words tie. Keys of up to 16
// bits fit whole. Wider ones are scaled to the row's own range; the few neighbours that then share
// a prefix are put right by odd-even passes on the whole keys. A row with too many of them is
// sorted again by the digits of the range that is still out of order, which bounds the cost of any
// input.
#pragma once

#include "common/ordered_key.h"
#include "primitives/cuda/network.cuh"

namespace baracuda::gpu {

// KeyOrder's ascending order for 32- and 64-bit elements, in the hardware's own arithmetic.
template <class Bits, bool kFloat>
struct SignedValue {
  using Number = std::conditional_t<kFloat, std::conditional_t<sizeof(Bits) == 4, float, double>,
                                    std::make_signed_t<Bits>>;
  static constexpr Bits kNaN = KeyOrder<Bits>::kMagnitude;

  // False for NaN, which has a prefix to itself and so never needs moving.
  __device__ static bool less(Bits a, Bits b) { return bit_cast<Number>(a) < bit_cast<Number>(b); }
  __device__ static bool negative(Bits x) { return less(x, 0); }
  __device__ static Bits magnitude(Bits x) { return kFloat ? x & kNaN : negative(x) ? -x : x; }

  // max(magnitude, floor), with one magnitude for every NaN.
  __device__ static Bits at_least(Bits x, Bits floor) {
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<Number, float>) {
      float larger;
      asm("max.NaN.f32 %0, %1, %2;"
          : "=f"(larger)
          : "f"(fabsf(bit_cast<float>(x))), "f"(bit_cast<float>(floor)));
      return bit_cast<Bits>(larger);
    }
#endif
    const Number number = bit_cast<Number>(x);
    return kFloat && number != number ? kNaN : max(magnitude(x), floor);
  }
};

template <class Bits, bool kFloat, int kItems>
struct RowSort {
  static constexpr bool kKeyFitsWord = sizeof(Bits) <= 2;
  using Value = SignedValue<Bits, kFloat>;
  using Values = Bits[kItems];
  using Words = uint32_t[kItems];

  Network<kItems> network;
  SharedRow<Bits, kItems> row;
  KeyOrder<Bits> order;
  int length, log_slots;

  // What the slots past the row's end must hold on entry. Zero leaves the row's range as it is.
  __device__ Bits padding() const { return kKeyFitsWord ? order.last() : 0; }

  // Leaves the sorted values in `row`, and their positions in the network's exchange row.
  __device__ __forceinline__ void run() const {
    Values values;
    Words words;
    row.load(network.thread, values);
    if constexpr (kKeyFitsWord) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) words[i] = uint32_t{order.encode(values[i])} << 16 | slot(i);
    } else {
      make_prefix_words(values, words);
    }
    network.sort(words);
#pragma unroll
    for (int i = 0; i < kItems; ++i) words[i] &= slot_mask();
    if constexpr (kKeyFitsWord) {
      fetch(words, values);
    } else {
      __syncthreads();  // the padding has changed
      fetch(words, values);
      if (!(order.flip ? repair<true>(values, words) : repair<false>(values, words))) {
        sort_by_digits(disordered_range(values), words);
        fetch(words, values);
      }
    }
    __syncthreads();
    row.store(network.thread, values);
    network.exchange.store(network.thread, words);
    __syncthreads();
  }

 private:
  __device__ uint32_t slot(int i) const { return network.thread * kItems + i; }
  __device__ uint32_t slot_mask() const { return (1u << log_slots) - 1; }

  __device__ __forceinline__ void fetch(const Words& positions, Values& values) const {
#pragma unroll
    for (int i = 0; i < kItems; ++i) values[i] = row[positions[i]];
  }

  // A thread's exchange chunk, while the network is not using it.
  template <class T>
  __device__ T& mailbox(int thread) const {
    return *reinterpret_cast<T*>(network.exchange.chunk(thread));
  }

  struct Range {
    Bits low, high;
  };

  // The range that covers those of all the row's threads.
  __device__ __forceinline__ Range across_row(Range range) const {
    const auto widen = [&](Range other) {
      range = {min(range.low, other.low), max(range.high, other.high)};
    };
    for (int distance = 1; distance < min(network.row_threads, 32); distance *= 2) {
      widen({__shfl_xor_sync(kWholeWarp, range.low, distance),
             __shfl_xor_sync(kWholeWarp, range.high, distance)});
    }
    if (network.row_threads > 32) {
      if (network.thread % 32 == 0) mailbox<Range>(network.thread) = range;
      __syncthreads();
      for (int other = 0; other < network.row_threads; other += 32) widen(mailbox<Range>(other));
    }
    return range;
  }

  // The row's least magnitude but zero, and its greatest.
  __device__ __forceinline__ Range magnitude_range(const Values& values) const {
    Range range{KeyOrder<Bits>::kOnes, 0};
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      // Less one, zero wraps round to the top and drops out of the minimum.
      range = {min(range.low, Value::magnitude(values[i]) - 1),
               Value::at_least(values[i], range.high)};
    }
    range = across_row(range);
    ++range.low;
    if (kFloat) range.low = min(range.low, order.infinity);
    return range;
  }

  // Spreads the range over the prefixes on each side of the middle one, which zero has to itself.
  __device__ __forceinline__ void make_prefix_words(const Values& values, Words& words) const {
    const Range range = magnitude_range(values);
    const Bits spread = range.high - range.low;
    const int prefix_bits = 31 - log_slots;
    int shift = max(64 - __clzll(spread) - prefix_bits, 0);
    if ((spread >> shift) + 1 >> prefix_bits) ++shift;
    const Bits floor = range.low - min(range.low, Bits{1} << shift);
    const uint32_t step = (order.flip ? -1u : 1u) << log_slots;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const auto prefix = static_cast<uint32_t>(Value::at_least(values[i], floor) - floor >> shift);
      words[i] = prefix * (Value::negative(values[i]) ? -step : step) + (0x80000000 + slot(i));
    }
    const int filled = length - static_cast<int>(slot(0));
    // After a branch that splits a warp, the compiler would guard every loop of the network.
    if (__all_sync(kWholeWarp, filled >= kItems)) return;
    const Bits last = order.last();
    Values padded;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      words[i] = i < filled ? words[i] : ~slot_mask() | slot(i);
      padded[i] = i < filled ? values[i] : last;
    }
    row.store(network.thread, padded);
  }

  // Odd-even transposition, which is stable. False if the block's rows are still out of order.
  template <bool kDescending>
  __device__ __forceinline__ bool repair(Values& values, Words& positions) const {
    constexpr int kLast = kItems - 1;
    struct Ends {
      Bits first, last;
      uint32_t first_position, last_position;
    };
    const auto misplaced = [](Bits a, Bits b) {
      return kDescending ? Value::less(a, b) : Value::less(b, a);
    };
    const auto pass = [&](int start) {
#pragma unroll
      for (int i = start; i < kLast; i += 2) {
        const Bits a = values[i], b = values[i + 1];
        const uint32_t p = positions[i], q = positions[i + 1];
        const bool swap = misplaced(a, b);
        values[i] = swap ? b : a;
        values[i + 1] = swap ? a : b;
        positions[i] = swap ? q : p;
        positions[i + 1] = swap ? p : q;
      }
    };
    const int thread = network.thread;
#pragma unroll 1
    for (int round = 0;; ++round) {
      mailbox<Ends>(thread) = {values[0], values[kLast], positions[0], positions[kLast]};
      __syncthreads();
      const Ends left = mailbox<Ends>(max(thread - 1, 0));
      const Ends right = mailbox<Ends>(min(thread + 1, network.row_threads - 1));
      const bool with_left = thread > 0 && misplaced(left.last, values[0]);
      const bool with_right =
          thread + 1 < network.row_threads && misplaced(values[kLast], right.first);
      bool disorder = with_right;
#pragma unroll
      for (int i = 0; i < kLast; ++i) disorder |= misplaced(values[i], values[i + 1]);
      const int disordered = __syncthreads_count(disorder);
      if (disordered == 0) return true;
      // Each round must leave fewer threads with work, or sorting by digits will be quicker.
      if (disordered << round > blockDim.x * NetworkTuning::kRepairPatience) return false;
      if (with_left) values[0] = left.last, positions[0] = left.last_position;
      if (with_right) values[kLast] = right.first, positions[kLast] = right.first_position;
      pass(1);
      pass(0);
    }
  }

  // The keys that neighbours out of order span. Every key outside it is already in its place.
  __device__ __forceinline__ Range disordered_range(const Values& values) const {
    // repair() has left each thread's first value in its mailbox.
    const bool is_last = network.thread + 1 == network.row_threads;
    Bits next = is_last ? KeyOrder<Bits>::kOnes : order.encode(mailbox<Bits>(network.thread + 1));
    Range range{KeyOrder<Bits>::kOnes, 0};
#pragma unroll
    for (int i = kItems - 1; i >= 0; --i) {
      const Bits key = order.encode(values[i]);
      if (key > next) range = {min(range.low, next), max(range.high, key)};
      next = key;
    }
    __syncthreads();
    range = across_row(range);
    return {min(range.low, range.high), range.high};
  }

  // A least-significant-digit radix sort, whose stable pass is the network. Keys outside the range
  // tie with its ends, and so stay where they are.
  __device__ __forceinline__ void sort_by_digits(Range range, Words& positions) const {
    const int bits = 64 - __clzll(range.high - range.low);
#pragma unroll 1
    for (int shift = 0; __syncthreads_or(shift < bits); shift += 32 - log_slots) {
      Words words;
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        const Bits key = min(max(order.encode(row[positions[i]]), range.low), range.high);
        words[i] = static_cast<uint32_t>((key - range.low) >> shift) << log_slots | slot(i);
      }
      network.sort(words);
      __syncthreads();
      network.exchange.store(network.thread, positions);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kItems; ++i) positions[i] = network.exchange[words[i] & slot_mask()];
    }
  }
};

}  // namespace baracuda::gpu
