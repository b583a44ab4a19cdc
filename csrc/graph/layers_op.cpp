// The edges of the switch's known layers, which call these below autograd. Each does several steps,
// since for a small graph a call from Python costs more than they do.
#include "graph/operators.h"

namespace baracuda {
namespace {

// The ends, by_target, and perhaps by_source.
std::tuple<Tensor, Tensor, Tensor, std::optional<Tensor>> layer_edges(
    Tensor sources, Tensor targets, int64_t num_sources, int64_t num_targets, bool loops,
    bool both_ways, bool strict) {
  const LayerGraph graph =
      group_layer(sources, targets, num_sources, num_targets, {strict, loops, both_ways});
  return {*graph.sources, *graph.targets, *graph.by_target, graph.by_source};
}

// The ends, by_target, and GCN's weights.
std::tuple<Tensor, Tensor, Tensor, Tensor> normalised_edges(Tensor source_ids, Tensor target_ids,
                                                            int64_t nodes, bool loops,
                                                            ScalarType type) {
  const Call call("normalised_edges", source_ids);
  const DType dtype = checked_dtype(call.op, "dtype", type, DTypes::kFloats);
  const LayerGraph graph = group_layer(source_ids, target_ids, nodes, nodes, {true, loops});
  const Operand sources = call.id_list("sources", *graph.sources);
  const Operand targets = call.id_list("targets", *graph.targets);
  const AdjacencyParts<Indices> parts(call.id_list("by_target", *graph.by_target).indices(),
                                      sources.numel, nodes);
  const Operand weights = call.allocate({sources.numel}, dtype);
  run_step(call,
           GcnWeights{sources.indices(), targets.indices(), parts.offsets, nodes, weights.write()},
           weights.numel, dtype);
  return {sources.tensor, targets.tensor, *graph.by_target, weights.tensor};
}

void spoil_hopeless(Tensor score_tensor, Tensor by_target, int64_t num_targets) {
  const Call call("spoil_hopeless_", score_tensor);
  const Operand scores = call.operand("scores", score_tensor, DTypes::kFloats);
  const Operand flat = call.contiguous(call.id_list("by_target", by_target));
  require_contiguous(call, scores);
  const GraphSize size{1, num_targets, scores.size(0)};  // No source is read.
  require_graph_size(call.op, "num_targets", num_targets);
  require_graph_size(call.op, "the number of edges", size.edges);
  call.require_shape(flat, {Adjacency::size(size.edges, num_targets)});
  const int64_t heads = scores.elements_after(0);
  run_step(call, HopelessScores{{flat.indices(), size}, heads, scores.write()}, num_targets * heads,
           scores.dtype);
}

void add_kernels(Library& m) {
  m.impl("_layer_edges", TORCH_BOX(&layer_edges));
  m.impl("_normalised_edges", TORCH_BOX(&normalised_edges));
  m.impl("_spoil_hopeless_", TORCH_BOX(&spoil_hopeless));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def(
      "_layer_edges(Tensor sources, Tensor targets, int num_sources, int num_targets, bool loops, "
      "bool both_ways, bool strict) -> (Tensor, Tensor, Tensor, Tensor?)");
  m.def(
      "_normalised_edges(Tensor sources, Tensor targets, int num_nodes, bool loops, ScalarType "
      "dtype) -> (Tensor, Tensor, Tensor, Tensor)");
  m.def("_spoil_hopeless_(Tensor(a!) scores, Tensor by_target, int num_targets) -> ()");
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
