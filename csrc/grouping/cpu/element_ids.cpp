#include "grouping/kernels.h"
#include "primitives/cpu/parallel.h"

namespace baracuda::cpu {

void number_elements(const ElementIds& ids) {
  parallel_for(ids.shape.elements(), 1, [ids](int64_t begin, int64_t end) {
    const int64_t inner = ids.shape.inner, area = ids.shape.length * inner;
    for (int64_t i = begin, column = begin % inner, matrix = begin / area; i < end; ++matrix) {
      for (const int64_t last = std::min((matrix + 1) * area, end); i < last; ++i) {
        ids.out.set(i, ids.place(ids.index[i], matrix, column));
        if (++column == inner) column = 0;
      }
    }
  });
}

}  // namespace baracuda::cpu
