"""From the scores of edges to the sum that their softmax weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout

from ...._core import nodes
from ...._core.autograd import EagerFunction
from ...._core.torch_private import SkipVersioning, hidden_from_dynamo
from ...._ops import direct_graph
from ...._ops.aggregate import dot_ends, sum_messages
from ...._ops.edges import Edges
from ...._ops.graph_attention import score_edges
from ...._ops.segment_softmax import segment_softmax
from ...semantics import in_plain_eager_mode

# Up to so many scores, one block of GPU threads may take a target of any length.
_MOST_SCORES = 2**21


class _Scorer(ABC):
    """A way to score edges from some tensors, with a slope or a scale.

    ``scores`` can be differentiated. The other two methods are for small graphs, below autograd.
    """

    def __init__(self, factor: float) -> None:
        self.factor = float(factor)

    @abstractmethod
    def scores(self, edges: Edges, *tensors: Tensor) -> Tensor: ...

    @abstractmethod
    def operands(self, edges: Edges, *tensors: Tensor) -> tuple[Tensor, Tensor | None, float]:
        """The ``scores``, ``own`` and ``factor`` of ``csrc/graph/shares.h``."""

    @abstractmethod
    def gradients(self, edges: Edges, grad: Tensor, shares: Tensor, *tensors: Tensor) -> Any:
        """Those of the tensors, from that of the shares."""


class Given(_Scorer):
    """The scores themselves, scaled."""

    def scores(self, edges: Edges, *tensors: Tensor) -> Tensor:
        return tensors[0] * self.factor

    def operands(self, edges: Edges, *tensors: Tensor) -> tuple[Tensor, Tensor | None, float]:
        return tensors[0], None, self.factor

    def gradients(self, edges: Edges, grad: Tensor, shares: Tensor, *tensors: Tensor) -> Any:
        return _shares_backward(edges, grad, shares, None, None, self.factor)[:1]


class Additive(_Scorer):
    """GAT's, from a number for each head of each source and of each target."""

    def scores(self, edges: Edges, *tensors: Tensor) -> Tensor:
        a, b = (x.unsqueeze(2) for x in tensors)
        return score_edges(a, b, a.new_ones(a.shape[1:]), edges, self.factor)

    def operands(self, edges: Edges, *tensors: Tensor) -> tuple[Tensor, Tensor | None, float]:
        return tensors[0], tensors[1], self.factor

    def gradients(self, edges: Edges, grad: Tensor, shares: Tensor, *tensors: Tensor) -> Any:
        return _shares_backward(edges, grad, shares, tensors[0], tensors[1], self.factor)


class Dynamic(_Scorer):
    """GATv2's, from the rows of sources and of targets, and ``att`` as one row."""

    def scores(self, edges: Edges, *tensors: Tensor) -> Tensor:
        return score_edges(tensors[0], tensors[1], tensors[2][0], edges, self.factor)

    def operands(self, edges: Edges, *tensors: Tensor) -> tuple[Tensor, Tensor | None, float]:
        return direct_graph.gatv2_score(*tensors, *edges, self.factor), None, 1.0

    def gradients(self, edges: Edges, grad: Tensor, shares: Tensor, *tensors: Tensor) -> Any:
        a, b, att = tensors
        grad, _ = _shares_backward(edges, grad, shares, None, None, 1.0)
        at_sources = direct_graph.gated_sum(b, a, grad, *edges.reversed(), self.factor)
        at_targets = direct_graph.gated_sum(a, b, grad, *edges, self.factor)
        # A node without edges may hold NaN, and has a gated sum of 0.
        by_a, by_b = (
            (x * sums).masked_fill_(sums == 0, 0).sum(0, True)
            for x, sums in ((a, at_sources), (b, at_targets))
        )
        return at_sources * att, at_targets * att, by_a + by_b


class Dot(_Scorer):
    """The scaled product of keys and queries."""

    def scores(self, edges: Edges, *tensors: Tensor) -> Tensor:
        return dot_ends(tensors[0], tensors[1], edges) * self.factor

    def operands(self, edges: Edges, *tensors: Tensor) -> tuple[Tensor, Tensor | None, float]:
        return direct_graph.edge_dot(*tensors, *edges, 1, False), None, self.factor

    def gradients(self, edges: Edges, grad: Tensor, shares: Tensor, *tensors: Tensor) -> Any:
        keys, queries = tensors
        grad, _ = _shares_backward(edges, grad, shares, None, None, self.factor)
        return _at_sources(queries, grad, edges), _at_targets(keys, grad, edges)


