// The best few of a query's candidates. Any number is found in rounds of 32, a lane for each.
#pragma once

#include "neighbors/inputs.h"
#include "neighbors/lanes.h"
#include "neighbors/tuning.h"

namespace baracuda::neighbors {

// Candidates are ordered by squared distance, whose bits order as it does, and then by a tag.
template <class T, class Tag>
struct Rank {
  BitsOf<T> distance;
  Tag tag;

  BARACUDA_LANES static Rank of(T distance, Tag tag) {
    return {bit_cast<BitsOf<T>>(distance), tag};
  }
  BARACUDA_LANES static Rank none() { return {~BitsOf<T>{0}, static_cast<Tag>(~Tag{0})}; }

  BARACUDA_LANES bool is_none() const { return distance == none().distance; }
  BARACUDA_LANES bool operator<(const Rank& other) const {
    if constexpr (sizeof(Rank) == 8) {
      return (uint64_t{distance} << 32 | tag) < (uint64_t{other.distance} << 32 | other.tag);
    } else {
      return (distance < other.distance) | ((distance == other.distance) & (tag < other.tag));
    }
  }
};

// Starts as `{}`.
template <class T, class Tag>
class Ranking {
 public:
  using Entry = Rank<T, Tag>;

  // Begins a round for the best `wanted` of those that earlier rounds left, or for 32 of them.
  BARACUDA_LANES void start(int64_t wanted) {
    size_ = wanted < kLanes ? wanted : kLanes;
    bound_ = Entry::none();
    each_lane([&](int lane) { entries_[lane] = Entry::none(); });
  }

  // Whether a candidate, or the least that a box could hold, beats the worst on the list. It is
  // written without 64-bit words, of which a CPU's vectors hold half as many.
  BARACUDA_LANES bool admits(T distance, Tag tag) const {
    const auto bits = bit_cast<BitsOf<T>>(distance);
    return (bits < bound_.distance) | ((bits == bound_.distance) & (tag < bound_.tag));
  }

  // Offers `entry_of(lane)` for the lanes of `mask`.
  template <class EntryOf>
  BARACUDA_LANES void offer(LaneMask mask, const EntryOf& entry_of);

  // Ends the round with `put(rank, tag)` for each entry, and returns how many there are.
  template <class Put>
  BARACUDA_LANES int finish(const Put& put) {
    const LaneMask found =
        lanes_where([&](int lane) { return (lane < size_) & !entries_[lane].is_none(); });
    each_lane_of(found, [&](int lane, int) { put(lane, entries_[lane].tag); });
    floor_ = {bound_.distance, static_cast<Tag>(bound_.tag + 1)};
    return lane_count(found);
  }

  // The last entry of a round that filled its list, and otherwise none.
  BARACUDA_LANES Entry worst() const { return bound_; }

  // All that differs between lanes.
  BARACUDA_LANES PerLane<Entry>& entries() { return entries_; }

 private:
  PerLane<Entry> entries_;  // ascending
  Entry bound_;
  Entry floor_;  // anything less went to an earlier round
  int size_;
};

#ifdef __CUDACC__

BARACUDA_LANES uint32_t from_lane(uint32_t word, int lane) {
  return __shfl_sync(kWholeWarp, word, lane);
}
template <class T, class Tag>
BARACUDA_LANES Rank<T, Tag> from_lane(const Rank<T, Tag>& entry, int lane) {
  return {__shfl_sync(kWholeWarp, entry.distance, lane), __shfl_sync(kWholeWarp, entry.tag, lane)};
}

// A step of a bitonic network, against the lane that differs in the bits of `apart`.
BARACUDA_LANES void exchange(uint32_t& word, int apart, bool keeps_less) {
  const uint32_t other = __shfl_xor_sync(kWholeWarp, word, apart);
  word = keeps_less ? min(word, other) : max(word, other);
}
template <class T, class Tag>
BARACUDA_LANES void exchange(Rank<T, Tag>& entry, int apart, bool keeps_less) {
  const Rank<T, Tag> other{__shfl_xor_sync(kWholeWarp, entry.distance, apart),
                           __shfl_xor_sync(kWholeWarp, entry.tag, apart)};
  if ((other < entry) == keeps_less) entry = other;
}

template <class Value>
BARACUDA_LANES Value descending_over_lanes(Value value) {
#pragma unroll
  for (int top = 0; top < kLaneBits; ++top) {
#pragma unroll
    for (int bit = top; bit >= 0; --bit)  // The first step of a merge mirrors the second run.
      exchange(value, bit == top ? (2 << bit) - 1 : 1 << bit, own_lane() >> bit & 1);
  }
  return value;
}

// The same, in a third of the instructions unless two distances are very close: it first sorts
// words that hold the top of a distance above its lane.
template <class T, class Tag>
BARACUDA_LANES Rank<T, Tag> worst_first(const Rank<T, Tag>& entry) {
  const uint32_t top = entry.distance >> (8 * sizeof(T) - 32);
  const uint32_t word = descending_over_lanes((top & ~(kLanes - 1u)) | own_lane());
  const Rank<T, Tag> sorted = from_lane(entry, word % kLanes);
  const bool rises = sorted < from_lane(sorted, min(own_lane() + 1, kLanes - 1));
  return in_any_lane(rises) ? descending_over_lanes(sorted) : sorted;
}

template <class T, class Tag>
template <class EntryOf>
BARACUDA_LANES void Ranking<T, Tag>::offer(LaneMask mask, const EntryOf& entry_of) {
  if (!mask) return;
  const int lane = own_lane();
  Entry& own = entries_.own;
  Entry fresh = has_lane(mask, lane) ? entry_of(lane) : Entry::none();
  if (fresh < floor_) fresh = Entry::none();
  mask = __ballot_sync(kWholeWarp, fresh < bound_);
  if (lane_count(mask) <= NeighborTuning::kMaxInsertions) {
    for (; mask; mask &= mask - 1) {
      const Entry entry = from_lane(fresh, first_lane(mask)), before = from_lane(own, lane - 1);
      const Entry incoming = (lane > 0) & (entry < before) ? before : entry;
      own = entry < own ? incoming : own;
    }
  } else {
    // The lesser of each pair are the best 32, and rise and fall, so one more merge sorts them.
    fresh = worst_first(fresh);
    if (fresh < own) own = fresh;
#pragma unroll
    for (int bit = kLaneBits - 1; bit >= 0; --bit) exchange(own, 1 << bit, !(lane >> bit & 1));
  }
  bound_ = from_lane(own, size_ - 1);
}

#else

template <class T, class Tag>
template <class EntryOf>
BARACUDA_LANES void Ranking<T, Tag>::offer(LaneMask mask, const EntryOf& entry_of) {
  each_lane_of(mask, [&](int lane, int) {
    const Entry entry = entry_of(lane);
    if (!(entry < bound_) || entry < floor_) return;
    int rank = size_ - 1;
    for (; rank > 0 && entry < entries_[rank - 1]; --rank) entries_[rank] = entries_[rank - 1];
    entries_[rank] = entry;
    bound_ = entries_[size_ - 1];
  });
}

#endif

}  // namespace baracuda::neighbors
