// What a Graph is made with: its own copy of the edges, and their adjacency in one direction.
#include "graph/operators.h"
#include "grouping/kernels.h"

namespace baracuda {
namespace {

constexpr const char* kOp = "Graph";

// The schema's codes are the values of IdRule in _core/ids.py. Exported programs store them.
IdRule rule_of(int64_t code) {
  const IdRule rules[] = {id_rule(), IdRule::kStrict, IdRule::kWrap, IdRule::kSkip};
  if (!in_range(code, std::size(rules))) fail(kOp, "an id rule must be from 0 to 3, got ", code);
  return rules[code];
}

void require_room(const GraphSize& size, bool wide) {
  require_graph_size(kOp, "num_sources", size.sources);
  require_graph_size(kOp, "num_targets", size.targets);
  const int64_t largest = std::max({size.sources, size.targets, size.edges});
  if (!wide && needs_wide_positions(largest)) {
    fail(kOp, "int32 holds fewer than 2^31 - 1 nodes and edges, got ", largest);
  }
}

std::tuple<Tensor, Tensor> valid_edges(Tensor source_ids, Tensor target_ids, int64_t num_sources,
                                       int64_t num_targets, bool wide, int64_t source_rule,
                                       int64_t target_rule) {
  const Call call(kOp, source_ids);
  Operand sources = call.id_list("sources", source_ids),
          targets = call.id_list("targets", target_ids);
  require_edge_pairs(kOp, sources, targets);
  const GraphSize size{num_sources, num_targets, sources.numel};
  require_room(size, wide);
  const DType dtype = wide ? DType::kInt64 : DType::kInt32;
  const Operand out_sources = call.allocate({size.edges}, dtype);
  const Operand out_targets = call.allocate({size.edges}, dtype);
  const EdgeArgs args{call.ids_under(rule_of(source_rule), sources, num_sources),
                      call.ids_under(rule_of(target_rule), targets, num_targets),
                      out_sources.mutable_indices(), out_targets.mutable_indices()};
  if (!call.stream.target.cuda) {
    cpu::copy_edges(size, args);
  } else if constexpr (kHasCuda) {
    gpu::copy_edges(call.stream, size, args);
  }
  return {out_sources.tensor, out_targets.tensor};
}

[[maybe_unused]] int32_t* int32s(const Tensor& x) {
  return static_cast<int32_t*>(x.mutable_data_ptr());
}

// The adjacency of edges whose ends are contiguous, and both -1 or both valid.
Tensor grouped(const Call& call, const Operand& sources, const Operand& targets,
               int64_t num_targets) {
  const GraphSize size{0, num_targets, sources.numel};
  const bool wide = sources.dtype == DType::kInt64;
  const Operand flat = call.allocate({Adjacency::size(size.edges, num_targets)}, sources.dtype);
  if constexpr (kHasCuda) {
    // The sources are valid already, so any bound will do.
    const GraphSize bounds{INT32_MAX, num_targets, size.edges};
    const EdgeList list{{sources.indices()}, {targets.indices()}, size.edges, false, bounds};
    if (call.stream.target.cuda && !wide && gpu::is_small(list, false, call.stream.target)) {
      gpu::group_small(call.stream, list, {nullptr, nullptr, int32s(flat.tensor), nullptr});
      return flat.tensor;
    }
  }
  const MutableAdjacency out(flat.mutable_indices(), size.edges, num_targets);
  const Scratch scratch =
      call.allocate_workspace(group_workspace(size.edges, num_targets, wide, call.stream.target));
  group(call.stream, {targets.indices()}, size.edges, num_targets, {out.targets, out.edges},
        scratch.data());
  find_offsets(call.stream, {out.targets.data, wide}, size.edges, num_targets, out.offsets);
  if (!call.stream.target.cuda) {
    cpu::complete_adjacency(size, sources.indices(), out);
  } else if constexpr (kHasCuda) {
    gpu::complete_adjacency(call.stream, size, sources.indices(), out);
  }
  return flat.tensor;
}

Tensor adjacency(Tensor source_ids, Tensor target_ids, int64_t num_targets) {
  const Call call(kOp, source_ids);
  const Operand sources = call.contiguous(call.id_list("sources", source_ids));
  const Operand targets = call.contiguous(call.id_list("targets", target_ids));
  call.require_same_dtype(sources, targets);
  require_edge_pairs(kOp, sources, targets);
  require_room({0, num_targets, sources.numel}, sources.dtype == DType::kInt64);
  return grouped(call, sources, targets, num_targets);
}

void add_kernels(Library& m) {
  m.impl("_valid_edges", TORCH_BOX(&valid_edges));
  m.impl("_adjacency", TORCH_BOX(&adjacency));
}

}  // namespace

LayerGraph group_layer(const Tensor& source_ids, const Tensor& target_ids, int64_t num_sources,
                       int64_t num_targets, const LayerOptions& options) {
  const Call call(kOp, source_ids);
  Operand sources = call.id_list("sources", source_ids),
          targets = call.id_list("targets", target_ids);
  require_edge_pairs(kOp, sources, targets);
  require_room({num_sources, num_targets, sources.numel}, true);
  const int64_t edges = sources.numel + options.loops * std::min(num_sources, num_targets);
  require_graph_size(kOp, "the number of edges", edges);
  const IdRule rule = options.strict ? IdRule::kStrict : IdRule::kSkip;
  const EdgeList list{call.ids_under(rule, sources, num_sources),
                      call.ids_under(rule, targets, num_targets), sources.numel, options.loops,
                      GraphSize{num_sources, num_targets, edges}};
  const bool wide = needs_wide_positions(std::max({num_sources, num_targets, edges}));
  const DType dtype = wide ? DType::kInt64 : DType::kInt32;
  if constexpr (kHasCuda) {
    if (call.stream.target.cuda && !wide &&
        gpu::is_small(list, options.both_ways, call.stream.target)) {
      LayerGraph out;
      const auto room = [&](std::optional<Tensor>& part, bool is_wanted, int64_t size) {
        return is_wanted ? int32s(part.emplace(call.allocate({size}, dtype).tensor)) : nullptr;
      };
      gpu::group_small(
          call.stream, list,
          {room(out.sources, options.wants_ends, edges),
           room(out.targets, options.wants_ends, edges),
           room(out.by_target, true, Adjacency::size(edges, num_targets)),
           room(out.by_source, options.both_ways, Adjacency::size(edges, num_sources))});
      return out;
    }
  }
  const Operand from = call.allocate({edges}, dtype), to = call.allocate({edges}, dtype);
  if (!call.stream.target.cuda) {
    cpu::copy_edges(list, from.mutable_indices(), to.mutable_indices());
  } else if constexpr (kHasCuda) {
    gpu::copy_edges(call.stream, list, from.mutable_indices(), to.mutable_indices());
  }
  LayerGraph out{from.tensor, to.tensor, grouped(call, from, to, num_targets), std::nullopt};
  if (options.both_ways) out.by_source = grouped(call, to, from, num_sources);
  return out;
}

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def(
      "_valid_edges(Tensor sources, Tensor targets, SymInt num_sources, SymInt num_targets, "
      "bool wide, int source_rule=0, int target_rule=0) -> (Tensor, Tensor)");
  m.def("_adjacency(Tensor sources, Tensor targets, SymInt num_targets) -> Tensor");
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
