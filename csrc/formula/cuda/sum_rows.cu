// Adds up rows, as a tree of doubles whose shape follows from their sizes alone. A block takes a
// tile of kBlockRows rows and a few columns.
#include <algorithm>

#include "common/launch.cuh"
#include "common/workspace.h"
#include "formula/kernels.h"

namespace baracuda::gpu {
namespace {

constexpr int kBlockRows = 1024;

__device__ void store(void* out, DType dtype, int64_t at, double value) {
  if (dtype == DType::kFloat64) static_cast<double*>(out)[at] = value;
  if (dtype == DType::kFloat32) static_cast<float*>(out)[at] = value;
  if (dtype == DType::kFloat16) static_cast<Float16*>(out)[at] = Float16(value);
  if (dtype == DType::kBFloat16) static_cast<BFloat16*>(out)[at] = BFloat16(value);
}

// A tile has 2^width_shift columns, and the block's threads form groups of that many.
template <class T>
__global__ void sum_tiles(RowSum sum, int width_shift) {
  await_earlier_kernels();
  __shared__ double totals[kBlockThreads];
  const int width = 1 << width_shift, groups = kBlockThreads >> width_shift;
  const uint32_t across = (sum.columns + width - 1) >> width_shift;
  const int within = threadIdx.x & (width - 1), group = threadIdx.x >> width_shift;
  const int64_t tile_row = blockIdx.x / across;
  const int64_t column = int64_t{blockIdx.x % across} * width + within;
  const int rows = min(sum.count - tile_row * kBlockRows, int64_t{kBlockRows});
  const T* first = static_cast<const T*>(sum.rows) + tile_row * kBlockRows * sum.columns + column;
  double total = 0;
  if (column < sum.columns) {
    constexpr int kLoads = 16;  // that a thread has in flight
    for (int row = group; row < rows; row += kLoads * groups) {
      T values[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        values[i] = first[min(row + i * groups, rows - 1) * sum.columns];
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (row + i * groups < rows) total += static_cast<Accumulator<T>>(values[i]);
      }
    }
  }
  totals[threadIdx.x] = total;
  __syncthreads();
  if (group > 0 || column >= sum.columns) return;
  for (int other = 1; other < groups; ++other) total += totals[other * width + within];
  store(sum.out, sum.out_dtype, tile_row * sum.columns + column, total);
}

// Calls `body` with each level of the tree.
template <class Body>
void for_each_level(RowSum rest, Workspace& workspace, const Body& body) {
  while (rest.count > kBlockRows) {
    const int64_t down = ceil_div(rest.count, kBlockRows);
    double* sums = workspace.take<double>(down * rest.columns);
    body(RowSum{rest.rows, sums, rest.count, rest.columns, rest.dtype, DType::kFloat64});
    rest = {sums, rest.out, down, rest.columns, DType::kFloat64, rest.out_dtype};
  }
  body(rest);
}

}  // namespace

size_t row_sum_bytes(const RowSum& sum) {
  Workspace counter;
  for_each_level(sum, counter, [](const RowSum&) {});
  return counter.bytes();
}

void sum_rows(const Stream& stream, const RowSum& sum, void* scratch) {
  Workspace workspace(scratch);
  for_each_level(sum, workspace, [&](const RowSum& level) {
    const int width_shift = std::clamp(ceil_log2(level.columns), 3, 5);
    const int64_t blocks =
        ceil_div(level.count, kBlockRows) * ceil_div(level.columns, 1 << width_shift);
    switch_float(level.dtype, [&](auto zero) {
      launch(stream, sum_tiles<decltype(zero)>, blocks, kBlockThreads, 0, level, width_shift);
    });
  });
}

}  // namespace baracuda::gpu
