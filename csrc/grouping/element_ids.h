// An id for each element, restated as one for each row of a flat table, for both devices.
#pragma once

#include "common/lines.h"

namespace baracuda {

// `index` is [outer, length, inner], and the table [outer, size, inner].
struct ElementIds {
  Lines shape;
  Indices index;
  int64_t size;
  MutableIndices out;

  BARACUDA_INLINE int64_t place(int64_t id, int64_t matrix, int64_t column) const {
    return in_range(id, size) ? (matrix * size + id) * shape.inner + column : -1;
  }
};

}  // namespace baracuda
