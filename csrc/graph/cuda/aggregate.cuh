// Folds each target's messages. A lane owns 16 bytes of one item's columns, and adds its edges in
// order. The items of a long target leave partial rows, which a tree then merges. No step depends
// on another target, so neither do the bits.
#pragma once

#include "graph/cuda/walk.cuh"
#include "graph/messages.h"

namespace baracuda::gpu {

// Where finished and partial rows go.
template <class T, Fold kFold>
struct RowWriter {
  using A = Accumulator<T>;
  using State = typename Folder<A, kFold>::State;
  static constexpr int kWidth = kVectorWidth<T>;
  using States = Vector<State, kWidth>;

  RowWriter(const AggregateProblem& p, const AggregateArgs& args, void* partials)
      : vectors(p.heads * head_vectors(p)),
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
    if constexpr (kFold == Fold::kExtremum) {
      const A sign = smallest_ ? -1 : 1;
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

// How a lane comes by its weights.
enum class WeightLoad {
  kShared,  // with the batch's sources; also for no weights
  kOwn,     // a piece spans several heads
  kVector,  // one for each column
};

template <class A>
struct HeadWeights {
  const A* staged;    // null without weights
  const A* in_place;  // if not null, serves a graph that is not reordered
  int64_t heads;
};

template <class T, Fold kFold, WeightLoad kLoad, int kDepth>
class FoldTask {
  using A = Accumulator<T>;
  using F = Folder<A, kFold>;
  using Writer = RowWriter<T, kFold>;
  static constexpr int kWidth = kVectorWidth<T>;
  static constexpr bool kNamesEdges =
      kLoad == WeightLoad::kVector || kFold == Fold::kExtremum || kFold == Fold::kWinners;

 public:
  struct Fetched {
    uint32_t place, source, edge;
    A weight;
  };

  __device__ FoldTask(const AggregateArgs& args, const Writer& writer,
                      const HeadWeights<A>& weights, uint32_t vector)
      : args_(args),
        writer_(writer),
        heads_(weights.heads),
        vector_(min(vector, writer.vectors - 1)),
        is_spare_(vector >= writer.vectors),
        x_(args.x, vector_),
        column_weights_(args.weights, vector_),
        winners_(args.winners, vector_) {
    weights_ = weights.in_place && !args.graph.reordered[0] ? weights.in_place : weights.staged;
    if (heads_ > 1) {
      const int64_t head = writer.head_of(vector_);
      weights_ += kLoad == WeightLoad::kShared ? head * args.graph.edge_count : head;
    }
  }

  __device__ __forceinline__ Fetched fetch(uint32_t place) const {
    return {place, args_.graph.sources[place], kNamesEdges ? args_.graph.edges[place] : 0,
            kLoad == WeightLoad::kShared && weights_ ? weights_[place] : 1};
  }

  __device__ __forceinline__ void start(const Fetched& fetched, const Item& item) {
    if constexpr (kFold == Fold::kGated)
      own_ = VectorColumn<T, kWidth>(args_.own, vector_)[item.target];
    const auto start = F::start(kFold == Fold::kExtremum ? of_edge(fetched.edge, 0) : 0);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) states_[i] = start;
  }

  __device__ __forceinline__ void consume(Fetched fetched, const Item& item, int done) {
    // Bounded only now, since that waits for the fetch.
    fetched.source = min(fetched.source, args_.graph.source_count - 1);
    fetched.edge = min(fetched.edge, args_.graph.edge_count - 1);
    const int count = item.count - done;
#pragma unroll
    for (int first = 0; first < kBatch; first += kDepth) {
      if (first > 0 && !__any_sync(kWholeWarp, first < count)) break;
      add_edges(fetched, first, count);
    }
  }

  __device__ __forceinline__ void finish(const Item& item) const {
    if (item.kind == Item::kAbsent || is_spare_) return;
    const auto states = Writer::States::of([&](int i) { return states_[i]; });
    if (item.kind == Item::kWhole) return writer_.finish(item.target, item.count, vector_, states);
    writer_.partial(item.target, item.begin, item.kind == Item::kFirst, vector_) = states;
  }

 private:
  // Starts the loads of kDepth edges of the batch, and only then adds them.
  __device__ __forceinline__ void add_edges(const Fetched& fetched, int first, int count) {
    Vector<T, kWidth> rows[kDepth], column_weights[kDepth];
    Vector<uint32_t, kWidth> winners[kDepth];
    A own_weights[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      const int j = first + k;
      const uint32_t source = of_edge(fetched.source, j);
      rows[k] = x_[source];
      if (kLoad == WeightLoad::kOwn)
        own_weights[k] = weights_[uint64_t{of_edge(fetched.place, j)} * heads_];
      if (kLoad == WeightLoad::kVector) {
        column_weights[k] = load_once(&column_weights_[of_edge(fetched.edge, j)]);
      }
      if (kFold == Fold::kWinners) winners[k] = winners_[source];
    }
    const A sign = kFold == Fold::kExtremum && args_.smallest ? -1 : 1;
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      const int j = first + k;
      Message<A> m{};
      if (kFold == Fold::kExtremum || kFold == Fold::kWinners) m.edge = of_edge(fetched.edge, j);
      if (kLoad == WeightLoad::kShared && kFold != Fold::kWinners) {
        m.weight = of_edge(sign * fetched.weight, j);
      }
      if (kLoad == WeightLoad::kOwn) m.weight = sign * own_weights[k];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        m.value = static_cast<A>(rows[k][i]);
        if (kLoad == WeightLoad::kVector) m.weight = sign * static_cast<A>(column_weights[k][i]);
        if (kFold == Fold::kGated) m.own = static_cast<A>(own_[i]);
        if (kFold == Fold::kWinners) m.winner = winners[k][i];
        const auto state = F::add(states_[i], m, static_cast<A>(args_.slope));
        // To meet the last edge again does not change an extremum.
        if (kFold == Fold::kExtremum || j < count) states_[i] = state;
      }
    }
  }

