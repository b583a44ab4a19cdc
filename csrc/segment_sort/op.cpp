// Sorting, top-k, medians and quantiles inside segments.
#include "grouping/grouped_data.h"
#include "segment_sort/plan.h"
#include "select/outputs.h"

namespace baracuda {
namespace {

void launch(const Call& call, GroupedData& input, bool descending, bool is_whole,
            const PickedOutputs& out) {
  input.launch(out.values, true, [&](const Spans& spans) {
    const SegmentSortJob job{spans, descending, is_whole, out.picked};
    const Plan plan = choose(call.op, plan_segment_sort(job, call.stream.target));
    const Scratch scratch = call.allocate_workspace(plan.workspace_bytes);
    if (!call.stream.target.cuda) {
      cpu::segment_sort(job, scratch.data());
    } else if constexpr (kHasCuda) {
      gpu::segment_sort(call.stream, job, scratch.data());
    }
  });
}

// Each segment's slots follow it along a dim of their own, or else along the same dim.
PickedOutputs pick(const Call& call, GroupedData& input, int64_t segments, const Picks& picks,
                   bool has_own_dim, bool descending = false) {
  const Operand& data = input.data;
  Shape shape = data.shape_with(input.dim, has_own_dim ? segments : segments * picks.count);
  if (has_own_dim) shape.insert(shape.begin() + input.dim + 1, picks.count);
  const PickedOutputs out(call, picks, shape, data.elements_after(input.dim), data.dtype);
  launch(call, input, descending, false, out);
  return out;
}

std::tuple<Tensor, Tensor> segment_sort(Tensor tensor, Tensor ids, int64_t segments, int64_t dim,
                                        std::optional<Tensor> grouping, bool descending) {
  const Call call("segment_sort", tensor);
  GroupedData input(call, tensor, DTypes::kAll, ids, segments, dim, grouping);
  const Lines lines = input.data.lines(input.dim);
  const PickedOutputs out(call, Picks::ranks(0, lines.length), input.data.shape(), lines.inner,
                          lines.dtype);
  launch(call, input, descending, true, out);
  return out.pair();
}

std::tuple<Tensor, Tensor> segment_topk(Tensor tensor, Tensor ids, int64_t segments, int64_t dim,
                                        std::optional<Tensor> grouping, int64_t k, bool largest) {
  const Call call("segment_topk", tensor);
  GroupedData input(call, tensor, DTypes::kAll, ids, segments, dim, grouping);
  if (k < 0) fail(call.op, "k must not be negative, got ", k);
  return pick(call, input, segments, Picks::ranks(0, k), true, largest).pair();
}

std::tuple<Tensor, Tensor> segment_median(Tensor tensor, Tensor ids, int64_t segments, int64_t dim,
                                          std::optional<Tensor> grouping) {
  const Call call("segment_median", tensor);
  GroupedData input(call, tensor, DTypes::kAll, ids, segments, dim, grouping);
  return pick(call, input, segments, {Picks::Kind::kMedian, 0, 1}, false).pair();
}

std::tuple<Tensor, Tensor, Tensor> segment_quantile(Tensor tensor, Tensor ids, int64_t segments,
                                                    int64_t dim, std::optional<Tensor> grouping,
                                                    double q, int64_t interpolation) {
  const Call call("segment_quantile", tensor);
  GroupedData input(call, tensor, DTypes::kAll, ids, segments, dim, grouping);
  return pick(call, input, segments, checked_quantile(call, q, interpolation, false), false)
      .quantiles(call, input.data.shape_with(input.dim, segments));
}

void add_kernels(Library& m) {
  m.impl("_segment_sort", TORCH_BOX(&segment_sort));
  m.impl("_segment_topk", TORCH_BOX(&segment_topk));
  m.impl("_segment_median", TORCH_BOX(&segment_median));
  m.impl("_segment_quantile", TORCH_BOX(&segment_quantile));
}

}  // namespace

#define BARACUDA_GROUPED \
  "(Tensor data, Tensor segment_ids, SymInt num_segments, int dim, Tensor? grouping"

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def("_segment_sort" BARACUDA_GROUPED ", bool descending) -> (Tensor, Tensor)");
  m.def("_segment_topk" BARACUDA_GROUPED ", SymInt k, bool largest) -> (Tensor, Tensor)");
  m.def("_segment_median" BARACUDA_GROUPED ") -> (Tensor, Tensor)");
  m.def("_segment_quantile" BARACUDA_GROUPED
        ", float q, int interpolation) -> (Tensor, Tensor, Tensor)");
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
