// Which ranks of a sorted row are wanted, and where they are written. Both devices, rows and
// segments all read ranks from here.
#pragma once

#include <cmath>

#include "common/ordered_key.h"

namespace baracuda {

// In the order of the names in Python.
enum class Interpolation { kLinear, kLower, kHigher, kMidpoint, kNearest };

// The rank that fills one slot of the output, and its share in a quantile.
struct Pick {
  static constexpr int64_t kNone = -1;  // the slot gets value 0 and position -1

  int64_t rank;
  double weight;
};

struct Picks {
  enum class Kind {
    kRanks,      // `count` ranks from `first` on
    kMedian,     // one slot
    kQuantiles,  // two slots for each quantile: the keys on either side of it
  };

  Kind kind = Kind::kRanks;
  int64_t first = 0, count = 0;
  bool skips_nan = false;  // otherwise a row's first NaN is its median and all its quantiles
  Interpolation interpolation = Interpolation::kLinear;
  double q = 0;
  const double* qs = nullptr;  // in place of `q`, on the row's device

  static Picks ranks(int64_t first, int64_t count) { return {Kind::kRanks, first, count}; }

  // These picks are always of an ascending order, in which NaN comes last.
  BARACUDA_INLINE bool depend_on_nans() const { return kind != Kind::kRanks; }

  // For a row of `length` keys, of which `numbers` are not NaN.
  BARACUDA_INLINE Pick at(int64_t slot, int64_t length, int64_t numbers) const {
    if (kind == Kind::kRanks) return {first + slot < length ? first + slot : Pick::kNone, 0};
    if (length == 0) return {Pick::kNone, 0};
    const bool is_nan = numbers == 0 || (numbers < length && !skips_nan);
    if (kind == Kind::kMedian) return {is_nan ? numbers : (numbers - 1) / 2, 0};

    const double fraction = qs ? qs[slot / 2] : q;
    if (!(fraction >= 0 && fraction <= 1)) return {Pick::kNone, NAN};
    const Pick low = is_nan ? Pick{numbers, 0} : split(fraction, numbers);
    if (slot % 2 == 0) return {low.rank, 1 - low.weight};
    return {low.weight > 0 ? low.rank + 1 : Pick::kNone, low.weight};
  }

 private:
  // The rank at or below a quantile, and the weight of the next one.
  BARACUDA_INLINE Pick split(double fraction, int64_t numbers) const {
#ifdef __CUDA_ARCH__
    const double place = __dmul_rn(fraction, numbers - 1);  // never fused with the subtraction
#else
    const double place = fraction * (numbers - 1);
#endif
    const auto rank = static_cast<int64_t>(place);
    const double rest = place - rank;
    switch (interpolation) {
      case Interpolation::kLinear:
        return {rank, rest};
      case Interpolation::kLower:
        return {rank, 0};
      case Interpolation::kHigher:
        return {rank + (rest > 0), 0};
      case Interpolation::kMidpoint:
        return {rank, rest > 0 ? 0.5 : 0};
      default:  // a tie goes to the even rank
        return {rank + (rest > 0.5 || (rest == 0.5 && rank % 2)), 0};
    }
  }
};

// Outputs of shape [outer, picks.count, inner]. Row `r` is column r % inner of matrix r / inner.
struct Picked {
  Picks picks;
  int64_t inner = 1;
  void* values = nullptr;
  MutableIndices indices;
  double* weights = nullptr;  // only for quantiles

  // The offset of a row's first slot.
  BARACUDA_INLINE int64_t origin(int64_t row) const {
    if (inner == 1) return row * picks.count;
    const int64_t outer = row / inner;
    return outer * picks.count * inner + (row - outer * inner);
  }

  template <class Bits>
  BARACUDA_INLINE void put(int64_t origin, int64_t slot, Bits value, int64_t position,
                           double weight = 0) const {
    const int64_t at = origin + slot * inner;
    static_cast<Bits*>(values)[at] = value;
    indices.set(at, position);
    if (weights) weights[at] = weight;
  }

  // Fills a slot from a sorted row, which is read through `value(rank)` and `position(rank)`.
  template <class Bits, class Value, class Position>
  BARACUDA_INLINE void put_from_sorted(int64_t origin, int64_t slot, int64_t length,
                                       const KeyOrder<Bits>& order, const Value& value,
                                       const Position& position) const {
    const auto is_nan = [&](int64_t rank) { return order.is_nan(value(rank)); };
    int64_t numbers = length;
    if (picks.depend_on_nans() && length > 0 && is_nan(length - 1)) {
      for (int64_t low = 0; low < numbers;) {
        const int64_t middle = (low + numbers) / 2;
        is_nan(middle) ? numbers = middle : low = middle + 1;
      }
    }
    const Pick pick = picks.at(slot, length, numbers);
    if (pick.rank == Pick::kNone) return put(origin, slot, Bits{0}, -1, pick.weight);
    put<Bits>(origin, slot, value(pick.rank), position(pick.rank), pick.weight);
  }
};

}  // namespace baracuda
