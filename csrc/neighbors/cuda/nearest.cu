// The k nearest points on the GPU.
#include "neighbors/cuda/all_pairs.cuh"
#include "neighbors/nearest.h"

namespace baracuda::gpu {
namespace {

using namespace neighbors;

constexpr int kThreads = 128;

// A warp owns a query. Queries go in their sorted order, so warps side by side read the same
// leaves.
template <class T>
__global__ __launch_bounds__(kThreads) void nearest_by_tree(
    const __grid_constant__ Clouds<T> clouds, const __grid_constant__ NearestArgs args) {
  await_earlier_kernels();
  const uint32_t place = own_warp();
  if (place < clouds.queries.count) neighbors::find_nearest(clouds, args, place);
}

template <int kQueries, class T>
void launch_pairs(const Stream& stream, const Clouds<T>& clouds, const NearestArgs& args) {
  launch(stream, nearest_by_pairs<T, kQueries>,
         ceil_div(clouds.queries.count, kPairWarps<T> * kQueries), kPairWarps<T> * kLanes, 0,
         clouds, args);
}

}  // namespace

template <class T>
void find_nearest(const Stream& stream, const Clouds<T>& clouds, const NearestArgs& args) {
  const int64_t queries = clouds.queries.count;
  if (!clouds.inputs.compares_all_pairs) {
    return launch(stream, nearest_by_tree<T>, ceil_div(queries * kLanes, kThreads), kThreads, 0,
                  clouds, args);
  }
  using Tuning = NeighborTuning;
  if (queries < Tuning::kFewQueries * stream.target.multiprocessors)
    return launch_pairs<Tuning::kFewWarpQueries>(stream, clouds, args);
  launch_pairs<Tuning::kWarpQueries>(stream, clouds, args);
}

template void find_nearest(const Stream&, const Clouds<float>&, const NearestArgs&);
template void find_nearest(const Stream&, const Clouds<double>&, const NearestArgs&);

}  // namespace baracuda::gpu
