// Groups a small graph in one launch, by one end or by both: a counting sort in which every block
// reads all the edges. A block owns a window of targets, and each of its warps a stripe of the
// edges. Skipped edges count as those of one more target. A last block writes the flags.
#include "graph/cuda/visits.cuh"
#include "graph/layers.h"

namespace baracuda::gpu {
namespace {

// Counters have 16 bits, and the last block needs one for every target.
constexpr int kMaxEdges = UINT16_MAX, kCounters = kWindowWarps * kWindow;
constexpr int kLoads = 4;  // that a lane has in flight

struct Shared {
  uint32_t pairs[kCounters / 2];  // [stripe][target]; an atomic takes two counters
  VisitOrder order;
  int totals[kWindowWarps];
  int earlier;  // edges of the windows before this one

  __device__ uint16_t& counter(int i) { return reinterpret_cast<uint16_t*>(pairs)[i]; }
  __device__ void count(int i) { atomicAdd(&pairs[i / 2], 1u << (i % 2 * 16)); }
};

// The edges as they are grouped, which may be reversed.
struct Way {
  struct Edge {
    int number, source, target;
  };
  static constexpr int kAbsent = INT32_MAX;  // the target of a lane past the last edge

  const EdgeList& list;
  bool reversed;
  int edges, targets;

  __device__ Edge oriented(int number, EdgeList::Ends loaded) const {
    if (number >= edges) return {number, -1, kAbsent};
    const EdgeList::Ends ends = list.checked(number, loaded);
    const int source = reversed ? ends.target : ends.source;
    const int target = reversed ? ends.source : ends.target;
    return {number, source, target < 0 ? targets : target};
  }

  // Calls `visit` in all lanes of the warp, for 32 edges of its stripe at a time, in order.
  template <class Visit>
  __device__ void walk_stripe(const Visit& visit) const {
    const int length = round_up(ceil_div(edges, kWindowWarps), 32), lane = threadIdx.x % 32;
    const int begin = threadIdx.x / 32 * length, end = min(begin + length, edges);
    for (int first = begin; first < end; first += 32 * kLoads) {
      EdgeList::Ends loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) loaded[i] = list.load(min(first + 32 * i + lane, end - 1));
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (first + 32 * i < end) visit(oriented(first + 32 * i + lane, loaded[i]));
      }
    }
  }
};

__device__ void group_window(const Way& way, int window, const MutableAdjacency& out,
                             Shared& shared) {
  const int first = window * kWindow, own = threadIdx.x, target = first + own;
  const int stripe = threadIdx.x / 32 * kWindow, lane = threadIdx.x % 32;
  int earlier = 0;
  way.walk_stripe([&](Way::Edge edge) {
    earlier += edge.target < first;
    if (unsigned(edge.target - first) < kWindow) shared.count(stripe + edge.target - first);
  });
  earlier = warp_inclusive_sum(earlier);
  if (lane == 31) atomicAdd(&shared.earlier, earlier);
  __syncthreads();

  // Each count becomes the place of that stripe's first edge to that target.
  int degree = 0;
  for (int i = own; i < kCounters; i += kWindow) degree += shared.counter(i);
  int place = shared.earlier + exclusive_sum(degree, shared.totals);
  if (target <= way.targets) out.offsets.set(target, place);
  for (int i = own; i < kCounters; i += kWindow) {
    const int count = shared.counter(i);
    shared.counter(i) = place;
    place += count;
  }
  const int turn = shared.order.turn(target < way.targets, degree);  // Also a barrier.
  if (target < way.targets) out.visits.set(first + turn, target);

  way.walk_stripe([&](Way::Edge edge) {
    const bool is_own = unsigned(edge.target - first) < kWindow;
    const unsigned owners = __ballot_sync(kWholeWarp, is_own);
    if (is_own) {
      const unsigned peers = __match_any_sync(owners, edge.target);
      uint16_t& next = shared.counter(stripe + edge.target - first);
      const int rank = __popc(peers & ((1u << lane) - 1)), at = next + rank;
      __syncwarp(owners);
      if (rank == 0) next = at + __popc(peers);
      out.targets.set(at, edge.target);
      out.edges.set(at, edge.number);
      out.sources.set(at, edge.source);
    }
    __syncwarp();
  });
}

// Also copies the ends, if `ends` has room for them.
__device__ void write_flags(const Way& way, const SmallGraph& ends, const MutableAdjacency& out,
                            Shared& shared) {
  bool reordered = false, has_long = false;
  way.walk_stripe([&](Way::Edge edge) {
    if (edge.target == Way::kAbsent) return;
    if (edge.target < way.targets) shared.count(edge.target);
    if (ends.sources && !way.reversed) {
      ends.sources[edge.number] = edge.source;
      ends.targets[edge.number] = edge.source < 0 ? -1 : edge.target;
    }
    if (const int before = edge.number - 1; !reordered && before >= 0) {
      reordered = way.oriented(before, way.list.load(before)).target > edge.target;
    }
  });
  __syncthreads();
  for (int i = threadIdx.x; i < way.targets; i += kWindow) {
    has_long |= shared.counter(i) > kLongTarget;
  }
  reordered = __syncthreads_or(reordered);
  has_long = __syncthreads_or(has_long);
  if (threadIdx.x > 0) return;
  out.reordered.set(0, reordered);
  out.has_long.set(0, has_long);
}

constexpr int blocks_for(int64_t targets) { return targets / kWindow + 2; }

struct Problem {
  EdgeList list;
  SmallGraph graph;
  MutableAdjacency ways[2];  // by target, then by source
};

__global__ __launch_bounds__(kWindow) void group_all(const __grid_constant__ Problem problem) {
  await_earlier_kernels();
  extern __shared__ uint32_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  for (int i = threadIdx.x; i < kCounters / 2; i += kWindow) shared.pairs[i] = 0;
  if (threadIdx.x == 0) shared.earlier = 0;
  __syncthreads();

  const EdgeList& list = problem.list;
  const int forward_blocks = blocks_for(list.size.targets);
  const bool reversed = blockIdx.x >= forward_blocks;
  const int block = blockIdx.x - reversed * forward_blocks;
  const int targets = reversed ? list.size.sources : list.size.targets;
  const Way way{list, reversed, static_cast<int>(list.size.edges), targets};
  const MutableAdjacency& out = problem.ways[reversed];
  if (block + 1 < blocks_for(targets)) {
    group_window(way, block, out, shared);
  } else {
    write_flags(way, problem.graph, out, shared);
  }
}

}  // namespace

bool is_small(int64_t edges, int64_t nodes, const Target& target) {
  return edges <= kMaxEdges && nodes <= kCounters && sizeof(Shared) <= size_t(target.shared_bytes);
}

void group_small(const Stream& stream, const EdgeList& list, const SmallGraph& out) {
  const int blocks =
      blocks_for(list.size.targets) + (out.by_source ? blocks_for(list.size.sources) : 0);
  const GraphSize& size = list.size;
  const MutableAdjacency by_target(MutableIndices{out.by_target}, size.edges, size.targets);
  const MutableAdjacency by_source =
      out.by_source ? MutableAdjacency(MutableIndices{out.by_source}, size.edges, size.sources)
                    : by_target;
  launch(stream, group_all, blocks, kWindow, sizeof(Shared),
         Problem{list, out, {by_target, by_source}});
}

}  // namespace baracuda::gpu
