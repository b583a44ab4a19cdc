#include <algorithm>

#include "common/launch.cuh"
#include "common/vector.cuh"
#include "fill/kernels.h"

namespace baracuda::gpu {
namespace {

// A thread writes one aligned vector; the first few also write the unaligned ends.
template <class Bits>
__global__ void fill_dense(Bits* data, int64_t count, int head, Bits value) {
  await_earlier_kernels();
  constexpr int kWidth = kVectorWidth<Bits>;
  const int64_t thread = global_thread(), vectors = (count - head) / kWidth;
  const auto repeated = Vector<Bits, kWidth>::of([&](int) { return value; });
  if (thread < vectors) vector_at<kWidth>(data + head + thread * kWidth) = repeated;
  if (thread < head) data[thread] = value;
  const int64_t tail = head + vectors * kWidth + thread;
  if (tail < count) data[tail] = value;
}

template <class Bits>
__global__ void fill_strided(Bits* data, int64_t count, const __grid_constant__ OffsetMap offsets,
                             Bits value) {
  await_earlier_kernels();
  if (const int64_t i = global_thread(); i < count) data[offsets(i)] = value;
}

}  // namespace

void fill(const Stream& stream, const FillArgs& args) {
  switch_bits(args.element_size, [&](auto zero) {
    using Bits = decltype(zero);
    constexpr int kWidth = kVectorWidth<Bits>;
    const auto data = static_cast<Bits*>(args.data);
    const auto value = static_cast<Bits>(args.bits);
    if (args.offsets.rank > 1 || args.offsets.strides[0] != 1) {
      return launch_threads(stream, fill_strided<Bits>, args.count, data, args.count, args.offsets,
                            value);
    }
    const int64_t to_boundary = -reinterpret_cast<uintptr_t>(data) % 16 / sizeof(Bits);
    launch_threads(stream, fill_dense<Bits>, std::max<int64_t>(args.count / kWidth, kWidth), data,
                   args.count, std::min(to_boundary, args.count), value);
  });
}

}  // namespace baracuda::gpu
