// segment_cumsum.
#include "grouping/grouped_data.h"
#include "segment_scan/plan.h"

namespace baracuda {
namespace {

Tensor segment_cumsum(Tensor tensor, Tensor ids, int64_t segments, int64_t dim,
                      std::optional<Tensor> grouping, bool exclusive, bool reverse) {
  const Call call("segment_cumsum", tensor);
  GroupedData input(call, tensor, DTypes::kNumbers, ids, segments, dim, grouping);
  const Operand out = call.allocate(input.data.shape(), input.data.dtype);
  input.launch(out, false, [&](const Spans& spans) {
    const ScanJob job{spans, exclusive, reverse, out.write()};
    const Plan plan = choose(call.op, plan_segment_cumsum(job, call.stream.target));
    const Scratch scratch = call.allocate_workspace(plan.workspace_bytes);
    if (!call.stream.target.cuda) {
      cpu::segment_cumsum(job);
    } else if constexpr (kHasCuda) {
      gpu::segment_cumsum(call.stream, job, scratch.data());
    }
  });
  return out.tensor;
}

void add_kernels(Library& m) { m.impl("_segment_cumsum", TORCH_BOX(&segment_cumsum)); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def(
      "_segment_cumsum(Tensor data, Tensor segment_ids, SymInt num_segments, int dim, Tensor? "
      "grouping, bool exclusive, "
      "bool reverse) -> Tensor");
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
