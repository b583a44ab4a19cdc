// Groups a small graph in one launch, by one end or by both. Every block reads all the edges, and
// sorts those of a window of targets. Skipped edges count as those of one more target. A last block
// checks the ids, copies them and writes the flags.
#include "graph/cuda/stripes.cuh"
#include "graph/cuda/visits.cuh"
#include "graph/layers.h"

namespace baracuda::gpu {
namespace {

static_assert(kWindow == kStripeThreads);

struct Shared {
  StripeCounts<kWindow> counts;  // The last block has one of them for each target.
  VisitOrder order;
  int totals[kWindowWarps];
  int earlier;  // edges of the windows before this one
};

// The edges as they are grouped, which may be reversed. It means what its EdgeList means, but every
// block goes through all the edges twice, so it takes the fewest instructions.
template <class Id>
struct Way {
  struct Loaded {
    Id source, target;
  };
  struct Edge {
    int source, target;
    bool strays;
  };

  const Id *sources, *targets;
  int source_count, target_count, given, edges;
  bool loops;

  __device__ Way(const EdgeList& list, bool reversed)
      : sources(static_cast<const Id*>(reversed ? list.targets.data : list.sources.data)),
        targets(static_cast<const Id*>(reversed ? list.sources.data : list.targets.data)),
        source_count(reversed ? list.size.targets : list.size.sources),
        target_count(reversed ? list.size.sources : list.size.targets),
        given(list.given),
        edges(list.size.edges),
        loops(list.loops) {}

  __device__ Loaded load(int number) const {
    const Id node = number - given;
    return number < given ? Loaded{sources[number], targets[number]} : Loaded{node, node};
  }

  __device__ Edge checked(int number, Loaded ends) const {
    const bool fits = ends.source < Id(source_count) && ends.target < Id(target_count);
    const bool is_dropped = loops && number < given && ends.source == ends.target;
    if (fits && !is_dropped) return {int(ends.source), int(ends.target), false};
    return {-1, target_count, !is_dropped};
  }

  template <class Visit>
  __device__ __forceinline__ void walk(const Visit& visit) const {
    walk_stripe(
        edges, [&](int number) { return load(number); },
        [&](int number, Loaded ends, bool is_present) {
          visit(number, checked(number, ends), is_present);
        });
  }
};

template <class Id>
__device__ void group_window(const Way<Id>& way, int window, const MutableAdjacency& out,
                             Shared& shared) {
  const int first = window * kWindow, target = first + threadIdx.x;
  int earlier = 0;
  way.walk([&](int, auto edge, bool is_present) {
    earlier += is_present && edge.target < first;
    const int key = edge.target - first;
    if (is_present && unsigned(key) < kWindow) shared.counts.count(key);
  });
  earlier = warp_inclusive_sum(earlier);
  if (threadIdx.x % 32 == 31) atomicAdd(&shared.earlier, earlier);
  __syncthreads();

  const int degree = shared.counts.total(threadIdx.x);
  const int start = shared.earlier + exclusive_sum(degree, shared.totals);
  shared.counts.start_at(threadIdx.x, start);
  const int turn = shared.order.turn(target < way.target_count, degree);  // Also a barrier.
  if (target <= way.target_count) out.offsets.set(target, start);
  if (target < way.target_count) out.visits.set(first + turn, target);

  way.walk([&](int number, auto edge, bool is_present) {
    const int key = edge.target - first;
    const bool is_own = is_present && unsigned(key) < kWindow;
    const int place = shared.counts.take_place(is_own, key);
    if (!is_own) return;
    static_cast<int32_t*>(out.targets.data)[place] = edge.target;
    static_cast<int32_t*>(out.edges.data)[place] = number;
    static_cast<int32_t*>(out.sources.data)[place] = edge.source;
  });
}

// `sources` is null if the ends are not to be copied. Returns whether this thread met a bad id.
template <class Id>
__device__ bool write_flags(const Way<Id>& way, int32_t* sources, int32_t* targets,
                            const MutableAdjacency& out, Shared& shared) {
  bool strays = false, reordered = false, has_long = false;
  way.walk([&](int number, auto edge, bool is_present) {
    if (!is_present) return;
    strays |= edge.strays;
    if (edge.source >= 0) shared.counts.raise(edge.target);
    if (sources) {
      sources[number] = edge.source;
      targets[number] = edge.source < 0 ? -1 : edge.target;
    }
    if (const int before = number - 1; !reordered && before >= 0) {
      reordered = way.checked(before, way.load(before)).target > edge.target;
    }
  });
  __syncthreads();
  for (int i = threadIdx.x; i < way.target_count; i += kWindow) {
    has_long |= shared.counts.counter(i) > kLongTarget;
  }
  reordered = __syncthreads_or(reordered);
  has_long = __syncthreads_or(has_long);
  if (threadIdx.x == 0) {
    out.reordered.set(0, reordered);
    out.has_long.set(0, has_long);
  }
  return strays;
}

constexpr int blocks_for(int64_t targets) { return targets / kWindow + 2; }

struct Problem {
  EdgeList list;
  int32_t *sources, *targets;
  MutableAdjacency ways[2];  // by target, then by source
};

template <class Id>
__global__ __launch_bounds__(kWindow) void group_all(const __grid_constant__ Problem problem) {
  await_earlier_kernels();
  extern __shared__ uint32_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  shared.counts.clear();
  if (threadIdx.x == 0) shared.earlier = 0;
  __syncthreads();

  const int forward_blocks = blocks_for(problem.list.size.targets);
  const bool reversed = blockIdx.x >= forward_blocks;
  const int block = blockIdx.x - reversed * forward_blocks;
  const Way<Id> way(problem.list, reversed);
  const MutableAdjacency& out = problem.ways[reversed];
  if (block + 1 < blocks_for(way.target_count)) return group_window(way, block, out, shared);
  int32_t* const sources = reversed ? nullptr : problem.sources;
  problem.list.targets.check(write_flags(way, sources, problem.targets, out, shared));
}

}  // namespace

bool is_small(const EdgeList& list, bool both_ways, const Target& target) {
  const GraphSize& size = list.size;
  constexpr int64_t kMaxNodes = StripeCounts<kWindow>::kCounters;
  return size.edges <= kMaxStripedEdges && size.targets <= kMaxNodes &&
         size.sources <= (both_ways ? kMaxNodes : INT32_MAX) &&
         list.sources.wide == list.targets.wide && sizeof(Shared) <= size_t(target.shared_bytes);
}

void group_small(const Stream& stream, const EdgeList& list, const SmallGraph& out) {
  const GraphSize& size = list.size;
  const int blocks = blocks_for(size.targets) + (out.by_source ? blocks_for(size.sources) : 0);
  const MutableAdjacency by_target(MutableIndices{out.by_target}, size.edges, size.targets);
  const MutableAdjacency by_source =
      out.by_source ? MutableAdjacency(MutableIndices{out.by_source}, size.edges, size.sources)
                    : by_target;
  // Unsigned, so that one comparison finds a negative id too.
  launch(stream, list.targets.wide ? group_all<uint64_t> : group_all<uint32_t>, blocks, kWindow,
         sizeof(Shared), Problem{list, out.sources, out.targets, {by_target, by_source}});
}

}  // namespace baracuda::gpu
