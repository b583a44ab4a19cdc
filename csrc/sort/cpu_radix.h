// A stable radix sort of positions by key, for msort and for grouping ids.
//
// What moves is one 64-bit word for each element: its position, below as many bits of its key as
// fit. Where a key does not fit, the words that tie are sorted again by the rest of it.
#pragma once

#include "common/parallel.h"
#include "common/workspace.h"

namespace baracuda::cpu {

// The number of bits up to the highest that is set.
inline int bit_width(uint64_t bits) { return bits ? 64 - __builtin_clzll(bits) : 0; }

class RadixSorter {
 public:
  // For up to `length` elements, shared among threads if `threaded`.
  RadixSorter(Workspace& workspace, int64_t length, bool threaded)
      : position_bits_(ceil_log2(length)),
        max_parts_(threaded ? std::clamp<int64_t>(length / kTaskElements, 1, kMaxParts) : 1),
        spare_(workspace.take<uint64_t>(length)),
        counts_(workspace.take<int64_t>(max_parts_ << digit_bits_for(length))) {}

  int64_t position(uint64_t word) const { return word & ((uint64_t{1} << position_bits_) - 1); }

  // Fills `words` with the positions below `count`, in the order of `key_at(position)`.
  template <class KeyAt>
  void sort(uint64_t* words, int64_t count, const KeyAt& key_at) const {
    sort_by_bits_below(64, words, count, key_at, [](int64_t i) { return i; });
  }

 private:
  static constexpr int64_t kMaxParts = 64;
  static constexpr int64_t kInsertionLength = 24;
  static constexpr int kPrefixBits = 33;  // three passes, after which few long keys still tie

  static int digit_bits_for(int64_t count) { return std::clamp(bit_width(count) - 1, 6, 11); }

  int64_t parts_for(int64_t count) const {
    if (max_parts_ == 1) return 1;
    return std::clamp<int64_t>(count / kTaskElements, 1, std::min(max_parts_, thread_count()));
  }

  template <class KeyAt, class PositionAt>
  void sort_by_bits_below(int, uint64_t* words, int64_t count, const KeyAt& key_at,
                          const PositionAt& position_at) const {
    for (int64_t i = 0; i < count; ++i) words[i] = position_at(i);
    std::sort(words, words + count, [&](uint64_t a, uint64_t b) {
      const auto first = key_at(a), second = key_at(b);
      return first < second || (first == second && a < b);
    });
  }

  int position_bits_;
  int64_t max_parts_;
  uint64_t* spare_;
  int64_t* counts_;
};

}  // namespace baracuda::cpu
