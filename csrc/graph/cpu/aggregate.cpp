// Folds each target's messages. One thread takes all of a target, so threads never affect the bits.
#include "graph/cpu/rows.h"

namespace baracuda::cpu {
namespace {

template <class T, Fold kFold>
class TargetFolder {
  using A = Accumulator<T>;
  using F = Folder<A, kFold>;
  using State = typename F::State;
  static constexpr int kColumns = GraphTuning::kCpuColumns, kItemEdges = GraphTuning::kItemEdges;
  // Edges that a sum adds in one pass over its states.
  static constexpr int kFused = kFold == Fold::kSum ? 4 : 1;

 public:
  TargetFolder(const AggregateProblem& p, const AggregateArgs& args) : p_(p), args_(args) {}

  void fold(uint32_t target) {
    for (int64_t head = 0; head < p_.heads; ++head) {
      for (int64_t done = 0; done < p_.width; done += kColumns) {
        const int count = std::min<int64_t>(kColumns, p_.width - done);
        fold_run({target, head, head * p_.width + done, count});
      }
    }
  }

 private:
  // Some columns of one head of one target.
  struct Run {
    uint32_t target;
    int64_t head, column;
    int count;
  };

  void fold_run(const Run& run) {
    const auto [begin, end] = args_.graph.places_of(run.target);
    const bool has_parts = end - begin > kItemEdges;
    int64_t first = begin;
    do {
      fold_item(run, first, std::min<int64_t>(first + kItemEdges, end));
      for (int c = 0; has_parts && c < run.count; ++c) {
        totals_[c] = first == begin ? states_[c] : F::merge(totals_[c], states_[c]);
      }
    } while ((first += kItemEdges) < end);
    for (int c = 0; has_parts && c < run.count; ++c) states_[c] = totals_[c];
    finish(run, end - begin);
  }

  void fold_item(const Run& run, int64_t place, int64_t end) {
    const State start = F::start(place < end ? args_.graph.edge_at(place) : 0);
    if (run.count == 1 && p_.weighting != Weighting::kColumn) {
      State state = start;  // in a register
      for (; place < end; ++place)
        add_edges<1, false>({run.target, run.head, run.column, 1}, place, &state);
      states_[0] = state;
      return;
    }
    std::fill_n(states_, run.count, start);
    if constexpr (kFold == Fold::kSum || kFold == Fold::kExtremum) {
      if (p_.weighting == Weighting::kColumn) {
        for (; place < end; ++place) add_edges<1, true>(run, place, states_);
      }
    }
    if constexpr (kFused > 1) {
      for (; place + kFused <= end; place += kFused) add_edges<kFused, false>(run, place, states_);
    }
    for (; place < end; ++place) add_edges<1, false>(run, place, states_);
  }

  template <int kEdges, bool kByColumn>
  void add_edges(const Run& run, int64_t place, State* __restrict states) const {
    const Adjacency& graph = args_.graph;
    const A sign = kFold == Fold::kExtremum && args_.smallest ? -1 : 1, slope = args_.slope;
    const T* own = kFold == Fold::kGated ? args_.own.row<T>(run.target) + run.column : nullptr;
    const T *rows[kEdges], *column_weights[kEdges];
    const uint32_t* winners[kEdges];
    uint32_t edges[kEdges];
    A weights[kEdges];
    for (int k = 0; k < kEdges; ++k) {
      if (run.column == 0 && run.count > 1)
        prefetch_source<T>(graph, args_.x, p_.columns(), place + k);
      const uint32_t source = graph.source_at(place + k);
      edges[k] = graph.edge_at(place + k);
      rows[k] = args_.x.row<T>(source) + run.column;
      weights[k] = sign * head_weight(edges[k], run.head);
      if (kByColumn) column_weights[k] = args_.weights.row<T>(edges[k]) + run.column;
      if (kFold == Fold::kWinners) winners[k] = args_.winners.row<uint32_t>(source) + run.column;
    }
    BARACUDA_INDEPENDENT
    for (int c = 0; c < run.count; ++c) {
      State state = states[c];
      for (int k = 0; k < kEdges; ++k) {
        state =
            F::add(state,
                   {kByColumn ? sign * static_cast<A>(column_weights[k][c]) : weights[k],
                    static_cast<A>(rows[k][c]), kFold == Fold::kGated ? static_cast<A>(own[c]) : 0,
                    edges[k], kFold == Fold::kWinners ? winners[k][c] : 0},
                   slope);
      }
      states[c] = state;
    }
  }

  A head_weight(uint32_t edge, int64_t head) const {
    if (p_.weighting != Weighting::kHead) return 1;
    if (kIsHalf<T> && p_.weight_dtype == p_.dtype)
      return static_cast<A>(args_.weights.row<T>(edge)[head]);
    return args_.weights.row<A>(edge)[head];
  }

  void finish(const Run& run, uint32_t edges) {
    const int64_t first = run.target * p_.columns() + run.column;
    if constexpr (kFold == Fold::kExtremum) {
      const A sign = args_.smallest ? -1 : 1;
      for (int c = 0; c < run.count; ++c) {
        write_result<T>(args_.out, false, first + c, edges ? sign * states_[c].score : 0);
      }
      switch_indices(args_.out_winners.from(first), [&](auto* winners) {
        for (int c = 0; c < run.count; ++c) winners[c] = edges ? int64_t{states_[c].row} : -1;
      });
    } else {
      if (args_.mean && edges) {
        for (int c = 0; c < run.count; ++c) states_[c] /= edges;
      }
      for (int c = 0; c < run.count; ++c)
        write_result<T>(args_.out, p_.widens, first + c, states_[c]);
    }
  }

  const AggregateProblem p_;
  const AggregateArgs args_;
  alignas(64) State states_[kColumns];
  typename F::Total totals_[kColumns];
};

// The first target with at least `work` edges and targets before it.
int64_t target_after(const Adjacency& graph, int64_t work) {
  int64_t low = 0, high = graph.target_count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (graph.places_of(middle).begin + middle < work) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

template <class T, Fold kFold>
void fold_targets(const AggregateProblem& p, const AggregateArgs& args) {
  parallel_for(p.size.edges + p.size.targets, p.columns(), [&](int64_t begin, int64_t end) {
    const int64_t first = target_after(args.graph, begin), last = target_after(args.graph, end);
    vectorised([=] {
      TargetFolder<T, kFold> folder(p, args);
      for (int64_t target = first; target < last; ++target) folder.fold(target);
    });
  });
}

}  // namespace

void aggregate(const AggregateProblem& p, const AggregateArgs& args) {
  switch_float(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (p.fold == Fold::kSum) return fold_targets<T, Fold::kSum>(p, args);
    if (p.fold == Fold::kExtremum) return fold_targets<T, Fold::kExtremum>(p, args);
    if (p.fold == Fold::kGated) return fold_targets<T, Fold::kGated>(p, args);
    fold_targets<T, Fold::kWinners>(p, args);
  });
}

}  // namespace baracuda::cpu
