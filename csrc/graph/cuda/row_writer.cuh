// Writes the rows of whole targets, and keeps those of the items of long ones until they are
// merged.
#pragma once

#include "graph/cuda/walk.cuh"
#include "graph/messages.h"

namespace baracuda::gpu {

template <class T, Fold kFold>
struct RowWriter {
  using A = Accumulator<T>;
  using State = typename Folder<A, kFold>::State;
  static constexpr int kWidth = kVectorWidth<T>;
  using States = Vector<State, kWidth>;

  RowWriter(const AggregateProblem& p, const AggregateArgs& args, void* partials)
      : vectors(row_vectors(p)),
        head_vectors_(head_vectors(p)),
        stretches_(stretch_count(p.size)),
        width_(p.width),
        columns_(p.columns()),
        partials_(static_cast<States*>(partials)),
        out_(args.out),
        winners_(args.out_winners),
        padded_(p.width % kWidth != 0),
        few_targets_(p.size.targets < stretches_),
        widens_(p.widens),
        mean_(args.mean),
        smallest_(args.smallest) {}

  uint32_t vectors;

  __device__ uint32_t head_of(uint32_t vector) const { return vector / head_vectors_; }

  // At most one first and one later item of long targets start in a stretch, so slots need no
  // count.
  __device__ States& partial(uint32_t target, uint32_t begin, bool first, uint32_t vector) const {
    const uint32_t stretch = begin / kItemEdges;
    const int64_t slot = first ? stretches_ + (few_targets_ ? target : stretch) : stretch;
    return partials_[slot * vectors + vector];
  }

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
    if constexpr (kFold == Fold::kExtreme) {
      store<T>(out_, at, count, [&](int i) { return edges ? sign * states[i] : 0; });
    } else if constexpr (kFold == Fold::kExtremum) {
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
      partial(item.target, item.begin, item.kind == Item::kFirst, vector) = states;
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

  uint32_t head_vectors_, stretches_;
  int64_t width_, columns_;
  States* partials_;
  void* out_;
  MutableIndices winners_;
  bool padded_, few_targets_, widens_, mean_, smallest_;
};

// One level of the tree over a target's items, whose nodes cover 2^node_shift edges. The second of
// kFanIn sibling nodes stands for them all, and they are merged into the first.
constexpr int kMergeThreads = 128, kMergeVectors = 32;

template <class T, Fold kFold>
__device__ __forceinline__ void merge_siblings(const RowWriter<T, kFold>& writer, const Cut& second,
                                               int node_shift, uint32_t vector) {
  using F = Folder<Accumulator<T>, kFold>;
  using States = typename RowWriter<T, kFold>::States;
  constexpr int kWidth = kVectorWidth<T>, kDepth = 128 / sizeof(States);
  const auto [begin, end] = second.places;
  const int64_t first = second.place - (int64_t{1} << node_shift);
  const int64_t left = ((end - second.place - 1) >> node_shift) + 1;
  const int count = min(left, int64_t{GraphTuning::kFanIn - 1});
  States& eldest = writer.partial(second.target, first, first == begin, vector);
  const States* others = &writer.partial(second.target, second.place, false, vector);
  const int64_t step = (int64_t{writer.vectors} << node_shift) / kItemEdges;

  const States start = eldest;
  typename F::Total totals[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) totals[i] = start[i];
#pragma unroll 1
  for (int done = 0; done < count; done += kDepth) {
    States nodes[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) nodes[k] = others[min(done + k, count - 1) * step];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        totals[i] = F::merge(totals[i], done + k < count ? nodes[k][i] : F::start(0));
      }
    }
  }
  const States merged = States::of([&](int i) { return totals[i]; });
  if (first == begin && count == left)
    return writer.finish(second.target, end - begin, vector, merged);
  eldest = merged;
}

// A block looks for second nodes in 32 stretches, and merges up to kMergeVectors of their columns.
template <class T, Fold kFold>
__global__ __launch_bounds__(kMergeThreads, 6) void merge_items(Adjacency graph,
                                                                RowWriter<T, kFold> writer,
                                                                int node_shift) {
  await_earlier_kernels();
  if (!graph.has_long[0]) return;
  __shared__ Cut seconds[32];
  __shared__ int found;
  const uint32_t parts = (writer.vectors + kMergeVectors - 1) / kMergeVectors;
  if (threadIdx.x < 32) {
    const Cut cut = cut_in(graph, int64_t{blockIdx.x / parts} * 32 + threadIdx.x, node_shift);
    const bool is_second =
        cut.is_inside() &&
        ((cut.place - cut.places.begin) >> node_shift) % GraphTuning::kFanIn == 1;
    const unsigned all = __ballot_sync(kWholeWarp, is_second);
    if (is_second) seconds[__popc(all & ((1u << threadIdx.x) - 1))] = cut;
    if (threadIdx.x == 0) found = __popc(all);
  }
  __syncthreads();
  const uint32_t first = blockIdx.x % parts * kMergeVectors;
  const int vectors = min(writer.vectors - first, uint32_t{kMergeVectors});
  for (int i = threadIdx.x; i < found * vectors; i += kMergeThreads) {
    merge_siblings(writer, seconds[i / vectors], node_shift, first + i % vectors);
  }
}

template <class T, Fold kFold>
void merge_long_targets(const Stream& stream, const Adjacency& graph,
                        const RowWriter<T, kFold>& writer) {
  for (int64_t node = kItemEdges; node < graph.edge_count; node *= GraphTuning::kFanIn) {
    const int64_t blocks =
        ceil_div(graph.edge_count, 32 * node) * ceil_div(writer.vectors, kMergeVectors);
    launch(stream, merge_items<T, kFold>, blocks, kMergeThreads, 0, graph, writer, ceil_log2(node));
  }
}

}  // namespace baracuda::gpu
