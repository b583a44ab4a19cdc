// Folds each target's messages. A lane owns a few vectors of one item's columns, and adds its edges
// in order. The items of a long target leave partial rows, which a tree then merges. No step
// depends on another target, so neither do the bits.
#pragma once

#include "graph/cuda/row_writer.cuh"

namespace baracuda::gpu {

// How a lane comes by its weights.
enum class WeightLoad {
  kShared,  // with the batch's sources; also for no weights
  kOwn,     // the batch's lanes are in several heads
  kVector,  // one for each column
};

template <class A>
struct HeadWeights {
  const A* given;   // if not null, serves a graph that is not reordered
  const A* staged;  // if not null, serves the others
  int64_t heads;

  // Null without weights.
  __device__ const A* table(const Adjacency& graph) const {
    return given && (!staged || !graph.reordered[0]) ? given : staged;
  }
  // Otherwise the table is by place.
  __device__ bool is_by_edge(const Adjacency& graph) const {
    return given && !staged && graph.reordered[0];
  }
};

// A lane holds kLaneVectors vectors, and has the loads of kDepth edges in flight.
template <class T, Fold kFold, WeightLoad kLoad, int kLaneVectors, int kDepth>
class FoldTask {
  using A = Accumulator<T>;
  using F = Folder<A, kFold>;
  using Writer = RowWriter<T, kFold>;
  static_assert(kLaneVectors == 1 || (kFold == Fold::kSum && kLoad == WeightLoad::kShared));
  static constexpr int kWidth = kVectorWidth<T>;
  static constexpr bool kNamesEdges =
      kLoad == WeightLoad::kVector || kFold == Fold::kExtremeAndEdge || kFold == Fold::kWinners;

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
        vector_(min(vector, writer.vectors - 1 - (kLaneVectors - 1) * kBatch)),
        is_spare_(vector >= writer.vectors),
        x_(args.x, vector_),
        column_weights_(args.weights, vector_),
        winners_(args.winners, vector_) {
    weights_ = weights.table(args.graph);
    by_edge_ =
        kLoad == WeightLoad::kShared && kFold != Fold::kWinners && weights.is_by_edge(args.graph);
    if (heads_ > 1) {
      const int64_t head = writer.head_of(vector_);
      weights_ += kLoad == WeightLoad::kShared ? head * args.graph.edge_count : head;
    }
  }

  __device__ __forceinline__ Fetched fetch(uint32_t place) const {
    Fetched fetched{place, args_.graph.sources[place], kNamesEdges ? args_.graph.edges[place] : 0,
                    1};
    // A weight that is found by edge is read beside the rows. Until then its register holds the
    // edge.
    if (by_edge_) {
      fetched.weight = bit_cast<A>(BitsOf<A>{args_.graph.edges[place]});
    } else if (kLoad == WeightLoad::kShared && weights_) {
      fetched.weight = weights_[place];
    }
    return fetched;
  }

  __device__ __forceinline__ void start(const Fetched& fetched, const Item& item) {
    if constexpr (kFold == Fold::kGated)
      own_ = VectorColumn<T, kWidth>(args_.own, vector_)[item.target];
    const auto start = F::start(kFold == Fold::kExtremeAndEdge ? of_edge(fetched.edge, 0) : 0);
#pragma unroll
    for (int i = 0; i < kLaneVectors * kWidth; ++i) states_[i] = start;
  }

  __device__ __forceinline__ void consume(Fetched fetched, const Item& item, int done) {
    // Bounded only now, since that waits for the fetch.
    fetched.source = min(fetched.source, args_.graph.source_count - 1);
    fetched.edge = min(fetched.edge, args_.graph.edge_count - 1);
    if (by_edge_) {
      fetched.weight = weights_[Adjacency::at_most(bit_cast<BitsOf<A>>(fetched.weight),
                                                   args_.graph.edge_count - 1)];
    }
    const int count = item.count - done;
#pragma unroll
    for (int first = 0; first < kBatch; first += kDepth) {
      if (first > 0 && !__any_sync(kWholeWarp, first < count)) break;
      add_edges(fetched, first, count);
    }
  }

