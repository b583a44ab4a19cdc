// Attention shares on the GPU. A few lanes take each head of each target. Those of long targets are
// left for the whole block, which then takes them one by one.
#include "common/launch.cuh"
#include "graph/shares.h"

namespace baracuda::gpu {
namespace {

template <int kLanes>
struct Lanes {
  static constexpr int kSize = kLanes;
  template <class A>
  using Total = A;

  __device__ int rank() const { return threadIdx.x % kSize; }
  template <class A, class Combine>
  __device__ A combine(A value, const Combine& both) const {
#pragma unroll
    for (int d = kSize / 2; d > 0; d /= 2)
      value = both(value, __shfl_xor_sync(kWholeWarp, value, d));
    return value;
  }
};

struct Block : Lanes<kBlockThreads> {
  template <class A, class Combine>
  __device__ A combine(A value, const Combine& both) const {
    constexpr int kWarps = kSize / 32;
    __shared__ A of_warps[kWarps];
    value = Lanes<32>{}.combine(value, both);
    __syncthreads();  // An earlier call may still be reading.
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    return Lanes<kWarps>{}.combine(of_warps[threadIdx.x % kWarps], both);
  }
};

using Few = Lanes<8>;
constexpr int kBlockItems = kBlockThreads / Few::kSize;

__device__ bool is_long(Places places) { return places.end - places.begin > kLongTarget; }

template <class Item>
__global__ __launch_bounds__(kBlockThreads) void share_targets(
    const __grid_constant__ ShareArgs args) {
  await_earlier_kernels();
  __shared__ bool is_left[kBlockItems];
  Item item(args, global_thread() / Few::kSize);
  const bool leaves = is_long(item.places);
  if (Few{}.rank() == 0) is_left[threadIdx.x / Few::kSize] = leaves;
  if (leaves) item.places = {0, 0};
  item.run(Few{});
  if (!__syncthreads_or(leaves)) return;
  for (int i = 0; i < kBlockItems; ++i) {
    if (is_left[i]) Item(args, int64_t{blockIdx.x} * kBlockItems + i).run(Block{});
  }
}

}  // namespace

void share(const Stream& stream, ShareStep step, const ShareArgs& args) {
  switch_share_item(step, args.dtype, [&](auto* kind) {
    using Item = std::remove_pointer_t<decltype(kind)>;
    launch_threads(stream, share_targets<Item>, share_items(args) * Few::kSize, args);
  });
}

}  // namespace baracuda::gpu
