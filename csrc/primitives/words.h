// A word is a key above its position. No two words of a row tie, so the order of words is the
// stable order of keys, and selection needs no rule of its own for ties.
#pragma once

#include "common/ordered_key.h"

namespace baracuda {

template <class Bits, class Position = uint32_t>
struct WordOrder {
  // Short keys lie at the top of 32 bits, where no step needs a mask.
  using Key = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;
  using Word =
      std::conditional_t<sizeof(Bits) == 8 || sizeof(Position) == 8, unsigned __int128, uint64_t>;
  static constexpr int kSpareBits = 8 * (sizeof(Key) - sizeof(Bits));
  static constexpr Key kLastKey = ~Key{0};

  KeyOrder<Bits> exact;
  KeyOrder<Key> raised;
  int position_bits;

  WordOrder(DType dtype, bool descending, int64_t length)
      : exact(dtype, descending), raised(dtype, descending), position_bits(ceil_log2(length)) {
    if (raised.floating) raised.infinity <<= kSpareBits;
  }

  // Its spare bits are arbitrary, but equal in equal keys.
  BARACUDA_INLINE Key key(Bits bits) const { return raised.encode(Key{bits} << kSpareBits); }
  BARACUDA_INLINE Word word(Key key, Position position) const {
    return Word{key >> kSpareBits} << position_bits | position;
  }
  BARACUDA_INLINE Word last_word() const {
    return word(kLastKey, 0) | ((Word{1} << position_bits) - 1);
  }
  BARACUDA_INLINE Bits key_bits(Word word) const { return word >> position_bits; }
  BARACUDA_INLINE Position position(Word word) const {
    return word & ((uint64_t{1} << position_bits) - 1);
  }

  // A word's element, which `read()` supplies where the key does not tell.
  template <class Read>
  BARACUDA_INLINE Bits value(Word word, const Read& read) const {
    const Bits bits = key_bits(word);
    return exact.is_shared(bits) ? read() : exact.decode(bits);
  }
};

}  // namespace baracuda
