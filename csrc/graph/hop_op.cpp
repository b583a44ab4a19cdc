// Sums over neighbours for the switch's known layers, which call these below autograd. On a GPU a
// small graph takes one launch, and no grouping.
#include "graph/operators.h"

namespace baracuda {
namespace {

using Maybe = std::optional<Tensor>;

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

// A table at the sources, and edges that are not grouped.
class HopCall : public Call {
 public:
  HopCall(const Tensor& table, const Tensor& source_ids, const Tensor& target_ids,
          int64_t num_targets)
      : Call("hop", table),
        x(operand("x", table, DTypes::kFloats)),
        sources(contiguous(id_list("sources", source_ids))),
        targets(contiguous(id_list("targets", target_ids))),
        size{x.size(0), num_targets, sources.numel} {
    if (x.rank != 2) fail(op, "x must be a matrix, got shape ", to_string(x.shape()));
    require_edge_pairs(op, sources, targets);
    require_graph_size(op, "num_targets", num_targets);
  }

  const Operand x, sources, targets;
  const GraphSize size;

  bool is_small(const GraphSize& way) const {
    if constexpr (kHasCuda) {
      const int64_t row_bytes = x.sizes[1] * size_of(x.dtype);
      return stream.target.cuda && gpu::is_small_hop(way, row_bytes, stream.target);
    }
    return false;
  }

  // Null for None. What it points to lasts as long as the call.
  const void* read(const char* name, const Maybe& tensor, const Shape& shape, DType dtype) {
    if (!tensor) return nullptr;
    const Operand given = operand(name, *tensor, DTypes::kAll);
    if (given.dtype != dtype) {
      fail(op, name, " must be ", name_of(dtype), ", got ", name_of(given.dtype));
    }
    require_shape(given, shape);
    return held_.emplace_back(contiguous(given)).read();
  }

  void* make(Maybe& result, const Shape& shape, DType dtype) const {
    const Operand made = allocate(shape, dtype);
    result = made.tensor;
    return made.write();
  }

  // Completes `hop` and launches it. Returns the sums, and a copy of `eps`.
  std::pair<Maybe, Maybe> run_small(SmallHop hop, const Maybe& eps, bool strict) {
    const IdRule rule = strict ? IdRule::kStrict : IdRule::kSkip;
    hop.sources = {sources.indices(), rule};
    hop.targets = {targets.indices(), rule};
    hop.size = size;
    hop.width = x.sizes[1];
    hop.dtype = x.dtype;
    hop.x = held_.emplace_back(contiguous(x)).read();
    hop.eps = read("eps", eps, {1}, x.dtype);
    if (eps) require_shape(x, {size.targets, hop.width});
    Maybe out, eps_copy;
    hop.out = make(out, {size.targets, hop.width}, x.dtype);
    if (eps) hop.eps_copy = make(eps_copy, {1}, x.dtype);
    if constexpr (kHasCuda) gpu::small_hop(stream, hop);
    return {out, eps_copy};
  }

