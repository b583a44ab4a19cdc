// The thresholds behind every choice in the neighbour searches.
#pragma once

#include "common/basics.h"

namespace baracuda {

struct NeighborTuning {
  // A GPU block sorts this many sites. Merges then join as many runs at once as keep a launch under
  // this many searches: a wider merge does more work, in fewer launches.
  static constexpr int kRunSites = 1024;
  static constexpr int64_t kMaxMergeSearches = 1 << 21;

  // On the CPU, an example of up to this many points gains less from the curve than it costs.
  static constexpr int kMaxUnsortedSites = 96;

  // With more dims, boxes around the first three prune too little, so a GPU compares all pairs.
  static constexpr int kMaxTreeDims = 6;
  // It then holds the coordinates of this many dims at once.
  static constexpr int kDimsAtOnce = 4;
  // A warp takes the first number of queries, or the second if each multiprocessor would have fewer
  // than the third.
  static constexpr int kWarpQueries = 8, kFewWarpQueries = 2, kFewQueries = 48;
  // A warp inserts this many candidates into its list one by one. More are sorted and merged.
  static constexpr int kMaxInsertions = 8;

  // The stash takes a query's edges up to the first number, and has room for the second on average,
  // unless a capacity says how many to expect.
  static constexpr int kMaxStashedEdges = 256;
  static constexpr int kMeanStashedEdges = 64;
  // Other queries' edges are sorted in a buffer up to this many, and otherwise in the output.
  static constexpr int kSharedEdges = 1152;
  // A query adds its count to the running total after each so many edges.
  static constexpr int kEdgesBetweenReports = 2048;
  // A tile of queries shares a part of the stash, and one block turns its counts into offsets.
  static constexpr int kTileQueries = 1024;

  // A thread of the farthest-point kernel holds this many bytes of each coordinate in registers.
  static constexpr int kHeldBytes = 32;
  // Blocks share an example if that spares each this many coordinates, and so repays a barrier
  // across the card.
  static constexpr int64_t kMinSparedCoordinates = 3 << 13;
};

}  // namespace baracuda
