// The formula family's constants, measured on an H100.
#pragma once

namespace baracuda {

struct FormulaTuning {
  // A lane applies each step to this many edges, and 16 bytes of columns, so that reading the
  // step costs little beside it.
  static constexpr int kEdges = 4;
  // A lane adds up this many loops over a row before that sum goes into another.
  static constexpr int kLoopsInSum = 128;

  // The CPU applies each step to this many elements. A dozen such tiles fit in L1.
  static constexpr int kTileElements = 512;
  // Fewer columns than this are gathered one at a time, for all of a tile's edges.
  static constexpr int kMinVectorColumns = 4;
  // A tile holds so many shorter rows that their loads overlap by themselves.
  static constexpr int kMinPrefetchedColumns = 16;
};

}  // namespace baracuda
