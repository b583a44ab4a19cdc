// Radius searches on the GPU. A warp owns a query. Queries go in their sorted order, so warps side
// by side read the same leaves.
#include "neighbors/cuda/bitonic.cuh"
#include "neighbors/radius.h"
#include "neighbors/stash.h"
#include "primitives/cuda/network.cuh"
#include "primitives/cuda/scan.cuh"

namespace baracuda::gpu {
namespace {

using namespace neighbors;

constexpr int kThreads = 128, kWarps = kThreads / kLanes;
constexpr int kTileQueries = NeighborTuning::kTileQueries;

// For keys in shared memory with room for kItems for each lane. With 4 more than a multiple of 8,
// the lanes store to different banks.
template <int kItems>
__device__ __forceinline__ void sort_in_registers(uint32_t* keys, int count) {
  uint32_t words[kItems];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int slot = i * kLanes + own_lane();
    words[i] = slot < count ? keys[slot] : UINT32_MAX;
  }
  __syncwarp();
  Network<kItems>{own_lane(), kLanes, {}, 1}.sort(words);
  vector_at<kItems>(keys + own_lane() * kItems) =
      Vector<uint32_t, kItems>::of([&](int i) { return words[i]; });
  __syncwarp();
}

template <class T>
__global__ __launch_bounds__(kThreads,
                             8) void stash_queries(const __grid_constant__ RadiusSearch<T> search) {
  await_earlier_kernels();
  __shared__ alignas(16) uint32_t buffers[kWarps][kStashBufferSize];
  const uint32_t place = own_warp();
  if (place >= search.clouds.queries.count) return;
  uint32_t* const keys = buffers[place % kWarps];
  stash_edges(search, place, keys, [&](int count) {
    if (count <= 2 * kLanes) return sort_in_registers<2>(keys, count);
    if (count <= 4 * kLanes) return sort_in_registers<4>(keys, count);
    sort_in_registers<NeighborTuning::kMaxStashedEdges / kLanes>(keys, count);
  });
}

template <class T>
__global__ void write_stashed_queries(const __grid_constant__ RadiusSearch<T> search,
                                      const __grid_constant__ EdgeList out) {
  await_earlier_kernels();
  const uint32_t index = own_warp();
  if (index < search.clouds.queries.count) write_stashed(search, out, index);
}

// Only the device knows how many queries are unstashed, so a launch of a fixed size shares them
// out.
template <class T>
int64_t blocks_for_unstashed(const Stream& stream, const RadiusSearch<T>& search) {
  return std::min<int64_t>(ceil_div(search.clouds.queries.count, kWarps),
                           8 * stream.target.multiprocessors);
}

template <class T>
__global__ __launch_bounds__(kThreads, 8) void count_unstashed_queries(
    const __grid_constant__ RadiusSearch<T> search) {
  await_earlier_kernels();
  for (uint64_t i = own_warp(); i < search.status->unstashed; i += gridDim.x * kWarps) {
    count_unstashed(search, search.unstashed[i]);
  }
}

// Sorts either kind of KeyList.
struct SortKeys {
  __device__ __forceinline__ void operator()(uint32_t* keys, int count, int) const {
    if (count <= 4 * kLanes) return sort_in_registers<4>(keys, count);
    if (count <= 12 * kLanes) return sort_in_registers<12>(keys, count);
    if (count <= 20 * kLanes) return sort_in_registers<20>(keys, count);
    sort_in_registers<NeighborTuning::kSharedEdges / kLanes>(keys, count);
  }
  __device__ __forceinline__ void operator()(uint64_t* keys, int64_t count, int) const {
    bitonic_sort(
        keys, count, own_lane(), kLanes, [](uint64_t a, uint64_t b) { return a < b; },
        [] { __syncwarp(); });
  }
};

template <class T>
__global__ __launch_bounds__(kThreads, 32 / sizeof(T)) void write_unstashed_queries(
    const __grid_constant__ RadiusSearch<T> search, const __grid_constant__ EdgeList out) {
  await_earlier_kernels();
  __shared__ alignas(16) uint32_t buffers[kWarps][NeighborTuning::kSharedEdges];
  for (uint64_t i = own_warp(); i < search.status->unstashed; i += gridDim.x * kWarps) {
    write_unstashed(search, out, search.unstashed[i], buffers[i % kWarps], SortKeys{});
    __syncwarp();
  }
}

// A block turns a tile of counts into offsets, starting from the totals of the tiles before it.
__global__ __launch_bounds__(kTileQueries) void scan_counts(int64_t* offsets, int64_t queries,
                                                            const uint64_t* tile_totals,
                                                            const uint64_t* late_totals,
                                                            Status* status, int64_t* total) {
  await_earlier_kernels();
  __shared__ int64_t warp_totals[2][kTileQueries / kLanes], start;
  int64_t earlier = 0;
  for (uint32_t tile = threadIdx.x; tile < blockIdx.x; tile += kTileQueries)
    earlier += tile_totals[tile] + late_totals[tile];
  const int64_t query = global_thread(), count = query < queries ? offsets[query] : 0;
  earlier += exclusive_sum(earlier, warp_totals[0]);
  if (threadIdx.x == kTileQueries - 1) start = earlier;
  const int64_t within = exclusive_sum(count, warp_totals[1]);
  if (query <= queries) offsets[query] = start + within;
  if (query == queries) *total = status->edges = start + within;
}

__global__ void pad_list(const Status* status, EdgeList out, bool allows_overflow) {
  await_earlier_kernels();
  const int64_t edges = status->edges, threads = int64_t{gridDim.x} * blockDim.x;
  if (global_thread() == 0) {
    const bool cells_are_regular_and_fit_the_radius_and_points = status->fault == 0;
    assert(cells_are_regular_and_fit_the_radius_and_points);
    const bool edges_fit_the_capacity = allows_overflow || edges <= out.capacity;
    assert(edges_fit_the_capacity);
  }
  for (int64_t edge = edges + global_thread(); edge < out.capacity; edge += threads)
    pad_edge(out, edge);
}

}  // namespace

