// The dots of each edge, taken by target so that one of the two rows is already in the cache.
#include "graph/cpu/rows.h"

namespace baracuda::cpu {
namespace {

// Sums in a fixed number of lanes, so that the bits do not depend on the CPU's vectors. Long heads
// go in runs, whose sums are added in double.
template <Term kTerm, class T, class A>
A dot(const T* a, const T* b, const T* factors, int64_t width, A slope) {
  constexpr int kLanes = 16, kRun = kLanes * GraphTuning::kMaxDotSteps;
  const auto term = [=](int64_t c) {
    const A factor = kTerm == Term::kProduct ? 0 : static_cast<A>(factors[c]);
    return dot_term(kTerm, static_cast<A>(a[c]), static_cast<A>(b[c]), factor, slope);
  };
  double total = 0;
  int64_t c = 0;
  while (c + kLanes <= width) {
    A lanes[kLanes] = {};
    for (const int64_t end = std::min(c + kRun, width); c + kLanes <= end; c += kLanes) {
      for_each_column<kLanes>([&](int i) { lanes[i] += term(c + i); });
    }
    A quarter[4];
    for_each_column<4>(
        [&](int i) { quarter[i] = (lanes[i] + lanes[i + 8]) + (lanes[i + 4] + lanes[i + 12]); });
    total += (quarter[0] + quarter[2]) + (quarter[1] + quarter[3]);
  }
  A rest = 0;
  for (; c < width; ++c) rest += term(c);
  return total + rest;
}

template <Term kTerm, class T>
void dot_places(const GraphProblem& p, const DotArgs& args, int64_t begin, int64_t end) {
  using A = Accumulator<T>;
  const Adjacency& graph = args.graph;
  for (int64_t place = begin; place < end; ++place) {
    const int64_t first = Adjacency::at_most(graph.edges[place], p.size.edges - 1) * p.heads;
    const uint32_t target = graph.targets[place];
    if (target >= graph.target_count || graph.source_count == 0) {
      for (int64_t h = 0; h < p.heads; ++h) write_result<T>(args.out, p.widens, first + h, 0);
      continue;
    }
    prefetch_source<T>(graph, args.a, 0, p.columns(), place);
    const T *a = args.a.row<T>(graph.source_at(place)), *b = args.b.row<T>(target);
    const T* factors = kTerm == Term::kProduct ? b : args.factors.row<T>(target);
    if (kTerm == Term::kProduct && p.width == 1) {
      for (int64_t h = 0; h < p.heads; ++h) {
        write_result<T>(args.out, p.widens, first + h, static_cast<A>(a[h]) * static_cast<A>(b[h]));
      }
      continue;
    }
    for (int64_t h = 0, c = 0; h < p.heads; ++h, c += p.width) {
      const A sum = dot<kTerm, T, A>(a + c, b + c, factors + c, p.width, args.slope);
      write_result<T>(args.out, p.widens, first + h, sum);
    }
  }
}

template <Term kTerm, class T>
void dot_edges(const GraphProblem& p, const DotArgs& args) {
  parallel_for(p.size.edges, p.columns(), [&](int64_t begin, int64_t end) {
    vectorised([=] { dot_places<kTerm, T>(GraphProblem(p), DotArgs(args), begin, end); });
  });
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
