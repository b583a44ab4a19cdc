// A stable radix sort of positions by key, for msort and for grouping ids.
//
// What moves is one word for each element: its position, below as many bits of its key as fit. No
// two words are equal, so any sort of words is stable. Each step sorts by some leading bits and
// hands the runs that still tie to the next, which fetches the rest of the keys if it has to.
#pragma once

#include <numeric>
#include <utility>

#include "common/workspace.h"
#include "primitives/cpu/parallel.h"

namespace baracuda::cpu {

struct RadixSorterTuning {
  static constexpr int kMaxDigitBits = 11;
  static constexpr int kMinDigitBits = 6;
  static constexpr int64_t kMaxParts = 64;
  static constexpr int64_t kInsertionLength = 24;
  // Longer runs are first split by their leading digit, into buckets that stay in the cache.
  static constexpr int64_t kCacheLength = 1 << 17;
  // Few keys tie on this many bits beyond the logarithm of their count, even with an exponent.
  static constexpr int kSurplusBits = 14;
};

// The number of bits up to the highest that is set.
inline int bit_width(uint64_t bits) { return bits ? 64 - __builtin_clzll(bits) : 0; }

// What sorting up to `length` words needs beside them.
struct RadixScratch {
  RadixScratch(Workspace& workspace, int64_t length, bool threaded)
      : position_bits(ceil_log2(length)),
        max_parts(threaded
                      ? std::clamp<int64_t>(length / kTaskElements, 1, RadixSorterTuning::kMaxParts)
                      : 1),
        spare(workspace.take<uint64_t>(length)),
        counts(workspace.take<int64_t>(length > RadixSorterTuning::kCacheLength
                                           ? max_parts << RadixSorterTuning::kMaxDigitBits
                                           : 0)) {}

  int position_bits;
  int64_t max_parts;
  uint64_t* spare;
  int64_t* counts;  // one histogram for each part
};

// How keys become words. The top bit stays clear, so that signed comparisons order words too.
struct Packing {
  uint64_t least = 0;  // subtracted from each key
  int dropped_bits = 0;
  int key_bits = 0;
  int position_bits = 0;
  bool exact = true;  // equal key bits mean equal keys
  bool in_order = false;

  uint64_t word(uint64_t key, int64_t position) const {
    return (key - least) >> dropped_bits << position_bits | position;
  }
  int64_t position(uint64_t word) const { return word & ((uint64_t{1} << position_bits) - 1); }
  uint64_t key_if_exact(uint64_t word) const {
    return (word >> position_bits << dropped_bits) + least;
  }
};

// `KeyAt` maps a position to an unsigned key, and is cheap to copy.
template <class KeyAt>
class RadixSorter {
 public:
  RadixSorter(const RadixScratch& scratch, const KeyAt& key_at)
      : scratch_(scratch), key_at_(key_at) {}

  // Fills `words` with the positions below `count`, in the order of their keys.
  Packing sort(uint64_t* words, int64_t count) const {
    const Packing packing = pack(words, count);
    sort_packed({words, scratch_.spare, words, count}, packing);
    return packing;
  }

  // The steps before and after, for a caller that has a faster way to sort the words themselves.
  Packing pack(uint64_t* words, int64_t count) const {
    return pack(words, count, [](int64_t i) { return i; });
  }
  void settle_ties(uint64_t* words, int64_t count, const Packing& packing) const {
    sort_ties({words, scratch_.spare, words, count}, packing, 0);
  }

 private:
  using Tuning = RadixSorterTuning;
  using Key = std::invoke_result_t<KeyAt, int64_t>;

  // Words that agree on all but their last key bits. They end up in `result`: `words` or `spare`.
  struct Run {
    uint64_t *words, *spare, *result;
    int64_t count;

    Run slice(int64_t begin, int64_t end) const {
      return {words + begin, spare + begin, result + begin, end - begin};
    }
    Run swapped() const { return {spare, words, result, count}; }
  };

  struct Digit {
    int shift, bits;

    int64_t values() const { return int64_t{1} << bits; }
    int64_t operator()(uint64_t word) const { return word >> shift & (values() - 1); }
  };

