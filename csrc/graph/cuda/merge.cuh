// Merges the items of long targets. A `Writer` is a PartialRows with a `folder(vector)` that merges
// states, and a `finish` that writes a target's.
#pragma once

#include "graph/cuda/walk.cuh"

namespace baracuda::gpu {

// A row of `vectors` States for each item of a target that has several.
template <class States>
struct PartialRows {
  PartialRows(const GraphSize& size, int64_t vectors, void* partials)
      : vectors(vectors),
        stretches_(stretch_count(size)),
        few_targets_(size.targets < stretches_),
        partials_(static_cast<States*>(partials)) {}

  uint32_t vectors;

  // At most one first and one later item of long targets start in a stretch, so slots need no
  // count.
  __device__ States& partial(uint32_t target, uint32_t begin, bool first, uint32_t vector) const {
    const uint32_t stretch = begin / kItemEdges;
    const int64_t slot = first ? stretches_ + (few_targets_ ? target : stretch) : stretch;
    return partials_[slot * vectors + vector];
  }

 private:
  uint32_t stretches_;
  bool few_targets_;
  States* partials_;
};

// One level of the tree over a target's items, whose nodes cover 2^node_shift edges. The second of
// kFanIn sibling nodes stands for them all, and they are merged into the first.
constexpr int kMergeThreads = 128, kMergeVectors = 32;

template <class Writer>
__device__ __forceinline__ void merge_siblings(const Writer& writer, const Cut& second,
                                               int node_shift, uint32_t vector) {
  using States = typename Writer::States;
  constexpr int kWidth = Writer::kWidth, kDepth = 128 / sizeof(States);
  const auto [begin, end] = second.places;
  const int64_t first = second.place - (int64_t{1} << node_shift);
  const int64_t left = ((end - second.place - 1) >> node_shift) + 1;
  const int count = min(left, int64_t{GraphTuning::kFanIn - 1});
  States& eldest = writer.partial(second.target, first, first == begin, vector);
  const States* others = &writer.partial(second.target, second.place, false, vector);
  const int64_t step = (int64_t{writer.vectors} << node_shift) / kItemEdges;

  const States start = eldest;
  const auto folder = writer.folder(vector);
  typename decltype(folder)::Total totals[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) totals[i] = start[i];
#pragma unroll 1
  for (int done = 0; done < count; done += kDepth) {
    States nodes[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) nodes[k] = others[min(done + k, count - 1) * step];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        totals[i] = folder.merge(totals[i], done + k < count ? nodes[k][i] : folder.start(0));
      }
    }
  }
  const States merged = States::of([&](int i) { return totals[i]; });
  if (first == begin && count == left)
    return writer.finish(second.target, end - begin, vector, merged);
  eldest = merged;
}

// A block looks for second nodes in 32 stretches, and merges up to kMergeVectors of their columns.
template <class Writer>
__global__ __launch_bounds__(kMergeThreads,
                             6) void merge_items(Adjacency graph,
                                                 const __grid_constant__ Writer writer,
                                                 int node_shift) {
  await_earlier_kernels();
  if (!graph.has_long[0]) return;
  __shared__ Cut seconds[32];
  __shared__ int found;
  const uint32_t parts = (writer.vectors + kMergeVectors - 1) / kMergeVectors;
  if (threadIdx.x < 32) {
    const Cut cut = cut_in(graph, int64_t{blockIdx.x / parts} * 32 + threadIdx.x, node_shift);
    const bool is_second =
        cut.is_inside() &&
        ((cut.place - cut.places.begin) >> node_shift) % GraphTuning::kFanIn == 1;
    const unsigned all = __ballot_sync(kWholeWarp, is_second);
    if (is_second) seconds[__popc(all & ((1u << threadIdx.x) - 1))] = cut;
    if (threadIdx.x == 0) found = __popc(all);
  }
  __syncthreads();
  const uint32_t first = blockIdx.x % parts * kMergeVectors;
  const int vectors = min(writer.vectors - first, uint32_t{kMergeVectors});
  for (int i = threadIdx.x; i < found * vectors; i += kMergeThreads) {
    merge_siblings(writer, seconds[i / vectors], node_shift, first + i % vectors);
  }
}

template <class Writer>
void merge_long_targets(const Stream& stream, const Adjacency& graph, const Writer& writer) {
  for (int64_t node = kItemEdges; node < graph.edge_count; node *= GraphTuning::kFanIn) {
    const int64_t blocks =
        ceil_div(graph.edge_count, 32 * node) * ceil_div(writer.vectors, kMergeVectors);
    launch(stream, merge_items<Writer>, blocks, kMergeThreads, 0, graph, writer, ceil_log2(node));
  }
}

}  // namespace baracuda::gpu
