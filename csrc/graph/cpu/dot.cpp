// The dots of each edge, taken by target so that one of the two rows is already in the cache.
#include "graph/cpu/rows.h"

namespace baracuda::cpu {
namespace {

// The work around a short dot costs more than its terms. So this many edges of a target share one
// loop over the columns, its loads of the target's row, and one sum of their lanes.
constexpr int kTogether = 4;

// A fixed number of lanes, so that the bits do not depend on the CPU's vectors. As plain arrays
// they would not stay in registers.
template <class A, int kCount>
struct Packed {
  typedef A Vector __attribute__((vector_size(kCount * sizeof(A))));

  template <class Item>
  static Packed of(const Item& item) {
    A items[kCount];
    for_each_column<kCount>([&](int i) { items[i] = item(i); });
    Packed made;
    memcpy(&made.all, items, sizeof(items));
    return made;
  }

  Vector all;
};

// The sums of neighbouring lanes, first of `a` and then of `b`.
template <class A>
Packed<A, 4> add_neighbours(const Packed<A, 4>& a, const Packed<A, 4>& b) {
  using Vector = typename Packed<A, 4>::Vector;
  return {Vector{a.all[0], a.all[2], b.all[0], b.all[2]} +
          Vector{a.all[1], a.all[3], b.all[1], b.all[3]}};
}

// A lane for the total of each.
template <class A, int kLanes>
Packed<A, kTogether> totals_of(const Packed<A, kLanes> (&sums)[kTogether]) {
  if constexpr (kLanes == 4) {
    return add_neighbours(add_neighbours(sums[0], sums[1]), add_neighbours(sums[2], sums[3]));
  } else {
    using Half = typename Packed<A, 4>::Vector;
    Packed<A, 4> folded[kTogether];
    unrolled<kTogether>([&](int k) {
      const auto all = sums[k].all;
      folded[k].all = Half{all[0], all[1], all[2], all[3]} + Half{all[4], all[5], all[6], all[7]};
    });
    return totals_of(folded);
  }
}

// For each k, the sum of term(k, c) for c in [first, last). Unless kLanes is 1, the first step
// reads kLanes columns, and counts only those that whole steps leave over.
template <class A, int kLanes, class Terms>
Packed<A, kTogether> sum_terms(int64_t first, int64_t last, const Terms& term) {
  Packed<A, kTogether> totals{};
  if constexpr (kLanes == 1) {
    for (int64_t c = first; c < last; ++c)
      totals.all += typename Packed<A, 4>::Vector{term(0, c), term(1, c), term(2, c), term(3, c)};
  } else {
    const int left_over = (last - first - 1) % uint64_t{kLanes} + 1;
    Packed<A, kLanes> sums[kTogether];
    unrolled<kTogether>([&](int k) {
      sums[k] = sums[k].of([&](int i) { return blend(i < left_over, term(k, first + i), A{0}); });
    });
    for (int64_t c = first + left_over; c < last; c += kLanes) {
      unrolled<kTogether>(
          [&](int k) { sums[k].all += sums[k].of([&](int i) { return term(k, c + i); }).all; });
    }
    totals.all += totals_of(sums).all;
  }
  return totals;
}

// The same for a long head, in runs that are added in double. The first is the short one, so that
// its first step stays within the head.
template <class A, int kLanes, class Terms>
Packed<A, kTogether> sum_runs(int64_t width, const Terms& term) {
  constexpr int kRun = kLanes * GraphTuning::kMaxDotSteps;
  double totals[kTogether] = {};
  for (int64_t first = 0, last = (width - 1) % kRun + 1; first < width;
       first = last, last += kRun) {
    const auto run = sum_terms<A, kLanes>(first, last, term);
    unrolled<kTogether>([&](int k) { totals[k] += run.all[k]; });
  }
  return Packed<A, kTogether>::of([&](int k) { return totals[k]; });
}

// Calls body(target, first, last) for each target's places among [begin, end).
template <class Body>
void for_each_target(const Adjacency& graph, int64_t begin, int64_t end, const Body& body) {
  while (begin < end) {
    const uint32_t target = Adjacency::at_most(graph.targets[begin], graph.target_count - 1);
    const int64_t last = std::clamp<int64_t>(graph.offsets[target + 1], begin + 1, end);
    body(target, begin, last);
    begin = last;
  }
}

// A list's values from `place` on, held below `limit`. From `end` on, the last one repeats.
inline Packed<uint32_t, kTogether> read_group(LowWords list, int64_t place, int64_t end,
                                              uint32_t limit) {
  Packed<uint32_t, kTogether> group;
  if (__builtin_expect(place + kTogether <= end && list.address(1) == list.address(0) + 1, true)) {
    memcpy(&group, list.address(0) + place, sizeof(group));
  } else {
    unrolled<kTogether>([&](int k) { group.all[k] = list[std::min(place + k, end - 1)]; });
  }
  return group.of([&](int k) { return Adjacency::at_most(group.all[k], limit - 1); });
}

// A head has at least kLanes columns. A target's last group may reach into the next targets' edges,
// whose wrong dots are overwritten in their turn.
template <Term kTerm, class T, int kLanes, bool kIsLong = false>
void dot_places(const GraphProblem p, const DotArgs args, int64_t begin, int64_t end) {
  using A = Accumulator<T>;
  const Adjacency& graph = args.graph;
  const A slope = args.slope;
  const Prefetcher prefetcher(graph, args.a, p.width * sizeof(T));
  const auto dot_head = [&](uint32_t target, int64_t head, int64_t first, int64_t last) {
    const Rows sources{args.a.row<T>(0) + head * p.width, args.a.row_bytes};
    const T* const b = args.b.row<T>(target) + head * p.width;
    const T* const factors = kTerm == Term::kProduct ? b : args.factors.row<T>(0) + head * p.width;
    for (int64_t place = first; place < last; place += kTogether) {
      const auto ends = read_group(graph.sources, place, end, graph.source_count);
      const T* a[kTogether];
      unrolled<kTogether>([&](int k) { a[k] = sources.row<T>(ends.all[k]); });
      prefetcher.ask<kTogether>(graph, sources, a[0], place);
      const auto term = [&](int k, int64_t c) {
        return dot_term(kTerm, static_cast<A>(a[k][c]), static_cast<A>(b[c]),
                        static_cast<A>(factors[c]), slope);
      };
      const auto dots =
          kIsLong ? sum_runs<A, kLanes>(p.width, term) : sum_terms<A, kLanes>(0, p.width, term);
      const auto edges = read_group(graph.edges, place, end, graph.edge_count);
      unrolled<kTogether>([&](int k) {
        write_result<T>(args.out, p.widens, edges.all[k] * p.heads + head, dots.all[k]);
      });
    }
  };
  for_each_target(graph, begin, end, [&](uint32_t target, int64_t first, int64_t last) {
    for (int64_t head = 0; head < p.heads; ++head) dot_head(target, head, first, last);
  });
}

// Heads of one column, which are the gradient of a weight for each column.
template <class T>
void multiply_places(const GraphProblem p, const DotArgs args, int64_t begin, int64_t end) {
  using A = Accumulator<T>;
  const Adjacency& graph = args.graph;
  const Prefetcher prefetcher(graph, args.a, p.heads * sizeof(T));
  const auto multiply = [&](int64_t columns) {
    for (int64_t place = begin; place < end; ++place) {
      const uint32_t target = Adjacency::at_most(graph.targets[place], graph.target_count - 1);
      const T *a = args.a.row<T>(graph.source_at(place)), *b = args.b.row<T>(target);
      const int64_t out = graph.edge_at(place) * columns;
      if (columns > 1) prefetcher.ask<1>(graph, args.a, a, place);
      BARACUDA_INDEPENDENT
      for (int64_t c = 0; c < columns; ++c)
        write_result<T>(args.out, p.widens, out + c, static_cast<A>(a[c]) * static_cast<A>(b[c]));
    }
  };
  p.heads == 1 ? multiply(1) : multiply(p.heads);  // A constant leaves no loop to set up.
}

template <Term kTerm, class T>
void dot_edges(const GraphProblem& p, const DotArgs& args) {
  constexpr int kMostLanes = 32 / sizeof(Accumulator<T>);
  const Adjacency& graph = args.graph;
  const int64_t kept =
      graph.target_count > 0 && p.width > 0 ? graph.places_of(graph.target_count - 1).end : 0;
  parallel_for(kept, p.columns(), [&](int64_t begin, int64_t end) {
    if constexpr (kTerm == Term::kProduct) {
      if (p.width == 1) return vectorised([=] { multiply_places<T>(p, args, begin, end); });
    }
    if (p.width < 4) return vectorised([=] { dot_places<kTerm, T, 1>(p, args, begin, end); });
    if constexpr (kMostLanes > 4) {
      if (p.width < kMostLanes)
        return vectorised([=] { dot_places<kTerm, T, 4>(p, args, begin, end); });
    }
    if (p.width > kMostLanes * GraphTuning::kMaxDotSteps)
      return vectorised([=] { dot_places<kTerm, T, kMostLanes, true>(p, args, begin, end); });
    vectorised([=] { dot_places<kTerm, T, kMostLanes>(p, args, begin, end); });
  });
  for (int64_t place = kept; place < p.size.edges; ++place) {
    const int64_t first = Adjacency::at_most(graph.edges[place], p.size.edges - 1) * p.heads;
    for (int64_t head = 0; head < p.heads; ++head)
      write_result<T>(args.out, p.widens, first + head, 0);
  }
}

}  // namespace

void edge_dot(const GraphProblem& p, const DotArgs& args) {
  switch_float(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (args.term == Term::kProduct) return dot_edges<Term::kProduct, T>(p, args);
    dot_edges<Term::kLeaky, T>(p, args);
  });
}

}  // namespace baracuda::cpu