  const AggregateArgs& args_;
  const Writer& writer_;
  const uint32_t heads_, vector_;
  const bool is_spare_;  // past the row's end: it repeats the last lane's work, and writes nothing
  const VectorColumn<T, kWidth> x_, column_weights_;
  const VectorColumn<uint32_t, kWidth> winners_;
  const A* weights_;
  Vector<T, kWidth> own_;
  typename F::State states_[kWidth];
};

template <class T, Fold kFold, WeightLoad kLoad, int kDepth, int kBlocks>
__global__ __launch_bounds__(GraphTuning::kThreads, kBlocks) void fold_items(
    const __grid_constant__ AggregateArgs args, const __grid_constant__ RowWriter<T, kFold> writer,
    HeadWeights<Accumulator<T>> weights, Walk walk) {
  await_earlier_kernels();
  FoldTask<T, kFold, kLoad, kDepth> task(args, writer, weights, row_lane(walk));
  walk_items(args.graph, walk, task);
}

// One level of the tree, whose nodes cover 2^node_shift edges. The thread whose stretch holds the
// start of the second of kFanIn sibling nodes merges one vector of them all into the first.
template <class T, Fold kFold>
__global__ void merge_items(Adjacency graph, RowWriter<T, kFold> writer, int node_shift) {
  await_earlier_kernels();
  using F = Folder<Accumulator<T>, kFold>;
  using States = typename RowWriter<T, kFold>::States;
  constexpr int kWidth = kVectorWidth<T>, kDepth = sizeof(States) > 32 ? 2 : 128 / sizeof(States);
  const uint32_t vector = global_thread() % writer.vectors;
  const Cut cut = cut_in(graph, global_thread() / writer.vectors, node_shift);
  const auto [begin, end] = cut.places;
  if (!cut.is_inside() || ((cut.place - begin) >> node_shift) % GraphTuning::kFanIn != 1) return;

  const int64_t step = int64_t{1} << node_shift, first = cut.place - step;
  const int64_t last = min(first + step * GraphTuning::kFanIn, int64_t{end});
  States& eldest = writer.partial(cut.target, first, first == begin, vector);
  const States start = eldest;
  typename F::Total totals[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) totals[i] = start[i];
  for (int64_t place = cut.place; place < last; place += kDepth * step) {
    States nodes[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      const int64_t at = place + k * step;
      if (at < last) nodes[k] = writer.partial(cut.target, at, false, vector);
    }
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      if (place + k * step >= last) continue;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) totals[i] = F::merge(totals[i], nodes[k][i]);
    }
  }
  const States merged = States::of([&](int i) { return totals[i]; });
  if (first == begin && last == end) return writer.finish(cut.target, end - begin, vector, merged);
  eldest = merged;
}