template <class T>
void count_edges(const Stream& stream, const RadiusSearch<T>& search) {
  const int64_t queries = search.clouds.queries.count;
  launch(stream, stash_queries<T>, ceil_div(queries, kWarps), kThreads, 0, search);
  launch(stream, count_unstashed_queries<T>, blocks_for_unstashed(stream, search), kThreads, 0,
         search);
  launch(stream, scan_counts, search.tiles, kTileQueries, 0, search.offsets, queries,
         search.tile_totals, search.late_totals, search.status, search.count);
}

template <class T>
void write_edges(const Stream& stream, const RadiusSearch<T>& search, const EdgeList& out) {
  launch_threads(stream, write_stashed_queries<T>, int64_t{search.clouds.queries.count} * kLanes,
                 search, out);
  launch(stream, write_unstashed_queries<T>, blocks_for_unstashed(stream, search), kThreads, 0,
         search, out);
}

Status read_status(const Stream& stream, const Status* status) {
  const auto handle = static_cast<cudaStream_t>(stream.handle);
  cudaStreamCaptureStatus capture;
  check(stream.op, cudaStreamIsCapturing(handle, &capture));
  if (capture != cudaStreamCaptureStatusNone) {
    fail(stream.op,
         "a CUDA graph cannot wait for the number of edges, so it needs a capacity, got None");
  }
  Status read;
  check(stream.op, cudaMemcpyAsync(&read, status, sizeof(read), cudaMemcpyDeviceToHost, handle));
  check(stream.op, cudaStreamSynchronize(handle));
  return read;
}

void pad_edges(const Stream& stream, const Status* status, const EdgeList& out,
               bool allows_overflow) {
  const int64_t filling_threads = int64_t{stream.target.multiprocessors} * 4 * kBlockThreads;
  launch_threads(stream, pad_list, std::min(out.capacity + 1, filling_threads), status, out,
                 allows_overflow);
}

template void count_edges(const Stream&, const RadiusSearch<float>&);
template void count_edges(const Stream&, const RadiusSearch<double>&);
template void write_edges(const Stream&, const RadiusSearch<float>&, const EdgeList&);
template void write_edges(const Stream&, const RadiusSearch<double>&, const EdgeList&);

}  // namespace baracuda::gpu
