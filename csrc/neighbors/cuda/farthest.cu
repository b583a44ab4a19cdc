// Farthest-point sampling on the GPU. Each sample depends on the one before, so a block owns an
// example, and a sample costs one barrier. A few large examples are each shared by several blocks.
#include <cooperative_groups.h>

#include "neighbors/farthest.h"

namespace baracuda::gpu {
namespace {

using namespace neighbors;

constexpr int kMaxThreads = 1024;

template <class T>
constexpr int kHeld = NeighborTuning::kHeldBytes / sizeof(T);

template <class T>
__device__ __forceinline__ Farthest<T> across_warp(const Farthest<T>& own) {
  using Bits = BitsOf<T>;
  const T most = bit_cast<T>(~least_of(PerLane<Bits>{~bit_cast<Bits>(own.distance)}));
  return {most, least_of(PerLane<uint32_t>{own.distance == most ? own.point : kNone})};
}

// A block's shared memory, which the coordinates of a held example follow.
template <class T>
struct Exchange {
  // Samples take turns at two sets, so that a warp can write the next while another reads the last.
  Farthest<T> of_warps[2][kLanes];
  int64_t taken;

  __device__ __forceinline__ static Exchange& of_block() {
    extern __shared__ uint4 shared[];
    return *reinterpret_cast<Exchange*>(shared);
  }

  __device__ __forceinline__ Farthest<T> across_block(const Farthest<T>& own, int turn) {
    const Farthest<T> of_warp = across_warp(own);
    if (own_lane() == 0) of_warps[turn % 2][threadIdx.x / kLanes] = of_warp;
    __syncthreads();
    return across_warp(Farthest<T>{of_warps[turn % 2][own_lane()]});
  }
};

// Returns the number of samples. Each of `threads` threads holds its points in registers.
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
    sample = exchange.across_block(farthest, taken).point;
  }
  return taken;
}

// One thread's part of an example that stays in memory.
template <class T>
struct Share {
  const SampledExample<T>& example;
  int thread, threads;

  // Returns its first finite point.
  __device__ __forceinline__ Farthest<T> load() const {
    Farthest<T> first;
    for (int64_t point = thread; point < example.size; point += threads)
      first.consider(example.load(point), point);
    return first;
  }

  // Records the sample, and brings the distances up to date with it, a few at a time.
  __device__ __forceinline__ Farthest<T> take(uint32_t sample, int64_t taken, int64_t dims) const {
    constexpr int kBatch = 4;
    if (thread == 0) example.samples[taken] = sample;
    Farthest<T> farthest;
    for (int64_t first = thread; first < example.size; first += kBatch * threads) {
      uint32_t points[kBatch];
      T sums[kBatch] = {}, before[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        // Past the end, the first point is taken again, which changes nothing.
        points[i] = first + i * threads < example.size ? first + i * threads : first;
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
    return farthest;
  }
};

// The last step, for the `threads` threads that are left of one block.
template <class T>
__device__ __forceinline__ void finish(const SampledExample<T>& example, int64_t count,
                                       int64_t taken, int threads, Exchange<T>& exchange) {
  if (threadIdx.x == 0) exchange.taken = example.take_copies(taken);
  __syncthreads();
  for (int64_t i = threadIdx.x; i < count; i += threads) example.finish(i, exchange.taken);
}

template <class T>
__global__ __launch_bounds__(kMaxThreads) void sample_examples(
    const __grid_constant__ Sampling<T> sampling, uint32_t max_held) {
  await_earlier_kernels();
  Exchange<T>& exchange = Exchange<T>::of_block();
  const SampledExample<T> example(sampling, blockIdx.x);
  if (threadIdx.x < kLanes)
    exchange.of_warps[0][threadIdx.x] = exchange.of_warps[1][threadIdx.x] = {};
  int threads = blockDim.x;
  const Share<T> share{example, static_cast<int>(threadIdx.x), threads};
  const Farthest<T> first = share.load();
  __syncthreads();
  uint32_t sample = example.given_start();
  const uint32_t first_finite = exchange.across_block(first, 1).point;
  if (sample == kNone) sample = first_finite;

  const int64_t dims = sampling.points.dims;
  int64_t taken = 0;
  if (example.size <= max_held) {
    __syncthreads();
    // Warps without points leave, so that no barrier waits for them.
    threads = round_up(max(example.size, 1u), kLanes * kHeld<T>) / kHeld<T>;
    if (threadIdx.x < kLanes) exchange.of_warps[1][threadIdx.x] = {};
    if (threadIdx.x >= threads) return;
    taken = sample_held(example, dims, min(sampling.count, int64_t{example.size}), sample, threads,
                        exchange);
  } else {
    for (; sample != kNone && taken < sampling.count; ++taken)
      sample = exchange.across_block(share.take(sample, taken, dims), taken % 2).point;
  }
  finish(example, sampling.count, taken, threads, exchange);
}

// Up to 32 blocks share each example. All of them meet at each barrier, so those whose example has
// run out keep taking turns.
template <class T>
__global__ __launch_bounds__(kMaxThreads) void sample_shared_examples(
    const __grid_constant__ Sampling<T> sampling, int parts) {
  await_earlier_kernels();
  Exchange<T>& exchange = Exchange<T>::of_block();
  const SampledExample<T> example(sampling, blockIdx.x / parts);
  const int part = blockIdx.x % parts;
  const auto farthest_point = [&](const Farthest<T>& own, int turn) {
    Farthest<T>* const of_parts = sampling.of_blocks + turn * gridDim.x + (blockIdx.x - part);
    const Farthest<T> of_block = exchange.across_block(own, turn);
    if (threadIdx.x == 0) of_parts[part] = of_block;
    cooperative_groups::this_grid().sync();
    return across_warp(own_lane() < parts ? of_parts[own_lane()] : Farthest<T>{}).point;
  };
  const Share<T> share{example, part * kMaxThreads + static_cast<int>(threadIdx.x),
                       parts * kMaxThreads};
  uint32_t sample = example.given_start();
  const uint32_t first_finite = farthest_point(share.load(), 1);
  if (sample == kNone) sample = first_finite;
  int64_t taken = 0;
  for (int64_t turn = 0; turn < min(sampling.count, sampling.points.count); ++turn) {
    const Farthest<T> own =
        sample == kNone ? Farthest<T>{} : share.take(sample, taken++, sampling.points.dims);
    sample = farthest_point(own, turn % 2);
  }
  if (part == 0) finish(example, sampling.count, taken, kMaxThreads, exchange);
}

// False if the examples are too many or too small to share, or the stream has only part of the
// card.
template <class T>
bool sample_in_parts(const Stream& stream, Sampling<T> sampling) {
  const Points& points = sampling.points;
  const int64_t mean = points.count / points.examples;
  int parts = std::min<int64_t>(
      {kLanes, stream.target.multiprocessors / points.examples, ceil_div(mean, kMaxThreads)});
  if (parts < 2 || (mean - mean / parts) * points.dims < NeighborTuning::kMinSparedCoordinates)
    return false;
  void* arguments[] = {&sampling, &parts};
  const cudaError_t status = cudaLaunchCooperativeKernel(
      sample_shared_examples<T>, points.examples * parts, kMaxThreads, arguments,
      sizeof(Exchange<T>), static_cast<cudaStream_t>(stream.handle));
  if (status == cudaErrorCooperativeLaunchTooLarge) {
    cudaGetLastError();
    return false;
  }
  check(stream.op, status);
  return true;
}

}  // namespace

template <class T>
void sample_farthest(const Stream& stream, const Sampling<T>& sampling) {
  if (sample_in_parts(stream, sampling)) return;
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
