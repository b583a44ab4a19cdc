// The graph family's constants, measured on an H100.
#pragma once

#include <cstdint>
#include <cstdlib>

namespace baracuda {

inline int knob(const char* name, int fallback) {  // KNOB
  const char* text = getenv(name);
  return text ? atoi(text) : fallback;
}

struct GraphTuning {
  // A target's edges are cut into items of this many, counted from its first edge. A float32 sum
  // of 128 terms is within 8e-6 in the worst case.
  static constexpr int kItemEdges = 128;
  // The items that one thread merges at each level of the tree over a target's items.
  static constexpr int kFanIn = 256;

  // Lanes that read this many edges at once, and 16 bytes each of their rows: a piece.
  static constexpr int kBatch = 8;
  static constexpr int kPieceBytes = 16 * kBatch;
  static constexpr int kThreads = 256;

  // Targets are visited longest first within windows of this many. Items that share a warp then
  // end together, and a graph whose neighbours have near numbers keeps its locality.
  static constexpr int kWindowTargets = 1024;
  // A warp takes short items in several rounds, up to about this many edges, so long as that
  // leaves each multiprocessor this many warps.
  static constexpr int kRoundEdges = 64;
  static constexpr int kMinWarpsPerMultiprocessor = 128;

  // A table over this share of L2 is swept in slabs of columns that fit it, if its rows are read
  // often enough to repay reading the edges once for each slab.
  static constexpr double kSlabShareOfL2 = 0.62;
  static constexpr int kMinSweptDegree = 4;

  // Up to this many bytes in a row, a thread takes a whole dot, in the caller's order.
  static constexpr int kMaxDirectRowBytes = 16;
  // The most vectors that a lane sums for one edge before the result goes through memory.
  static constexpr int kMaxDotSteps = 64;

  // The CPU folds this many columns at a time, and asks for rows this many edges ahead.
  static constexpr int kCpuColumns = 256;
  static constexpr int kCpuLookAhead = 8;
  static constexpr int kCpuPrefetchBytes = 1024;
};

// Items of one class take the same number of batches. The longest are class 0.
constexpr int kLengthClasses = GraphTuning::kItemEdges / GraphTuning::kBatch + 1;
constexpr int length_class(int64_t edges) {
  return edges > GraphTuning::kItemEdges ? 0
                                         : (GraphTuning::kItemEdges - edges) / GraphTuning::kBatch;
}

}  // namespace baracuda
