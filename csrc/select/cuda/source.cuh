// A span of keys in global memory, and the one fast pass over it.
#pragma once

#include "common/launch.cuh"
#include "common/vector.cuh"
#include "primitives/spans.h"
#include "primitives/words.h"

namespace baracuda::gpu {

// The words from `low` to `high`, both included.
template <class Word>
struct Bracket {
  Word low, high;
};

// What a pass has seen beside the words that it kept.
struct Tally {
  uint32_t below = 0, nans = 0, first_nan = UINT32_MAX;

  __device__ __forceinline__ void count_nan(uint32_t position) {
    ++nans;
    first_nan = min(first_nan, position);
  }

  // Adds the tallies of a whole warp to a total in shared or global memory.
  template <class Total>
  __device__ __forceinline__ void add_to(Total& total) const {
    uint32_t sum = below;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    if (threadIdx.x % 32 == 0 && sum > 0) atomicAdd(&total.below, sum);
    if (nans == 0) return;
    atomicAdd(&total.nans, nans);
    atomicMin(&total.first_nan, first_nan);
  }
};

// A contiguous row, a segment that is read through its grouping, or a list of keys from either.
template <class Bits>
struct Source {
  using Order = WordOrder<Bits>;
  using Key = typename Order::Key;
  using Word = typename Order::Word;

  const Spans& spans;
  const Bits* data;
  uint32_t length;
  Order order;
  bool counts_nans;
  bool grouped = false;
  uint32_t start = 0;                   // of a segment, in grouped order
  const uint32_t* positions = nullptr;  // of a list's keys

  __device__ __forceinline__ int64_t row(uint32_t i) const {
    return grouped ? spans.row(start + i) : i;
  }
  __device__ __forceinline__ Bits at(uint32_t i) const {
    return grouped ? data[row(i) * spans.inner] : data[i];
  }

  // Turns indices into words, with all the loads in flight together.
  template <int kCount>
  __device__ __forceinline__ void read(uint32_t (&indices)[kCount], Word (&words)[kCount]) const {
    Bits values[kCount];
    if (grouped) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = at(indices[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = data[indices[i]];
    }
    if (positions) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) indices[i] = positions[indices[i]];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) words[i] = order.word(order.key(values[i]), indices[i]);
  }

  __device__ __forceinline__ Word word(Bits value, uint32_t i) const {
    return order.word(order.key(value), positions ? positions[i] : i);
  }
  __device__ __forceinline__ Word operator[](uint32_t i) const { return word(at(i), i); }

