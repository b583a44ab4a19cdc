// The thresholds behind every choice in the permute family's GPU kernels.
#pragma once

#include <cstdint>

namespace baracuda {

struct PermuteTuning {
  static constexpr int kMoveTile = 2048;  // elements a block takes, unless a row is longer
  static constexpr int kMoveColumns = 32;
  static constexpr int kMinStagedColumnBytes = 16;
  static constexpr int kPreferredStagedBytes = 64 << 10;
  static constexpr int kMaxWindows = 3;  // each window of a row reads all of the row's indices
  static constexpr int64_t kLongStagedRow = 1 << 15;
  static constexpr int64_t kMaxStagedTile = 1 << 19;
  // Longer permutations are dealt into buckets, each of which fills one window of the row.
  static constexpr int64_t kMinBucketedElements = 5 << 17;
  static constexpr int kLogMinBucket = 12;
  static constexpr int kLogBucketsWanted = 8;
  static constexpr int kMaxBuckets = 2048;  // in a row
  // With more buckets a tile sends too few elements to each, so longer rows are dealt twice.
  static constexpr int64_t kMaxDealtOnce = 1 << 25;
  static constexpr int kLogLargeBucket = 22;
};

}  // namespace baracuda
