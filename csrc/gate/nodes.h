// Autograd nodes for the switch's sums over edges, as the operators of `baracuda_gate`.
//
// On a GPU the backward pass has a thread of its own, where a node in Python costs more than all of
// a small layer's kernels. The forward calls take ordinary tensors only. A backward pass may run in
// any mode, and then goes through operators that serve every mode.
#pragma once

#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "native.h"

namespace baracuda::gate::nodes {

using native::Operator;
using torch::autograd::AutogradContext;
using torch::autograd::Function;
using torch::autograd::variable_list;
using torch::jit::Stack;
using Maybe = std::optional<Tensor>;

inline Maybe maybe(const Tensor& x) { return x.defined() ? Maybe(x) : std::nullopt; }
inline Tensor or_undefined(const c10::IValue& x) { return x.isNone() ? Tensor() : x.toTensor(); }

inline bool records(const Maybe& x) {
  return x && x->requires_grad() && at::GradMode::is_enabled();
}

// Whether no mode, transform, subclass or tangent has a say in a call on `x`.
inline bool is_plain(const Maybe& x) {
  if (c10::impl::tls_local_dispatch_key_set().included_ != c10::default_included_set) return false;
  if (!x) return true;
  const DispatchKeySet keys = x->key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView -
                              c10::autocast_dispatch_keyset;
  const bool is_dense = keys == DispatchKeySet(x->is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  return is_dense && !x->_fw_grad(0).defined();
}

// Calls an operator below autograd.
inline Stack run(const Operator& op, Stack arguments) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  try {
    return op(std::move(arguments));
  } catch (const std::exception& error) {
    TORCH_CHECK_WITH(OutOfMemoryError, !is_out_of_memory(error), error.what());
    throw;
  }
}

// What a node keeps beside its tensors.
inline void keep(AutogradContext* ctx, variable_list tensors, std::vector<int64_t> numbers) {
  ctx->set_materialize_grads(false);
  ctx->save_for_backward(std::move(tensors));
  ctx->saved_data["numbers"] = std::move(numbers);
}
inline std::vector<int64_t> numbers_of(AutogradContext* ctx) {
  return ctx->saved_data["numbers"].toIntVector();
}

// As in baracuda_torch/_ops/edges.py. `by_source` may be undefined.
struct Edges {
  Tensor sources, targets, by_target, by_source;
  int64_t num_sources, num_targets;

  Edges reversed() const {
    static const Operator adjacency("baracuda::_adjacency");
    const Tensor other =
        by_source.defined() ? by_source : adjacency({targets, sources, num_sources})[0].toTensor();
    return {targets, sources, other, by_target, num_targets, num_sources};
  }

  // The arguments of an operator of two tensors on a graph.
  template <class... Options>
  Stack around(const Tensor& a, const Maybe& b, Options... options) const {
    return {a,           b,           sources,   targets, by_target, maybe(by_source),
            num_sources, num_targets, options...};
  }

  // Each of `a` and `b` is kept only for the gradient of the other.
  void keep_with(AutogradContext* ctx, const Tensor& a, const Tensor& b, int64_t option) const {
    keep(ctx,
         {b.requires_grad() ? a : Tensor(), a.requires_grad() ? b : Tensor(), sources, targets,
          by_target, by_source},
         {num_sources, num_targets, option});
  }
};

struct Restored {
  explicit Restored(AutogradContext* ctx) : Restored(ctx->get_saved_variables(), numbers_of(ctx)) {}

  Tensor a, b;
  Edges edges;
  int64_t option;