  // The block reads [begin, end) and calls `keep(word)` for the words in the bracket. Most keys are
  // dismissed by a comparison or two, and only the others become words.
  template <class Keep>
  __device__ __forceinline__ Tally filter(uint32_t begin, uint32_t end, Bracket<Word> bracket,
                                          const Keep& keep) const {
    Tally tally;
    const auto examine = [&](Bits value, uint32_t i) {
      const Word found = word(value, i);
      if (counts_nans && order.exact.is_nan(value)) tally.count_nan(i);
      if (found < bracket.low) {
        ++tally.below;
      } else if (found <= bracket.high) {
        keep(found);
      }
    };
    const uint32_t unaligned = -reinterpret_cast<uintptr_t>(data + begin) % 16 / sizeof(Bits);
    const uint32_t head = grouped ? 0 : min(unaligned, end - begin), first = begin + head;
    const uint32_t vectors = (end - first) / kWidth, tail = (end - first) % kWidth;
    if (threadIdx.x < head + tail) {
      const uint32_t i = threadIdx.x < head ? begin + threadIdx.x : end - 1 - (threadIdx.x - head);
      examine(at(i), i);
    }

    // Both loops take whole warps: a lane that ran ahead would load its next batch alone.
#pragma unroll 1
    for (uint32_t vector = threadIdx.x; (vector & ~31) < vectors; vector += kVectors * blockDim.x) {
      const auto index = [&](uint32_t item) {
        return first + (vector + item / kWidth * blockDim.x) * kWidth + item % kWidth;
      };
      const Batch batch = load(first, vector, vectors);
      // Between them, the threads ask for the block's next batch.
      const uint32_t ahead = vector - threadIdx.x + kVectors * (blockDim.x + threadIdx.x);
      if (!grouped && ahead < vectors) prefetch(data + first + ahead * kWidth);
      uint32_t present = 0;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (vector + v * blockDim.x < vectors) present |= ((1u << kWidth) - 1) << v * kWidth;
      }

      // Keys that tie with an end of the bracket are dismissed too, if their positions allow it.
      Key low = order.key_bits(bracket.low), high = order.key_bits(bracket.high);
      if (!positions) {
        low += index(kItems - 1) < order.position(bracket.low) && low < order.exact.kOnes;
        high -= index(0) > order.position(bracket.high) && high > 0;
      }
      const Outside outside = dismiss(batch, low, high);
      tally.below += __popc(outside.below & present);
#pragma unroll 1
      for (uint32_t hits = present & ~outside.below & ~outside.above; __any_sync(kWholeWarp, hits);
           hits &= hits - 1) {
        const uint32_t item = __ffs(hits) - 1;
        if (hits) examine(batch.select(item), index(item));
      }
    }
    return tally;
  }

 private:
  static constexpr int kWidth = kVectorWidth<Bits>;
  // A thread's items fit the bits of a mask, and 64-bit ones must leave registers for their words.
  static constexpr int kVectors = sizeof(Bits) == 8 ? 4 : 32 / kWidth;
  static constexpr int kItems = kVectors * kWidth;

  // A thread's elements, packed as they are in memory.
  struct Batch {
    static constexpr int kPerUnit = sizeof(Key) / sizeof(Bits), kUnits = kItems / kPerUnit;

    Key units[kUnits];

    __device__ __forceinline__ Bits operator[](int i) const {
      return units[i / kPerUnit] >> i % kPerUnit * 8 * sizeof(Bits);
    }

    // The same for an item that is known only at run time. Registers cannot be indexed.
    __device__ __forceinline__ Bits select(uint32_t i) const {
      Batch left = *this;
#pragma unroll
      for (int half = kUnits / 2; half > 0; half /= 2) {
#pragma unroll
        for (int u = 0; u < kUnits / 2; ++u) {
          if (u < half) left.units[u] = i & half * kPerUnit ? left.units[u + half] : left.units[u];
        }
      }
      return left.units[0] >> i % kPerUnit * 8 * sizeof(Bits);
    }
  };

  // A bit for each item whose key is surely below `low`, or above `high`. A NaN that has to be
  // counted is neither.
  struct Outside {
    uint32_t below = 0, above = 0;
  };

  __device__ __forceinline__ Outside dismiss(const Batch& batch, Key low, Key high) const {
    if constexpr (sizeof(Bits) == 4) {
      if (order.exact.floating) return dismiss_floats<float>(batch, low, high);
    } else if constexpr (sizeof(Bits) == 2) {
      if (order.exact.floating && spans.dtype == DType::kFloat16)
        return dismiss_floats<Float16>(batch, low, high);
      if (order.exact.floating) return dismiss_floats<BFloat16>(batch, low, high);
    }
    low <<= Order::kSpareBits;
    high = ~(~high << Order::kSpareBits);
    Outside outside;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const Key key = order.key(batch[i]);
      if (key < low) outside.below |= 1u << i;
      if (key > high && !(sizeof(Bits) == 8 && counts_nans && key == Order::kLastKey))
        outside.above |= 1u << i;
    }
    return outside;
  }

  // Making keys would take most of the pass. The sign of a difference takes two instructions, and
  // that of NaN is clear, which dismisses nothing.
  template <class Float>
  __device__ __forceinline__ Outside dismiss_floats(const Batch& batch, Bits low, Bits high) const {
    const auto number = [](Bits bits) { return static_cast<float>(bit_cast<Float>(bits)); };
    const auto negatives = [&](float scale, Bits key) {
      // Adding zero makes -0.0 positive, so that equal numbers never differ by -0.0.
      const float offset = __fmaf_rn(number(order.exact.decode(key)), -scale, 0);
      uint32_t signs = 0;
#pragma unroll
      for (int i = kItems - 1; i >= 0; --i)
        signs = __funnelshift_l(bit_cast<uint32_t>(__fmaf_rn(number(batch[i]), scale, offset)),
                                signs, 1);
      return signs;
    };
    // The least and the greatest key bound nothing, and need not stand for a number.
    const float direction = order.exact.flip ? -1 : 1;
    return {low > 0 ? negatives(direction, low) : 0,
            high < order.exact.kOnes ? negatives(-direction, high) : 0};
  }

  // Vectors past the end repeat the last one.
  __device__ __forceinline__ Batch load(uint32_t first, uint32_t vector, uint32_t vectors) const {
    const auto index = [&](int i) {
      return first + min(vector + i / kWidth * blockDim.x, vectors - 1) * kWidth + i % kWidth;
    };
    Batch batch{};
    if (grouped) {
#pragma unroll
      for (int i = 0; i < kItems; ++i)
        batch.units[i / Batch::kPerUnit] |= Key{at(index(i))}
                                            << i % Batch::kPerUnit * 8 * sizeof(Bits);
      return batch;
    }
    constexpr int kVectorUnits = kVectorWidth<Key>;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const Vector<Key, kVectorUnits> part =
          vector_at<kVectorUnits>(reinterpret_cast<const Key*>(data + index(v * kWidth)));
#pragma unroll
      for (int u = 0; u < kVectorUnits; ++u) batch.units[v * kVectorUnits + u] = part[u];
    }
    return batch;
  }
};

}  // namespace baracuda::gpu
