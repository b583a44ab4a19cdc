"""Formulas in plain PyTorch, with a row for each edge, and checks of ours against them."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import baracuda_torch as bt
from baracuda_torch._messages.program import Place
from baracuda_torch._messages.steps import STEPS
from baracuda_torch._messages.terms import NUMBER, OPERAND, in_order
from baracuda_torch._ops.formula import Formulas
from baracuda_torch._ops.graph import edges_for
from support.compare import assert_rounds_to
from support.generators import small_integers

SOURCE, TARGET, EDGE, SHARED = Place


def _compared(test):
    return lambda a, b: test(a, b).to(a.dtype)


def _cast(dtype):
    """Rounds the value, but not its gradient."""
    return lambda x: x + (x.detach().to(dtype) - x.detach())


# The steps that are not `torch.NAME` of tensors. A setting arrives as a number.
PYTORCH_STEPS = {
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "softplus": F.softplus,
    "normal_cdf": torch.special.ndtr,
    "where": lambda c, a, b: torch.where(c != 0, a, b),
    "if_true": lambda c, x: torch.where(c != 0, x, 0),
    "if_false": lambda c, x: torch.where(c != 0, 0, x),
    "either": torch.add,
    "unit_softplus": lambda x, top: F.softplus(x, 1, top),
    "eq_or_nan": _compared(lambda a, b: (a == b) | a.isnan()),
    "relu_backward": lambda x, g: torch.ops.aten.threshold_backward(g, x, 0),
    "leaky_relu_slope": lambda x, s: torch.ops.aten.leaky_relu_backward(
        torch.ones_like(x), x, s, False
    ),
    "sigmoid_backward": lambda y, g: torch.ops.aten.sigmoid_backward(g, y),
    "softplus_slope": lambda x, top: torch.ops.aten.softplus_backward(
        torch.ones_like(x), x, 1, top
    ),
    "tanh_backward": lambda y, g: torch.ops.aten.tanh_backward(g, y),
    **{name: _compared(getattr(torch, name)) for name in ("gt", "ge", "lt", "le", "eq", "ne")},
    **{f"to_{n}": _cast(getattr(torch, n)) for n in ("float16", "bfloat16", "float32", "float64")},
}


def value_of(whole, rows):
    """A term on `rows`, which have one shape."""
    values = {}
    for term in in_order([whole]):
        if term.step == OPERAND:
            values[term] = rows[term.value]
        elif term.step == NUMBER:
            values[term] = torch.full_like(rows[0], term.value)
        else:
            to_number = term.step.startswith("clamp") and term.arguments[1].step == NUMBER
            count = len(term.arguments) - STEPS[term.step].settings - to_number
            function = PYTORCH_STEPS.get(term.step) or getattr(torch, term.step)
            settings = (x.value for x in term.arguments[count:])
            values[term] = function(*(values[x] for x in term.arguments[:count]), *settings)
    return values[whole]


def _reduced(messages, ids, count, result):
    if result.reduce in ("sum", "mean"):
        sums = messages.new_zeros(count, *messages.shape[1:]).index_add(0, ids, messages)
        degrees = ids.bincount(minlength=count).clamp(min=1).view(-1, *[1] * (sums.dim() - 1))
        return sums / degrees if result.reduce == "mean" else sums
    ids = ids.view(-1, *[1] * (messages.dim() - 1)).expand_as(messages)
    # A start of NaN ties with nothing.
    start = messages.new_full((count, *messages.shape[1:]), 0 if result.zero_ties else math.nan)
    out = start.scatter_reduce(0, ids, messages, f"a{result.reduce}", include_self=False)
    return out.where(torch.zeros_like(out, dtype=torch.bool).scatter(0, ids, True), 0)


def evaluate(results, places, edge_index, sizes, *tensors):
    """What `Formulas(results, places)` must give, in the tensors' own dtype."""
    in_range = (edge_index >= 0) & (edge_index < torch.tensor(sizes)[:, None])
    kept = in_range.all(0).nonzero().flatten()
    ids = {SOURCE: edge_index[0, kept], TARGET: edge_index[1, kept], EDGE: kept}
    counts = {SOURCE: sizes[0], TARGET: sizes[1], EDGE: edge_index.shape[1]}
    rows = [
        x.expand(len(kept), *x.shape) if place is SHARED else x[ids[place]]
        for x, place in zip(tensors, places, strict=True)
    ]
    rank = max(x.dim() for x in rows)
    rows = [x.reshape(len(x), *[1] * (rank - x.dim()), *x.shape[1:]) for x in rows]
    rows, outputs = torch.broadcast_tensors(*rows), []
    for result in results:
        messages = value_of(result.term, rows)
        if result.row is not None:
            last = messages.shape[rank - len(result.row) :]
            row = [1 if wanted == 1 else size for wanted, size in zip(result.row, last)]
            messages = messages.sum_to_size(len(kept), *[1] * (rank - 1 - len(row)), *row)
            messages = messages.reshape(len(kept), *row)
        if result.into is SHARED:
            outputs.append(messages.sum(0))
        else:
            outputs.append(_reduced(messages, ids[result.into], counts[result.into], result))
    return outputs


