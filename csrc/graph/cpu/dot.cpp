// The dots of each edge, taken by target so that one of the two rows is already in the cache.
#include "graph/cpu/rows.h"

namespace baracuda::cpu {
namespace {

constexpr int kLanes = 8, kRun = 2 * kLanes * GraphTuning::kMaxDotSteps;

// The sum of term(c) for c below `count`, in a fixed number of lanes, so that the bits do not
// depend on the CPU's vectors. As plain arrays the lanes would not stay in registers.
template <class A, class Terms>
A sum_in_lanes(int64_t count, const Terms& term) {
  typedef A Lanes __attribute__((vector_size(kLanes * sizeof(A))));
  const auto add = [&](Lanes& sums, int64_t first) {
    A terms[kLanes];
    for_each_column<kLanes>([&](int i) { terms[i] = term(first + i); });
    Lanes packed;
    memcpy(&packed, terms, sizeof(packed));
    sums += packed;
  };
  A sum = 0;
  int64_t c = 0;
  if (count >= kLanes) {
    Lanes even = {}, odd = {};
    for (; c + 2 * kLanes <= count; c += 2 * kLanes) {
      add(even, c);
      add(odd, c + kLanes);
    }
    if (c + kLanes <= count) {
      add(even, c);
      c += kLanes;
    }
    even += odd;
    sum = ((even[0] + even[4]) + (even[2] + even[6])) + ((even[1] + even[5]) + (even[3] + even[7]));
  }
  for (; c < count; ++c) sum += term(c);
  return sum;
}

// Calls write(edge, row of a, row of b, row of factors) for each place.
template <class T, class Write>
void for_each_edge(const DotArgs& args, int64_t prefetched, int64_t begin, int64_t end,
                   const Write& write) {
  const Adjacency& graph = args.graph;
  for (int64_t place = begin; place < end; ++place) {
    if (prefetched * sizeof(T) > 16) prefetch_source<T>(graph, args.a, 0, prefetched, place);
    const uint32_t target = Adjacency::at_most(graph.targets[place], graph.target_count - 1);
    write(graph.edge_at(place), args.a.row<T>(graph.source_at(place)), args.b.row<T>(target),
          args.factors.row<T>(target));
  }
}

// The loop over the edges is the inner one, since a short dot costs less than setting one up. So
// several heads take a few places at a time, whose rows stay in the cache.
template <Term kTerm, class T>
void dot_places(const GraphProblem p, const DotArgs args, int64_t begin, int64_t end) {
  using A = Accumulator<T>;
  constexpr int kPlaces = 16;
  const A slope = args.slope;
  const auto write_dots = [&](int64_t head, int64_t first, int64_t last, const auto& sum) {
    const int64_t column = head * p.width, prefetched = head == 0 ? p.columns() : 0;
    for_each_edge<T>(
        args, prefetched, first, last, [&](int64_t edge, const T* a, const T* b, const T* factors) {
          const A dot = sum([=](int64_t i) {
            const int64_t c = column + i;
            const A factor = kTerm == Term::kProduct ? 0 : static_cast<A>(factors[c]);
            return dot_term(kTerm, static_cast<A>(a[c]), static_cast<A>(b[c]), factor, slope);
          });
          write_result<T>(args.out, p.widens, edge * p.heads + head, dot);
        });
  };
  const auto in_one_run = [&](const auto& term) { return sum_in_lanes<A>(p.width, term); };
  const auto in_runs = [&](const auto& term) {
    double total = 0;
    for (int64_t done = 0; done < p.width; done += kRun) {
      total += sum_in_lanes<A>(std::min<int64_t>(p.width - done, kRun),
                               [&](int64_t i) { return term(done + i); });
    }
    return total;
  };
  const int64_t step = p.heads == 1 ? end - begin : kPlaces;
  for (int64_t first = begin; first < end; first += step) {
    for (int64_t head = 0; head < p.heads; ++head) {
      const int64_t last = std::min(first + step, end);
      p.width <= kRun ? write_dots(head, first, last, in_one_run)
                      : write_dots(head, first, last, in_runs);
    }
  }
}

// Heads of one column, which are the gradient of a weight for each column.
template <class T>
void multiply_places(const GraphProblem p, const DotArgs args, int64_t begin, int64_t end) {
  using A = Accumulator<T>;
  for_each_edge<T>(args, p.heads, begin, end, [&](int64_t edge, const T* a, const T* b, const T*) {
    for (int64_t c = 0; c < p.heads; ++c) {
      write_result<T>(args.out, p.widens, edge * p.heads + c,
                      static_cast<A>(a[c]) * static_cast<A>(b[c]));
    }
  });
}

template <Term kTerm, class T>
void dot_edges(const GraphProblem& p, const DotArgs& args) {
  const Adjacency& graph = args.graph;
  const int64_t kept = graph.target_count > 0 ? graph.places_of(graph.target_count - 1).end : 0;
  parallel_for(kept, p.columns(), [&](int64_t begin, int64_t end) {
    if (kTerm == Term::kProduct && p.width == 1)
      return vectorised([=] { multiply_places<T>(p, args, begin, end); });
    vectorised([=] { dot_places<kTerm, T>(p, args, begin, end); });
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
    if (args.term == Term::kLeaky) return dot_edges<Term::kLeaky, T>(p, args);
    dot_edges<Term::kGated, T>(p, args);
  });
}

}  // namespace baracuda::cpu
