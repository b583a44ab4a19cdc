// [batch, height, width] -> [batch, width, height], converting each element on the way. The input's
// rows may be longer, and lie `pitch` apart.
#pragma once

#include <algorithm>

#include "common/launch.cuh"

namespace baracuda::gpu {

constexpr int kLogTransposeItems = 4, kLogTransposeThreads = 8;
constexpr int kLogTransposeTile = kLogTransposeItems + kLogTransposeThreads;

// A thread's items of a tile whose lines hold 2^log_line, of which `lines` by `line_length` exist.
// Threads lie along a line. Their items are a fixed step apart, so each costs few instructions.
struct TileItems {
  int line, place, line_step = 0, place_step = 0, count;

  __device__ __forceinline__ TileItems(int log_line, int64_t lines, int64_t line_length) {
    const bool is_long = log_line > kLogTransposeThreads;
    const int log_threads = is_long ? log_line - kLogTransposeItems : log_line;
    const int log_step = is_long ? log_threads : kLogTransposeThreads - log_threads;
    line = threadIdx.x >> log_threads;
    place = threadIdx.x - (line << log_threads);
    (is_long ? place_step : line_step) = 1 << log_step;
    const int64_t room = is_long ? line_length - place : lines - line;
    const bool exists = line < lines && place < line_length;
    count = exists ? min(((room - 1) >> log_step) + 1, int64_t{1} << kLogTransposeItems) : 0;
  }
};

// A block owns a tile, which is as square as the matrix allows.
template <class From, class To>
__global__ __launch_bounds__(1 << kLogTransposeThreads) void transpose_tiles(
    const From* in, To* out, int64_t height, int64_t width, int64_t pitch, int log_height,
    int log_width) {
  await_earlier_kernels();
  constexpr int kTile = 1 << kLogTransposeTile, kItems = 1 << kLogTransposeItems;
  __shared__ From tile[kTile + kTile / 32];
  // The padding spreads a column over banks, and keeps a thread's items evenly spaced.
  const auto slot_of = [&](int y, int x) {
    const int i = (y << log_width) + x;
    return i + (i >> max(log_width, 5));
  };
  const uint32_t across = ((width - 1) >> log_width) + 1, down = ((height - 1) >> log_height) + 1;
  const int64_t rows_before = blockIdx.x / (across * down) * height;
  // Blocks go along the shorter side first, so that those that share a sector run together.
  const uint32_t number = blockIdx.x % (across * down), shorter = min(across, down);
  const uint32_t minor = number % shorter, major = number / shorter;
  const int64_t top = int64_t{across <= down ? major : minor} << log_height;
  const int64_t left = int64_t{across <= down ? minor : major} << log_width;

  const TileItems read(log_width, height - top, width - left);
  in += (rows_before + top + read.line) * pitch + left + read.place;
  const int64_t in_step = read.line_step * pitch + read.place_step;
  From items[kItems] = {};
#pragma unroll
  for (int k = 0; k < kItems; ++k, in += in_step) {
    if (k < read.count) items[k] = *in;
  }
  int slot = slot_of(read.line, read.place), slot_step = slot_of(read.line_step, read.place_step);
#pragma unroll
  for (int k = 0; k < kItems; ++k) tile[slot + k * slot_step] = items[k];
  __syncthreads();

  const TileItems written(log_height, width - left, height - top);
  slot = slot_of(written.place, written.line);
  slot_step = slot_of(written.place_step, written.line_step);
#pragma unroll
  for (int k = 0; k < kItems; ++k) items[k] = tile[slot + k * slot_step];
  out += rows_before * width + (left + written.line) * height + top + written.place;
  const int64_t out_step = written.line_step * height + written.place_step;
#pragma unroll
  for (int k = 0; k < kItems; ++k, out += out_step) {
    if (k < written.count) *out = items[k];
  }
}

template <class From, class To>
void transpose(const Stream& stream, const From* in, To* out, int64_t batch, int64_t height,
               int64_t width, int64_t pitch) {
  const int log_width = std::min(
      ceil_log2(width), std::max(kLogTransposeTile / 2, kLogTransposeTile - ceil_log2(height)));
  const int log_height = kLogTransposeTile - log_width;
  launch(stream, transpose_tiles<From, To>,
         batch * ceil_div(height, 1 << log_height) * ceil_div(width, 1 << log_width),
         1 << kLogTransposeThreads, 0, in, out, height, width, pitch, log_height, log_width);
}

}  // namespace baracuda::gpu
