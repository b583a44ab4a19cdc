// Farthest-point sampling on the GPU. Each sample depends on the one before, so a block owns an
// example, and a sample costs one barrier.
#include "neighbors/farthest.h"

namespace baracuda::gpu {
namespace {

using namespace neighbors;

constexpr int kMaxThreads = 1024;

template <class T>
constexpr int kHeld = NeighborTuning::kHeldBytes / sizeof(T);

// The farthest of some points, or kNone if none is any distance away.
template <class T>
struct alignas(2 * sizeof(T)) Farthest {
  T distance = 0;
  uint32_t point = kNone;

  // Points must come in ascending order.
  __device__ __forceinline__ void consider(T other_distance, uint32_t other_point) {
    if (other_distance > distance) distance = other_distance, point = other_point;
  }

  __device__ __forceinline__ Farthest of_warp() const {
    using Bits = BitsOf<T>;
    const T most = bit_cast<T>(~least_of(PerLane<Bits>{~bit_cast<Bits>(distance)}));
    return {most, least_of(PerLane<uint32_t>{distance == most ? point : kNone})};
  }
};

// A block's shared memory, which the coordinates of a held example follow.
template <class T>
struct Exchange {
  // Samples take turns at two sets, so that a warp can write the next while another reads the last.
  Farthest<T> of_warps[2][kLanes];
  int64_t taken;

