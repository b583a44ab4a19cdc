// Dots by target: a lane keeps 16 bytes of the target's row, and multiplies them with each
// source's.
#include "graph/cuda/staging.cuh"
#include "graph/cuda/walk.cuh"
#include "graph/messages.h"

namespace baracuda::gpu {
namespace {

template <class A>
struct DotPass {
  A* staged;    // [head][place]
  A* in_place;  // if not null, takes the dots of a graph that is not reordered
  uint32_t heads, head_vectors;
  uint32_t begin, end;  // the vectors of each head that this pass reads
  int lane_shift;       // 2^this lanes share a head
};

// Halves the sums that a lane holds, by trading with the lane `distance` away: the upper of the two
// keeps the odd ones. Eight lanes so finish eight sums with seven shuffles, not twenty-four.
template <int kKept, class A>
__device__ __forceinline__ void trade(A (&sums)[kBatch], int distance) {
  const bool upper = threadIdx.x & distance;
#pragma unroll
  for (int k = 0; k < kKept; ++k) {
    const A even = sums[2 * k], odd = sums[2 * k + 1];
    sums[k] = (upper ? odd : even) + __shfl_xor_sync(kWholeWarp, upper ? even : odd, distance);
  }
}

// A lane holds kLaneVectors vectors of the target's row. If it kLoops, it reads further ones as it
// goes.
template <class T, Term kTerm, int kLaneVectors, bool kLoops>
class DotTask {
  using A = Accumulator<T>;
  static constexpr int kWidth = kVectorWidth<T>;
  using Column = VectorColumn<T, kWidth>;
  static_assert(kLaneVectors == 1 || (kTerm == Term::kProduct && !kLoops));

 public:
  using Fetched = uint32_t;

  __device__ DotTask(const DotArgs& args, const DotPass<A>& pass, uint32_t row_lane)
      : args_(args),
        pass_(pass),
        head_(min(row_lane >> pass.lane_shift, pass.heads - 1)),
        is_spare_(head_ != row_lane >> pass.lane_shift),
        a_(args.a, vector_of(0)) {
    if constexpr (kTerm == Term::kLeaky) factors_ = Column(args.factors, vector_of(0))[0];
    dots_ = pass.in_place && !args.graph.reordered[0] ? pass.in_place : pass.staged;
    dots_ += int64_t{head_} * args.graph.edge_count;
  }

  __device__ __forceinline__ Fetched fetch(uint32_t place) const {
    return args_.graph.sources[place];
  }

  __device__ __forceinline__ void start(Fetched, const Item& item) {
    const auto* own = &Column(args_.b, vector_of(0))[item.target];
#pragma unroll
    for (int s = 0; s < kLaneVectors; ++s) own_[s] = own[s * kBatch];
  }

  __device__ __forceinline__ void consume(Fetched source, const Item& item, int done) const {
    source = min(source, args_.graph.source_count - 1);
    const int count = item.count - done, lanes = 1 << pass_.lane_shift;
    A sums[kBatch] = {};
    add_terms(a_, own_, factors_, source, count, reads(0), sums);
    for (uint32_t step = lanes; kLoops && pass_.begin + step < pass_.end; step += lanes) {
      const uint32_t vector = vector_of(step);
      const Vector<T, kWidth> own = Column(args_.b, vector)[item.target];
      add_terms(Column(args_.a, vector), &own,
                kTerm == Term::kLeaky ? Column(args_.factors, vector)[0] : factors_, source, count,
                reads(step), sums);
    }

    // Afterwards sums[k] is the dot of edge k * lanes + head_lane().
    if (lanes > 1) trade<4>(sums, 1);
    if (lanes > 2) trade<2>(sums, 2);
    if (lanes > 4) trade<1>(sums, 4);
    for (int distance = kBatch; distance < lanes; distance *= 2) {
      sums[0] += __shfl_xor_sync(kWholeWarp, sums[0], distance);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (k * lanes >= kBatch) break;
      const int edge = k * lanes + head_lane();
      if (is_spare_ || edge >= min(count, kBatch)) continue;
      A* dot = dots_ + (item.begin + done + edge);
      if (pass_.begin == 0) {
        *dot = sums[k];
      } else {
        // One add for each dot in a launch, so it repeats; unlike a load, it holds nothing up.
        atomicAdd(dot, sums[k]);
      }
    }
  }

  __device__ void finish(const Item&) const {}

 private:
  __device__ int head_lane() const { return threadIdx.x & ((1 << pass_.lane_shift) - 1); }
  __device__ uint32_t within_head(uint32_t step) const {
    return pass_.begin + step + first_vector<kLaneVectors>(head_lane());
  }
  __device__ bool reads(uint32_t step) const { return within_head(step) < pass_.end; }
  // A lane past the head's end repeats the last one's loads, and drops its terms.
  __device__ uint32_t vector_of(uint32_t step) const {
    return head_ * pass_.head_vectors +
           min(within_head(step), pass_.end - 1 - (kLaneVectors - 1) * kBatch);
  }

