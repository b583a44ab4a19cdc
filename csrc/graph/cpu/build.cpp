// The steps of building a graph that come before and after the grouping of its targets.
#include "graph/kernels.h"
#include "graph/tuning.h"
#include "primitives/cpu/parallel.h"

namespace baracuda::cpu {
namespace {

// A stable counting sort of the targets from `first` to `last` by length class.
void order_visits(int64_t first, int64_t last, const MutableAdjacency& out) {
  const auto length = [&](int64_t t) { return length_class(out.offsets[t + 1] - out.offsets[t]); };
  int64_t starts[kLengthClasses + 1] = {first};
  for (int64_t target = first; target < last; ++target) ++starts[length(target) + 1];
  for (int i = 1; i < kLengthClasses; ++i) starts[i] += starts[i - 1];
  for (int64_t target = first; target < last; ++target) {
    out.visits.set(starts[length(target)]++, target);
  }
}

}  // namespace

void copy_edges(const GraphSize& size, const EdgeArgs& args) {
  parallel_for(size.edges, 1, [size, args](int64_t begin, int64_t end) {
    for (int64_t edge = begin; edge < end; ++edge) args.copy(edge, size);
  });
}

void complete_adjacency(const GraphSize& size, Indices sources, const MutableAdjacency& out) {
  constexpr int kWindow = GraphTuning::kWindowTargets;
  parallel_for(ceil_div(size.targets, kWindow), kWindow, [&](int64_t begin, int64_t end) {
    for (int64_t window = begin; window < end; ++window) {
      order_visits(window * kWindow, std::min((window + 1) * kWindow, size.targets), out);
    }
  });
  std::atomic<bool> reordered{false};
  parallel_for(size.edges, 1, [sources, out, &reordered](int64_t begin, int64_t end) {
    bool moved = false;
    for (int64_t place = begin; place < end; ++place) {
      const int64_t edge = out.edges[place];
      out.sources.set(place, sources[edge]);
      moved |= edge != place;
    }
    if (moved) reordered = true;
  });
  out.reordered.set(0, reordered);
  int64_t target = 0;
  while (target < size.targets && out.offsets[target + 1] - out.offsets[target] <= kLongTarget)
    ++target;
  out.has_long.set(0, target < size.targets);
}

}  // namespace baracuda::cpu
