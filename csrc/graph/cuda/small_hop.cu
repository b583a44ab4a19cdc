// Sums a small graph's messages in one launch, with no grouping in global memory. Targets are dealt
// to the blocks in turn. A block reads all the edges, and sorts the numbers of its own into shared
// memory. A warp then sums a part of one target's columns; all warps share a long target.
#include "common/vector.cuh"
#include "graph/cuda/stripes.cuh"
#include "graph/layers.h"
#include "primitives/cuda/scan.cuh"

namespace baracuda::gpu {
namespace {

constexpr int kKeys = 128;  // targets of a block
constexpr int kFewestBlocks = 128, kMostBlocks = 256;
constexpr int kMostWarpEdges = 64;
constexpr int kBatch = 4;  // edges whose loads are in flight together
constexpr int kPartialBytes = 16;
// One block may have to read every message, which then takes about as long as a layer's host time.
constexpr int64_t kMostMessageBytes = 32 << 20;

struct alignas(kPartialBytes) Shared {
  union {
    StripeCounts<kKeys> counts;
    char partials[kStripeThreads * kPartialBytes];
  };
  int starts[kKeys + 1];
  int totals[kStripes];

  __device__ uint16_t* edges() { return reinterpret_cast<uint16_t*>(this + 1); }
};

// Returns whether this thread met a bad id. The blocks are a power of two.
template <class Id>
__device__ bool sort_own_edges(const SmallHop& hop, Shared& shared) {
  const auto load = [ids = static_cast<const Id*>(hop.targets.data)](int edge) {
    return ids[edge];
  };
  const int edges = hop.size.edges, shift = __ffs(gridDim.x) - 1;
  const Id count = hop.size.targets;
  const auto is_own = [&](Id id) {
    return id < count && (unsigned(id) & (gridDim.x - 1)) == blockIdx.x;
  };
  bool strays = false;
  shared.counts.clear();
  __syncthreads();
  walk_stripe(edges, load, [&](int, Id id, bool is_present) {
    strays |= id >= count;
    if (is_present && is_own(id)) shared.counts.count(int(id) >> shift);
  });
  __syncthreads();
  const int key = threadIdx.x;
  const int start = exclusive_sum(key < kKeys ? shared.counts.total(key) : 0, shared.totals);
  if (key <= kKeys) shared.starts[key] = start;
  if (key < kKeys) shared.counts.start_at(key, start);
  __syncthreads();
  walk_stripe(edges, load, [&](int edge, Id id, bool is_present) {
    const bool takes = is_present && is_own(id);
    const int place = shared.counts.take_place(takes, int(id) >> shift);
    if (takes) shared.edges()[place] = edge;
  });
  __syncthreads();
  return strays;
}

// One lane's kWidth columns of a part of a row.
template <class T, int kWidth, Message kMessage>
struct Columns {
  using A = Accumulator<T>;
  using Values = Vector<T, kWidth>;
  using Flags = Vector<uint8_t, kWidth>;
  using Sums = Vector<A, kWidth>;
  static_assert(sizeof(Sums) <= kPartialBytes);

  const SmallHop& hop;
  int64_t first;

  __device__ Columns(const SmallHop& hop, int part)
      : hop(hop), first((part * 32 + threadIdx.x % 32) * kWidth) {}

  __device__ bool exist() const { return first < hop.width; }

