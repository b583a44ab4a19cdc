"""Graphs to test on, and the graph operators in plain PyTorch, with a message for each edge."""

import math

import torch
from torch.nn.functional import leaky_relu

import baracuda_torch as bt
from support.compare import assert_rounds_to
from support.generators import small_integers


def edges_of_degrees(degrees, num_sources, shuffled=True, skipped=True):
    """Target `t` gets `degrees[t]` edges. A few more have one end or the other out of range."""
    targets = torch.arange(len(degrees)).repeat_interleave(torch.as_tensor(degrees))
    edges = torch.stack([torch.randint(num_sources, targets.shape), targets])
    if skipped:
        bad = [[-1, num_sources, 2**32, 0, 0, 0], [0, 0, 0, -1, len(degrees), 2**32 + 1]]
        edges = torch.cat([edges, torch.tensor(bad)], 1)
    return edges[:, torch.randperm(edges.shape[1])] if shuffled else edges


def _along_rows(x, like):
    return x.reshape(*x.shape, *[1] * (like.dim() - x.dim()))


def kept_edges(sources, targets, num_sources, num_targets):
    """Which edges count, and their ends. The others are given a spare row past the last."""
    sources, targets = sources.long().reshape(-1), targets.long().reshape(-1)
    kept = (sources >= 0) & (sources < num_sources) & (targets >= 0) & (targets < num_targets)
    return kept, sources.where(kept, num_sources), targets.where(kept, num_targets)


def with_spare(x):
    return torch.cat([x, x.new_zeros(1, *x.shape[1:])])


def _sum_into(rows, targets, num_targets):
    return rows.new_zeros(num_targets + 1, *rows.shape[1:]).index_add(0, targets, rows)


def _extreme_into(rows, targets, num_targets, reduce, start):
    table = rows.new_full((num_targets + 1, *rows.shape[1:]), start)
    return table.scatter_reduce(0, _along_rows(targets, rows).expand_as(rows), rows, reduce)


def aggregate(x, sources, targets, num_targets, weight=None, *, reduce="sum"):
    kept, sources, targets = kept_edges(sources, targets, len(x), num_targets)
    messages = with_spare(x)[sources]
    if weight is not None:
        messages = messages * _along_rows(weight.where(_along_rows(kept, weight), 0), x)
    if reduce in ("sum", "mean"):
        sums = _sum_into(messages, targets, num_targets)
        counts = _sum_into(torch.ones_like(targets), targets, num_targets).clamp(min=1)
        return (sums / _along_rows(counts, x) if reduce == "mean" else sums)[:-1]
    keys = messages.detach() * (1 if reduce == "max" else -1)
    best = _extreme_into(keys, targets, num_targets, "amax", -math.inf)[targets]
    numbers = _along_rows(torch.arange(len(targets), device=x.device), x)
    numbers = numbers.where((keys == best) | keys.isnan(), len(targets))
    first = _extreme_into(numbers, targets, num_targets, "amin", len(targets))
    return with_spare(messages).gather(0, first[:-1])


def _ends(a, b, sources, targets):
    _, sources, targets = kept_edges(sources, targets, len(a), len(b))
    a, b = (x.unsqueeze(-1) if x.dim() == 1 else x for x in (a, b))
    return with_spare(a)[sources], with_spare(b)[targets]


def edge_dot(a, b, sources, targets):
    a, b = _ends(a, b, sources, targets)
    return (a * b).sum(-1)


def gatv2_score(a, b, att, sources, targets, *, negative_slope=0.2):
    a, b = _ends(a, b, sources, targets)
    return (leaky_relu(a + b, negative_slope) * att).sum(-1)


def graph_attention(x, sources, targets, num_targets, scores):
    kept, _, groups = kept_edges(sources, targets, len(x), num_targets)
    scores = scores.where(_along_rows(kept, scores), 0)
    largest = _extreme_into(scores.detach(), groups, num_targets, "amax", -math.inf)
    exps = (scores - largest[groups]).exp()
    shares = exps / _sum_into(exps, groups, num_targets)[groups]
    return aggregate(x, sources, targets, num_targets, shares)


def check_with_gradients(ours, formula, inputs, device, case="", ulps=0, slack=0.0):
    """Compares the result, and its gradients, with the formula's in float64."""
    wide = [x.detach().double().requires_grad_() for x in inputs]
    inputs = [x.detach().to(device).requires_grad_() for x in inputs]
    out, expected = ours(*inputs), formula(*wide)
    assert out.dtype == inputs[0].dtype, case
    assert out.is_contiguous(), case
    assert_rounds_to(out, expected.detach(), f"result of {case}", ulps=ulps, slack=slack)
    grad = small_integers(out.shape, out.dtype)
    actual = torch.autograd.grad(out, inputs, grad.to(device))
    for i, exact in enumerate(torch.autograd.grad(expected, wide, grad.double())):
        assert_rounds_to(actual[i], exact, f"gradient {i} of {case}", ulps=ulps, slack=slack)


class Problem:
    """A graph on a device, and checks of each operator on it. Small integers make sums exact."""

    def __init__(self, edge_index, num_sources, num_targets, device):
        self.ends, self.sizes, self.device = tuple(edge_index), (num_sources, num_targets), device
        self.graph = bt.Graph.from_edges(edge_index.to(device), self.sizes)

    def _tables(self, row, dtype):
        return [small_integers((count, *row), dtype) for count in self.sizes]

    def check_aggregate(
        self, row, dtype, weight_dims=None, reduce="sum", weight_dtype=None, weight_row=None
    ):
        inputs = self._tables(row, dtype)[:1]
        if weight_dims is not None:
            shape = (self.graph.num_edges, *(weight_row or row[:weight_dims]))
            inputs.append(small_integers(shape, weight_dtype or dtype))
        # A mean's gradient adds rounded shares.
        eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        check_with_gradients(
            lambda x, *weight: bt.aggregate(x, self.graph, *weight, reduce=reduce),
            lambda x, *weight: aggregate(x, *self.ends, self.sizes[1], *weight, reduce=reduce),
            inputs,
            self.device,
            f"{reduce} of {row} {dtype}, {weight_dims=}",
            **({"ulps": 2, "slack": 200 * eps} if reduce == "mean" else {}),
        )

    def check_without_gradients(self, row, dtype, weight_dims, reduce):
        x = self._tables(row, dtype)[0]
        weight = small_integers((self.graph.num_edges, *row[:weight_dims]), dtype)
        out = bt.aggregate(x.to(self.device), self.graph, weight.to(self.device), reduce=reduce)
        expected = aggregate(x.double(), *self.ends, self.sizes[1], weight.double(), reduce=reduce)
        assert_rounds_to(out, expected, f"{reduce} of {row} {dtype}, {weight_dims=}")

    def check_dot(self, row, dtype):
        check_with_gradients(
            lambda a, b: bt.edge_dot(a, b, self.graph),
            lambda a, b: edge_dot(a, b, *self.ends),
            self._tables(row, dtype),
            self.device,
            f"edge_dot of {row} {dtype}",
        )

    def check_gatv2(self, row, dtype):
        check_with_gradients(
            lambda *inputs: bt.gatv2_score(*inputs, self.graph, negative_slope=0.25),
            lambda *inputs: gatv2_score(*inputs, *self.ends, negative_slope=0.25),
            [*self._tables(row, dtype), small_integers(row, dtype)],
            self.device,
            f"gatv2_score of {row} {dtype}",
        )
