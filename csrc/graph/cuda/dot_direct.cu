// Dots in the caller's order of the edges, for rows too narrow to repay a grouping.
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "graph/messages.h"
#include "graph/plan.h"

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
    const T* factors = args.term == Term::kProduct ? b : args.factors.row<T>(0);
    const int64_t first = (at - edge * p.heads) * p.width;
    for (int64_t c = first; c < first + p.width; ++c) {
      const A factor = args.term == Term::kProduct ? 0 : static_cast<A>(factors[c]);
      sum += dot_term<A>(args.term, static_cast<A>(a[c]), static_cast<A>(b[c]), factor, args.slope);
    }
  }
  write_result<T>(args.out, p.widens, at, sum);
}

constexpr int kEdgesPerThread = 4;

// One vector of both ends' rows, for edges `step` apart.
template <class T>
struct EndVectors {
  using A = Accumulator<T>;
  static constexpr int kWidth = kVectorWidth<T>;

  // Every load is made, from some row in range, so that none waits for another.
  __device__ __forceinline__ EndVectors(const GraphSize& size, const DotArgs& args, int64_t first,
                                        int step, int64_t vector) {
    uint32_t sources[kEdgesPerThread], targets[kEdgesPerThread];
#pragma unroll
    for (int k = 0; k < kEdgesPerThread; ++k) {
      const int64_t edge = min(first + k * step, size.edges - 1);
      sources[k] = LowWords(args.sources)[edge];
      targets[k] = LowWords(args.targets)[edge];
    }
#pragma unroll
    for (int k = 0; k < kEdgesPerThread; ++k) {
      kept_[k] = sources[k] < size.sources && targets[k] < size.targets;
      a_[k] = vector_at<kWidth>(args.a.row<T>(kept_[k] ? sources[k] : 0) + vector * kWidth);
      b_[k] = vector_at<kWidth>(args.b.row<T>(kept_[k] ? targets[k] : 0) + vector * kWidth);
    }
  }

  __device__ __forceinline__ A product(int k, int i) const {
    return kept_[k] ? static_cast<A>(a_[k][i]) * static_cast<A>(b_[k][i]) : 0;
  }

 private:
  Vector<T, kWidth> a_[kEdgesPerThread], b_[kEdgesPerThread];
  bool kept_[kEdgesPerThread];
};

// Heads of one column, which are the gradient of a weight for each column.
template <class T>
__global__ __launch_bounds__(kBlockThreads, 4) void multiply_ends(GraphProblem p, DotArgs args,
                                                                  int64_t vectors) {
  await_earlier_kernels();
  constexpr int kWidth = kVectorWidth<T>;
  const int64_t group = global_thread() / vectors, first = group * kEdgesPerThread;
  const int64_t vector = global_thread() - group * vectors;
  if (first >= p.size.edges) return;
  const EndVectors<T> ends(p.size, args, first, 1, vector);
#pragma unroll
  for (int k = 0; k < kEdgesPerThread; ++k) {
    const auto products = Vector<T, kWidth>::of([&](int i) { return ends.product(k, i); });
    T* out = static_cast<T*>(args.out) + (first + k) * p.heads + vector * kWidth;
    if (first + k < p.size.edges) store_once(&vector_at<kWidth>(out), products);
  }
}

// 2^edge_shift lanes share an edge, and 2^head_shift of them one of its heads.
template <class T>
__global__ __launch_bounds__(kBlockThreads, 4) void dot_vectors(GraphProblem p, DotArgs args,
                                                                int vectors, int head_shift,
                                                                int edge_shift) {
  await_earlier_kernels();
  const int step = kBlockThreads >> edge_shift, lane = threadIdx.x & ((1 << edge_shift) - 1);
  const int head = lane >> head_shift, within = lane & ((1 << head_shift) - 1);
  const int64_t first = int64_t{blockIdx.x} * step * kEdgesPerThread + (threadIdx.x >> edge_shift);
  const bool reads = head < p.heads && within < vectors;
  const EndVectors<T> ends(p.size, args, first, step, reads ? head * vectors + within : 0);
  Accumulator<T> sums[kEdgesPerThread] = {};
#pragma unroll
  for (int k = 0; k < kEdgesPerThread; ++k) {
#pragma unroll
    for (int i = 0; i < kVectorWidth<T>; ++i) sums[k] += ends.product(k, i);
    if (!reads) sums[k] = 0;
  }
  for (int distance = 1; distance < 1 << head_shift; distance *= 2) {
#pragma unroll
    for (auto& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  }
#pragma unroll
  for (int k = 0; k < kEdgesPerThread; ++k) {
    const int64_t edge = first + k * step;
    if (reads && within == 0 && edge < p.size.edges)
      write_result<T>(args.out, p.widens, edge * p.heads + head, sums[k]);
  }
}

}  // namespace

void dot_narrow(const Stream& stream, const GraphProblem& p, const DotArgs& args) {
  const int head_shift = ceil_log2(head_vectors(p)), edge_shift = head_shift + ceil_log2(p.heads);
  switch_float(p.dtype, [&](auto zero) {
    launch_threads(stream, dot_vectors<decltype(zero)>,
                   ceil_div(p.size.edges << edge_shift, kEdgesPerThread), p, args, head_vectors(p),
                   head_shift, edge_shift);
  });
}

void dot_direct(const Stream& stream, const GraphProblem& p, const DotArgs& args) {
  switch_float(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kWidth = kVectorWidth<T>;
    if (args.term == Term::kProduct && p.width == 1 && !p.widens && p.heads % kWidth == 0 &&
        p.size.sources > 0 && p.size.targets > 0 && args.a.is_aligned_to(16) &&
        args.b.is_aligned_to(16)) {
      const int64_t vectors = p.heads / kWidth;
      return launch_threads(stream, multiply_ends<T>,
                            ceil_div(p.size.edges, kEdgesPerThread) * vectors, p, args, vectors);
    }
    launch_threads(stream, dot_heads<T>, p.size.edges * p.heads, p, args);
  });
}

}  // namespace baracuda::gpu
