// Selection on the CPU. A worker owns a span, and orders its words only as far as the picks need.
#include "primitives/cpu/parallel.h"
#include "primitives/words.h"
#include "select/blend.h"

namespace baracuda::cpu {
namespace {

constexpr int64_t kMaxCounted = 16;      // words that are sorted by counting
constexpr int64_t kMaxSelections = 6;    // more quantiles than this sort the span
constexpr int64_t kScanShare = 8;        // a prefix up to this share of a span is found by a scan
constexpr int64_t kScanBlock = 32;       // keys that are tested together
constexpr int64_t kMinScanSurplus = 24;  // words that a scan keeps beyond the prefix

template <class Word>
void sort_by_counting(Word* words, int64_t count) {
  Word copy[kMaxCounted];
  std::copy_n(words, count, copy);
  for (int64_t i = 0; i < count; ++i) {
    int64_t rank = 0;
    for (int64_t j = 0; j < count; ++j) rank += copy[j] < copy[i];
    words[rank] = copy[i];
  }
}

// Puts the words of ranks [first, end) in their places, and all lesser ones before them. It is a
// quicksort that leaves out the other parts, with no branch on the data in its partition.
template <class Word>
void settle(Word* words, int64_t count, int64_t first, int64_t end, int patience = 96) {
  while (first < count && end > 0) {
    if (count <= kMaxCounted) return sort_by_counting(words, count);
    if (--patience == 0) return std::sort(words, words + count);
    Word &a = words[count / 4], &b = words[count / 2], &c = words[count - 1 - count / 4];
    std::swap((a < b) == (b < c) ? b : (a < c) == (c < b) ? c : a, words[count - 1]);
    const Word pivot = words[count - 1];
    int64_t below = 0;
    for (int64_t i = 0; i < count - 1; ++i) {
      const Word word = words[i];
      words[i] = words[below];
      words[below] = word;
      below += word < pivot;
    }
    std::swap(words[below], words[count - 1]);
    settle(words, below, first, end, patience);
    const int64_t done = below + 1;
    words += done, count -= done, first -= done, end -= done;
  }
}

int64_t scan_room(int64_t wanted) { return wanted + std::max(wanted, kMinScanSurplus); }

bool scans(const Picks& picks, int64_t length) {
  const int64_t wanted = picks.first + picks.count;
  return !picks.depend_on_nans() && length >= std::max(kScanShare * wanted, 2 * scan_room(wanted));
}

struct Sharing {
  Sharing(const Spans& spans, const Picks& picks) {
    const int64_t longest = spans.longest(), wanted = picks.first + picks.count;
    // Spans too short to scan hold all their words.
    const int64_t words = scans(picks, longest) ? kScanShare * scan_room(wanted) : longest;
    const bool has_wide_words = size_of(spans.dtype) == 8 || spans.length > UINT32_MAX;
    worker_bytes =
        round_up((std::min(words, longest) + kScanBlock) * (has_wide_words ? 16 : 8), 128);
    workers =
        std::clamp<int64_t>(spans.elements() / std::max(longest, kTaskElements), 1, kMaxWorkers);
  }

  int64_t worker_bytes, workers;
};

template <class Bits, class Position>
class Selector {
  using Order = WordOrder<Bits, Position>;
  using Word = typename Order::Word;

 public:
  Selector(const Spans& spans, const Picked& out, bool descending, void* scratch)
      : spans_(spans),
        out_(out),
        order_(spans.dtype, descending, spans.length),
        words_(static_cast<Word*>(scratch)) {}

  void select(int64_t line, const Span& span) const {
    const Bits* const data = static_cast<const Bits*>(spans_.data) + spans_.origin(line);
    const Picks& picks = out_.picks;
    const int64_t length = span.length;
    const auto row = [spans = spans_, start = span.start](int64_t i) {
      return spans.row(start + i);
    };
    const auto at = [=, inner = spans_.inner](int64_t i) { return data[row(i) * inner]; };
    const Kept kept = spans_.offsets || spans_.inner > 1
                          ? keep(length, at)
                          : keep(length, [=](int64_t i) { return data[i]; });
    const bool each_alone = picks.depend_on_nans() && picks.count <= 2 * kMaxSelections;
    if (!each_alone) {
      settle(words_, kept.count, picks.first,
             picks.depend_on_nans() ? length : picks.first + picks.count);
    }
    const int64_t origin = out_.origin(spans_.result_row(line, span.segment));
    for (int64_t slot = 0; slot < picks.count; ++slot) {
      const Pick pick = picks.at(slot, length, length - kept.nans);
      if (pick.rank == Pick::kNone) {
        out_.put(origin, slot, Bits{0}, -1, pick.weight);
        continue;
      }
      if (each_alone && slot % 2 == 0) settle(words_, length, pick.rank, pick.rank + 2);
      const int64_t position = order_.position(words_[pick.rank]);
      out_.put(origin, slot, at(position), row(position), pick.weight);
    }
  }

