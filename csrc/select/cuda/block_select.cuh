// A block closes in on some neighbouring ranks of a span, with a buffer of words in shared memory.
// All its threads must call each function together.
#pragma once

#include "select/cuda/bins.cuh"
#include "select/cuda/source.cuh"
#include "select/plan.h"

namespace baracuda::gpu {

// From `first` to `last`, both included.
struct Ranks {
  uint32_t first, last;
};

template <class Bits>
class BlockSelect {
  using Tuning = SelectTuning;
  static constexpr int kBatch = 4;  // words that a thread reads from the buffer at once

 public:
  using Word = typename WordOrder<Bits>::Word;

  // The start of shared memory. The buffer follows it.
  struct alignas(16) Header {
    Bins bins;
    Bins::Found bin;
    Tally tally;
    uint32_t count;
  };

  static size_t shared_bytes(int64_t capacity) { return sizeof(Header) + capacity * sizeof(Word); }

  __device__ __forceinline__ BlockSelect(void* shared, uint32_t capacity, Word last_word)
      : header_(*static_cast<Header*>(shared)),
        words_(reinterpret_cast<Word*>(&header_ + 1)),
        capacity_(capacity),
        last_word_(last_word) {
    if (threadIdx.x < 32) header_.bins.clear();
  }

  // Of the last pass: how many words it wanted to keep, and what else it saw.
  uint32_t count = 0;
  Tally tally;

  __device__ Word operator[](uint32_t i) const { return words_[i]; }

  __device__ bool holds(Ranks ranks) const {
    return count <= capacity_ && ranks.first >= tally.below && ranks.last - tally.below < count;
  }

  // Fills the buffer with the whole span, or with `size` words from all over it: `clump` neighbours
  // from a scrambled place in each of its equal parts.
  __device__ __forceinline__ void load(const Source<Bits>& source, uint32_t size, uint32_t clump) {
    constexpr int kLoads = 8;
    const bool is_whole = size == source.length;
    const int log_clump = 31 - __clz(clump);
    const uint64_t part = (uint64_t{source.length >> log_clump} << 16) / max(size >> log_clump, 1u);
    const auto index = [&](uint32_t i) {
      const uint32_t which = i >> log_clump;
      uint32_t scrambled = (which + 1) * 0x9e3779b9;
      scrambled = (scrambled ^ scrambled >> 15) * 0x85ebca6b;
      const uint32_t place = (which * part >> 16) + __umulhi(scrambled, part >> 16);
      return (place << log_clump) + (i & (clump - 1));
    };
    const Word least_nan = source.order.word(source.order.kLastKey, 0);
    bool has_nan = false;
    begin_pass();
    Tally own;
#pragma unroll 1
    for (uint32_t base = threadIdx.x; base < size; base += kLoads * blockDim.x) {
      uint32_t indices[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) indices[i] = min(base + i * blockDim.x, size - 1);
      if (!is_whole) {
#pragma unroll
        for (int i = 0; i < kLoads; ++i) indices[i] = index(indices[i]);
      }
      Word read[kLoads];
      source.read(indices, read);
      Word* const first = words_ + base;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (base + i * blockDim.x < size) first[i * blockDim.x] = read[i];
        has_nan |= read[i] >= least_nan;
      }
    }
#pragma unroll 1
    for (uint32_t i = threadIdx.x; has_nan && source.counts_nans && i < size; i += blockDim.x) {
      if (words_[i] >= least_nan) own.count_nan(source.order.position(words_[i]));
    }
    end_pass(own);
    count = size;
  }

  // Fills the buffer with the words in a bracket. `spill(word)` gets those that do not fit.
  template <class Spill>
  __device__ __forceinline__ void filter(const Source<Bits>& source, uint32_t begin, uint32_t end,
                                         Bracket<Word> bracket, const Spill& spill) {
    begin_pass();
    end_pass(source.filter(begin, end, bracket, [&](Word word) {
      const uint32_t place = atomicAdd(&header_.count, 1u);
      place < capacity_ ? void(words_[place] = word) : spill(word);
    }));
  }

  // From a sample in the buffer, a bracket that very likely holds what are these ranks in it.
  __device__ __forceinline__ Bracket<Word> guess(float first, float last, float deviations) {
    const float margin = sample_margin(last, count, deviations);
    const float low = first - sample_margin(first, count, deviations), high = last + margin;
    const Ranks ranks{static_cast<uint32_t>(fmaxf(low, 0)), static_cast<uint32_t>(high)};
    return enclose(*this, count, ranks, 1 + static_cast<uint32_t>(margin / 6));
  }

  // A bracket around some ranks among `word_at[0]` to `word_at[size - 1]`, with fewer than `slack`
  // more words at each end. It is open at an end that the ranks reach.
  template <class Words>
  __device__ __forceinline__ Bracket<Word> enclose(const Words& word_at, uint32_t size, Ranks ranks,
                                                   uint32_t slack) {
    Bracket<Word> bracket{0, last_word_};
    Bin bin{};
#pragma unroll 1
    for (int end = ranks.first == 0; end < 2; ++end) {
      const uint32_t rank = end ? ranks.last : ranks.first;
      if (end && rank + 1 >= size) break;
      if (rank - bin.below >= bin.count) bin = narrow(word_at, size, rank, slack);
      end ? bracket.high = bin.low + bin.width : bracket.low = bin.low;
    }
    return bracket;
  }

