// Launchers of the segment family: operations between `rows` rows that carry an id each and a table
// of `segments` rows. An id out of range is skipped. `out` is never empty; the other side may be.
#pragma once

#include "common/matrix.h"
#include "common/planner.h"

namespace baracuda {

enum class SegmentOp {
  // From rows to the table. All but kAdd write every segment, the empty ones too.
  kAdd,  // out += alpha * sum, touching only the segments that have rows
  kSum,
  kMean,
  kProduct,
  kMax,
  kMin,
  // From rows to rows.
  kSoftmax,
  // From the table to rows.
  kSelect,
  kMeanBackward,
};

constexpr bool is_gather(SegmentOp op) { return op >= SegmentOp::kSelect; }
constexpr bool is_extremum(SegmentOp op) { return op == SegmentOp::kMax || op == SegmentOp::kMin; }

struct SegmentProblem {
  SegmentOp op;
  int64_t rows, columns, segments;
  DType dtype;                 // of the source
  bool rows_adjacent = false;  // rows, not columns, are neighbours in memory, as with dim=-1
  bool has_grouping = false;
  bool widens = false;          // a 16-bit source is added into float32
  bool along_last_dim = false;  // rows_adjacent as it would be for a contiguous copy
  bool has_outer_dims = false;  // the ids are along a later dim than the first
};

// The ids in stable ascending order, skipped ones last and replaced by `segments`, and the row that
// each came from. It may come from a file, so kernels check both before they use them.
template <class Array>
struct BasicGrouping {
  Array ids, rows;
};
using Grouping = BasicGrouping<Indices>;
using MutableGrouping = BasicGrouping<MutableIndices>;

// A scalar in both forms, since a double cannot hold every int64.
struct Alpha {
  double real = 1;
  int64_t integer = 1;

  template <class A>
  BARACUDA_INLINE A as() const {
    return std::is_integral_v<A> ? static_cast<A>(integer) : static_cast<A>(real);
  }
};

struct SegmentArgs {
  Matrix source;
  Matrix out;  // the source's dtype, or float32 when kAdd takes a 16-bit source
  Indices ids;
  Grouping grouping = {};        // with has_grouping
  int64_t* positions = nullptr;  // kMax and kMin; laid out as `out` is
  Alpha alpha = {};              // kAdd
  int64_t empty_position = -1;   // what `positions` holds for an empty segment
  int64_t first_id = 0;          // of the table's first row, in the atomic variant's windows
};

namespace cpu {
size_t segment_workspace(const SegmentProblem& problem);
void reduce(const SegmentProblem& problem, const SegmentArgs& args, void* workspace);
void gather(const SegmentProblem& problem, const SegmentArgs& args, void* workspace);
size_t group_workspace(int64_t rows, int64_t segments);
void group(Indices ids, int64_t rows, int64_t segments, MutableGrouping out, void* workspace);
void ids_from_offsets(Indices offsets, int64_t segments, int64_t rows, int64_t* ids);
}  // namespace cpu

namespace gpu {
void reduce_atomic(const Stream& stream, const SegmentProblem& problem, const SegmentArgs& args,
                   void* workspace);
void reduce_grouped(const Stream& stream, const SegmentProblem& problem, const SegmentArgs& args,
                    void* workspace);
void gather(const Stream& stream, Variant variant, const SegmentProblem& problem,
            const SegmentArgs& args, void* workspace);
void group(const Stream& stream, Indices ids, int64_t rows, int64_t segments, MutableGrouping out,
           void* workspace);
void ids_from_offsets(const Stream& stream, Indices offsets, int64_t segments, int64_t rows,
                      int64_t* ids);
}  // namespace gpu

// The segment that `offsets` (one more than the segments) give to `row`, or -1.
BARACUDA_INLINE int64_t segment_of_row(Indices offsets, int64_t segments, int64_t row) {
  int64_t low = 0, high = segments + 1;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (offsets[middle] <= row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low > segments ? -1 : low - 1;
}

}  // namespace baracuda
