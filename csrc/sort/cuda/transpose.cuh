// [batch, height, width] -> [batch, width, height], converting each element on the way. The input's
// rows may be longer, and lie `pitch` apart.
#pragma once

#include <algorithm>

#include "common/launch.cuh"

namespace baracuda::gpu {

constexpr int kLogTransposeTile = 12;

// A block owns a tile, which is as square as the matrix allows.
template <class From, class To>
__global__ __launch_bounds__(kBlockThreads) void transpose_tiles(const From* in, To* out,
                                                                 int64_t height, int64_t width,
                                                                 int64_t pitch, int log_height,
                                                                 int log_width) {
  await_earlier_kernels();
  constexpr int kTile = 1 << kLogTransposeTile, kItems = kTile / kBlockThreads;
  __shared__ From tile[kTile + kTile / 32];
  const auto at = [&](int y, int x) -> From& {
    const int i = (y << log_width) + x;
    return tile[i + (i >> max(log_width, 5))];
  };
  const uint32_t across = ((width - 1) >> log_width) + 1, down = ((height - 1) >> log_height) + 1;
  const int64_t rows_before = blockIdx.x / across / down * height, start = rows_before * width;
  const int64_t top = int64_t{blockIdx.x / across % down} << log_height;
  const int64_t left = int64_t{blockIdx.x % across} << log_width;

  From items[kItems] = {};
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    const int i = threadIdx.x + k * kBlockThreads;
    const int64_t y = top + (i >> log_width), x = left + (i & ((1 << log_width) - 1));
    if (y < height && x < width) items[k] = in[(rows_before + y) * pitch + x];
  }
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    const int i = threadIdx.x + k * kBlockThreads;
    at(i >> log_width, i & ((1 << log_width) - 1)) = items[k];
  }
  __syncthreads();
#pragma unroll 4
  for (int k = 0; k < kItems; ++k) {
    const int i = threadIdx.x + k * kBlockThreads;
    const int x = i >> log_height, y = i & ((1 << log_height) - 1);
    if (top + y < height && left + x < width) out[start + (left + x) * height + top + y] = at(y, x);
  }
}

template <class From, class To>
void transpose(const Stream& stream, const From* in, To* out, int64_t batch, int64_t height,
               int64_t width, int64_t pitch) {
  const int log_width = std::min(
      ceil_log2(width), std::max(kLogTransposeTile / 2, kLogTransposeTile - ceil_log2(height)));
  const int log_height = kLogTransposeTile - log_width;
  launch(stream, transpose_tiles<From, To>,
         batch * ceil_div(height, 1 << log_height) * ceil_div(width, 1 << log_width), kBlockThreads,
         0, in, out, height, width, pitch, log_height, log_width);
}

}  // namespace baracuda::gpu
