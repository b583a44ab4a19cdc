// Adds up the targets' rows of a shared result, as a tree of doubles whose shape follows from
// their number alone. A block takes a few columns of a stretch of rows.
#include "common/launch.cuh"
#include "common/workspace.h"
#include "formula/kernels.h"

namespace baracuda::gpu {
namespace {

constexpr int kColumns = 8, kGroups = kBlockThreads / kColumns, kBlockRows = 1024;

__device__ void store(void* out, DType dtype, int64_t at, double value) {
  if (dtype == DType::kFloat64) static_cast<double*>(out)[at] = value;
  if (dtype == DType::kFloat32) static_cast<float*>(out)[at] = value;
  if (dtype == DType::kFloat16) static_cast<Float16*>(out)[at] = Float16(value);
  if (dtype == DType::kBFloat16) static_cast<BFloat16*>(out)[at] = BFloat16(value);
}

template <class A>
__global__ void sum_stretches(RowSum sum) {
  await_earlier_kernels();
  __shared__ double totals[kGroups][kColumns];
  const uint32_t strips = ceil_div(sum.columns, kColumns);
  const int within = threadIdx.x % kColumns, group = threadIdx.x / kColumns;
  const int64_t stretch = blockIdx.x / strips, column = blockIdx.x % strips * kColumns + within;
  const int rows = min(sum.count - stretch * kBlockRows, int64_t{kBlockRows});
  const A* first = static_cast<const A*>(sum.rows) + stretch * kBlockRows * sum.columns + column;
  double total = 0;
  if (column < sum.columns) {
#pragma unroll 8
    for (int row = group; row < rows; row += kGroups) total += first[row * sum.columns];
  }
  totals[group][within] = total;
  __syncthreads();
  if (group > 0 || column >= sum.columns) return;
  for (int other = 1; other < kGroups; ++other) total += totals[other][within];
  store(sum.out, sum.out_dtype, stretch * sum.columns + column, total);
}

// Calls `body` with each level of the tree.
template <class Body>
void for_each_level(RowSum rest, Workspace& workspace, const Body& body) {
  while (rest.count > kBlockRows) {
    const int64_t stretches = ceil_div(rest.count, kBlockRows);
    double* sums = workspace.take<double>(stretches * rest.columns);
    body(RowSum{rest.rows, sums, rest.count, rest.columns, rest.dtype, DType::kFloat64});
    rest = {sums, rest.out, stretches, rest.columns, DType::kFloat64, rest.out_dtype};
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
    launch(stream, level.dtype == DType::kFloat64 ? sum_stretches<double> : sum_stretches<float>,
           ceil_div(level.count, kBlockRows) * ceil_div(level.columns, kColumns), kBlockThreads, 0,
           level);
  });
}

}  // namespace baracuda::gpu
