// Where a thread lies under the shapes of row_plan.h.
#pragma once

#include "common/launch.cuh"
#include "primitives/row_plan.h"

namespace baracuda::gpu {

// A thread's place under a RowBlock, in a grid of `chunks` stretches of rows.
struct RowBlockPlace {
  __device__ RowBlockPlace(const RowBlock& block, uint32_t chunks) {
    row = threadIdx.x / block.lanes;
    lane = threadIdx.x - row * block.lanes;
    // Blocks go down the rows first, so that only some columns of a wide table need be in L2 at
    // once.
    const uint32_t column_block = blockIdx.x / chunks;
    chunk = blockIdx.x - column_block * chunks;
    unit = int64_t{column_block} * block.lanes + lane;
  }

  int row, lane;  // within the block
  uint32_t chunk;
  int64_t unit;
};

// A thread's row and its columns, from `first` up to `end`. The last block's spare threads have
// none.
struct ShortColumnPlace {
  __device__ explicit ShortColumnPlace(const ShortColumns& shape)
      : first(global_thread() / shape.rows),
        end(first < shape.step ? shape.columns : 0),
        row(global_thread() - first * shape.rows) {}

  int64_t first, end;
  int row;
};

}  // namespace baracuda::gpu