def gradients(outputs, leaves, grads, create_graph=False):
    """Zeros where there is no path."""
    pairs = [(out, grad) for out, grad in zip(outputs, grads, strict=True) if out.requires_grad]
    if not pairs:
        return [torch.zeros_like(leaf) for leaf in leaves]
    outputs, grads = zip(*pairs)
    grads = [grad.to(out) for out, grad in pairs]
    options = {"retain_graph": True, "create_graph": create_graph, "materialize_grads": True}
    return list(torch.autograd.grad(outputs, leaves, grads, **options))


class Problem:
    """A graph on a device, and checks of formulas on it."""

    def __init__(self, edge_index, num_sources, num_targets, device):
        self.edge_index, self.sizes, self.device = edge_index, (num_sources, num_targets), device
        self.graph = bt.Graph.from_edges(edge_index.to(device), self.sizes).for_training()
        self.edges = edges_for("propagate", self.graph)

    def shape(self, place, row):
        counts = {SOURCE: self.sizes[0], TARGET: self.sizes[1], EDGE: self.graph.num_edges}
        return tuple(row) if place is SHARED else (counts[place], *row)

    def both_ways(self, results, places, tensors, arrange=lambda x: x):
        """Our outputs and leaves, then those of the float64 reference."""
        ours = [arrange(x.to(self.device, copy=True)).requires_grad_() for x in tensors]
        wide = [x.detach().double().requires_grad_() for x in tensors]
        expected = evaluate(results, places, self.edge_index, self.sizes, *wide)
        return Formulas(results, places)(self.edges, *ours), ours, expected, wide

    def check_exactly(self, results, operands, arrange=lambda x: x):
        """Values and gradients on small integers. `operands` are (place, row, dtype)."""
        tensors = [small_integers(self.shape(place, row), dtype) for place, row, dtype in operands]
        places = [place for place, _, _ in operands]
        outputs, ours, expected, wide = self.both_ways(results, places, tensors, arrange)
        assert [x.dtype for x in outputs] == [result.dtype for result in results]
        pairs = list(zip(outputs, expected, strict=True))
        # Each walk is an autograd node, and the sum of two nodes' gradients would round again.
        for by_source in {result.into is SOURCE for result in results}:
            chosen = [i for i, r in enumerate(results) if (r.into is SOURCE) == by_source]
            grads = [small_integers(expected[i].shape, torch.float32) for i in chosen]
            pairs += zip(
                gradients([outputs[i] for i in chosen], ours, grads),
                gradients([expected[i] for i in chosen], wide, grads),
            )
        # Means and ties divide. Their gradients add up rounded shares, which may cancel.
        divides = any(result.reduce != "sum" for result in results)
        for i, (actual, exact) in enumerate(pairs):
            # 64 ulps is the worst case of an item's sum.
            ulps, slack = (64, 1e-3) if divides and i >= len(outputs) else (int(divides), 0)
            case = f"tensor {i} of {results} on {operands}"
            assert_rounds_to(actual, exact.detach(), case, ulps=ulps, slack=slack)

    def check_closely(self, results, places, tensors, tolerance, orders=2):
        """Values and derivatives, within `tolerance` times the largest of their kind."""
        actual, ours, expected, wide = self.both_ways(results, places, tensors)
        for order in range(orders + 1):
            for got, exact in zip(actual, expected, strict=True):
                scale = float(exact.detach().nan_to_num(0, 0, 0).abs().max()) + 1
                assert_close(
                    got.detach().cpu().double(),
                    exact.detach(),
                    rtol=0,
                    atol=tolerance * scale,
                    equal_nan=True,
                    msg=lambda text, order=order: f"order {order} of {results}: {text}",
                )
            if order < orders:
                grads = [torch.randn(x.shape) for x in expected]
                actual = gradients(actual, ours, grads, True)
                expected = gradients(expected, wide, grads, True)
