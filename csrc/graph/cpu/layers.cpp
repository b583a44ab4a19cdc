// The steps that known layers take beside the graph operators.
#include "graph/layers.h"

#include "primitives/cpu/parallel.h"

namespace baracuda::cpu {

void add_own(const OwnRows& rows) {
  switch_float(rows.dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(rows.elements, 1, [rows](int64_t begin, int64_t end) {
      vectorised([=] { rows.add<T>(begin, end, 1); });
    });
  });
}

void copy_edges(const EdgeList& list, MutableIndices sources, MutableIndices targets) {
  parallel_for(list.size.edges, 1, [list, sources, targets](int64_t begin, int64_t end) {
    for (int64_t edge = begin; edge < end; ++edge) list.copy(edge, sources, targets);
  });
}

template <class Step>
void run_step(const Step& step, int64_t count, DType dtype) {
  switch_float(dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(count, 1, [step](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) step.template at<T>(i);
    });
  });
}
template void run_step(const GcnWeights&, int64_t, DType);
template void run_step(const MeanShares&, int64_t, DType);
template void run_step(const ScaledWeights&, int64_t, DType);
template void run_step(const HopelessScores&, int64_t, DType);

}  // namespace baracuda::cpu