  __device__ __forceinline__ void add_terms(const Column& a, const Vector<T, kWidth>* own,
                                            Vector<T, kWidth> factors, uint32_t source, int count,
                                            bool counts, A (&sums)[kBatch]) const {
    constexpr int kDepth = kBatch / kLaneVectors;
#pragma unroll
    for (int first = 0; first < kBatch; first += kDepth) {
      if (first > 0 && !__any_sync(kWholeWarp, first < count)) break;
      Vector<T, kWidth> rows[kDepth][kLaneVectors];
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        const auto* row = &a[of_edge(source, first + k)];
#pragma unroll
        for (int s = 0; s < kLaneVectors; ++s) rows[k][s] = row[s * kBatch];
      }
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        A sum = sums[first + k];
#pragma unroll
        for (int c = 0; c < kLaneVectors * kWidth; ++c) {
          const int s = c / kWidth, i = c % kWidth;
          sum += dot_term<A>(kTerm, static_cast<A>(rows[k][s][i]), static_cast<A>(own[s][i]),
                             static_cast<A>(factors[i]), args_.slope);
        }
        if (counts) sums[first + k] = sum;
      }
    }
  }

  const DotArgs& args_;
  const DotPass<A>& pass_;
  const uint32_t head_;
  const bool is_spare_;  // past the last head
  const Column a_;
  A* dots_;
  Vector<T, kWidth> own_[kLaneVectors], factors_ = {};
};

template <class T, Term kTerm, int kLaneVectors, bool kLoops>
__global__ __launch_bounds__(
    GraphTuning::kManyThreads,
    kLoops || kLaneVectors > 1
        ? kRoomyBlocks
        : kLeanBlocks) void dot_items(const __grid_constant__ DotArgs args,
                                      const __grid_constant__ DotPass<Accumulator<T>> pass,
                                      Walk walk) {
  await_earlier_kernels();
  DotTask<T, kTerm, kLaneVectors, kLoops> task(args, pass, row_lane(walk));
  walk_items(args.graph, walk, task);
}

// Puts the dots in the caller's order, with zero for a skipped edge.
template <class Out>
__global__ void unstage(Adjacency graph, const Accumulator<Out>* staged, int64_t heads,
                        bool only_if_reordered, Out* out) {
  await_earlier_kernels();
  using A = Accumulator<Out>;
  const int64_t kept = graph.offsets[graph.target_count];
  move_heads(
      graph, only_if_reordered && !graph.reordered[0] ? kept : 0, heads,
      [&](int64_t place, int64_t, int64_t head) {
        return place < kept ? staged[head * graph.edge_count + place] : A{0};
      },
      [&](int64_t, int64_t edge, int64_t head, A dot) {
        out[edge * heads + head] = static_cast<Out>(dot);
      });
}

template <class T>
void dot_passes(const Stream& stream, const GraphProblem& p, const DotArgs& args, void* staged,
                bool in_place) {
  using A = Accumulator<T>;
  constexpr int kLaneVectors = sizeof(T) == 4 ? GraphTuning::kDotLaneVectors : 1;
  const DotShape shape(p, args.term == Term::kLeaky ? 1 : kLaneVectors, stream.target);
  const auto kernel = args.term == Term::kLeaky ? dot_items<T, Term::kLeaky, 1, true>
                      : shape.loops()           ? dot_items<T, Term::kProduct, 1, true>
                      : shape.teams.lane_vectors > 1
                          ? dot_items<T, Term::kProduct, kLaneVectors, false>
                          : dot_items<T, Term::kProduct, 1, false>;
  const Walk walk(p.size, shape.teams, stream.target);
  DotPass<A> pass{static_cast<A*>(staged), in_place ? static_cast<A*>(args.out) : nullptr};
  pass.heads = p.heads;
  pass.head_vectors = head_vectors(p);
  pass.lane_shift = ceil_log2(shape.head_lanes);
  for (; pass.begin < pass.head_vectors; pass.begin = pass.end) {
    pass.end = std::min<int64_t>(pass.begin + shape.pass_vectors, pass.head_vectors);
    launch(stream, kernel, walk.blocks, walk.threads, 0, args, pass, walk);
  }
}

}  // namespace

void dot_grouped(const Stream& stream, const GraphProblem& p, const DotArgs& args,
                 void* workspace) {
  const DType out_dtype = p.widens ? accumulator_of(p.dtype) : p.dtype;
  const bool in_place = p.heads == 1 && !is_half(out_dtype);
  switch_float(p.dtype, [&](auto zero) {
    dot_passes<decltype(zero)>(stream, p, args, workspace, in_place);
  });
  switch_float(out_dtype, [&](auto zero) {
    using Out = decltype(zero);
    launch(stream, unstage<Out>, moving_blocks(stream, p.size.edges * p.heads), kBlockThreads, 0,
           args.graph, static_cast<const Accumulator<Out>*>(workspace), p.heads, in_place,
           static_cast<Out*>(args.out));
  });
}

}  // namespace baracuda::gpu
