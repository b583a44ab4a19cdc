// Launchers of the formula family. They work out a program's values for every element of every
// edge's row, and bring some of those to tables of results.
#pragma once

#include "common/target.h"
#include "formula/program.h"
#include "graph/adjacency.h"

namespace baracuda {

constexpr int kMaxRowDims = 8;

// An operand or a result. Strides are in bytes, and 0 along a dim of the row that the table lacks:
// an operand is broadcast along that dim, and a result is summed over it.
struct Table {
  char* data;
  int64_t row_stride, strides[kMaxRowDims];
  DType dtype;
  Place place;
  Reduce reduce;
};

// A graph that reaches the kernels has edges, sources and targets, and a row has elements. Results
// are contiguous, and lie at the target or the edge.
struct FormulaProblem {
  const Program& program;
  Adjacency graph;
  GraphSize size;
  DType precision;
  // The row's dims, innermost first. A "run" is the elements along the innermost.
  int rank = 0;
  int64_t sizes[kMaxRowDims] = {};
  Table operands[kMaxOperands] = {}, results[kMaxResults] = {};

  int result_count() const { return program.results.size(); }
  int64_t columns() const {
    int64_t count = 1;
    for (int d = 0; d < rank; ++d) count *= sizes[d];
    return count;
  }
};

// Adds up contiguous rows of floats.
struct RowSum {
  const void* rows;
  void* out;
  int64_t count, columns;
  DType dtype, out_dtype;
};

namespace cpu {
void evaluate(const FormulaProblem& problem);
void sum_rows(const RowSum& sum);
}  // namespace cpu

namespace gpu {
size_t evaluation_bytes(const FormulaProblem& problem);
void evaluate(const Stream& stream, const FormulaProblem& problem, void* workspace);
size_t row_sum_bytes(const RowSum& sum);
void sum_rows(const Stream& stream, const RowSum& sum, void* workspace);
}  // namespace gpu

}  // namespace baracuda
