// The operators that only the switch's known layers call, below autograd.
#include "graph/graph_call.h"
#include "graph/layers.h"

namespace baracuda {
namespace {

// `offsets` are those of the targets, as an adjacency has them.
Tensor degree_weights(Tensor source_ids, Tensor target_ids, Tensor offset_list, bool symmetric,
                      ScalarType type) {
  const Call call("degree_weights", source_ids);
  const Operand sources = call.contiguous(call.id_list("sources", source_ids));
  const Operand targets = call.contiguous(call.id_list("targets", target_ids));
  const Operand offsets = call.contiguous(call.id_list("offsets", offset_list));
  require_edge_pairs(call.op, sources, targets);
  if (offsets.numel == 0) fail(call.op, "offsets must be one more than the targets, got none");
  const DType dtype = checked_dtype(call.op, "dtype", type, DTypes::kFloats);
  const Operand out = call.allocate({sources.numel}, dtype);
  const DegreeWeights weights{sources.indices(), targets.indices(), offsets.indices(),
                              offsets.numel - 1, symmetric};
  if (!call.stream.target.cuda) {
    cpu::weigh_edges(weights, out.numel, dtype, out.write());
  } else if constexpr (kHasCuda) {
    gpu::weigh_edges(call.stream, weights, out.numel, dtype, out.write());
  }
  return out.tensor;
}

void spoil_hopeless(Tensor score_tensor, Tensor by_target, int64_t num_targets) {
  const Call call("spoil_hopeless_", score_tensor);
  const Operand scores = call.operand("scores", score_tensor, DTypes::kFloats);
  const Operand flat = call.contiguous(call.id_list("by_target", by_target));
  if (!score_tensor.is_contiguous()) {
    fail(call.op, "scores must be contiguous, got strides ",
         to_string(Shape(scores.strides, scores.strides + scores.rank)));
  }
  const GraphSize size{1, num_targets, scores.size(0)};  // No source is read.
  require_graph_size(call.op, "num_targets", num_targets);
  require_graph_size(call.op, "the number of edges", size.edges);
  call.require_shape(flat, {Adjacency::size(size.edges, num_targets)});
  const Adjacency graph(flat.indices(), size);
  if (scores.numel == 0) return;
  if (!call.stream.target.cuda) {
    cpu::spoil_hopeless(graph, scores.elements_after(0), scores.dtype, scores.write());
  } else if constexpr (kHasCuda) {
    gpu::spoil_hopeless(call.stream, graph, scores.elements_after(0), scores.dtype, scores.write());
  }
}

void add_kernels(Library& m) {
  m.impl("_degree_weights", TORCH_BOX(&degree_weights));
  m.impl("_spoil_hopeless_", TORCH_BOX(&spoil_hopeless));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def(
      "_degree_weights(Tensor sources, Tensor targets, Tensor offsets, bool symmetric, "
      "ScalarType dtype) -> Tensor");
  m.def("_spoil_hopeless_(Tensor(a!) scores, Tensor by_target, int num_targets) -> ()");
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