 private:
  Restored(const variable_list& saved, const std::vector<int64_t>& numbers)
      : a(saved[0]),
        b(saved[1]),
        edges{saved[2], saved[3], saved[4], saved[5], numbers[0], numbers[1]},
        option(numbers[2]) {}
};

inline const Operator& aggregate_op() {
  static const Operator op("baracuda::_aggregate");
  return op;
}
inline const Operator& dot_op() {
  static const Operator op("baracuda::_edge_dot");
  return op;
}

// These two are each other's derivatives. Their tensors have one dtype.
struct WeightedSum : Function<WeightedSum> {
  static Tensor forward(AutogradContext* ctx, const Tensor& x, const Tensor& weight,
                        const Edges& edges) {
    edges.keep_with(ctx, x, weight, weight.dim() - 1);
    return run(aggregate_op(), edges.around(x, weight, false))[0].toTensor();
  }
  static variable_list backward(AutogradContext* ctx, variable_list grads);
};

struct EdgeDot : Function<EdgeDot> {
  static Tensor forward(AutogradContext* ctx, const Tensor& a, const Tensor& b, const Edges& edges,
                        int64_t kept_dims) {
    edges.keep_with(ctx, a, b, kept_dims);
    return run(dot_op(), edges.around(a, b, kept_dims, false))[0].toTensor();
  }
  static variable_list backward(AutogradContext* ctx, variable_list grads);
};

inline Tensor sum_in_any_mode(const Tensor& x, const Tensor& weight, const Edges& edges) {
  if (is_plain(x) && is_plain(weight)) return WeightedSum::apply(x, weight, edges);
  return aggregate_op()(edges.around(x, weight, false))[0].toTensor();
}

inline Tensor dot_in_any_mode(const Tensor& a, const Tensor& b, const Edges& edges, int64_t dims) {
  if (is_plain(a) && is_plain(b)) return EdgeDot::apply(a, b, edges, dims);
  return dot_op()(edges.around(a, b, dims, false))[0].toTensor();
}

inline variable_list WeightedSum::backward(AutogradContext* ctx, variable_list grads) {
  variable_list results(3);
  if (!grads[0].defined()) return results;
  const auto [x, weight, edges, head_dims] = Restored(ctx);
  if (ctx->needs_input_grad(0)) results[0] = sum_in_any_mode(grads[0], weight, edges.reversed());
  if (ctx->needs_input_grad(1)) results[1] = dot_in_any_mode(x, grads[0], edges, head_dims);
  return results;
}

inline variable_list EdgeDot::backward(AutogradContext* ctx, variable_list grads) {
  variable_list results(4);
  if (!grads[0].defined()) return results;
  const auto [a, b, edges, kept_dims] = Restored(ctx);
  if (ctx->needs_input_grad(0)) results[0] = sum_in_any_mode(b, grads[0], edges.reversed());
  if (ctx->needs_input_grad(1)) results[1] = sum_in_any_mode(a, grads[0], edges);
  return results;
}

inline Tensor weighted_sum(const Tensor& x, const Tensor& weight, const Tensor& sources,
                           const Tensor& targets, const Tensor& by_target, const Maybe& by_source,
                           int64_t num_sources, int64_t num_targets) {
  const Tensor other = by_source.value_or(Tensor());
  return WeightedSum::apply(x, weight,
                            Edges{sources, targets, by_target, other, num_sources, num_targets});
}

// The arguments of baracuda::_hop after x. Any tensor but the ends may be undefined.
struct Hop {
  Tensor weight, scales, eps, sources, targets, by_target;
  int64_t num_targets;
  bool mean, strict;
  // Several hops on one graph share an empty tensor, which holds the grouping by source from the
  // backward pass of the last until that of the first.
  Tensor shared = {};
  bool is_first = true;

  // The sums and by_target. `scales` must not be given if x gets a gradient.
  std::tuple<Tensor, Maybe> operator()(const Tensor& x) const;

