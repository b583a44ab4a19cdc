// Builds clouds on the GPU. Sites whose keys tie must be compared, so they take a merge sort. For
// small clouds that is also two launches, where a radix sort would be six or more.
#include "neighbors/cuda/bitonic.cuh"
#include "neighbors/kernels.h"

namespace baracuda::gpu {
namespace {

using namespace neighbors;

constexpr int kRunSites = NeighborTuning::kRunSites, kRunThreads = kRunSites / 2;

template <class T>
__global__ void locate_points(const __grid_constant__ Inputs inputs,
                              const __grid_constant__ Cloud<T> cloud, Site<T>* out,
                              Status* status) {
  await_earlier_kernels();
  const int64_t index = global_thread();
  if (index < cloud.count) out[index] = locate(inputs, cloud, index, status);
}

// A block completes the keys of a run, and sorts it. What moves is a word for each site: the top of
// its key, above its slot in shared memory. Sites that go `by_index` are mostly in order already.
template <class T>
__global__ __launch_bounds__(kRunThreads) void sort_runs(const Site<T>* from, Site<T>* to,
                                                         uint32_t total, bool by_index) {
  await_earlier_kernels();
  __shared__ Site<T> run[kRunSites];
  __shared__ union {
    Grid<T> grid;
    uint64_t words[kRunSites];
  } shared;
  const uint32_t begin = blockIdx.x * kRunSites;
  const int count = min(total - begin, uint32_t{kRunSites});
  for (int i = threadIdx.x; i < count; i += kRunThreads) run[i] = from[begin + i];
  if (threadIdx.x < kLanes && !by_index) {
    const Grid<T> around = Grid<T>::around(from, total);
    once([&] { shared.grid = around; });
  }
  __syncthreads();
  const Grid<T> grid = by_index ? Grid<T>{} : shared.grid;
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += kRunThreads) {
    by_index ? run[i].order_by_index() : grid.place(run[i]);
    shared.words[i] = run[i].key / kRunSites * kRunSites + i;
  }
  const auto less = [&](uint64_t a, uint64_t b) {
    return (a ^ b) >= kRunSites ? a < b : precedes(run[a % kRunSites], run[b % kRunSites]);
  };
  __syncthreads();
  bool descends = !by_index;
  for (int i = threadIdx.x + 1; i < count && !descends; i += kRunThreads)
    descends = run[i].key < run[i - 1].key;
  if (__syncthreads_or(descends))
    bitonic_sort(shared.words, count, threadIdx.x, kRunThreads, less, [] { __syncthreads(); });
  for (int i = threadIdx.x; i < count; i += kRunThreads)
    to[begin + i] = run[shared.words[i] % kRunSites];
}

// Merges each 2^way_bits runs of 2^run_bits sites. A block owns 32 sites in a row. Its warps share
// out the runs, and search each for how many of its sites come first.
constexpr int kMaxMergeWarps = 8;

template <class T>
__global__ void merge_runs(const Site<T>* __restrict__ from, Site<T>* __restrict__ to,
                           uint32_t count, int run_bits, int way_bits) {
  await_earlier_kernels();
  __shared__ uint32_t ranks[kMaxMergeWarps][kLanes];
  const int warp = threadIdx.x / kLanes, warps = blockDim.x / kLanes;
  const int64_t place = blockIdx.x * kLanes + own_lane(), run = int64_t{1} << run_bits;
  const int64_t first = place & -(run << way_bits),
                end = min(first + (run << way_bits), int64_t{count});
  const Site<T> site = from[min(place, end - 1)];
  uint32_t rank = 0;
  for (int64_t begin = first + warp * run; begin < end; begin += warps * run) {
    rank += in_range(place - begin, run)
                ? place - begin
                : count_before(from + begin, min(run, end - begin),
                               [&](const Site<T>& other) { return precedes(other, site); });
  }
  ranks[warp][own_lane()] = rank;
  __syncthreads();
  if (warp > 0 || place >= count) return;
  for (int other = 1; other < warps; ++other) rank += ranks[other][own_lane()];
  to[first + rank] = site;
}

// In these two, a warp owns a node. Their number is a multiple of a block's warps. The first also
// finds each query's range among the sorted sites of `searched`.
template <class T>
__global__ void pack_leaves(const __grid_constant__ Inputs inputs,
                            const __grid_constant__ Cloud<T> cloud,
                            const __grid_constant__ Cloud<T> searched) {
  await_earlier_kernels();
  pack_leaf(inputs, cloud, own_warp());
  const int64_t place = global_thread();
  if (place >= cloud.count || !(cloud.roles & kAsking)) return;
  const auto first_of = [&](uint32_t example) {
    return count_before(searched.sites, searched.count,
                        [&](const Site<T>& other) { return other.example() < example; });
  };
  const uint32_t example = cloud.sites[place].example();
  cloud.ranges[place] =
      example == kNone ? Range{} : Range{first_of(example), first_of(example + 1)};
}

template <class T>
__global__ void enclose_groups(const __grid_constant__ Cloud<T> cloud, int level) {
  await_earlier_kernels();
  enclose_group(cloud, level, own_warp());
}

template <class T>
void build(const Stream& stream, const Inputs& inputs, const Cloud<T>& cloud,
           const Cloud<T>& searched, Status* status) {
  const int64_t count = cloud.count;
  if (count == 0) return;
  const int all_bits = ceil_log2(count);
  int run_bits = ceil_log2(kRunSites);
  const int most_way_bits =
      std::clamp(ceil_log2(NeighborTuning::kMaxMergeSearches) - all_bits, 2, kLaneBits);
  int merges = ceil_div(std::max(all_bits - run_bits, 0), most_way_bits);
  Site<T>*from = cloud.sites, *to = cloud.spare_sites;
  if (merges % 2) std::swap(from, to);

  launch_threads(stream, locate_points<T>, count, inputs, cloud, to, status);
  launch(stream, sort_runs<T>, ceil_div(count, kRunSites), kRunThreads, 0, to, from, count,
         inputs.compares_all_pairs);
  for (; merges > 0; --merges, std::swap(from, to)) {
    const int way_bits = ceil_div(all_bits - run_bits, merges);
    launch(stream, merge_runs<T>, cloud.nodes(0), std::min(1 << way_bits, kMaxMergeWarps) * kLanes,
           0, from, to, count, run_bits, way_bits);
    run_bits += way_bits;
  }
  launch_threads(stream, pack_leaves<T>, cloud.padded_nodes(0) * kLanes, inputs, cloud, searched);
  for (int level = 1; level < cloud.levels && !inputs.compares_all_pairs; ++level) {
    launch_threads(stream, enclose_groups<T>, cloud.padded_nodes(level) * kLanes, cloud, level);
  }
}

}  // namespace

template <class T>
void build_clouds(const Stream& stream, const Clouds<T>& clouds, Status* status) {
  build(stream, clouds.inputs, clouds.points, clouds.points, status);
  if (!clouds.are_one) build(stream, clouds.inputs, clouds.queries, clouds.points, status);
}

template void build_clouds(const Stream&, const Clouds<float>&, Status*);
template void build_clouds(const Stream&, const Clouds<double>&, Status*);

}  // namespace baracuda::gpu
