// Work between `rows` rows that carry an id each, and a table of `segments` rows that the ids name.
#pragma once

#include "common/ids.h"
#include "common/matrix.h"
#include "common/target.h"

namespace baracuda {

struct RowProblem {
  int64_t rows, columns, segments;
  DType dtype;                  // of the source
  bool rows_adjacent = false;   // rows, not columns, are neighbours in memory, as with dim=-1
  bool along_last_dim = false;  // rows_adjacent as it would be for a contiguous copy
  bool has_outer_dims = false;  // the ids are along a later dim than the first
  bool has_grouping = false;
};

struct RowArgs {
  Matrix source, out;
  Ids ids;
};

inline int64_t row_bytes(const RowProblem& p) { return p.columns * size_of(p.dtype); }
inline int64_t table_bytes(const RowProblem& p) { return p.segments * row_bytes(p); }

// L2 is in two halves, and what every multiprocessor touches is kept in both.
inline int64_t usable_l2_bytes(const Target& target) { return target.l2_bytes / 2; }

}  // namespace baracuda
