#include "common/launch.cuh"
#include "common/vector.cuh"
#include "grouping/kernels.h"

namespace baracuda::gpu {
namespace {

constexpr int kItems = 4;  // loads in flight

__global__ void place_elements(ElementIds ids, int64_t count) {
  await_earlier_kernels();
  const int64_t first = int64_t{blockIdx.x} * kBlockThreads * kItems + threadIdx.x;
  int64_t held[kItems];
  with_type(ids.index, [&](const auto* index) {
#pragma unroll
    for (int k = 0; k < kItems; ++k) held[k] = index[min(first + k * kBlockThreads, count - 1)];
  });
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    const int64_t i = first + k * kBlockThreads, row = i / ids.shape.inner;
    const int64_t matrix = ids.shape.outer > 1 ? row / ids.shape.length : 0;
    if (i < count) ids.out.set(i, ids.place(held[k], matrix, i - row * ids.shape.inner));
  }
}

}  // namespace

void number_elements(const Stream& stream, const ElementIds& ids) {
  const int64_t count = ids.shape.elements();
  launch_threads(stream, place_elements, ceil_div(count, kItems), ids, count);
}

}  // namespace baracuda::gpu
