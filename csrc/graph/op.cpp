// The operators that read rows along a graph's edges.
#include "graph/operators.h"

namespace baracuda {
namespace {

// The dims after the first are cut in two: `head_dims` of them make the heads, the rest a head.
GraphProblem problem_of(const GraphCall& call, const Operand& x, int64_t head_dims) {
  int64_t heads = 1;
  for (int64_t d = 1; d <= head_dims; ++d) heads *= x.sizes[d];
  return {call.size, heads, x.elements_after(head_dims), x.dtype};
}

Shape edge_shape(const GraphCall& call, const Operand& x, int64_t head_dims) {
  Shape shape = x.shape_with(0, call.size.edges);
  shape.resize(head_dims + 1);
  return shape;
}

// A row for each target, like the sources' `a`.
Operand target_table(const GraphCall& call, const char* name, const Tensor& tensor,
                     const Operand& a) {
  Operand b = call.table(name, tensor, call.size.targets, "targets");
  call.require_same_dtype(a, b);
  call.require_same_columns(a, b, 0);
  return b;
}

// Last dims of size 1 broadcast, as absent ones do.
int64_t head_dims_of(const Operand& weight) {
  int64_t dims = weight.rank - 1;
  while (dims > 0 && weight.sizes[dims] == 1) --dims;
  return dims;
}

Operand weight_of(const GraphCall& call, const Tensor& tensor, const Operand& x) {
  Operand weight = call.table("weight", tensor, call.size.edges, "edges");
  if (weight.dtype != x.dtype && weight.dtype != accumulator_of(x.dtype)) {
    fail(call.op, "weight must have the dtype of x, or be float32 beside 16 bits, got ",
         name_of(weight.dtype), " and ", name_of(x.dtype));
  }
  bool fits = weight.rank <= x.rank;
  for (int64_t d = head_dims_of(weight); fits && d > 0; --d) fits = weight.sizes[d] == x.sizes[d];
  if (!fits) {
    fail(call.op, "after dim 0, the shape of weight must begin the shape of x, ",
         to_string(x.shape()), ", and may go on in ones, got ", to_string(weight.shape()));
  }
  return weight;
}

// What differs between the operators that fold.
struct FoldRequest {
  Fold fold;
  std::optional<Operand> weight = {}, own = {}, winners = {}, out_winners = {};
  bool mean = false, smallest = false, widens = false;
  double slope = 0;
};

Operand fold(GraphCall& call, const Operand& x, const FoldRequest& request) {
  const std::optional<Operand>& weight = request.weight;
  AggregateProblem p{problem_of(call, x, weight ? head_dims_of(*weight) : 0), request.fold};
  p.widens = request.widens;
  if (weight) {
    p.weighting = Weighting::kHead;
    p.weight_dtype = weight->dtype;
  }
  if (p.width == 1 && p.heads > 1 && p.fold != Fold::kGated) {
    // The kernels pair columns of one dtype, and x is the small one to convert.
    if (weight->dtype != x.dtype) {
      return call.converted(fold(call, call.converted(x, weight->dtype), request), x.dtype);
    }
    p.weighting = Weighting::kColumn;
    std::swap(p.heads, p.width);
  }
  const Operand out =
      call.allocate(x.shape_with(0, p.size.targets), p.widens ? accumulator_of(x.dtype) : x.dtype);
  if (out.numel == 0) return out;

  const Target& target = call.stream.target;
  const bool in_slabs = target.cuda && uses_slabs(p, target);
  AggregateArgs args{call.adjacency(),
                     sums_numbers(p) ? call.rows(x) : call.vector_rows(x, p, in_slabs)};
  if (p.weighting == Weighting::kColumn) args.weights = call.vector_rows(*weight, p);
  if (p.weighting == Weighting::kHead) {
    // The GPU widens its weights as it puts them in order.
    if (!target.cuda) p.weight_dtype = accumulator_of(x.dtype);
    const Operand& packed = call.keep(call.contiguous(call.converted(*weight, p.weight_dtype)));
    args.weights = {packed.read(), p.heads * size_of(p.weight_dtype)};
  }
  if (request.own) args.own = call.vector_rows(*request.own, p);
  if (request.winners) args.winners = call.vector_rows(*request.winners, p, in_slabs);
  if (request.out_winners) args.out_winners = request.out_winners->mutable_indices();
  args.out = out.write();
  args.mean = request.mean;
  args.smallest = request.smallest;
  args.slope = request.slope;
  const Plan plan = choose(call.op, plan_aggregate(p, target));
  const Scratch scratch = call.allocate_workspace(plan.workspace_bytes);
  if (!target.cuda) {
    cpu::aggregate(p, args);
  } else if constexpr (kHasCuda) {
    const auto launch = is_extreme(p.fold) ? gpu::pick_messages : gpu::sum_messages;
    launch(call.stream, p, args, scratch.data());
  }
  return out;
}

// Unless it `tracks` the winning edges, the second result has no rows.
std::tuple<Tensor, Tensor> aggregate_extremum(Tensor x_tensor, std::optional<Tensor> weight,
                                              BARACUDA_EDGES_PARAMETERS, bool smallest,
                                              bool tracks) {
  GraphCall call("aggregate", x_tensor, BARACUDA_EDGES);
  const Operand x = call.table("x", x_tensor, num_sources, "sources");
  FoldRequest request{tracks ? Fold::kExtremeAndEdge : Fold::kExtremeValue};
  if (weight) request.weight = weight_of(call, *weight, x);
  request.smallest = smallest;
  request.out_winners =
      call.allocate(x.shape_with(0, tracks ? num_targets : 0), call.sources.dtype);
  return {fold(call, x, request).tensor, request.out_winners->tensor};
}

Tensor aggregate_winners(Tensor x_tensor, Tensor winner_tensor, BARACUDA_EDGES_PARAMETERS) {
  GraphCall call("aggregate", x_tensor, BARACUDA_EDGES);
  const Operand x = call.table("x", x_tensor, num_sources, "sources");
  const Operand winners = call.operand("winners", winner_tensor, DTypes::kIndices);
  call.require_shape(winners, x.shape());
  FoldRequest request{Fold::kWinners};
  request.winners = call.converted(winners, DType::kInt32);
  return fold(call, x, request).tensor;
}

// The operators of GATv2 take all dims but the first and the last as heads.
Operand gated_sources(const GraphCall& call, const Tensor& tensor) {
  Operand a = call.table("a", tensor, call.size.sources, "sources");
  if (a.rank < 2) fail(call.op, "a must have at least 2 dims, got shape ", to_string(a.shape()));
  return a;
}

Tensor gated_sum(Tensor a_tensor, Tensor b, Tensor scales, BARACUDA_EDGES_PARAMETERS,
                 double slope) {
  GraphCall call("gatv2_score", a_tensor, BARACUDA_EDGES);
  const Operand a = gated_sources(call, a_tensor);
  FoldRequest request{Fold::kGated, weight_of(call, scales, a), target_table(call, "b", b, a)};
  call.require_shape(*request.weight, edge_shape(call, a, a.rank - 2));
  request.widens = true;
  request.slope = slope;
  return fold(call, a, request).tensor;
}

Tensor dots(GraphCall& call, Term term, const Operand& a, const Operand& b,
            const std::optional<Operand>& factors, int64_t head_dims, bool widens, double slope) {
  GraphProblem p = problem_of(call, a, head_dims);
  p.widens = widens;
  const Operand out =
      call.allocate(edge_shape(call, a, head_dims), widens ? accumulator_of(a.dtype) : a.dtype);
  if (out.numel == 0) return out.tensor;
  const Plan plan = choose(call.op, plan_dots(p, term, call.stream.target));
  const bool in_vectors = plan.variant != Variant::kDirect;
  const auto rows = [&](const Operand& x, bool gathered = false) {
    return in_vectors ? call.vector_rows(x, p, gathered && uses_slabs(p, call.stream.target))
                      : call.rows(x);
  };
  DotArgs args{call.adjacency(),       call.sources.indices(),
               call.targets.indices(), term,
               rows(a, true),          rows(b)};
  if (factors) args.factors = rows(*factors);
  args.out = out.write();
  args.slope = slope;
  if (!call.stream.target.cuda) {
    cpu::edge_dot(p, args);
  } else if constexpr (kHasCuda) {
    if (plan.variant == Variant::kDirect) {
      gpu::dot_direct(call.stream, p, args);
    } else if (plan.variant == Variant::kWarp) {
      gpu::dot_narrow(call.stream, p, args);
    } else {
      gpu::dot_grouped(call.stream, p, args, call.allocate_workspace(plan.workspace_bytes).data());
    }
  }
  return out.tensor;
}

Tensor edge_dot(Tensor a_tensor, Tensor b, BARACUDA_EDGES_PARAMETERS, int64_t kept_dims,
                bool widen) {
  GraphCall call("edge_dot", a_tensor, BARACUDA_EDGES);
  const Operand a = call.table("a", a_tensor, num_sources, "sources");
  if (!in_range(kept_dims, a.rank)) {
    fail(call.op, "kept_dims must be below the rank of a, ", a.rank, ", got ", kept_dims);
  }
  return dots(call, Term::kProduct, a, target_table(call, "b", b, a), {}, kept_dims, widen, 0);
}

// `att` comes as one row: its first dim has size 1.
Tensor gatv2_score(Tensor a_tensor, Tensor b, Tensor att_tensor, BARACUDA_EDGES_PARAMETERS,
                   double slope) {
  GraphCall call("gatv2_score", a_tensor, BARACUDA_EDGES);
  const Operand a = gated_sources(call, a_tensor);
  const Operand att = call.operand("att", att_tensor, DTypes::kFloats);
  call.require_same_dtype(a, att);
  call.require_shape(att, a.shape_with(0, 1));
  return dots(call, Term::kLeaky, a, target_table(call, "b", b, a), att, a.rank - 2, false, slope);
}

void add_kernels(Library& m) {
  m.impl("_aggregate", TORCH_BOX(&aggregate));
  m.impl("_aggregate_extremum", TORCH_BOX(&aggregate_extremum));
  m.impl("_aggregate_winners", TORCH_BOX(&aggregate_winners));
  m.impl("_edge_dot", TORCH_BOX(&edge_dot));
  m.impl("_gatv2_score", TORCH_BOX(&gatv2_score));
  m.impl("_gated_sum", TORCH_BOX(&gated_sum));
}

}  // namespace

Tensor aggregate(Tensor x_tensor, std::optional<Tensor> weight, BARACUDA_EDGES_PARAMETERS,
                 bool mean) {
  GraphCall call("aggregate", x_tensor, BARACUDA_EDGES);
  const Operand x = call.table("x", x_tensor, num_sources, "sources");
  FoldRequest request{Fold::kSum};
  if (weight) request.weight = weight_of(call, *weight, x);
  request.mean = mean;
  return fold(call, x, request).tensor;
}

#define EDGES BARACUDA_EDGES_SCHEMA

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def("_aggregate(Tensor x, Tensor? weight, " EDGES ", bool mean) -> Tensor");
  m.def("_aggregate_extremum(Tensor x, Tensor? weight, " EDGES
        ", bool smallest, bool tracks=True) -> (Tensor, Tensor)");
  m.def("_aggregate_winners(Tensor x, Tensor winners, " EDGES ") -> Tensor");
  m.def("_edge_dot(Tensor a, Tensor b, " EDGES ", int kept_dims, bool widen) -> Tensor");
  m.def("_gatv2_score(Tensor a, Tensor b, Tensor att, " EDGES ", float slope) -> Tensor");
  m.def("_gated_sum(Tensor a, Tensor b, Tensor scales, " EDGES ", float slope) -> Tensor");
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