  __device__ __forceinline__ void finish(const Item& item) const {
    if (is_spare_) return;
#pragma unroll
    for (int s = 0; s < kLaneVectors; ++s) {
      writer_.write(item, vector_ + s * kBatch,
                    Writer::States::of([&](int i) { return states_[s * kWidth + i]; }));
    }
  }

 private:
  // Starts the loads of kDepth edges of the batch, and only then adds them.
  __device__ __forceinline__ void add_edges(const Fetched& fetched, int first, int count) {
    Vector<T, kWidth> rows[kDepth][kLaneVectors], column_weights[kDepth];
    Vector<uint32_t, kWidth> winners[kDepth];
    A own_weights[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      const int j = first + k;
      const uint32_t source = of_edge(fetched.source, j);
#pragma unroll
      for (int s = 0; s < kLaneVectors; ++s) rows[k][s] = (&x_[source])[s * kBatch];
      if (kLoad == WeightLoad::kOwn)
        own_weights[k] = weights_[uint64_t{of_edge(fetched.place, j)} * heads_];
      if (kLoad == WeightLoad::kVector) {
        column_weights[k] = load_once(&column_weights_[of_edge(fetched.edge, j)]);
      }
      if (kFold == Fold::kWinners) winners[k] = winners_[source];
    }
    const A sign = is_extreme(kFold) && args_.smallest ? -1 : 1;
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      const int j = first + k;
      Message<A> m{};
      if (kFold == Fold::kExtremeAndEdge || kFold == Fold::kWinners)
        m.edge = of_edge(fetched.edge, j);
      if (kLoad == WeightLoad::kShared && kFold != Fold::kWinners) {
        m.weight = of_edge(sign * fetched.weight, j);
      }
      if (kLoad == WeightLoad::kOwn) m.weight = sign * own_weights[k];
#pragma unroll
      for (int i = 0; i < kLaneVectors * kWidth; ++i) {
        m.value = static_cast<A>(rows[k][i / kWidth][i % kWidth]);
        if (kLoad == WeightLoad::kVector) m.weight = sign * static_cast<A>(column_weights[k][i]);
        if (kFold == Fold::kGated) m.own = static_cast<A>(own_[i]);
        if (kFold == Fold::kWinners) m.winner = winners[k][i];
        const auto state = F::add(states_[i], m, static_cast<A>(args_.slope));
        // To meet the last edge again does not change an extremum.
        if (is_extreme(kFold) || j < count) states_[i] = state;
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
  bool by_edge_;
  Vector<T, kWidth> own_;
  typename F::State states_[kLaneVectors * kWidth];
};

template <class T, Fold kFold, WeightLoad kLoad, int kLaneVectors, int kDepth, int kBlocks>
__global__ __launch_bounds__(GraphTuning::kManyThreads, kBlocks) void fold_items(
    const __grid_constant__ AggregateArgs args, const __grid_constant__ RowWriter<T, kFold> writer,
    HeadWeights<Accumulator<T>> weights, Walk walk) {
  await_earlier_kernels();
  FoldTask<T, kFold, kLoad, kLaneVectors, kDepth> task(args, writer, weights,
                                                       first_vector<kLaneVectors>(row_lane(walk)));
  walk_items(args.graph, walk, task);
}

// Rows of one number. kBatch lanes share out an item's edges, and add their sums at the end.
template <class T>
__global__ void sum_numbers(AggregateArgs args, RowWriter<T, Fold::kSum> writer,
                            HeadWeights<Accumulator<T>> given, int64_t stretches) {
  await_earlier_kernels();
  using A = Accumulator<T>;
  constexpr int kDepth = 4;
  const Adjacency& graph = args.graph;
  const A* weights = given.table(graph);
  const bool by_edge = given.is_by_edge(graph);
  const int64_t team = global_thread() / kBatch;
  const Item item =
      team < stretches ? later_item(graph, team) : first_item(graph, team - stretches);
  A sum = 0;
#pragma unroll 1
  for (int first = threadIdx.x % kBatch; first < item.count; first += kDepth * kBatch) {
    uint32_t sources[kDepth], keys[kDepth];
    A factors[kDepth];
    T values[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      const uint32_t place = item.begin + min(first + k * kBatch, item.count - 1);
      sources[k] = graph.sources[place];
      keys[k] = by_edge ? graph.edges[place] : place;
    }
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      factors[k] = weights ? weights[min(keys[k], graph.edge_count - 1)] : 1;
      values[k] = *args.x.row<T>(min(sources[k], graph.source_count - 1));
    }
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      if (first + k * kBatch < item.count) sum += factors[k] * static_cast<A>(values[k]);
    }
  }
  for (int distance = 1; distance < kBatch; distance *= 2)
    sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  if (threadIdx.x % kBatch == 0)
    writer.write(item, 0, Vector<A, kVectorWidth<T>>::of([&](int) { return sum; }));
}

template <class T, Fold kFold>
void fold_first_level(const Stream& stream, const AggregateProblem& p, const AggregateArgs& args,
                      const RowWriter<T, kFold>& writer,
                      const HeadWeights<Accumulator<T>>& weights) {
  // A state of one number for each column, and nothing else, leaves registers for more loads.
  constexpr bool kLight = kFold == Fold::kSum || kFold == Fold::kExtremeValue;
  constexpr int kBlocks = kLight || !kIsHalf<T> ? kLeanBlocks : kRoomyBlocks;
  constexpr int kDepth = kLight && sizeof(T) < 8 ? 8 : 4;
  // 16-bit rows are bound by their conversions, and gain nothing from more vectors in a lane.
  constexpr int kLaneVectors =
      kFold == Fold::kSum && !kIsHalf<T> ? GraphTuning::kSumLaneVectors : 1;
  const bool shared = shares_weights(p) && p.weighting != Weighting::kColumn;
  const Teams teams = aggregate_teams(p, shared ? kLaneVectors : 1, stream.target);
  const auto run = [&](auto kernel) {
    const Walk walk(p.size, teams, stream.target);
    launch(stream, kernel, walk.blocks, walk.threads, 0, args, writer, weights, walk);
  };
  if constexpr (kFold == Fold::kSum) {
    if (sums_numbers(p)) {
      const int64_t stretches = stretch_count(p.size);
      return launch_threads(stream, sum_numbers<T>, (stretches + p.size.targets) * kBatch, args,
                            writer, weights, stretches);
    }
  }
  if constexpr (kLaneVectors > 1) {
    if (teams.lane_vectors > 1)
      return run(fold_items<T, kFold, WeightLoad::kShared, kLaneVectors, 4, kBlocks>);
  }
  if constexpr (kFold == Fold::kSum || is_extreme(kFold)) {
    if (p.weighting == Weighting::kColumn) {
      return run(fold_items<T, kFold, WeightLoad::kVector, 1, 4, kRoomyBlocks>);
    }
  }
  if constexpr (kFold != Fold::kWinners) {
    if (!shared) return run(fold_items<T, kFold, WeightLoad::kOwn, 1, 4, kBlocks>);
  }
  run(fold_items<T, kFold, WeightLoad::kShared, 1, kDepth, kBlocks>);
}

template <class T, Fold kFold>
void fold_messages(const Stream& stream, const AggregateProblem& p, const AggregateArgs& args,
                   void* scratch) {
  using A = Accumulator<T>;
  Workspace workspace(scratch);
  const AggregateBuffers buffers(workspace, p, stream.target);
  HeadWeights<A> weights{nullptr, nullptr, p.heads};
  if (p.weighting == Weighting::kHead && reads_weights_in_place(p))
    weights.given = args.weights.row<A>(0);
  if (stages_weights(p, stream.target)) {
    stage_weights(stream, p, args, buffers.weights);
    weights.staged = static_cast<const A*>(buffers.weights);
  }
  fold_first_level(stream, p, args, RowWriter<T, kFold>(p, args, buffers.partials), weights);
  // A gradient's sums merge as any others do.
  constexpr Fold kMerged = is_extreme(kFold) ? kFold : Fold::kSum;
  merge_long_targets(stream, args.graph, RowWriter<T, kMerged>(p, args, buffers.partials));
}

}  // namespace baracuda::gpu
