// Writes the rows of whole targets, and keeps those of the items of long ones until they are
// merged.
#pragma once

#include "graph/cuda/merge.cuh"
#include "graph/messages.h"

namespace baracuda::gpu {

template <class T, Fold kFold>
struct RowWriter
    : PartialRows<Vector<typename Folder<Accumulator<T>, kFold>::State, kVectorWidth<T>>> {
  using A = Accumulator<T>;
  using State = typename Folder<A, kFold>::State;
  static constexpr int kWidth = kVectorWidth<T>;
  using States = Vector<State, kWidth>;

  RowWriter(const AggregateProblem& p, const AggregateArgs& args, void* partials)
      : PartialRows<States>(p.size, row_vectors(p), partials),
        head_vectors_(head_vectors(p)),
        width_(p.width),
        columns_(p.columns()),
        out_(args.out),
        winners_(args.out_winners),
        padded_(p.width % kWidth != 0),
        widens_(p.widens),
        mean_(args.mean),
        smallest_(args.smallest) {}

  __device__ Folder<A, kFold> folder(uint32_t) const { return {}; }
  __device__ uint32_t head_of(uint32_t vector) const { return vector / head_vectors_; }

  __device__ __forceinline__ void finish(uint32_t target, uint32_t edges, uint32_t vector,
                                         const States& states) const {
    int64_t at = target * columns_ + int64_t{vector} * kWidth;
    int count = kWidth;
    if (padded_) {
      const int64_t column = int64_t{vector % head_vectors_} * kWidth;
      at = target * columns_ + head_of(vector) * width_ + column;
      count = min(width_ - column, int64_t{kWidth});
    }
    [[maybe_unused]] const A sign = smallest_ ? -1 : 1;
    if constexpr (kFold == Fold::kExtremeValue) {
      store<T>(out_, at, count, [&](int i) { return edges ? sign * states[i] : 0; });
    } else if constexpr (kFold == Fold::kExtremeAndEdge) {
      store<T>(out_, at, count, [&](int i) { return edges ? sign * states[i].score : 0; });
      const auto winner = [&](int i) { return edges ? int64_t{states[i].row} : -1; };
      if (winners_.wide) return store<int64_t>(winners_.data, at, count, winner);
      store<int32_t>(winners_.data, at, count, winner);
    } else {
      States values = states;
      if (mean_ && edges) values = States::of([&](int i) { return average(states[i], edges); });
      if (kIsHalf<T> && widens_) return store<A>(out_, at, count, [&](int i) { return values[i]; });
      store<T>(out_, at, count, [&](int i) { return values[i]; });
    }
  }

  __device__ __forceinline__ void write(const Item& item, uint32_t vector,
                                        const States& states) const {
    if (item.kind == Item::kWhole) return finish(item.target, item.count, vector, states);
    if (item.kind != Item::kAbsent)
      this->partial(item.target, item.begin, item.kind == Item::kFirst, vector) = states;
  }

 private:
  template <class Out, class Value>
  __device__ __forceinline__ void store(void* data, int64_t at, int count,
                                        const Value& value) const {
    constexpr int kStep = std::min(kWidth, kVectorWidth<Out>);
    Out* out = static_cast<Out*>(data) + at;
    if (padded_) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (i < count) out[i] = static_cast<Out>(value(i));
      }
      return;
    }
#pragma unroll
    for (int first = 0; first < kWidth; first += kStep) {
      store_once(&vector_at<kStep>(out + first),
                 Vector<Out, kStep>::of([&](int i) { return value(first + i); }));
    }
  }

  uint32_t head_vectors_;
  int64_t width_, columns_;
  void* out_;
  MutableIndices winners_;
  bool padded_, widens_, mean_, smallest_;
};

}  // namespace baracuda::gpu
