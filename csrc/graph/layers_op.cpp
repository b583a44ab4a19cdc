// The operators that only the switch's known layers call, below autograd. Each does several
// steps, since for a small graph a call from Python costs more than they do.
#include "graph/layers.h"
#include "graph/operators.h"

namespace baracuda {
namespace {

void require_contiguous(const Call& call, const Operand& x) {
  if (x.tensor.is_contiguous()) return;
  fail(call.op, x.name, " must be contiguous, got strides ",
       to_string(Shape(x.strides, x.strides + x.rank)));
}

Tensor weights_of(const Call& call, const DegreeWeights& weights, int64_t edges, ScalarType type) {
  const DType dtype = checked_dtype(call.op, "dtype", type, DTypes::kFloats);
  const Operand out = call.allocate({edges}, dtype);
  if (!call.stream.target.cuda) {
    cpu::weigh_edges(weights, edges, dtype, out.write());
  } else if constexpr (kHasCuda) {
    gpu::weigh_edges(call.stream, weights, edges, dtype, out.write());
  }
  return out.tensor;
}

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
  const LayerGraph graph = group_layer(source_ids, target_ids, nodes, nodes, {true, loops});
  const Call call("normalised_edges", source_ids);
  const Operand sources = call.id_list("sources", *graph.sources);
  const AdjacencyParts<Indices> parts(call.id_list("by_target", *graph.by_target).indices(),
                                      sources.numel, nodes);
  const DegreeWeights weights{sources.indices(), call.id_list("targets", *graph.targets).indices(),
                              parts.offsets, nodes, true};
  return {*graph.sources, *graph.targets, *graph.by_target,
          weights_of(call, weights, sources.numel, type)};
}

// aggregate(), and by_target, which is made if it is not given.
std::tuple<Tensor, Tensor> hop(Tensor x, std::optional<Tensor> weight, Tensor sources,
                               Tensor targets, std::optional<Tensor> by_target, int64_t num_targets,
                               bool mean, bool strict) {
  const int64_t num_sources = x.defined() && x.dim() > 0 ? x.size(0) : 0;
  if (!by_target) {
    LayerOptions options{strict};
    options.wants_ends = false;
    by_target = group_layer(sources, targets, num_sources, num_targets, options).by_target;
  }
  return {aggregate(x, weight, sources, targets, *by_target, std::nullopt, num_sources, num_targets,
                    mean),
          *by_target};
}

// Adds (1 + eps) * x to `out`, and returns a copy of eps.
Tensor add_own(Tensor out_tensor, Tensor x_tensor, Tensor eps_tensor) {
  const Call call("add_own_", out_tensor);
  const Operand out = call.operand("out", out_tensor, DTypes::kFloats);
  const Operand x = call.contiguous(call.operand("x", x_tensor, DTypes::kFloats));
  const Operand eps = call.operand("eps", eps_tensor, DTypes::kFloats);
  call.require_same_dtype(out, x);
  call.require_same_dtype(out, eps);
  call.require_shape(x, out.shape());
  call.require_shape(eps, {1});
  require_contiguous(call, out);
  call.require_writable(out, {&x, &eps});
  if (out.numel == 0) return call.copy_of(eps).tensor;
  const Operand copy = call.allocate({1}, eps.dtype);
  const OwnRows rows{x.read(), eps.read(), out.write(), copy.write(), out.numel, out.dtype};
  if (!call.stream.target.cuda) {
    cpu::add_own(rows);
  } else if constexpr (kHasCuda) {
    gpu::add_own(call.stream, rows);
  }
  return copy.tensor;
}

// For each edge, one over its target's degree. `offsets` are the targets', as an adjacency has
// them.
Tensor mean_weights(Tensor target_ids, Tensor offset_list, ScalarType type) {
  const Call call("mean_weights", target_ids);
  const Operand targets = call.contiguous(call.id_list("targets", target_ids));
  const Operand offsets = call.contiguous(call.id_list("offsets", offset_list));
  if (offsets.numel == 0) fail(call.op, "offsets must be one more than the targets, got none");
  const DegreeWeights weights{{}, targets.indices(), offsets.indices(), offsets.numel - 1, false};
  return weights_of(call, weights, targets.numel, type);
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
  const Adjacency graph(flat.indices(), size);
  if (scores.numel == 0) return;
  if (!call.stream.target.cuda) {
    cpu::spoil_hopeless(graph, scores.elements_after(0), scores.dtype, scores.write());
  } else if constexpr (kHasCuda) {
    gpu::spoil_hopeless(call.stream, graph, scores.elements_after(0), scores.dtype, scores.write());
  }
}

void add_kernels(Library& m) {
  m.impl("_layer_edges", TORCH_BOX(&layer_edges));
  m.impl("_normalised_edges", TORCH_BOX(&normalised_edges));
  m.impl("_hop", TORCH_BOX(&hop));
  m.impl("_add_own_", TORCH_BOX(&add_own));
  m.impl("_mean_weights", TORCH_BOX(&mean_weights));
  m.impl("_spoil_hopeless_", TORCH_BOX(&spoil_hopeless));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def(
      "_layer_edges(Tensor sources, Tensor targets, int num_sources, int num_targets, bool loops, "
      "bool both_ways, bool strict) -> (Tensor, Tensor, Tensor, Tensor?)");
  m.def(
      "_normalised_edges(Tensor sources, Tensor targets, int num_nodes, bool loops, "
      "ScalarType dtype) -> (Tensor, Tensor, Tensor, Tensor)");
  m.def(
      "_hop(Tensor x, Tensor? weight, Tensor sources, Tensor targets, Tensor? by_target, "
      "int num_targets, bool mean, bool strict) -> (Tensor, Tensor)");
  m.def("_add_own_(Tensor(a!) out, Tensor x, Tensor eps) -> Tensor");
  m.def("_mean_weights(Tensor targets, Tensor offsets, ScalarType dtype) -> Tensor");
  m.def("_spoil_hopeless_(Tensor(a!) scores, Tensor by_target, int num_targets) -> ()");
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