  // Leaves only these ranks of the span and a few neighbours in the buffer, sorted.
  __device__ __forceinline__ void sort_around(Ranks ranks) {
    ranks = {ranks.first - tally.below, ranks.last - tally.below};
    if (count - (ranks.last - ranks.first) > 2 * Tuning::kFinalSlack)
      keep_only(enclose(*this, count, ranks, Tuning::kFinalSlack));
    count <= Tuning::kMaxCountedWords ? sort_by_counting() : sort_by_network();
  }

 private:
  // The `count` words from `low` to `low + width`, which `below` others precede.
  struct Bin {
    Word low, width;
    uint32_t below, count;
  };

  __device__ __forceinline__ void begin_pass() {
    __syncthreads();
    if (threadIdx.x == 0) header_.tally = {}, header_.count = 0;
    __syncthreads();
  }

  __device__ __forceinline__ void end_pass(const Tally& own) {
    own.add_to(header_.tally);
    __syncthreads();
    tally = header_.tally;
    count = header_.count;
  }

  // A radix select: each pass counts the next digit of the words that agree with the rank's so far.
  template <class Words>
  __device__ __forceinline__ Bin narrow(const Words& word_at, uint32_t size, uint32_t rank,
                                        uint32_t slack) {
    Bin found{0, last_word_, 0, size};
    int shift = __popcll(static_cast<uint64_t>(last_word_));
    if constexpr (sizeof(Word) > 8) shift += __popcll(static_cast<uint64_t>(last_word_ >> 64));
    // Only a sample can hold a word twice, and so run out of digits.
    while (found.count > slack && shift > 0) {
      shift = max(shift - Tuning::kLogBins, 0);
#pragma unroll 1
      for (uint32_t base = threadIdx.x; base < size; base += kBatch * blockDim.x) {
        Word offsets[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          offsets[i] = word_at[min(base + i * blockDim.x, size - 1)] ^ found.low;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const bool is_in = base + i * blockDim.x < size && offsets[i] <= found.width;
          header_.bins.add(is_in ? uint32_t(offsets[i] >> shift) : Bins::kCount);
        }
      }
      __syncthreads();
      if (threadIdx.x < 32) {
        const Bins::Found bin = header_.bins.find(rank - found.below);
        if (threadIdx.x == 0) header_.bin = bin;
      }
      __syncthreads();
      const Bins::Found bin = header_.bin;
      found = {found.low | Word{bin.digit} << shift, (Word{1} << shift) - 1,
               found.below + bin.below, bin.count};
    }
    return found;
  }

  // In place: a round writes only over words that have been read.
  __device__ __forceinline__ void keep_only(Bracket<Word> bracket) {
    Tally own;
    const uint32_t below = tally.below;
    begin_pass();
#pragma unroll 1
    for (uint32_t base = 0; base < count; base += kBatch * blockDim.x) {
      Word held[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        held[i] = words_[min(base + i * blockDim.x + threadIdx.x, count - 1)];
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (base + i * blockDim.x + threadIdx.x >= count) break;
        own.below += held[i] < bracket.low;
        if (held[i] >= bracket.low && held[i] <= bracket.high)
          words_[atomicAdd(&header_.count, 1u)] = held[i];
      }
    }
    end_pass(own);
    tally.below += below;
  }

  __device__ __forceinline__ void sort_by_counting() {
    constexpr int kOwn = Tuning::kMaxCountedWords / 32;
    Word held[kOwn] = {};
    uint32_t ranks[kOwn] = {};
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (threadIdx.x + i * blockDim.x >= count) break;
      held[i] = words_[threadIdx.x + i * blockDim.x];
#pragma unroll 4
      for (uint32_t other = 0; other < count; ++other) ranks[i] += words_[other] < held[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (threadIdx.x + i * blockDim.x < count) words_[ranks[i]] = held[i];
    }
    __syncthreads();
  }

  // A bitonic sort whose comparators all point one way, so that it needs no padding. In a pass, a
  // thread takes eight words, `step` apart, through three stages. Between the first pass and the
  // last, each eight neighbours are permuted, which spreads them over the banks.
  __device__ __forceinline__ void sort_by_network() {
    const auto spread = [](uint32_t i) { return i ^ (i >> 4 & 7); };
#pragma unroll 1
    for (uint32_t run = 4; run < count; run *= 2) {
#pragma unroll 1
      for (uint32_t stride = run; stride > 0; stride /= 8) {
        const uint32_t step = max(stride / 4, 1u), mirror = stride == run ? step - 1 : 0;
        const bool is_last = stride < 8 && 2 * run >= count;
#pragma unroll 1
        for (uint32_t group = threadIdx.x;; group += blockDim.x) {
          const uint32_t first = 8 * group - 7 * (group & (step - 1));
          if (first >= count) break;
          const auto place = [&](int i) { return (first + i * step) ^ (i < 4 ? 0 : mirror); };
          Word held[8];
#pragma unroll
          for (int i = 0; i < 8; ++i)
            held[i] = place(i) < count ? words_[run == 4 ? place(i) : spread(place(i))] : ~Word{0};
          const auto stage = [&](int distance) {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
              const Word a = held[i], b = held[i ^ distance];
              if (i < (i ^ distance) && b < a) held[i] = b, held[i ^ distance] = a;
            }
          };
          if (run == 4) stage(1), stage(3), stage(1);
          // A stage that is not due finds its pairs in order.
          stride == run ? stage(7) : stage(4);
          stage(2), stage(1);
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            if (place(i) < count) words_[is_last ? place(i) : spread(place(i))] = held[i];
          }
        }
        __syncthreads();
      }
    }
  }

  Header& header_;
  Word* const words_;
  const uint32_t capacity_;
  const Word last_word_;
};

}  // namespace baracuda::gpu
