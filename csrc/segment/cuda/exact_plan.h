// The shape and workspace of the exact variant. See exact.cuh.
#pragma once

#include <cmath>

#include "segment/kernels.h"
#include "segment/tuning.h"

namespace baracuda::gpu {

// A finite term is an integer of `mantissa_bits` times 2^(exponent - kBias - mantissa_bits + 1),
// where `exponent` is its field in a float32. Each 64-bit bin takes `width` exponents: as many as
// leave it room for every row.
struct Bins {
  static constexpr int kBias = 127, kFloatBits = 24, kMaxExponent = 254;

  explicit Bins(const ReduceProblem& p) {
    const DType dtype = p.normalises() ? DType::kFloat32 : p.dtype;
    mantissa_bits = dtype == DType::kFloat16 ? 11 : dtype == DType::kBFloat16 ? 8 : kFloatBits;
    width = 64 - mantissa_bits - ceil_log2(std::max<int64_t>(p.rows, 2));
    // A float16 lies in [2^-24, 2^16), and a softmax's terms are at most 1.
    const int least = dtype == DType::kFloat16 ? kBias - 24 : 1;
    const int greatest = dtype == DType::kFloat16 ? kBias + 15
                         : p.normalises()         ? kBias
                                                  : kMaxExponent;
    // One bin ends just above the usual magnitudes, so that most terms share a part of L2.
    const int edge = kBias + (p.normalises() ? 1 : SegmentTuning::kLogUsualMagnitude);
    first_exponent = edge - round_up(edge - least, width);
    count = (greatest - first_exponent) / width + 1;
  }

  // One more counts the infinities.
  int planes() const { return count + 1; }

  int mantissa_bits, width, first_exponent, count;
};

// The table has a plane for each bin. It is taken a window of segments at a time, to bound its
// size.
struct ExactTable {
  explicit ExactTable(const ReduceProblem& p) : bins(p) {
    using Tuning = SegmentTuning;
    using Costs = SegmentCosts;
    // A short row of cells stays within one sector, and so costs L2 one operation.
    pitch = p.along_last_dim ? p.columns : int64_t{1} << ceil_log2(p.columns);
    const double segment_bytes = pitch * bins.planes() * sizeof(int64_t);
    const int64_t windows = std::ceil(p.segments * segment_bytes / Tuning::kMaxExactBytes);
    window = ceil_div(p.segments, std::max<int64_t>(windows, 1));
    // A softmax takes two passes, which a grouping at hand beats.
    fits = adds_terms(p.reducer.atomics) && !(p.normalises() && p.has_grouping) &&
           accumulator_of(p.dtype) == DType::kFloat32 && p.rows > 0 &&
           p.rows <= Tuning::kMaxExactRows && !needs_wide_positions(p.rows * p.columns) &&
           !needs_wide_positions(p.segments) &&
           in_range(windows - 1, std::min<int64_t>(Tuning::kMaxAtomicWindows, p.segments)) &&
           (p.along_last_dim || p.columns <= Tuning::kMaxExactColumns);

    const double hit =
        p.along_last_dim
            ? p.columns * Costs::kAtomicRow
            : std::max(Costs::kAtomicRow, p.columns * sizeof(int64_t) * Costs::kScalarAtomicByte);
    const double visits = windows * (p.columns * Costs::kVisitedRow +
                                     (row_bytes(p) + sizeof(int64_t)) * Costs::kStreamedByte);
    const int passes = p.normalises() ? 2 : 1;
    const double counting = p.ending == Ending::kAverage ? Costs::kHistogramRow : 0;
    const int kernels = 2 + passes;  // with those that clear and finish
    cost = windows * kernels * Costs::kLaunch +
           p.segments * (segment_bytes * Costs::kStreamedByte + p.columns * Costs::kFinishedCell) +
           p.rows * (passes * std::max(hit, visits) + counting);
  }

  Bins bins;
  int64_t pitch, window;  // cells in a row; segments at once
  bool fits;
  double cost;
};

struct ExactBuffers : ExactTable {
  ExactBuffers(Workspace& workspace, const ReduceProblem& p)
      : ExactTable(p),
        scales(workspace.take(p.segments * p.columns * p.reducer.scale_size)),
        counts(workspace.take<int32_t>(p.ending == Ending::kAverage ? p.segments : 0)),
        used_planes(workspace.take<uint32_t>(1)),
        maxima(workspace.take<uint32_t>(p.normalises() ? window * pitch : 0)),
        cells(workspace.take<unsigned long long>(window * pitch * bins.planes())) {}

  void* scales;
  int32_t* counts;
  // From here on, each window starts with zeros.
  uint32_t* used_planes;  // a bit for each
  uint32_t* maxima;
  unsigned long long* cells;
};

}  // namespace baracuda::gpu