  struct Survey {
    Key least, greatest;
    Key varying;   // the bits in which any two keys differ
    Key descents;  // not 0 if any key is below the one before it
  };

  // A run that fits the cache may be one of several that threads sort at once, so it stays serial.
  int64_t parts_of(int64_t count) const {
    return count > Tuning::kCacheLength ? parts_for(count, scratch_.max_parts) : 1;
  }

  template <class PositionAt>
  Survey survey(int64_t count, PositionAt position_at) const {
    Survey found[Tuning::kMaxParts];
    const int64_t parts = parts_of(count);
    for_each_part(count, parts, [&](int64_t part, int64_t begin, int64_t end) {
      vectorised([=, key_at = key_at_, out = found + part] {
        const Key first = key_at(position_at(0));
        Survey s{first, first, 0, 0};
        for (int64_t i = std::max<int64_t>(begin, 1); i < end; ++i) {
          const Key key = key_at(position_at(i));
          s.least = key < s.least ? key : s.least;
          s.greatest = key > s.greatest ? key : s.greatest;
          s.varying |= key ^ first;
          s.descents |= key < key_at(position_at(i - 1));
        }
        *out = s;
      });
    });
    return std::accumulate(found + 1, found + parts, found[0], [](Survey a, Survey b) {
      return Survey{std::min(a.least, b.least), std::max(a.greatest, b.greatest),
                    static_cast<Key>(a.varying | b.varying),
                    static_cast<Key>(a.descents | b.descents)};
    });
  }

  // Keeps only the bits that tell these keys apart, so close keys take few passes.
  template <class PositionAt>
  Packing pack(uint64_t* words, int64_t count, PositionAt position_at) const {
    const Survey keys = survey(count, position_at);
    const int range_bits = bit_width(keys.greatest - keys.least);
    const int constant_bits = keys.varying ? __builtin_ctzll(keys.varying) : 0;
    const int dropped = std::max(constant_bits, range_bits - (63 - scratch_.position_bits));
    const Packing packing{keys.least,
                          dropped,
                          range_bits - dropped,
                          scratch_.position_bits,
                          dropped == constant_bits,
                          !keys.descents};
    for_each_part(count, parts_of(count), [&](int64_t, int64_t begin, int64_t end) {
      vectorised([=, key_at = key_at_] {
        for (int64_t i = begin; i < end; ++i) {
          const int64_t position = position_at(i);
          words[i] = packing.word(key_at(position), position);
        }
      });
    });
    return packing;
  }

  void sort_packed(const Run& run, const Packing& packing) const {
    if (!packing.in_order) sort_run(run, packing, packing.key_bits);
  }

  // Sorts a run whose words differ in their last `bits` key bits at most.
  void sort_run(Run run, const Packing& packing, int bits) const {
    if (bits > 0 && run.count > Tuning::kCacheLength) return split(run, packing, bits);
    if (run.count <= Tuning::kInsertionLength) {
      insertion_sort(run);
      bits = 0;
    } else if (bits > 0) {
      const int log_count = bit_width(run.count - 1);
      const int most = std::clamp(log_count, Tuning::kMinDigitBits, Tuning::kMaxDigitBits);
      const int passes = ceil_div(std::min(bits, log_count + Tuning::kSurplusBits), most);
      const int digit_bits = std::min<int>(most, ceil_div(bits, passes));
      bits = std::max(bits - passes * digit_bits, 0);
      for (int pass = 0; pass < passes; ++pass) {
        const Digit digit{packing.position_bits + bits + pass * digit_bits, digit_bits};
        if (sort_by_digit(run, digit)) run = run.swapped();
      }
    }
    if (run.words != run.result) {
      for_each_part(run.count, parts_of(run.count), [&](int64_t, int64_t begin, int64_t end) {
        std::copy(run.words + begin, run.words + end, run.result + begin);
      });
      run = run.swapped();
    }
    sort_ties(run, packing, bits);
  }