template <class T, Fold kFold>
void fold_messages(const Stream& stream, const AggregateProblem& p, const AggregateArgs& args,
                   void* scratch) {
  using A = Accumulator<T>;
  Workspace workspace(scratch);
  const AggregateBuffers buffers(workspace, p);
  HeadWeights<A> weights{nullptr, nullptr, p.heads};
  if (p.weighting == Weighting::kHead) {
    stage_weights(stream, p, args, buffers.weights);
    weights.staged = static_cast<const A*>(buffers.weights);
    if (reads_weights_in_place(p)) weights.in_place = args.weights.row<A>(0);
  }

  // Fewer loads are in flight where each edge, or the state, takes more registers.
  constexpr int kDepth = kFold == Fold::kSum ? 8 : 4;
  constexpr int kBlocks = kFold == Fold::kSum || !kIsHalf<T> ? 4 : 3;
  auto kernel = fold_items<T, kFold, WeightLoad::kShared, kDepth, kBlocks>;
  if constexpr (kFold == Fold::kSum &&
                (std::is_same_v<T, float> || std::is_same_v<T, BFloat16>)) {  // KNOB
    const int k = knob("G_KERNEL", 0);                                        // KNOB
    if (k == 1) kernel = fold_items<T, kFold, WeightLoad::kShared, 4, 5>;     // KNOB
    if (k == 2) kernel = fold_items<T, kFold, WeightLoad::kShared, 4, 6>;     // KNOB
    if (k == 3) kernel = fold_items<T, kFold, WeightLoad::kShared, 8, 3>;     // KNOB
    if (k == 4) kernel = fold_items<T, kFold, WeightLoad::kShared, 4, 4>;     // KNOB
  }  // KNOB
  if constexpr (kFold != Fold::kWinners) {
    if (!shares_weights(p)) kernel = fold_items<T, kFold, WeightLoad::kOwn, 4, kBlocks>;
    if constexpr (kFold != Fold::kGated) {
      if (p.weighting == Weighting::kColumn)
        kernel = fold_items<T, kFold, WeightLoad::kVector, 4, 3>;
    }
  }
  const RowWriter<T, kFold> writer(p, args, buffers.partials);
  const Walk walk = aggregate_walk(p, stream.target);
  launch(stream, kernel, walk.blocks, walk.threads, 0, args, writer, weights, walk);

  // A gradient's sums merge as any others do.
  constexpr Fold kMerged = kFold == Fold::kExtremum ? kFold : Fold::kSum;
  for (int64_t node = kItemEdges; node < p.size.edges; node *= GraphTuning::kFanIn) {
    launch_threads(stream, merge_items<T, kMerged>, ceil_div(p.size.edges, node) * writer.vectors,
                   args.graph, RowWriter<T, kMerged>(p, args, buffers.partials), ceil_log2(node));
  }
}

}  // namespace baracuda::gpu
