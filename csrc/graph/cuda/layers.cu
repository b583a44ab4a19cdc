// The steps that known layers take beside the graph operators.
#include "common/launch.cuh"
#include "graph/layers.h"

namespace baracuda::gpu {
namespace {

template <class T>
__global__ void add_rows(OwnRows rows) {
  await_earlier_kernels();
  rows.add<T>(global_thread(), rows.elements, int64_t{gridDim.x} * blockDim.x);
}

__global__ void copy_list(EdgeList list, MutableIndices sources, MutableIndices targets) {
  await_earlier_kernels();
  if (const int64_t edge = global_thread(); edge < list.size.edges) {
    list.copy(edge, sources, targets);
  }
}

template <class T, class Step>
__global__ void take_step(Step step, int64_t count) {
  await_earlier_kernels();
  if (const int64_t i = global_thread(); i < count) step.template at<T>(i);
}

}  // namespace

void add_own(const Stream& stream, const OwnRows& rows) {
  constexpr int kThreadElements = 4;
  switch_float(rows.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_threads(stream, add_rows<T>, ceil_div(rows.elements, kThreadElements), rows);
  });
}

void copy_edges(const Stream& stream, const EdgeList& list, MutableIndices sources,
                MutableIndices targets) {
  launch_threads(stream, copy_list, list.size.edges, list, sources, targets);
}

template <class Step>
void run_step(const Stream& stream, const Step& step, int64_t count, DType dtype) {
  switch_float(dtype, [&](auto zero) {
    launch_threads(stream, take_step<decltype(zero), Step>, count, step, count);
  });
}
template void run_step(const Stream&, const GcnWeights&, int64_t, DType);
template void run_step(const Stream&, const MeanShares&, int64_t, DType);
template void run_step(const Stream&, const ScaledWeights&, int64_t, DType);
template void run_step(const Stream&, const HopelessScores&, int64_t, DType);

}  // namespace baracuda::gpu