  // The sum of the messages of the edges from `begin` to `end`, in their order.
  __device__ Sums sum(const uint16_t* begin, const uint16_t* end, bool& strays) const {
    Sums sums = Sums::of([](int) { return A{0}; });
    for (; begin < end; begin += kBatch) {
      int edges[kBatch];
      bool counts[kBatch];
      Values rows[kBatch], features[kBatch];
      Flags is_off[kBatch];
      A weights[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        edges[i] = begin + i < end ? begin[i] : begin[0];
        const int64_t id = hop.sources[edges[i]];
        const bool fits = in_range(id, hop.size.sources);
        const int64_t source = fits ? id : 0;
        strays |= !fits;
        counts[i] = fits && begin + i < end;
        rows[i] = at<const Values>(hop.x, source);
        if constexpr (kMessage == Message::kWeighted) weights[i] = weight(edges[i], source);
        if constexpr (kMessage == Message::kRectified) {
          features[i] = at<const Values>(hop.by_edge, edges[i]);
        }
        if constexpr (kMessage == Message::kGated)
          is_off[i] = at<const Flags>(hop.by_edge, edges[i]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (!counts[i]) continue;
        Sums message = Sums::of([&](int c) { return static_cast<A>(rows[i][c]); });
        if constexpr (kMessage == Message::kWeighted) {
          message = Sums::of([&](int c) { return message[c] * weights[i]; });
        } else {
          if constexpr (kMessage == Message::kRectified) {
            message = Sums::of([&](int c) { return message[c] + static_cast<A>(features[i][c]); });
            is_off[i] = Flags::of([&](int c) { return message[c] <= 0; });
            if (hop.out_edges) at<Flags>(hop.out_edges, edges[i]) = is_off[i];
          }
          message = Sums::of([&](int c) { return is_off[i][c] ? A{0} : message[c]; });
          if (kMessage == Message::kGated && hop.out_edges) {
            at<Values>(hop.out_edges, edges[i]) = Values::of([&](int c) { return message[c]; });
          }
        }
        sums = Sums::of([&](int c) { return sums[c] + message[c]; });
      }
    }
    return sums;
  }

  __device__ void finish(int64_t target, int degree, Sums sums) const {
    if (hop.shares) {
      const A count = max(degree, 1);
      sums = Sums::of([&](int c) { return sums[c] / count; });
      if (first == 0) static_cast<A*>(hop.shares)[target] = 1 / count;
    }
    if (hop.eps) {
      const T eps = *static_cast<const T*>(hop.eps);
      const Values own = at<const Values>(hop.x, target);
      const A scale = 1 + static_cast<A>(eps);
      sums = Sums::of([&](int c) { return sums[c] + scale * static_cast<A>(own[c]); });
      if (first == 0 && target == 0) *static_cast<T*>(hop.eps_copy) = eps;
    }
    at<Values>(hop.out, target) = Values::of([&](int c) { return static_cast<T>(sums[c]); });
  }

 private:
  template <class V, class Void>
  __device__ V& at(Void* table, int64_t row) const {
    return static_cast<V*>(table)[(row * hop.width + first) / kWidth];
  }

  __device__ A weight(int edge, int64_t source) const {
    const A scale = hop.scales ? static_cast<const A*>(hop.scales)[source] : A{1};
    return hop.by_edge ? scale * static_cast<A>(static_cast<const T*>(hop.by_edge)[edge]) : scale;
  }
};

template <class T, int kWidth, Message kMessage>
__global__ __launch_bounds__(kStripeThreads) void sum_own_targets(
    const __grid_constant__ SmallHop hop) {
  await_earlier_kernels();
  using Lane = Columns<T, kWidth, kMessage>;
  using Sums = typename Lane::Sums;
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  bool strays = hop.targets.wide ? sort_own_edges<uint64_t>(hop, shared)
                                 : sort_own_edges<uint32_t>(hop, shared);

  const int warp = threadIdx.x / 32, parts = ceil_div(hop.width, 32 * kWidth);
  const int keys = (hop.size.targets + gridDim.x - 1 - blockIdx.x) / gridDim.x;
  const auto target_of = [](int key) { return key * gridDim.x + blockIdx.x; };
  bool leaves = false;
  for (int item = warp; item < keys * parts; item += kStripes) {
    const int key = item / parts, degree = shared.starts[key + 1] - shared.starts[key];
    const uint16_t* const edges = shared.edges() + shared.starts[key];
    const Lane lane(hop, item % parts);
    leaves |= degree > kMostWarpEdges;
    if (degree > kMostWarpEdges || !lane.exist()) continue;
    lane.finish(target_of(key), degree, lane.sum(edges, edges + degree, strays));
  }

  Sums* const partials = reinterpret_cast<Sums*>(shared.partials);
  const int long_keys = __syncthreads_or(leaves) ? keys : 0;
  for (int key = 0; key < long_keys; ++key) {
    const int degree = shared.starts[key + 1] - shared.starts[key];
    const uint16_t* const edges = shared.edges() + shared.starts[key];
    for (int part = 0; degree > kMostWarpEdges && part < parts; ++part) {
      const Lane lane(hop, part);
      const int begin = degree * warp / kStripes, end = degree * (warp + 1) / kStripes;
      if (lane.exist()) partials[threadIdx.x] = lane.sum(edges + begin, edges + end, strays);
      __syncthreads();
      if (warp == 0 && lane.exist()) {
        Sums sums = partials[threadIdx.x];
        for (int i = threadIdx.x + 32; i < kStripeThreads; i += 32) {
          const Sums partial = partials[i];
          sums = Sums::of([&](int c) { return sums[c] + partial[c]; });
        }
        lane.finish(target_of(key), degree, sums);
      }
      __syncthreads();
    }
  }
  hop.targets.check(strays);
}

int64_t shared_bytes(const GraphSize& size) {
  return sizeof(Shared) + size.edges * sizeof(uint16_t);
}

template <class T, int kWidth>
void launch_hop(const Stream& stream, const SmallHop& hop) {
  const auto kernel =
      hop.message == Message::kWeighted    ? sum_own_targets<T, kWidth, Message::kWeighted>
      : hop.message == Message::kRectified ? sum_own_targets<T, kWidth, Message::kRectified>
                                           : sum_own_targets<T, kWidth, Message::kGated>;
  const int blocks = hop.size.targets <= kFewestBlocks * kKeys ? kFewestBlocks : kMostBlocks;
  launch(stream, kernel, blocks, kStripeThreads, shared_bytes(hop.size), hop);
}

}  // namespace

bool is_small_hop(const GraphSize& size, int64_t row_bytes, const Target& target) {
  return size.edges > 0 && size.sources > 0 && size.targets > 0 && row_bytes > 0 &&
         size.edges <= kMaxStripedEdges && size.targets <= kMostBlocks * kKeys &&
         row_bytes <= kMostMessageBytes / size.edges && shared_bytes(size) <= target.shared_bytes;
}

void small_hop(const Stream& stream, const SmallHop& hop) {
  switch_float(hop.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kWidth = kPartialBytes / sizeof(Accumulator<T>), kBytes = kWidth * sizeof(T);
    // What the call allocated is aligned.
    const bool has_vectors = hop.width % kWidth == 0 && is_aligned(hop.x, kBytes) &&
                             (hop.message == Message::kWeighted || is_aligned(hop.by_edge, kBytes));
    (has_vectors ? launch_hop<T, kWidth> : launch_hop<T, 1>)(stream, hop);
  });
}

}  // namespace baracuda::gpu