  Tensor in_any_mode(const Tensor& x) const {
    static const Operator group("baracuda::_layer_edges");
    const Stack made = group({sources, targets, x.size(0), num_targets, false, false, false});
    const Edges edges{made[0].toTensor(), made[1].toTensor(), made[2].toTensor(), {},
                      x.size(0),          num_targets};
    const Tensor out = aggregate_op()(edges.around(x, maybe(weight), mean))[0].toTensor();
    return eps.defined() ? out.addcmul(x, eps.add(1)) : out;
  }
};

// It keeps no grouping, as PyTorch keeps none, so its backward pass groups the ids again.
struct NeighbourSum : Function<NeighbourSum> {
  static Tensor forward(AutogradContext* ctx, const Tensor& x, const Hop& hop, const Stack* made) {
    const Tensor shares = or_undefined((*made)[2]), eps = or_undefined((*made)[3]);
    keep(ctx, {hop.weight, shares, eps, hop.sources, hop.targets}, {x.size(0), hop.is_first});
    if (hop.shared.defined()) ctx->saved_data["shared"] = hop.shared;
    return (*made)[0].toTensor();
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    Tensor grad = grads[0];
    if (!grad.defined()) return variable_list(3);
    const variable_list saved = ctx->get_saved_variables();
    const std::vector<int64_t> numbers = numbers_of(ctx);
    Hop back{saved[0], saved[1], saved[2], saved[4], saved[3], {}, numbers[0], false, false};
    const bool is_direct = is_plain(grad);
    if (back.scales.defined() && (records(grad) || !is_direct)) {
      grad = grad.mul(std::exchange(back.scales, {}).unsqueeze(1)).to(grad.scalar_type());
    }
    if (!is_direct) return {back.in_any_mode(grad), {}, {}};
    const auto found = ctx->saved_data.find("shared");
    if (found == ctx->saved_data.end()) return {std::get<0>(back(grad)), {}, {}};
    const Tensor& shared = found->second.toTensor();
    if (shared.numel() > 0) back.by_target = shared;
    const auto [out, by_source] = back(grad);
    if (by_source) shared.set_data(numbers[1] ? by_source->new_empty({0}) : by_source->detach());
    return {out, {}, {}};
  }
};

inline std::tuple<Tensor, Maybe> Hop::operator()(const Tensor& x) const {
  static const Operator op("baracuda::_hop");
  const Stack made = run(op, {x, maybe(weight), maybe(scales), maybe(eps), sources, targets,
                              maybe(by_target), num_targets, mean, strict});
  const Tensor out = records(x) ? NeighbourSum::apply(x, *this, &made) : made[0].toTensor();
  return {out, made[1].toOptional<Tensor>()};
}

inline std::tuple<Tensor, Maybe> hop(const Tensor& x, const Maybe& weight, const Maybe& eps,
                                     const Tensor& sources, const Tensor& targets,
                                     const Maybe& by_target, int64_t num_targets, bool mean,
                                     bool strict, const Maybe& shared, bool is_first) {
  const Tensor none;
  return Hop{weight.value_or(none),
             none,
             eps.value_or(none),
             sources,
             targets,
             by_target.value_or(none),
             num_targets,
             mean,
             strict,
             shared.value_or(none),
             is_first}(x);
}

// GINE's sums on a small graph. It keeps only where the relu was off.
struct RectifiedSum : Function<RectifiedSum> {
  // `made` has the results of baracuda::_rectified_hop, then the ends.
  static Tensor forward(AutogradContext* ctx, const Tensor& x, const Tensor&, const Stack* made) {
    const Stack& m = *made;
    keep(ctx, {m[1].toTensor(), or_undefined(m[2]), m[3].toTensor(), m[4].toTensor()}, {x.size(0)});
    return m[0].toTensor();
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    static const Operator op("baracuda::_rectified_hop_backward");
    const Tensor& grad = grads[0];
    if (!grad.defined()) return variable_list(3);
    const variable_list saved = ctx->get_saved_variables();
    const Tensor &is_off = saved[0], &eps = saved[1], &sources = saved[2], &targets = saved[3];
    const int64_t num_sources = numbers_of(ctx)[0];
    if (is_plain(grad) && !records(grad)) {
      const Stack made = run(
          op, {grad, is_off, maybe(eps), targets, sources, num_sources, ctx->needs_input_grad(1)});
      return {made[0].toTensor(), or_undefined(made[1]), {}};
    }
    const Tensor rows = grad.index_select(0, targets).masked_fill(is_off, 0);
    const Tensor own = eps.defined() ? grad.mul(eps.add(1))
                                     : at::zeros({num_sources, grad.size(1)}, grad.options());
    return {own.index_add(0, sources, rows), rows, {}};
  }
};

// None unless the graph is a small one on a GPU.
inline Maybe rectified_hop(const Tensor& x, const Tensor& features, const Maybe& eps,
                           const Tensor& sources, const Tensor& targets, int64_t num_targets) {
  static const Operator op("baracuda::_rectified_hop");
  const bool is_recorded = records(x) || records(features);
  Stack made = run(op, {x, features, eps, sources, targets, num_targets, is_recorded});
  if (made[0].isNone() || !is_recorded) return made[0].toOptional<Tensor>();
  made.insert(made.end(), {sources, targets});
  return RectifiedSum::apply(x, features, &made);
}

// A Linear that a plan has moved to the nodes. The rows that are `unread` get no gradient, so they
// are left out of the weight's, which a NaN among them would spoil.
struct Linear : Function<Linear> {
  static Tensor forward(AutogradContext* ctx, const Tensor& x, const Tensor& weight,
                        const Maybe& bias, const Tensor& unread) {
    const Tensor none;
    keep(ctx, {weight.requires_grad() ? x : none, x.requires_grad() ? weight : none, unread},
         {bias.has_value()});
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return bias ? bias->addmm(x, weight.t()) : x.mm(weight.t());
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    variable_list results(4);
    const Tensor& grad = grads[0];
    if (!grad.defined()) return results;
    const variable_list saved = ctx->get_saved_variables();
    const Tensor &x = saved[0], &weight = saved[1], &unread = saved[2];
    if (ctx->needs_input_grad(0)) results[0] = grad.mm(weight);
    if (ctx->needs_input_grad(1)) {
      results[1] = grad.t().mm(at::where(unread, 0, x));
    }
    if (numbers_of(ctx)[0] && ctx->needs_input_grad(2)) results[2] = grad.sum(0);
    return results;
  }
};

inline Tensor linear(const Tensor& x, const Tensor& weight, const Maybe& bias,
                     const Tensor& unread) {
  return Linear::apply(x, weight, bias, unread);
}

inline void define() {
  // Never destroyed, since threads may outlive the process's static objects.
  auto& library = *new torch::Library(torch::Library::DEF, "baracuda_gate", std::nullopt, "", 0);
  const auto add = [&](const std::string& name, const char* schema, auto kernel) {
    library.def((name + schema).c_str());
    // The second serves inference mode.
    for (const DispatchKey key : {DispatchKey::Autograd, DispatchKey::CompositeExplicitAutograd}) {
      library.impl(name.c_str(), torch::dispatch(key, kernel));
    }
  };
  add("weighted_sum",
      "(Tensor x, Tensor weight, Tensor sources, Tensor targets, Tensor by_target, "
      "Tensor? by_source, int num_sources, int num_targets) -> Tensor",
      &weighted_sum);
  add("hop",
      "(Tensor x, Tensor? weight, Tensor? eps, Tensor sources, Tensor targets, Tensor? by_target, "
      "int num_targets, bool mean, bool strict, Tensor? shared, bool is_first) -> (Tensor, "
      "Tensor?)",
      &hop);
  add("rectified_hop",
      "(Tensor x, Tensor features, Tensor? eps, Tensor sources, Tensor targets, int num_targets) "
      "-> Tensor?",
      &rectified_hop);
  add("linear", "(Tensor x, Tensor weight, Tensor? bias, Tensor unread) -> Tensor", &linear);
}

}  // namespace baracuda::gate::nodes
