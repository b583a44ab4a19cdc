// Dots in the caller's order of the edges, for heads too narrow to share among lanes.
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "graph/messages.h"

namespace baracuda::gpu {
namespace {

// A thread owns one head of one edge.
template <class T>
__global__ void dot_heads(GraphProblem p, DotArgs args) {
  await_earlier_kernels();
  using A = Accumulator<T>;
  const int64_t at = global_thread(), edge = p.heads == 1 ? at : at / p.heads;
  if (edge >= p.size.edges) return;
  const int64_t source = args.sources[edge], target = args.targets[edge];
  A sum = 0;
  if (in_range(source, p.size.sources) && in_range(target, p.size.targets)) {
    const T *a = args.a.row<T>(source), *b = args.b.row<T>(target);
    const T* factors = args.term == Term::kProduct ? b : args.factors.row<T>(target);
    const int64_t first = (at - edge * p.heads) * p.width;
    for (int64_t c = first; c < first + p.width; ++c) {
      const A factor = args.term == Term::kProduct ? 0 : static_cast<A>(factors[c]);
      sum += dot_term<A>(args.term, static_cast<A>(a[c]), static_cast<A>(b[c]), factor, args.slope);
    }
  }
  if (p.widens) {
    static_cast<A*>(args.out)[at] = sum;
  } else {
    static_cast<T*>(args.out)[at] = static_cast<T>(sum);
  }
}

constexpr int kEdgesPerThread = 4;

// Heads of one column, which are the gradient of a weight for each column. A thread owns 16 bytes
// of a few edges.
template <class T>
__global__ void multiply_ends(GraphProblem p, DotArgs args, int64_t vectors) {
  await_earlier_kernels();
  using A = Accumulator<T>;
  constexpr int kWidth = kVectorWidth<T>;
  const int64_t group = global_thread() / vectors, first = group * kEdgesPerThread;
  const int64_t column = (global_thread() - group * vectors) * kWidth;
  if (first >= p.size.edges) return;
  uint32_t sources[kEdgesPerThread], targets[kEdgesPerThread];
  Vector<T, kWidth> a[kEdgesPerThread] = {}, b[kEdgesPerThread] = {};
#pragma unroll
  for (int k = 0; k < kEdgesPerThread; ++k) {
    const int64_t edge = min(first + k, p.size.edges - 1);
    sources[k] = LowWords(args.sources)[edge];
    targets[k] = LowWords(args.targets)[edge];
  }
#pragma unroll
  for (int k = 0; k < kEdgesPerThread; ++k) {
    if (sources[k] >= p.size.sources || targets[k] >= p.size.targets) continue;
    a[k] = vector_at<kWidth>(args.a.row<T>(sources[k]) + column);
    b[k] = vector_at<kWidth>(args.b.row<T>(targets[k]) + column);
  }
#pragma unroll
  for (int k = 0; k < kEdgesPerThread; ++k) {
    if (first + k >= p.size.edges) break;
    store_once(&vector_at<kWidth>(static_cast<T*>(args.out) + (first + k) * p.heads + column),
               Vector<T, kWidth>::of(
                   [&](int i) { return static_cast<A>(a[k][i]) * static_cast<A>(b[k][i]); }));
  }
}

}  // namespace

void dot_direct(const Stream& stream, const GraphProblem& p, const DotArgs& args) {
  switch_float(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kWidth = kVectorWidth<T>;
    if (args.term == Term::kProduct && p.width == 1 && !p.widens && p.heads % kWidth == 0 &&
        args.a.is_aligned_to(16) && args.b.is_aligned_to(16)) {
      const int64_t vectors = p.heads / kWidth;
      return launch_threads(stream, multiply_ends<T>,
                            ceil_div(p.size.edges, kEdgesPerThread) * vectors, p, args, vectors);
    }
    launch_threads(stream, dot_heads<T>, p.size.edges * p.heads, p, args);
  });
}

}  // namespace baracuda::gpu
