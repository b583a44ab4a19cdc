// Attention shares for the switch's known layers, which call these below autograd.
#include "graph/graph_call.h"
#include "graph/shares.h"

namespace baracuda {
namespace {

// Its tensors are matrices of one dtype, with a column for each head.
class ShareCall : public Call {
 public:
  ShareCall(const Tensor& first, int64_t num_sources, int64_t num_targets, int64_t num_edges)
      : Call("attention_shares", first),
        size{num_sources, num_targets, num_edges},
        first_(operand("scores", first, DTypes::kFloats)) {
    require_graph_size(op, "num_sources", num_sources);
    require_graph_size(op, "num_targets", num_targets);
    require_graph_size(op, "num_edges", num_edges);
    if (first_.rank != 2 || first_.numel == 0 || num_sources == 0 || num_targets == 0) {
      fail(op, "scores must be a matrix, and neither it nor the graph empty, got shape ",
           to_string(first_.shape()));
    }
  }

  const GraphSize size;

  const void* rows(const char* name, const Tensor& tensor, int64_t count) {
    const Operand x = operand(name, tensor, DTypes::kFloats);
    require_same_dtype(first_, x);
    require_shape(x, {count, first_.sizes[1]});
    return held_.emplace_back(contiguous(x)).read();
  }

  Operand result(int64_t count) const { return allocate({count, first_.sizes[1]}, first_.dtype); }

  ShareArgs args(const Tensor& grouping, const GraphSize& way, double factor) {
    const Operand& flat = held_.emplace_back(contiguous(id_list("the grouping", grouping)));
    require_shape(flat, {Adjacency::size(way.edges, way.targets)});
    return {{flat.indices(), way}, first_.sizes[1], first_.dtype, nullptr, nullptr, factor};
  }

  void run(ShareStep step, const ShareArgs& args) const {
    if (!stream.target.cuda) {
      cpu::share(step, args);
    } else if constexpr (kHasCuda) {
      gpu::share(stream, step, args);
    }
  }

 private:
  const Operand first_;
  std::vector<Operand> held_;
};

// See ShareArgs.
Tensor attention_shares(Tensor scores, std::optional<Tensor> own, Tensor by_target,
                        int64_t num_sources, int64_t num_targets, int64_t num_edges,
                        double factor) {
  ShareCall call(scores, num_sources, num_targets, num_edges);
  ShareArgs args = call.args(by_target, call.size, factor);
  args.scores = call.rows("scores", scores, own ? num_sources : num_edges);
  if (own) args.own = call.rows("own", *own, num_targets);
  const Operand out = call.result(num_edges);
  args.out = out.write();
  call.run(ShareStep::kSoftmax, args);
  return out.tensor;
}

// The gradients of `scores` and `own`. Without `own`, neither `scores` nor `by_source` is read.
std::tuple<Tensor, std::optional<Tensor>> attention_shares_backward(
    Tensor grad, Tensor shares, std::optional<Tensor> scores, std::optional<Tensor> own,
    Tensor by_target, std::optional<Tensor> by_source, int64_t num_sources, int64_t num_targets,
    int64_t num_edges, double factor) {
  ShareCall call(shares, num_sources, num_targets, num_edges);
  ShareArgs args = call.args(by_target, call.size, factor);
  args.shares = call.rows("shares", shares, num_edges);
  args.grad = call.rows("grad", grad, num_edges);
  const Operand by_edge = call.result(num_edges);
  args.out = by_edge.write();
  if (!own) {
    call.run(ShareStep::kGradient, args);
    return {by_edge.tensor, std::nullopt};
  }
  if (!scores || !by_source) fail(call.op, "own needs scores and by_source, got None");
  ShareArgs reversed = call.args(*by_source, {num_targets, num_sources, num_edges}, factor);
  args.scores = call.rows("scores", *scores, num_sources);
  args.own = call.rows("own", *own, num_targets);
  const Operand at_sources = call.result(num_sources), at_targets = call.result(num_targets);
  args.out_own = at_targets.write();
  call.run(ShareStep::kGradient, args);
  reversed.grad = by_edge.read();
  reversed.out_own = at_sources.write();
  call.run(ShareStep::kSums, reversed);
  return {at_sources.tensor, at_targets.tensor};
}

void add_kernels(Library& m) {
  m.impl("_attention_shares", TORCH_BOX(&attention_shares));
  m.impl("_attention_shares_backward", TORCH_BOX(&attention_shares_backward));
}

}  // namespace

#define SIZES "int num_sources, int num_targets, int num_edges, float factor"

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def("_attention_shares(Tensor scores, Tensor? own, Tensor by_target, " SIZES ") -> Tensor");
  m.def(
      "_attention_shares_backward(Tensor grad, Tensor shares, Tensor? scores, Tensor? own, "
      "Tensor by_target, Tensor? by_source, " SIZES ") -> (Tensor, Tensor?)");
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
