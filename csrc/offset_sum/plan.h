// How a sum between offsets is shared out. That follows from the sizes alone, and fixes the order
// of the additions.
#pragma once

#include "common/planner.h"
#include "offset_sum/kernels.h"
#include "primitives/row_plan.h"

namespace baracuda {

struct OffsetSumTuning {
  static constexpr int kThreads = 256;
  static constexpr int kSlabLanes = 32;  // for rows of over twice as many vectors
  static constexpr int kBatch = 8;       // loads in flight
  static constexpr int kProbes = 3;      // offsets that a search reads at a time
  // A turn is one row for each of a team's rows of threads. A segment of the mean length takes
  // about kTurns. A piece takes as many as still fill the card, since each costs a search.
  static constexpr int64_t kTurns = 16, kMinPieceTurns = 64, kMaxPieceTurns = 256;
  static constexpr int64_t kThreadsToFillCard = 1 << 18;
  // Each block of the first kernel leaves a flag, and each of the second reads them all.
  static constexpr int64_t kShortBlocksPerMultiprocessor = 12, kLongBlocksPerMultiprocessor = 4;

  static constexpr int64_t kCpuTileElements = 1 << 15;
  static constexpr int64_t kMinCpuTileSteps = 128;
};

// A GPU's block holds `count` teams of `size` rows of threads, and a thread takes `width` columns.
// cuda.cu says what pieces and tiles are.
struct OffsetTeams {
  using Tuning = OffsetSumTuning;

  OffsetTeams(const OffsetRuns& runs, const Target& target)
      : has_vectors(has_whole_vectors(runs.shape)),
        width(width_for(runs.shape)),
        block(ceil_div(runs.shape.inner, width), 2 * Tuning::kSlabLanes, Tuning::kSlabLanes,
              Tuning::kThreads) {
    const int depth = std::min(block.rows, Tuning::kThreads / block.lanes);
    const int64_t mean_rows = runs.shape.length / runs.segments;
    count =
        depth / std::clamp<int64_t>((mean_rows + Tuning::kTurns / 2) / Tuning::kTurns, 1, depth);
    size = depth / count;
    block.rows = count * size;
    const int64_t blocks = Tuning::kShortBlocksPerMultiprocessor * target.multiprocessors;
    chunks = std::min(ceil_div(runs.shape.outer * runs.segments, count),
                      ceil_div(blocks, block.column_blocks));
    const int64_t turns =
        runs.rows() * ceil_div(runs.shape.inner, width) / Tuning::kThreadsToFillCard;
    log_piece = ceil_log2(std::clamp(turns, Tuning::kMinPieceTurns, Tuning::kMaxPieceTurns) * size);
    tiles = runs.shape.length > piece() ? ceil_div(runs.rows(), count * piece()) : 0;
  }

  static bool has_whole_vectors(const Lines& shape) {
    return shape.inner * size_of(shape.dtype) % kVectorBytes == 0;
  }
  // Other rows are spread over the lanes, if that leaves each short of one column at most.
  static int width_for(const Lines& shape) {
    if (has_whole_vectors(shape)) return kVectorBytes / size_of(shape.dtype);
    const int spread = kVectorBytes / size_of(accumulator_of(shape.dtype));
    const bool fits = (spread - 1) * ceil_div(shape.inner, spread) <= shape.inner;
    return fits && shape.inner > 1 && shape.inner <= INT32_MAX ? spread : 1;
  }

  BARACUDA_INLINE int64_t piece() const { return int64_t{1} << log_piece; }

  bool has_vectors;
  int width;
  RowBlock block;
  int count, size, log_piece;
  int64_t chunks;  // the first kernel's blocks on each slab of columns
  int64_t tiles;   // 0 if no segment can be long
};

// A segment and its rows, both numbered through all the matrices.
struct OffsetSpan {
  int64_t segment, begin, end;

  BARACUDA_INLINE int64_t rows() const { return end - begin; }
};

// What a GPU's blocks tell each other about long segments.
struct OffsetJoints {
  struct Progress {
    uint32_t taken, done;  // tiles
  };

  OffsetJoints(Workspace& workspace, const OffsetRuns& runs, const OffsetTeams& teams) {
    const int64_t cells = teams.tiles * runs.shape.inner;
    met_long = workspace.take<bool>(teams.tiles > 0 ? teams.chunks : 0);
    progress = workspace.take<Progress>(teams.tiles > 0);
    spans = workspace.take<OffsetSpan>(teams.tiles);
    heads = workspace.take(cells * size_of(accumulator_of(runs.shape.dtype)));
    tails = workspace.take(cells * size_of(accumulator_of(runs.shape.dtype)));
  }

  bool* met_long;
  Progress* progress;
  OffsetSpan* spans;    // for each tile, the segment that starts there and goes on, or no rows
  void *heads, *tails;  // each tile's sums of the segment at its start, and of that one
};

// The CPU's work is one path: every row, with a stop at each offset (Merrill and Garland's
// "merge-based" decomposition). A stop ends the segment before it, except a matrix's first, which
// ends rows that are skipped.
struct OffsetPath : OffsetRuns {
  BARACUDA_INLINE int64_t stops() const { return shape.outer * (segments + 1); }
  BARACUDA_INLINE int64_t steps() const { return rows() + stops(); }

  // The steps before a stop. If the offsets do not ascend, neither do these.
  BARACUDA_INLINE int64_t step_of(int64_t stop) const {
    if (stop < 0) return -1;
    const int64_t matrix = matrix_of(stop), offset = offsets[stop - matrix * (segments + 1)];
    return stop + matrix * shape.length + clamped(offset);
  }
  // The row of the output that a stop ends, or -1.
  BARACUDA_INLINE int64_t segment_of(int64_t stop) const {
    const int64_t matrix = matrix_of(stop);
    return stop == matrix * (segments + 1) ? -1 : stop - matrix - 1;
  }
  // `stop` may be one past the last.
  BARACUDA_INLINE bool skips_rows_before(int64_t stop) const {
    return stop == stops() || segment_of(stop) < 0;
  }

 private:
  BARACUDA_INLINE int64_t matrix_of(int64_t stop) const {
    return shape.outer > 1 ? stop / (segments + 1) : 0;
  }
};

// Equal stretches of the path, so that neither long nor empty segments unbalance them. A tile
// leaves the sums before its first stop and after its last for a second step.
struct OffsetTiles {
  OffsetTiles(Workspace& workspace, const OffsetPath& path) {
    using Tuning = OffsetSumTuning;
    steps = std::max(Tuning::kCpuTileElements / path.shape.inner, Tuning::kMinCpuTileSteps);
    count = ceil_div(path.steps(), steps);
    first_stops = workspace.take<int64_t>(count);
    heads = workspace.take<double>(count * path.shape.inner);
    tails = workspace.take<double>(count * path.shape.inner);
  }

  int64_t steps, count;
  int64_t* first_stops;  // -1 for a tile without one
  void *heads, *tails;   // each column's LongSum before the first stop, and after the last
};

inline Candidates plan_offset_sum(const OffsetRuns& runs, const Target& target) {
  return Plan{Variant::kDirect, target.cuda
                                    ? bytes_for<OffsetJoints>(runs, OffsetTeams(runs, target))
                                    : bytes_for<OffsetTiles>(OffsetPath{runs})};
}

}  // namespace baracuda