  __device__ __forceinline__ uint32_t farthest_point(const Farthest<T>& own, int turn) {
    const Farthest<T> of_warp = own.of_warp();
    if (own_lane() == 0) of_warps[turn % 2][threadIdx.x / kLanes] = of_warp;
    __syncthreads();
    const Farthest<T> of_lane = of_warps[turn % 2][own_lane()];
    return of_lane.of_warp().point;
  }
};

// These two return the number of samples. Here each of `threads` threads holds its points in
// registers.
template <class T>
__device__ __forceinline__ int64_t sample_held(const SampledExample<T>& example, int dims,
                                               int count, uint32_t sample, int threads,
                                               Exchange<T>& exchange) {
  T(*const shared)[kAxes] = reinterpret_cast<T(*)[kAxes]>(&exchange + 1);
  T at[kHeld<T>][kAxes], distances[kHeld<T>];
#pragma unroll
  for (int i = 0; i < kHeld<T>; ++i) {
    const uint32_t point = i * threads + threadIdx.x;
    const bool exists = point < example.size;
    distances[i] = exists ? example.distances[point] : -1;
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      at[i][axis] = exists && axis < dims ? example.coordinates(axis)[point] : 0;
      if (exists) shared[point][axis] = at[i][axis];
    }
  }
  __syncthreads();
  int taken = 0;
#pragma unroll 1
  for (; sample != kNone && taken < count; ++taken) {
    if (threadIdx.x == 0) example.samples[taken] = sample;
    const T own[kAxes] = {shared[sample][0], shared[sample][1], shared[sample][2]};
    Farthest<T> farthest;
#pragma unroll
    for (int i = 0; i < kHeld<T>; ++i) {
      T sum = 0;
#pragma unroll
      for (int axis = 0; axis < kAxes; ++axis) sum = add_square(at[i][axis] - own[axis], sum);
      distances[i] = min(distances[i], sum);
      farthest.consider(distances[i], i);
    }
    if (farthest.point != kNone) farthest.point = farthest.point * threads + threadIdx.x;
    sample = exchange.farthest_point(farthest, taken);
  }
  return taken;
}

// And here it reads them again for each sample, a few at a time.
template <class T>
__device__ __forceinline__ int64_t sample_streamed(const SampledExample<T>& example, int64_t dims,
                                                   int64_t count, uint32_t sample,
                                                   Exchange<T>& exchange) {
  constexpr int kBatch = 4;
  int64_t taken = 0;
  for (; sample != kNone && taken < count; ++taken) {
    if (threadIdx.x == 0) example.samples[taken] = sample;
    Farthest<T> farthest;
    for (int64_t first = threadIdx.x; first < example.size; first += kBatch * blockDim.x) {
      uint32_t points[kBatch];
      T sums[kBatch] = {}, before[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        // Past the end, the first point is taken again, which changes nothing.
        points[i] = first + i * blockDim.x < example.size ? first + i * blockDim.x : first;
        before[i] = example.distances[points[i]];
      }
#pragma unroll 3
      for (int64_t dim = 0; dim < dims; ++dim) {
        const T* const others = example.coordinates(dim);
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          sums[i] = add_square(others[points[i]] - others[sample], sums[i]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (sums[i] < before[i]) example.distances[points[i]] = sums[i];
        farthest.consider(min(sums[i], before[i]), points[i]);
      }
    }
    sample = exchange.farthest_point(farthest, taken % 2);
  }
  return taken;
}

template <class T>
__global__ __launch_bounds__(kMaxThreads) void sample_examples(
    const __grid_constant__ Sampling<T> sampling, uint32_t max_held) {
  await_earlier_kernels();
  extern __shared__ uint4 shared[];
  Exchange<T>& exchange = *reinterpret_cast<Exchange<T>*>(shared);
  const SampledExample<T> example(sampling, blockIdx.x);
  if (threadIdx.x < kLanes)
    exchange.of_warps[0][threadIdx.x] = exchange.of_warps[1][threadIdx.x] = {};
  Farthest<T> first;
  for (int64_t point = threadIdx.x; point < example.size; point += blockDim.x) {
    first.consider(example.load(point), point);
  }
  __syncthreads();
  uint32_t sample = example.given_start();
  const uint32_t first_finite = exchange.farthest_point(first, 1);
  if (sample == kNone) sample = first_finite;

  const int64_t dims = sampling.points.dims;
  int threads = blockDim.x;
  int64_t taken;
  if (example.size <= max_held) {
    __syncthreads();
    // Warps without points leave, so that no barrier waits for them.
    threads = round_up(max(example.size, 1u), kLanes * kHeld<T>) / kHeld<T>;
    if (threadIdx.x < kLanes) exchange.of_warps[1][threadIdx.x] = {};
    if (threadIdx.x >= threads) return;
    taken = sample_held(example, dims, min(sampling.count, int64_t{example.size}), sample, threads,
                        exchange);
  } else {
    taken = sample_streamed(example, dims, sampling.count, sample, exchange);
  }
  if (threadIdx.x == 0) exchange.taken = example.take_copies(taken);
  __syncthreads();
  for (int64_t i = threadIdx.x; i < sampling.count; i += threads) example.finish(i, exchange.taken);
}

}  // namespace

template <class T>
void sample_farthest(const Stream& stream, const Sampling<T>& sampling) {
  const Points& points = sampling.points;
  // Sizes are known only on the device. While blocks need not share a multiprocessor, each is ready
  // for all the points; otherwise, for a few times the mean.
  const bool shares = points.examples > stream.target.multiprocessors;
  const int64_t expected = shares ? 4 * points.count / points.examples : points.count;
  const int64_t each = points.dims <= kAxes ? kHeld<T> : 1;
  const int64_t threads =
      std::clamp<int64_t>(round_up(ceil_div(expected, each), kLanes), 4 * kLanes, kMaxThreads);
  constexpr int64_t kPointBytes = kAxes * sizeof(T);
  const int64_t room = (stream.target.shared_bytes - sizeof(Exchange<T>)) / kPointBytes;
  const int64_t max_held = points.dims <= kAxes ? std::min(threads * each, room) : 0;
  launch(stream, sample_examples<T>, points.examples, threads,
         sizeof(Exchange<T>) + max_held * kPointBytes, sampling, max_held);
}

template void sample_farthest(const Stream&, const Sampling<float>&);
template void sample_farthest(const Stream&, const Sampling<double>&);

}  // namespace baracuda::gpu
