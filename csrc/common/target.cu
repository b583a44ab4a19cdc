#include <mutex>

#include "common/launch.cuh"

namespace baracuda::gpu {
namespace {

// 12030 for a driver that knows CUDA 12.3, and 0 if there is none.
int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

}  // namespace

Target describe_device(const char* op, int index) {
  constexpr int kMaxDevices = 128;  // PyTorch's own limit
  static Target targets[kMaxDevices];
  static std::mutex mutex;
  if (!in_range(index, kMaxDevices)) fail(op, "there is no CUDA device ", index);
  const std::lock_guard lock(mutex);
  if (!targets[index].cuda) {
    const auto attribute = [&](cudaDeviceAttr which) {
      int value = 0;
      check(op, cudaDeviceGetAttribute(&value, which, index));
      return value;
    };
    const int major = attribute(cudaDevAttrComputeCapabilityMajor);
    // The driver may pick PTX from before sm_90, whose kernels would not wait for each other.
    // CUDA graphs capture overlapping launches as such only from the driver of CUDA 12.3 on.
    const bool overlaps_launches = major >= 9 && !BARACUDA_OLD_PTX && driver_version() >= 12030;
    targets[index] = {true,
                      attribute(cudaDevAttrMultiProcessorCount),
                      attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                      attribute(cudaDevAttrL2CacheSize),
                      major >= 9,
                      overlaps_launches};
  }
  return targets[index];
}

void require_working_context(const char* op) {
  size_t free, total;
  check(op, cudaMemGetInfo(&free, &total));
}

std::vector<int64_t> build_info() { return {CUDART_VERSION, driver_version(), __CUDA_ARCH_LIST__}; }

}  // namespace baracuda::gpu
