// The tiles of the GPU's scan, and the tree of sums between them.
#pragma once

#include "common/planner.h"
#include "common/workspace.h"
#include "segment_scan/kernels.h"

namespace baracuda {
namespace gpu {

struct ScanTuning {
  static constexpr int kThreads = 256;
  static constexpr int kItems = 8;
  static constexpr int kLogFanIn = 5;
};

// A tile is 2^log_rows steps of 2^log_columns neighbouring columns.
struct ScanBuffers {
  ScanBuffers(Workspace& workspace, const ScanJob& job) {
    const Spans& p = job.spans;
    log_columns = ceil_log2(std::min<int64_t>(p.inner, 32));
    log_rows = ceil_log2(ScanTuning::kThreads * ScanTuning::kItems) - log_columns;
    slabs = ceil_div(p.inner, 1 << log_columns);
    tiles = ceil_div(p.length, 1 << log_rows);
    has_vectors = p.inner == 1 && (p.outer == 1 || p.length % ScanTuning::kItems == 0) &&
                  !p.ids.wide && is_aligned(p.ids.data, 16) && is_aligned(p.data, 16) &&
                  is_aligned(job.out, 16);
    for (int64_t level = tiles - 1; level > 0; level >>= ScanTuning::kLogFanIn) nodes += level + 1;
    words = p.outer * slabs * (nodes << log_columns) * size_of(accumulator_of(p.dtype)) / 4;
    tree = workspace.take<uint64_t>(words);
  }

  int log_columns, log_rows;
  bool has_vectors;
  int64_t slabs, tiles, nodes = 0, words;
  // [matrix and slab][node, level by level][column][32 bits of a sum, below a flag]
  uint64_t* tree;
};

}  // namespace gpu

inline Candidates plan_segment_cumsum(const ScanJob& job, const Target& target) {
  if (!target.cuda) return Plan{Variant::kDirect, 0};
  return Plan{Variant::kGrouped, bytes_for<gpu::ScanBuffers>(job)};
}

}  // namespace baracuda
