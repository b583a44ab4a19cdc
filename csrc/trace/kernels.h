// Launchers of trace. `batch` is never 0.
#pragma once

#include "common/matrix.h"
#include "common/target.h"

namespace baracuda {

template <class T>
using TraceOf = std::conditional_t<std::is_integral_v<T>, int64_t, T>;

struct TraceArgs {
  Matrix diagonals;  // one column for each matrix of the batch
  int64_t length, batch;
  void* out;  // contiguous, of TraceOf<T>
};

// Writes grad[b] along the diagonal of out[b], which is contiguous, not empty and already zero.
struct DiagonalArgs {
  const void* grad;
  int element_size;
  int64_t batch, rows, columns;
  void* out;
};

namespace cpu {
void trace(const TraceArgs& args);
void fill_diagonals(const DiagonalArgs& args);
}  // namespace cpu

namespace gpu {
void trace(const Stream& stream, const TraceArgs& args);
void fill_diagonals(const Stream& stream, const DiagonalArgs& args);
}  // namespace gpu

}  // namespace baracuda
