// Folds each target's messages. One thread takes all of a target, so threads never affect the bits.
#include "graph/cpu/rows.h"
#include "graph/plan.h"

namespace baracuda::cpu {
namespace {

// The states of kCount columns, few enough to stay in registers. An extremum's edges are held apart
// from its values, so that both fill vectors.
template <class A, Fold kFold, int kCount>
struct Block {
  using State = typename Folder<A, kFold>::State;

  A values[kCount];
  uint32_t edges[kCount];

  State get(int c) const {
    if constexpr (kFold == Fold::kExtremeAndEdge) {
      return {values[c], edges[c]};
    } else {
      return values[c];
    }
  }
  void set(int c, State state) {
    if constexpr (kFold == Fold::kExtremeAndEdge) {
      values[c] = state.score;
      edges[c] = state.row;
    } else {
      values[c] = state;
    }
  }
};

// Single columns come only from heads of one, which need no second half.
constexpr int halves_of(int half_columns) { return half_columns > 1 ? 2 : 1; }

// A block is two halves of kHalf columns. They may overlap, so that one walk over a target's edges
// serves any width between theirs and twice that.
struct Columns {
  uint32_t target;
  int64_t head, halves[2];  // the first column of each
};

template <class T, Fold kFold, bool kByColumn, int kHalf>
auto fold_item(const AggregateProblem& p, const AggregateArgs& args, const Columns& at,
               int64_t begin, int64_t end) {
  using A = Accumulator<T>;
  using F = Folder<A, kFold>;
  const Adjacency& graph = args.graph;
  const A sign = is_extreme(kFold) && args.smallest ? -1 : 1, slope = args.slope;
  const bool weighted = p.weighting == Weighting::kHead, reordered = graph.reordered[0];
  // Without weights every edge reads the same 1, which costs less than a branch.
  static constexpr A kOne = 1;
  const Rows head_weights =
      weighted ? Rows{args.weights.row<A>(0) + at.head, args.weights.row_bytes} : Rows{&kOne};
  const T* own = kFold == Fold::kGated ? args.own.row<T>(at.target) : nullptr;
  // Blocks of less than a few cache lines leave it to the first to ask for the whole row.
  const int64_t asked = kHalf > 8           ? at.halves[1] + kHalf - at.halves[0]
                        : at.halves[0] == 0 ? p.columns()
                                            : 0;
  const Prefetcher prefetcher(graph, args.x, asked * sizeof(T));
  const Rows asked_rows{args.x.row<T>(0) + at.halves[0], args.x.row_bytes};
  Block<A, kFold, halves_of(kHalf) * kHalf> block;
  for (int c = 0; c < halves_of(kHalf) * kHalf; ++c)
    block.set(c, F::start(begin < end ? graph.edge_at(begin) : 0));
  const auto walk = [&](bool prefetches, bool looks_up_edges) {
    for (int64_t place = begin; place < end; ++place) {
      const uint32_t source = graph.source_at(place);
      const uint32_t edge = looks_up_edges ? graph.edge_at(place) : place;
      const T* row = args.x.row<T>(source);
      if (prefetches) prefetcher.ask<1>(graph, asked_rows, row, place);
      const T* weights = kByColumn ? args.weights.row<T>(edge) : nullptr;
      const uint32_t* winners =
          kFold == Fold::kWinners ? args.winners.row<uint32_t>(source) : nullptr;
      const A weight = sign * *head_weights.row<A>(edge);
      unrolled<halves_of(kHalf)>([&](int half) {
        for_each_column<kHalf>([&](int i) {
          const int64_t c = at.halves[half] + i;
          const Message<A> message{kByColumn ? sign * static_cast<A>(weights[c]) : weight,
                                   static_cast<A>(row[c]),
                                   kFold == Fold::kGated ? static_cast<A>(own[c]) : 0, edge,
                                   kFold == Fold::kWinners ? winners[c] : 0};
          block.set(half * kHalf + i, F::add(block.get(half * kHalf + i), message, slope));
        });
      });
    }
  };
  // A narrow sum is slowed by even a branch that is never taken, so it gets loops without them.
  if (kFold != Fold::kSum || kByColumn || kHalf > 8 || reordered) {
    walk(true, reordered);
  } else {
    prefetcher.pays ? walk(true, false) : walk(false, false);
  }
  return block;
}

template <class T, Fold kFold, bool kByColumn, int kHalf>
void fold_block(const AggregateProblem& p, const AggregateArgs& args, const Columns& at) {
  using A = Accumulator<T>;
  using F = Folder<A, kFold>;
  constexpr int kItem = GraphTuning::kItemEdges, kCount = halves_of(kHalf) * kHalf;
  const Places places = args.graph.places_of(at.target);
  const int64_t begin = places.begin, end = places.end;
  const auto item_from = [&](int64_t first) {
    return fold_item<T, kFold, kByColumn, kHalf>(p, args, at, first, std::min(first + kItem, end));
  };
  auto block = item_from(begin);
  if (end - begin > kItem) {
    typename F::Total totals[kCount];
    for (int c = 0; c < kCount; ++c) totals[c] = block.get(c);
    for (int64_t first = begin + kItem; first < end; first += kItem) {
      const auto item = item_from(first);
      for (int c = 0; c < kCount; ++c) totals[c] = F::merge(totals[c], item.get(c));
    }
    for (int c = 0; c < kCount; ++c) block.set(c, totals[c]);
  }

  if (is_extreme(kFold)) {
    const A sign = args.smallest ? -1 : 1;
    for (A& value : block.values) value = begin < end ? sign * value : 0;
  } else if (args.mean && begin < end) {
    for (A& value : block.values) value /= end - begin;
  }
  unrolled<halves_of(kHalf)>([&](int half) {
    const int64_t out = at.target * p.columns() + at.halves[half];
    for (int i = 0; i < kHalf; ++i)
      write_result<T>(args.out, p.widens, out + i, block.values[half * kHalf + i]);
    if constexpr (kFold == Fold::kExtremeAndEdge) {
      switch_indices(args.out_winners.from(out), [&](auto* winners) {
        for (int i = 0; i < kHalf; ++i)
          winners[i] = begin < end ? int64_t{block.edges[half * kHalf + i]} : -1;
      });
    }
  });
}

// Covers each head, which has at least kHalf columns, with blocks.
template <class T, Fold kFold, bool kByColumn, int kHalf>
void fold_blocks(const AggregateProblem& problem, const AggregateArgs& arguments, int64_t first,
                 int64_t last) {
  vectorised([=] {
    const AggregateProblem p = problem;
    const AggregateArgs args = arguments;
    for (int64_t target = first; target < last; ++target) {
      for (int64_t head = 0; head < p.heads; ++head) {
        const auto half_at = [&](int64_t c) {
          return head * p.width + std::min(c, p.width - kHalf);
        };
        for (int64_t done = 0; done < p.width; done += halves_of(kHalf) * kHalf) {
          fold_block<T, kFold, kByColumn, kHalf>(
              p, args,
              {static_cast<uint32_t>(target), head, {half_at(done), half_at(done + kHalf)}});
        }
      }
    }
  });
}

// Rows of one number, where the work around each block would outweigh the block's own.
template <class T>
void sum_numbers(const AggregateProblem& p, const AggregateArgs& args, int64_t first,
                 int64_t last) {
  using A = Accumulator<T>;
  const Adjacency graph = args.graph;
  const Rows x = args.x;
  const auto sum_with = [&](const auto& weight_at) {
    for (int64_t target = first; target < last; ++target) {
      const Places places = graph.places_of(target);
      double total = 0;
      for (int64_t place = places.begin; place < places.end;) {
        const int64_t end = std::min<int64_t>(place + GraphTuning::kItemEdges, places.end);
        A sum = 0;
        for (; place < end; ++place)
          sum += weight_at(place) * static_cast<A>(*x.row<T>(graph.source_at(place)));
        total += sum;
      }
      if (args.mean && places.begin < places.end) total /= places.end - places.begin;
      write_result<T>(args.out, p.widens, target, total);
    }
  };
  const A* weights = args.weights.row<A>(0);
  vectorised([&] {
    if (p.weighting == Weighting::kNone) return sum_with([](int64_t) { return A{1}; });
    if (!graph.reordered[0]) return sum_with([=](int64_t place) { return weights[place]; });
    sum_with([&](int64_t place) { return weights[graph.edge_at(place)]; });
  });
}

// The narrowest blocks that cover a head in the fewest walks. Each size lengthens the build, so
// only float32 has wide ones, and only its sum those that fill all the vector registers.
template <class T, Fold kFold, bool kByColumn>
auto blocks_for(int64_t width) {
  if constexpr (std::is_same_v<T, float>) {
    if constexpr (kFold == Fold::kSum && !kByColumn) {
      const int64_t share = ceil_div(width, ceil_div(width, 96));
      if (share > 64) return fold_blocks<T, kFold, kByColumn, 48>;
      if (share > 48) return fold_blocks<T, kFold, kByColumn, 32>;
      if (share > 32) return fold_blocks<T, kFold, kByColumn, 24>;
    }
    if (width > 16) return fold_blocks<T, kFold, kByColumn, 16>;
  }
  return width > 8    ? fold_blocks<T, kFold, kByColumn, 8>
         : width >= 4 ? fold_blocks<T, kFold, kByColumn, 4>
         : width >= 2 ? fold_blocks<T, kFold, kByColumn, 2>
                      : fold_blocks<T, kFold, kByColumn, 1>;
}

template <class T, Fold kFold>
void fold_targets(const AggregateProblem& p, const AggregateArgs& args) {
  auto fold = blocks_for<T, kFold, false>(p.width);
  if constexpr (kFold == Fold::kSum || is_extreme(kFold)) {
    if (p.weighting == Weighting::kColumn) fold = blocks_for<T, kFold, true>(p.width);
  }
  if (sums_numbers(p)) fold = sum_numbers<T>;
  parallel_for(p.size.edges + p.size.targets, p.columns(), [&](int64_t begin, int64_t end) {
    fold(p, args, target_after(args.graph, begin), target_after(args.graph, end));
  });
}

}  // namespace

void aggregate(const AggregateProblem& p, const AggregateArgs& args) {
  switch_float(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (p.fold == Fold::kSum) return fold_targets<T, Fold::kSum>(p, args);
    if (p.fold == Fold::kExtremeAndEdge) return fold_targets<T, Fold::kExtremeAndEdge>(p, args);
    if (p.fold == Fold::kExtremeValue) return fold_targets<T, Fold::kExtremeValue>(p, args);
    if (p.fold == Fold::kGated) return fold_targets<T, Fold::kGated>(p, args);
    fold_targets<T, Fold::kWinners>(p, args);
  });
}

}  // namespace baracuda::cpu