 private:
  struct Kept {
    int64_t count, nans;
  };

  // Makes words of all the keys that the picks may want.
  template <class At>
  Kept keep(int64_t length, At at) const {
    Kept kept{length, 0};
    const int64_t wanted = out_.picks.first + out_.picks.count;
    const int64_t whole = scans(out_.picks, length) ? scan_room(wanted) : length;
    vectorised([=, &kept, order = order_, words = words_] {
      int64_t nans = 0;
      for (int64_t i = 0; i < whole; ++i) {
        words[i] = order.word(order.key(at(i)), i);
        nans += order.exact.is_nan(at(i));
      }
      kept = {whole, nans};
    });
    for (int64_t next = whole; next < length;) {
      settle(words_, kept.count, wanted - 1, wanted);
      const Bits bound = order_.key_bits(words_[wanted - 1]);
      kept.count = wanted;
      next = scan(at, next, length, bound, kept.count, whole);
    }
    return kept;
  }

  // Adds the keys below `bound` until there are `room` words, and returns where it stopped. A key
  // that ties with the bound comes later, and so loses.
  template <class At>
  int64_t scan(At at, int64_t begin, int64_t length, Bits bound, int64_t& count,
               int64_t room) const {
    vectorised([=, &begin, &count, order = order_, words = words_] {
      int64_t next = begin, held = count;
      for (; next < length && held < room; next += kScanBlock) {
        const int64_t size = std::min(kScanBlock, length - next);
        if (size == kScanBlock) {
          Bits least = order.exact.kOnes;
          for (int64_t i = 0; i < kScanBlock; ++i)
            least = std::min(least, order.exact.encode(at(next + i)));
          if (least >= bound) continue;
        }
        for (int64_t i = next; i < next + size; ++i) {
          const auto key = order.key(at(i));
          words[held] = order.word(key, i);
          held += key >> Order::kSpareBits < bound;
        }
      }
      begin = next, count = held;
    });
    return begin;
  }

  const Spans& spans_;
  const Picked& out_;
  const Order order_;
  Word* const words_;
};

template <class Bits, class Position>
void select_as(const Spans& spans, const Picked& out, bool descending, void* scratch) {
  const Sharing sharing(spans, out.picks);
  char* const shares = Workspace(scratch).take(0);
  const int64_t cost = spans.length / spans.num_segments + out.picks.count;
  // Neighbouring columns follow each other, since they share cache lines.
  parallel_for(spans.rows() * spans.num_segments, cost, sharing.workers,
               [&](int64_t begin, int64_t end, int64_t worker) {
                 const Selector<Bits, Position> selector(spans, out, descending,
                                                         shares + worker * sharing.worker_bytes);
                 int64_t segment = begin / spans.rows(), line = begin % spans.rows();
                 for (int64_t i = begin; i < end; ++i) {
                   selector.select(line, spans.span(segment));
                   if (++line == spans.rows()) line = 0, ++segment;
                 }
               });
}

}  // namespace

size_t select_workspace(const Spans& spans, const Picks& picks) {
  const Sharing sharing(spans, picks);
  Workspace counter;
  counter.take(sharing.workers * sharing.worker_bytes);
  return counter.bytes();
}

void select(const Spans& spans, const Picked& out, bool descending, void* workspace) {
  switch_bits(size_of(spans.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    using Narrow = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;
    (spans.length > UINT32_MAX ? select_as<Bits, uint64_t>
                               : select_as<Bits, Narrow>)(spans, out, descending, workspace);
  });
}

void blend(const Blend& job) {
  switch_element(job.dtype, [&](auto zero) {
    parallel_for(job.outer * job.inner, 4, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) blend_one<decltype(zero)>(job, i);
    });
  });
}

}  // namespace baracuda::cpu