 private:
  std::vector<Operand> held_;
};

// The sum or mean of weight[edge] * scales[source] * x[source] at each target, plus (1 + eps) * x.
// Then by_target, if it was given or had to be made; for a mean its MeanShares; and a copy of eps.
//
// Unless the ids are `strict` and there is no by_target, both ends of a skipped edge must be -1.
std::tuple<Tensor, Maybe, Maybe, Maybe> hop(Tensor x, Maybe weight, Maybe scales, Maybe eps,
                                            Tensor sources, Tensor targets, Maybe by_target,
                                            int64_t num_targets, bool mean, bool strict) {
  HopCall call(x, sources, targets, num_targets);
  const GraphSize& size = call.size;
  const DType dtype = call.x.dtype, wide = accumulator_of(dtype);
  const void* const weights = call.read("weight", weight, {size.edges}, dtype);
  const void* const source_scales = call.read("scales", scales, {size.sources}, wide);
  Maybe shares;
  void* const out_shares = mean ? call.make(shares, {num_targets}, wide) : nullptr;
  if (call.is_small(size)) {
    SmallHop small{};
    small.message = Message::kWeighted;
    small.by_edge = weights;
    small.scales = source_scales;
    small.shares = out_shares;
    const auto [out, eps_copy] = call.run_small(small, eps, strict && !by_target);
    return {*out, by_target, shares, eps_copy};
  }

  if (!by_target) {
    LayerOptions options{strict};
    options.wants_ends = false;
    by_target =
        group_layer(call.sources.tensor, call.targets.tensor, size.sources, num_targets, options)
            .by_target;
  }
  Maybe scaled;
  if (scales) {
    const ScaledWeights step{call.sources.indices(), size.sources, source_scales, weights,
                             call.make(scaled, {size.edges}, wide)};
    run_step(call, step, size.edges, dtype);
  }
  const Tensor out =
      aggregate(x, scales ? scaled : weight, call.sources.tensor, call.targets.tensor, *by_target,
                std::nullopt, size.sources, num_targets, mean);
  if (mean) {
    const Operand flat = call.contiguous(call.id_list("by_target", *by_target));
    const AdjacencyParts<Indices> parts(flat.indices(), size.edges, num_targets);
    run_step(call, MeanShares{parts.offsets, out_shares}, num_targets, dtype);
  }
  return {out, by_target, shares, eps ? Maybe(add_own(out, x, *eps)) : std::nullopt};
}

// GINE's sums, where the relu was off if it `records`, and a copy of eps. All are None unless the
// graph is a small one on a GPU, both ways.
std::tuple<Maybe, Maybe, Maybe> rectified_hop(Tensor x, Tensor features, Maybe eps, Tensor sources,
                                              Tensor targets, int64_t num_targets, bool records) {
  HopCall call(x, sources, targets, num_targets);
  const GraphSize& size = call.size;
  if (!call.is_small(size) || !call.is_small({size.targets, size.sources, size.edges})) return {};
  const Shape shape{size.edges, call.x.sizes[1]};
  Maybe is_off;
  SmallHop small{};
  small.message = Message::kRectified;
  small.by_edge = call.read("features", features, shape, call.x.dtype);
  if (records) small.out_edges = call.make(is_off, shape, DType::kBool);
  const auto [out, eps_copy] = call.run_small(small, eps, true);
  return {out, is_off, eps_copy};
}

// On the reversed edges, the gradients of its x and, if that is wanted, of its features.
std::tuple<Tensor, Maybe> rectified_hop_backward(Tensor grad, Tensor is_off, Maybe eps,
                                                 Tensor sources, Tensor targets,
                                                 int64_t num_targets, bool wants_features) {
  HopCall call(grad, sources, targets, num_targets);
  const GraphSize& size = call.size;
  if (!call.is_small(size)) {
    fail_unsupported(call.op, "the graph must be a small one on a GPU, got ", size.edges, " edges");
  }
  const Shape shape{size.edges, call.x.sizes[1]};
  Maybe messages;
  SmallHop small{};
  small.message = Message::kGated;
  small.by_edge = call.read("is_off", is_off, shape, DType::kBool);
  if (wants_features) small.out_edges = call.make(messages, shape, call.x.dtype);
  return {*call.run_small(small, eps, true).first, messages};
}

void add_kernels(Library& m) {
  m.impl("_add_own_", TORCH_BOX(&add_own));
  m.impl("_hop", TORCH_BOX(&hop));
  m.impl("_rectified_hop", TORCH_BOX(&rectified_hop));
  m.impl("_rectified_hop_backward", TORCH_BOX(&rectified_hop_backward));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def("_add_own_(Tensor(a!) out, Tensor x, Tensor eps) -> Tensor");
  m.def(
      "_hop(Tensor x, Tensor? weight, Tensor? scales, Tensor? eps, Tensor sources, Tensor targets, "
      "Tensor? by_target, int num_targets, bool mean, bool strict) -> (Tensor, Tensor?, Tensor?, "
      "Tensor?)");
  m.def(
      "_rectified_hop(Tensor x, Tensor features, Tensor? eps, Tensor sources, Tensor targets, int "
      "num_targets, bool records) -> (Tensor?, Tensor?, Tensor?)");
  m.def(
      "_rectified_hop_backward(Tensor grad, Tensor is_off, Tensor? eps, Tensor sources, Tensor "
      "targets, int num_targets, bool wants_features) -> (Tensor, Tensor?)");
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
