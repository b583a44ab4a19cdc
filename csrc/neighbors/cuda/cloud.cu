// Builds clouds on the GPU. The order of sites is a comparison and has no key, so it takes a merge
// sort. For small clouds that is also two launches, where a radix sort would be six or more.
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

// A block sorts a run in shared memory.
template <class T>
__global__ __launch_bounds__(kRunThreads) void sort_runs(Site<T>* sites, uint32_t total) {
  await_earlier_kernels();
  __shared__ Site<T> run[kRunSites];
  sites += int64_t{blockIdx.x} * kRunSites;
  const int count = min(total - blockIdx.x * kRunSites, uint32_t{kRunSites});
  for (int i = threadIdx.x; i < count; i += kRunThreads) run[i] = sites[i];
  bitonic_sort(
      run, count, threadIdx.x, kRunThreads,
      [](const Site<T>& a, const Site<T>& b) { return precedes(a, b); }, [] { __syncthreads(); });
  for (int i = threadIdx.x; i < count; i += kRunThreads) sites[i] = run[i];
}

// Merges each 2^way_bits runs of 2^run_bits sites. A site's 2^lane_bits lanes share out the runs,
// and search each for how many of its sites come first.
template <class T>
__global__ void merge_runs(const Site<T>* __restrict__ from, Site<T>* __restrict__ to,
                           uint32_t count, int run_bits, int way_bits, int lane_bits) {
  await_earlier_kernels();
  const int64_t place = min(global_thread() >> lane_bits, int64_t{count} - 1);
  const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  const int64_t run = int64_t{1} << run_bits, first = place & -(run << way_bits);
  const int64_t end = min(first + (run << way_bits), int64_t{count});
  const Site<T> site = from[place];
  uint32_t rank = 0;
  for (int64_t begin = first + lane * run; begin < end; begin += lanes * run) {
    rank += in_range(place - begin, run)
                ? place - begin
                : count_before(from + begin, min(run, end - begin),
                               [&](const Site<T> other) { return precedes(other, site); });
  }
  for (int d = 1; d < lanes; d *= 2) rank += __shfl_xor_sync(kWholeWarp, rank, d);
  if (lane == 0 && global_thread() >> lane_bits < count) to[first + rank] = site;
}

// In these two, a warp owns a node. Their number is a multiple of a block's warps.
template <class T>
__global__ void pack_leaves(const __grid_constant__ Inputs inputs,
                            const __grid_constant__ Cloud<T> cloud,
                            const __grid_constant__ Cloud<T> searched) {
  await_earlier_kernels();
  pack_leaf(inputs, cloud, searched, own_warp());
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
      std::clamp(ceil_log2(NeighborTuning::kMaxMergeThreads) - all_bits, 1, kLaneBits);
  int merges = ceil_div(std::max(all_bits - run_bits, 0), most_way_bits);
  Site<T>*from = cloud.sites, *to = cloud.spare_sites;
  if (merges % 2) std::swap(from, to);

  launch_threads(stream, locate_points<T>, count, inputs, cloud, from, status);
  launch(stream, sort_runs<T>, ceil_div(count, kRunSites), kRunThreads, 0, from, count);
  for (; merges > 0; --merges, std::swap(from, to)) {
    const int way_bits = ceil_div(all_bits - run_bits, merges);
    const int lane_bits = way_bits == 1 ? 0 : way_bits;  // a site's own run needs no search
    launch_threads(stream, merge_runs<T>, count << lane_bits, from, to, count, run_bits, way_bits,
                   lane_bits);
    run_bits += way_bits;
  }
  launch_threads(stream, pack_leaves<T>, cloud.padded_nodes(0) * kLanes, inputs, cloud, searched);
  for (int level = 1; level < cloud.levels; ++level) {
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