def _shares_backward(
    edges: Edges, grad: Tensor, shares: Tensor, a: Tensor | None, b: Tensor | None, factor: float
) -> Any:
    return direct_graph.attention_shares_backward(
        grad, shares, a, b, *edges[2:], len(shares), factor
    )


def _at_targets(x: Tensor, weights: Tensor, edges: Edges) -> Tensor:
    return direct_graph.aggregate(x, weights, *edges, False)


def _at_sources(x: Tensor, weights: Tensor, edges: Edges) -> Tensor:
    return direct_graph.aggregate(x, weights, *edges.reversed(), False)


def softmax(scores: Tensor, edges: Edges) -> Tensor:
    direct_graph.spoil_hopeless(scores, edges)
    return segment_softmax(scores, edges.segments())


def attended(
    values: Tensor, edges: Edges, drop: float, scorer: _Scorer, *tensors: Tensor
) -> Tensor:
    """For each head of each target, the sum of ``values`` by the softmax of their scores.

    Args:
        drop: the share of them that dropout takes.
    """
    if values.dtype is not tensors[0].dtype:
        values = values.to(tensors[0].dtype)
    count, heads = edges.sources.shape[0], values.shape[1]
    if count * heads > _MOST_SCORES:
        shares = softmax(scorer.scores(edges, *tensors), edges)
        return nodes.weighted_sum(values, dropout(shares, drop) if drop else shares, *edges)
    noise = dropout(values.new_ones(count, heads), drop) if drop else None
    return _SmallAttention.apply(scorer, edges, noise, values, *tensors)


class _SmallAttention(EagerFunction):
    """One node in place of three, and a third of their launches."""

    @staticmethod
    @hidden_from_dynamo
    def forward(
        ctx: Any, scorer: _Scorer, edges: Edges, noise: Any, values: Tensor, *tensors: Tensor
    ) -> Tensor:
        with SkipVersioning():
            scores, own, factor = scorer.operands(edges, *tensors)
            sizes = *edges[4:], edges.sources.shape[0]
            shares = direct_graph.attention_shares(scores, own, edges.by_target, *sizes, factor)
            out = _at_targets(values, shares if noise is None else shares * noise, edges)
        ctx.save_for_backward(*edges[:4], shares, noise, values, *tensors)
        ctx.state = scorer, edges[4:]
        return out

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved, (scorer, sizes) = ctx.saved_tensors, ctx.state
        edges, (shares, noise, values, *tensors) = Edges(*saved[:4], *sizes), saved[4:]
        wanted = ctx.needs_input_grad[3:]
        if torch.is_grad_enabled() or not in_plain_eager_mode():
            return None, None, None, *_by_autograd(grad, scorer, edges, saved[5:], wanted)
        gradients: list[Tensor | None] = [None] * len(wanted)
        grad = grad.contiguous()
        with SkipVersioning():
            if wanted[0]:
                gradients[0] = _at_sources(grad, shares if noise is None else shares * noise, edges)
            if True in wanted[1:]:
                by_share = direct_graph.edge_dot(values, grad, *edges, 1, False)
                by_share = by_share if noise is None else by_share.mul_(noise)
                gradients[1:] = scorer.gradients(edges, by_share, shares, *tensors)
        return None, None, None, *gradients


def _by_autograd(
    grad: Tensor, scorer: _Scorer, edges: Edges, saved: Any, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients from the operators that a large graph takes, which serve every mode."""
    records, noise = torch.is_grad_enabled(), saved[0]
    with torch.enable_grad():
        # Aliases, since one of these may be made from another.
        values, *tensors = inputs = [x.view_as(x) for x in saved[1:]]
        shares = softmax(scorer.scores(edges, *tensors), edges)
        out = sum_messages(values, shares if noise is None else shares * noise, *edges, False)
    chosen = [x for x, is_wanted in zip(inputs, wanted) if is_wanted]
    found = iter(torch.autograd.grad(out, chosen, grad, create_graph=records))
    return [next(found) if is_wanted else None for is_wanted in wanted]
