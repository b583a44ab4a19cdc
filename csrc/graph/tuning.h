// The graph family's constants, measured on an H100. plan.h defines the words.
#pragma once

#include <cstdint>

namespace baracuda {

struct GraphTuning {
  // A float32 sum of 128 terms is within 8e-6 in the worst case.
  static constexpr int kItemEdges = 128;
  // The items that one thread merges at each level of the tree over a target's items.
  static constexpr int kFanIn = 256;

  // The lanes that look up a batch read 16 bytes each of a row, and so a cache line together.
  static constexpr int kBatch = 8;
  static constexpr int kCacheLine = 16 * kBatch;

  // A block lasts as long as its longest item, so blocks are small. Where targets have many edges
  // they differ less, and the targets of a larger block may find each other's rows in L1.
  static constexpr int kFewThreads = 128, kManyThreads = 256, kMinDegreeForManyThreads = 24;
  // Lanes that take several vectors of a row share each edge's shuffles, which compete with the
  // loads for L1. That makes fewer warps, so it takes a wide row, and this many of them left for
  // each multiprocessor.
  static constexpr int kSumLaneVectors = 2, kDotLaneVectors = 4;
  static constexpr int kMinWideVectors = 32, kMinWideWarps = 128;

  // Visiting a window's targets longest first lets the items that share a warp end together, and
  // a graph whose neighbours have near numbers keeps its locality.
  static constexpr int kWindowTargets = 1024;
  // A warp takes short items in several rounds, up to about this many edges, so long as that
  // leaves each multiprocessor this many warps. Past kWarpRowBytes of targets' rows for each warp,
  // the neighbourhoods that are open at once no longer fit L2.
  static constexpr int kRoundEdges = 64;
  static constexpr int kMinWarpsPerMultiprocessor = 64;
  static constexpr int kWarpRowBytes = 4096;

  // A table larger than L2 is read in slabs that fill this share of it, if its rows are read often
  // enough to repay reading the edges once for each slab. Dots pay more for each slab. Even a slab
  // of one cache line that overfills L2 a little does better than whole rows.
  static constexpr double kSumSlabShare = 0.62, kDotSlabShare = 0.85, kMaxLineShare = 1.2;
  static constexpr int kMinSlabDegree = 4;
  // Slabs must be whole cache lines. Other rows are first copied, which takes more to repay.
  static constexpr double kMinCopiedShare = 1.5;
  static constexpr int kMinCopiedDegree = 12;

  // Dots of rows up to this many vectors cost less in the caller's order than grouped by target.
  static constexpr int kMaxNarrowVectors = 4;
  // The most vectors that a lane sums for one edge before the result goes through memory.
  static constexpr int kMaxDotSteps = 64;

  // The CPU asks for the start of a row this many edges ahead.
  static constexpr int kCpuLookAhead = 8;
  static constexpr int kCpuPrefetchBytes = 1024;
  static constexpr int kCpuNearBytes = 64 << 10;
  static constexpr int kCpuCachedBytes = 2 << 20;
};

// Items of one class take the same number of batches. The longest are class 0.
constexpr int kLengthClasses = GraphTuning::kItemEdges / GraphTuning::kBatch + 1;
constexpr int length_class(int64_t edges) {
  return edges > GraphTuning::kItemEdges ? 0
                                         : (GraphTuning::kItemEdges - edges) / GraphTuning::kBatch;
}

}  // namespace baracuda
