// The order in which kernels visit the targets: by length class within each window, stably.
#pragma once

#include "graph/tuning.h"
#include "primitives/cuda/scan.cuh"

namespace baracuda::gpu {

constexpr int kWindow = GraphTuning::kWindowTargets, kWindowWarps = kWindow / 32;

// The shared memory of a block that has a thread for each target of a window.
struct VisitOrder {
  int starts[kWindow];  // [class][warp]
  int totals[kWindowWarps];
  static_assert((kLengthClasses + 1) * kWindowWarps <= kWindow);

  // When in its window this thread's target is visited. All threads of the block call it.
  __device__ int turn(bool is_target, int64_t edges) {
    const int length = is_target ? length_class(edges) : kLengthClasses;
    const int bin = length * kWindowWarps + threadIdx.x / 32;
    const unsigned peers = __match_any_sync(kWholeWarp, length);
    const int rank = __popc(peers & ((1u << threadIdx.x % 32) - 1));
    starts[threadIdx.x] = 0;
    __syncthreads();
    if (rank == 0) starts[bin] = __popc(peers);
    __syncthreads();
    starts[threadIdx.x] = exclusive_sum(starts[threadIdx.x], totals);
    __syncthreads();
    return starts[bin] + rank;
  }
};

}  // namespace baracuda::gpu
