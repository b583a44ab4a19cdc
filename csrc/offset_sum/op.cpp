// The sum and the mean of torch-scatter's segment_csr.
#include "binding/call.h"
#include "offset_sum/plan.h"

namespace baracuda {
namespace {

Tensor offset_sum(Tensor tensor, Tensor offset_tensor, int64_t dim, bool mean) {
  const Call call("segment_csr", tensor);
  Operand data = call.operand("src", tensor, mean ? DTypes::kFloats : DTypes::kNumbers);
  const Operand offsets = call.contiguous(call.id_list("indptr", offset_tensor));
  if (offsets.numel == 0) fail(call.op, "indptr must be one more than the segments, got none");
  dim = call.checked_dim(data, dim);
  const Shape shape = data.shape_with(dim, offsets.numel - 1);
  checked_elements(call.op, shape);
  const Operand out = call.allocate(shape, data.dtype);
  if (out.numel == 0) return out.tensor;

  const Target& target = call.stream.target;
  const OffsetRuns runs{data.lines(dim), offsets.indices(), offsets.numel - 1};
  data = call.contiguous(data);
  if (target.cuda && OffsetTeams::has_whole_vectors(runs.shape) &&
      !is_aligned(data.read(), kVectorBytes))
    data = call.copy_of(data);
  const OffsetSumJob job{runs, data.read(), out.write(), mean};
  const Plan plan = choose(call.op, plan_offset_sum(runs, target));
  const Scratch scratch = call.allocate_workspace(plan.workspace_bytes);
  if (!target.cuda) {
    cpu::offset_sum(job, scratch.data());
  } else if constexpr (kHasCuda) {
    gpu::offset_sum(call.stream, job, scratch.data());
  }
  return out.tensor;
}

void add_kernels(Library& m) { m.impl("_offset_sum", TORCH_BOX(&offset_sum)); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def("_offset_sum(Tensor src, Tensor indptr, int dim, bool mean) -> Tensor");
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
