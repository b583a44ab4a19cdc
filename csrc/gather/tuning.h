// The thresholds behind every choice in the gather family's GPU kernels.
#pragma once

namespace baracuda {

struct GatherTuning {
  // Gathering in order of id reads a table that outgrows L2 once, but scatters the rows it writes.
  static constexpr double kGatheredShareOfL2 = 0.75;  // the output passes through it too
  static constexpr int kMinScatteredRowBytes = 128;
  static constexpr int kMinGatheredBytesToGroup = 1024;  // for each segment
  static constexpr int kMinReuseToGroup = 2;             // rows for each segment
  // A sweep's blocks drift apart by a share of the table, which must still fit in L2.
  static constexpr int kMaxSweptTableInL2s = 4;
  static constexpr int kMinSweepRows = 256;  // for each block
  // With this many rows a segment, the table is divided once and not at each row. Rows shorter than
  // this need fewer in proportion, and whole wide vectors gain nothing.
  static constexpr int kMinReuseToDivideFirst = 4;
  static constexpr int kShortDividedRowBytes = 64;
};

}  // namespace baracuda
