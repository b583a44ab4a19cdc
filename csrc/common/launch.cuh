// Checked launches.
#pragma once

#include <cuda_runtime.h>

#include "common/basics.h"
#include "common/error.h"
#include "common/target.h"

namespace baracuda::gpu {

inline void check(const char* op, cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report this failure as its own
  if (status == cudaErrorMemoryAllocation)
    fail(op, "CUDA out of memory. A kernel could not be loaded");
  fail(op, "CUDA failed: ", cudaGetErrorString(status),
       ". `python -m baracuda_torch` checks the driver and the card");
}

// The first statement of every kernel. From sm_90 on, a kernel is set up while the one before it
// still runs, which hides most of the gap between them; it must touch no memory before this
// returns.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class... Parameters, class... Arguments>
void launch(const Stream& stream, void (*kernel)(Parameters...), int64_t blocks, int64_t threads,
            int64_t shared_bytes, const Arguments&... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) fail(stream.op, "a launch has under 2^31 blocks, got ", blocks);
  if (shared_bytes > 48 << 10) {
    // Always the card's limit, so that calls from several threads cannot undercut each other.
    check(stream.op, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                          static_cast<int>(stream.target.shared_bytes)));
  }
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks),
                                  dim3(threads),
                                  static_cast<size_t>(shared_bytes),
                                  static_cast<cudaStream_t>(stream.handle),
                                  &overlap,
                                  stream.target.overlaps_launches};
  check(stream.op, cudaLaunchKernelEx(&config, kernel, arguments...));
}

// One thread for each of `count` items, in blocks of kBlockThreads; see global_thread().
constexpr int kBlockThreads = 256;

template <class Kernel, class... Arguments>
void launch_threads(const Stream& stream, Kernel kernel, int64_t count,
                    const Arguments&... arguments) {
  launch(stream, kernel, ceil_div(count, kBlockThreads), kBlockThreads, 0, arguments...);
}

// For __launch_bounds__: `wanted` blocks of kBlockThreads, or the four that sm_75 has room for.
constexpr int resident_blocks(int wanted) {
#if __CUDA_ARCH__ == 750
  return wanted < 4 ? wanted : 4;
#else
  return wanted;
#endif
}

__device__ __forceinline__ int64_t global_thread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

constexpr unsigned kWholeWarp = 0xffffffff;

}  // namespace baracuda::gpu
