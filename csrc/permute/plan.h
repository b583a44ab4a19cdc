// The sort's backward, and other moves along a dim -> kernel variant, launch shape and workspace.
#pragma once

#include <algorithm>

#include "permute/kernels.h"
#include "permute/tuning.h"

namespace baracuda {

// A block takes `outers` x `positions` x `columns` elements of the indexed array. When staged, it
// holds `window` positions of the table in shared memory.
struct MoveShape {
  MoveShape(const MoveProblem& p, const Target& target, Variant variant) {
    using Tuning = PermuteTuning;
    const int element_size = size_of(p.dtype);
    const int64_t longest = std::max<int64_t>({p.length, p.table_length, 1});
    columns = std::clamp<int64_t>(
        p.inner, 1,
        std::max<int64_t>(int64_t{Tuning::kMoveTile} >> ceil_log2(longest), Tuning::kMoveColumns));
    window = std::max<int64_t>(p.table_length, 1);
    positions = std::max<int64_t>(p.length, 1);
    if (variant == Variant::kStaged) {
      const auto narrow = [&](int64_t limit, int least_bytes) {
        while (columns * window * element_size > limit &&
               columns * element_size >= 2 * least_bytes) {
          columns /= 2;
        }
      };
      narrow(Tuning::kPreferredStagedBytes, 2 * Tuning::kMinStagedColumnBytes);
      narrow(target.shared_bytes, Tuning::kMinStagedColumnBytes);
      windows = ceil_div(window, target.shared_bytes / (columns * element_size));
      window = ceil_div(window, windows);
    } else {
      positions = std::min(positions, Tuning::kMoveTile / columns);
    }
    outers = columns == p.inner ? std::max<int64_t>(Tuning::kMoveTile / (longest * columns), 1) : 1;
    fits = windows <= Tuning::kMaxWindows && positions * columns <= Tuning::kMaxStagedTile;
  }

  int64_t outers, positions, columns, window, windows = 1;
  bool fits;
};

struct BucketShape {
  BucketShape(const MoveProblem& p, const Target& target) {
    using Tuning = PermuteTuning;
    // A place in a staged bucket has 16 bits.
    const int log_most = std::min(ceil_log2(target.shared_bytes / size_of(p.dtype) + 1) - 1, 16);
    log_size = std::clamp(ceil_log2(p.length) - Tuning::kLogBucketsWanted, Tuning::kLogMinBucket,
                          log_most);
    staged = p.length <= std::min(int64_t{Tuning::kMaxBuckets} << log_size, Tuning::kMaxDealtOnce);
    if (!staged) log_size = Tuning::kLogLargeBucket;
    per_row = ceil_div(p.length, int64_t{1} << log_size);
    fits = !p.zero_unwritten && p.inner == 1 && !needs_wide_positions(p.length);
  }

  // The bucket that starts at `offset`, as a problem of its own.
  MoveProblem part(const MoveProblem& p, int64_t offset) const {
    const int64_t length = std::min(p.length - offset, int64_t{1} << log_size);
    return {{1, length, 1, p.dtype}, length, false};
  }

  int log_size;
  int64_t per_row;
  bool staged;  // or too large for shared memory, and dealt again
  bool fits;
};

struct BucketBuffers {
  BucketBuffers(Workspace& workspace, const MoveProblem& p, const Target& target) {
    const BucketShape shape(p, target);
    filled = workspace.take<uint32_t>(p.outer * shape.per_row);
    // Large buckets are dealt into the output itself.
    values = workspace.take(shape.staged ? p.elements() * size_of(p.dtype) : 0);
    places = workspace.take(p.elements() * (shape.staged ? 2 : 4));
    part_scratch =
        workspace.take(shape.staged ? 0 : bytes_for<BucketBuffers>(shape.part(p, 0), target));
  }

  uint32_t* filled;
  void* values;
  void* places;
  void* part_scratch;
};

inline Candidates plan_put(const MoveProblem& p, const Target& target) {
  if (!target.cuda) return only_plan();
  const MoveShape staged(p, target, Variant::kStaged);
  // A few long rows would leave most of the card idle while their blocks work through them.
  const bool few_long_rows = p.length > PermuteTuning::kLongStagedRow &&
                             2 * p.rows() * staged.windows < target.multiprocessors;
  Candidates plans;
  if (staged.fits && !few_long_rows) {
    plans.add({Variant::kStaged});
  } else if (BucketShape(p, target).fits && p.elements() >= PermuteTuning::kMinBucketedElements) {
    plans.add({Variant::kBucketed, bytes_for<BucketBuffers>(p, target)});
  }
  plans.add({Variant::kDirect});
  return plans;
}

}  // namespace baracuda
