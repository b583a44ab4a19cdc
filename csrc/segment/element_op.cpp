// The sum of torch-scatter's scatter, where each element has its own id.
#include "grouping/element_index.h"
#include "segment/cuda/plan.h"
#include "segment/job.h"

namespace baracuda {
namespace {

bool needs_no_id_list(const ReduceJob& job) {
  const ReduceProblem& p = job.problem;
  const Target& target = job.rows.call.stream.target;
  return target.cuda && p.dtype == DType::kFloat32 && p.columns == 1 && p.rows > 0 &&
         p.segments > 0 && job.rows.rule == IdRule::kSkip && !needs_wide_positions(p.rows) &&
         choose(job.rows.call.op, job.candidates(), {}).variant == Variant::kAtomic &&
         gpu::AtomicTable(p, target).window == p.segments;
}

// `dim` of the data and of the result holds the three dims of the index, flattened.
Tensor element_sum(Tensor tensor, Tensor index_tensor, int64_t size, int64_t dim) {
  const Call call("scatter", tensor);
  const Operand data = call.operand("src", tensor, DTypes::kNumbers);
  const ElementIndex index(call, index_tensor, size);
  const auto job_with = [&](const Operand& ids) {
    return ReduceJob(kSummationKernels, Ending::kStore,
                     {call, data, dim, ids, index.places, std::nullopt});
  };
  ReduceJob job = job_with(index.operand);
  const Operand out = call.allocate(job.rows.table_shape(), data.dtype);
  if (!needs_no_id_list(job)) {
    job_with(index.numbered(needs_wide_positions(index.places))).run(false, out);
  } else if constexpr (kHasCuda) {
    job.rows.launch(out, [&](const RowArgs& args, Grouping) {
      gpu::sum_elements(call.stream, job.problem, args, index.ids());
    });
  }
  return out.tensor;
}

void add_kernels(Library& m) { m.impl("_element_sum", TORCH_BOX(&element_sum)); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def("_element_sum(Tensor src, Tensor index, SymInt size, int dim) -> Tensor");
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