  // The run is in order but for its last `bits` key bits, and for those that were dropped.
  void sort_ties(const Run& run, const Packing& packing, int bits) const {
    if (bits == 0 && packing.exact) return;
    const int shift = packing.position_bits + bits;
    const auto tie = [shift](uint64_t a, uint64_t b) { return (a ^ b) >> shift == 0; };
    uint64_t *first = run.words, *const end = run.words + run.count;
    while ((first = std::adjacent_find(first, end, tie)) != end) {
      uint64_t* last = std::find_if_not(first, end, [&](uint64_t w) { return tie(w, *first); });
      const Run ties = run.slice(first - run.words, last - run.words);
      if (bits > 0) {
        sort_run(ties, packing, bits);
      } else {
        const auto position_at = [=](int64_t i) { return packing.position(first[i]); };
        sort_packed(ties, pack(ties.words, ties.count, position_at));
      }
      first = last;
    }
  }

  static void insertion_sort(Run run) {
    for (int64_t i = 1; i < run.count; ++i) {
      const uint64_t word = run.words[i];
      int64_t place = i;
      for (; place > 0 && run.words[place - 1] > word; --place) {
        run.words[place] = run.words[place - 1];
      }
      run.words[place] = word;
    }
  }

  template <class Count>
  static void count_digits(Run run, Digit digit, Count* counts) {
    std::fill_n(counts, digit.values(), 0);
    read_ahead(
        run.count, [=](int64_t i) { return digit(run.words[i]); },
        [=](int64_t, int64_t value) { ++counts[value]; });
  }

  template <class Count>
  static void scatter(Run run, Digit digit, Count* places, uint64_t* out) {
    read_ahead(
        run.count, [=](int64_t i) { return run.words[i]; },
        [=](int64_t, uint64_t word) { out[places[digit(word)]++] = word; });
  }

  // Moves the run to its spare, unless all its words have the same digit.
  __attribute__((noinline)) static bool sort_by_digit(Run run, Digit digit) {
    uint32_t counts[1 << Tuning::kMaxDigitBits];
    count_digits(run, digit, counts);
    if (counts[digit(run.words[0])] == run.count) return false;
    std::exclusive_scan(counts, counts + digit.values(), counts, uint32_t{0});
    scatter(run, digit, counts, run.spare);
    return true;
  }

  // All threads distribute the run by its leading digit; then each takes whole buckets.
  __attribute__((noinline)) void split(const Run& run, const Packing& packing, int bits) const {
    const int digit_bits = ceil_div(bits, ceil_div(bits, Tuning::kMaxDigitBits));
    bits -= digit_bits;
    const Digit digit{packing.position_bits + bits, digit_bits};
    const int64_t parts = parts_of(run.count), buckets = digit.values();
    const auto counts_of = [&](int64_t part) { return scratch_.counts + part * buckets; };
    for_each_part(run.count, parts, [&](int64_t part, int64_t begin, int64_t end) {
      count_digits(run.slice(begin, end), digit, counts_of(part));
    });
    int64_t starts[(1 << Tuning::kMaxDigitBits) + 1];
    for (int64_t b = 0, total = 0; b <= buckets; ++b) {
      starts[b] = total;
      for (int64_t part = 0; part < parts && b < buckets; ++part) {
        total += std::exchange(counts_of(part)[b], total);
      }
    }
    for_each_part(run.count, parts, [&](int64_t part, int64_t begin, int64_t end) {
      scatter(run.slice(begin, end), digit, counts_of(part), run.spare);
    });

    const auto sort_buckets = [&](int64_t begin, int64_t end, bool large) {
      for (int64_t b = begin; b < end; ++b) {
        const Run bucket = run.swapped().slice(starts[b], starts[b + 1]);
        if ((bucket.count > Tuning::kCacheLength) == large) sort_run(bucket, packing, bits);
      }
    };
    // Floats crowd into neighbouring buckets, so buckets are shared out by where they start.
    const auto first_from = [&](int64_t i) {
      return std::lower_bound(starts, starts + buckets, i) - starts;
    };
    parallel_for(run.count, 1, parts, [&](int64_t begin, int64_t end, int64_t) {
      sort_buckets(first_from(begin), first_from(end), false);
    });
    sort_buckets(0, buckets, true);
  }

  const RadixScratch& scratch_;
  KeyAt key_at_;
};

}  // namespace baracuda::cpu
