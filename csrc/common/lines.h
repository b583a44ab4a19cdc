// A contiguous array seen along one dim, for operators that work on each line by itself.
#pragma once

#include "common/dtype.h"

namespace baracuda {

// The array is [outer, length, inner], and so has outer * inner rows of `length` elements.
struct Lines {
  int64_t outer, length, inner;
  DType dtype;

  BARACUDA_INLINE int64_t rows() const { return outer * inner; }
  int64_t elements() const { return rows() * length; }
};

}  // namespace baracuda
