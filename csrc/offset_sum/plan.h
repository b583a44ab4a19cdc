// The tiles of a sum between offsets. They follow from the sizes alone, and fix the order of sums.
#pragma once

#include "common/workspace.h"
#include "offset_sum/kernels.h"
#include "primitives/row_plan.h"

namespace baracuda {

struct OffsetSumTuning {
  static constexpr int kThreads = 256;
  static constexpr int kMaxLanes = 64;
  static constexpr int kMaxBlockRows = 128;  // more would each have too few steps for their set-up
  // On a multiprocessor: the most that leave a thread the registers for its sums and loads.
  static constexpr int blocks_for(int sum_bytes) {
    return sum_bytes == 4 ? 5 : sum_bytes <= 16 ? 3 : 2;
  }
  static constexpr int kBatch = 8;              // loads in flight
  static constexpr int kLogMaxThreadSteps = 5;  // so that a word has a bit for each
  static constexpr int kMaxTileSteps = kThreads * kBatch;
  static constexpr int64_t kThreadsToFillCard = 1 << 16;
  static constexpr int kBlocksPerMultiprocessor = 24;  // at least, where there are enough tiles
  static constexpr int kMaxTurns = 6;
  static constexpr int kMaxSerialTiles = 4;  // a warp shares the work of a longer segment

  static constexpr int64_t kCpuTileElements = 1 << 15;
  static constexpr int64_t kMinCpuTileSteps = 128;
};

// Each row of a GPU's block walks 2^log_steps steps, in vectors of `width` columns.
struct OffsetBlock {
  using Tuning = OffsetSumTuning;

  explicit OffsetBlock(const OffsetPath& path)
      : width(path.shape.inner * size_of(path.shape.dtype) % kVectorBytes == 0
                  ? kVectorBytes / size_of(path.shape.dtype)
                  : 1),
        block(path.shape.inner / width, Tuning::kMaxLanes, 32, Tuning::kThreads) {
    block.rows = std::min({block.rows, Tuning::kMaxBlockRows, Tuning::kThreads / block.lanes});
    const int64_t wanted = path.steps() * (path.shape.inner / width) / Tuning::kThreadsToFillCard;
    const int64_t most = std::min<int64_t>(wanted, Tuning::kMaxTileSteps / block.rows);
    log_steps =
        std::clamp(ceil_log2(most + 1) - 1, ceil_log2(Tuning::kBatch), Tuning::kLogMaxThreadSteps);
  }

  int width;
  RowBlock block;
  int log_steps;
};

struct OffsetTiles {
  OffsetTiles(Workspace& workspace, const OffsetPath& path, const Target& target) {
    using Tuning = OffsetSumTuning;
    const OffsetBlock gpu(path);
    steps = target.cuda
                ? gpu.block.rows << gpu.log_steps
                : std::max(Tuning::kCpuTileElements / path.shape.inner, Tuning::kMinCpuTileSteps);
    count = ceil_div(path.steps(), steps);
    first_stops = workspace.take<int64_t>(count);
    heads = workspace.take<double>(count * path.shape.inner);
    tails = workspace.take<double>(count * path.shape.inner);
  }

  int64_t steps, count;
  int64_t* first_stops;  // -1 for a tile without one
  void *heads, *tails;   // each column's LongSum before the first stop, and after the last
};

}  // namespace baracuda
