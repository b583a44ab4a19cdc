"""Attention on a graph: GATv2's score, and the sum weighted by a softmax of scores."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._core import checks
from .._core.arguments import split_scalar
from .._core.autograd import bind, primal
from .._core.native import native_op
from .._core.register import define, fake, sharding_rule
from .._errors import blame, invalid
from .._messages.program import CACHED_PROGRAMS, Place
from .._messages.steps import apply
from .._messages.terms import operand
from .aggregate import sum_messages
from .edges import (
    Edges,
    accumulator_of,
    check_both_ends,
    check_messages,
    edge_shape,
    group_edges,
    register_batching,
    restore,
    row_count,
    sum_of,
)
from .formula import Formula
from .graph import Graph, edges_for
from .segment import segment_sum, widened
from .segment_softmax import segment_softmax

_score_op = native_op("_gatv2_score")
# Below, the gate of an edge is the slope of leaky_relu at a[source] + b[target].
_gated_sum_op = native_op("_gated_sum")  # For each target, the sum of scales[e] * gate.


def gatv2_score(
    a: Tensor, b: Tensor, att: Tensor, graph: Graph, *, negative_slope: float = 0.2
) -> Tensor:
    """GATv2's score: ``out[e] = (leaky_relu(a[source[e]] + b[target[e]]) * att).sum(-1)``.

    ``[N, H, F]`` gives ``[E, H]``, and a skipped edge is 0. ``att`` has the shape of one row, and
    all three are floats of one dtype. No tensor of edges x features is made, forward or backward.
    Always deterministic.

    Example:
        >>> graph = Graph.from_edges(torch.tensor([[0, 1], [1, 1]]), 2)
        >>> x = torch.tensor([[1.0, -7.0], [3.0, 2.0]])
        >>> gatv2_score(x, x, torch.tensor([1.0, 2.0]), graph)
        tensor([ 2., 14.])
    """
    edges = edges_for("gatv2_score", graph, a=a, att=att)
    return score_edges(a, b, att, edges, negative_slope)


def graph_attention(x: Tensor, graph: Graph, scores: Tensor) -> Tensor:
    """``aggregate(x, graph, segment_softmax(scores, graph.by_target))``.

    ``scores`` has a shape and dtype that ``aggregate`` takes as a weight. A skipped edge takes no
    share, and a target whose scores are all -inf is 0. Always deterministic.

    Example:
        >>> graph = Graph.from_edges(torch.tensor([[0, 1], [1, 1]]), 2)
        >>> graph_attention(torch.tensor([2.0, 4.0]), graph, torch.tensor([7.0, 7.0]))
        tensor([0., 3.])
    """
    return _attend(x, edges_for("graph_attention", graph, x=x), scores)


def _attend(x: Tensor, edges: Edges, scores: Tensor) -> Tensor:
    try:
        return sum_messages(x, segment_softmax(scores, edges.segments()), *edges, False)
    except RuntimeError as error:
        # For the names of our own arguments. Only now, since the checks cost host time.
        check_messages("graph_attention", x, scores, edges, "scores")
        blame("graph_attention", error)
        raise


def score_edges(a: Tensor, b: Tensor, att: Tensor, edges: Edges, slope: float) -> Tensor:
    real, integer = split_scalar("gatv2_score", "negative_slope", slope)
    if att.shape != a.shape[1:]:
        raise invalid("gatv2_score", f"att must have shape {list(a.shape[1:])}", list(att.shape))
    if a.dim() == 1:
        a, b, att = a.unsqueeze(-1), b.unsqueeze(-1), att.unsqueeze(-1)
    return _score(a, b, att.unsqueeze(0), *edges, real if integer is None else float(integer))


def _sum_over_reached(x: Tensor, edges: Edges) -> Tensor:
    """The sum, as one row, of the targets that have an edge. The others may hold NaN."""
    counts = sum_messages(x.new_ones(edges.num_sources), None, *edges, False)
    return segment_sum(x, (counts == 0).int(), 2, deterministic=True)[:1]


@lru_cache(CACHED_PROGRAMS)
def _gated_dot_formula(slope: float, dtype: torch.dtype, rank: int) -> Formula:
    term = apply("leaky_relu_slope", operand(0) + operand(1), slope) * operand(2)
    places, row = (Place.SOURCE, Place.TARGET, Place.TARGET), (-1,) * (rank - 2) + (1,)
    return Formula(term, places, Place.EDGE, dtype=dtype, row=row)


def _gated_dot(a: Tensor, b: Tensor, factors: Tensor, *rest: Any) -> Tensor:
    """For each edge, ``(gate * factors[target]).sum(-1)``. The edges and the slope follow."""
    formula = _gated_dot_formula(rest[-1], a.dtype, a.dim())
    return formula(Edges(*rest[:-1]), a, b, factors).squeeze(-1)


class Gatv2Score(Function):
    """The score is ``(gate * (a[source] + b[target]) * att).sum(-1)``, with a constant gate.

    So each end of the edges makes one gated sum, and all the rest has the size of the nodes.
    """

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        a, b, att, *edges, ctx.slope = inputs
        Edges(*edges).save(ctx, a, b, att)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        edges, a, b, att = restore(ctx)
        wants_a, wants_b, wants_att = ctx.needs_input_grad[:3]

        def at_targets(other: Tensor, own: Tensor, edges: Edges, wants_own: bool) -> Any:
            gates = _gated_sum(other, own, grad, *edges, ctx.slope)
            att_part = _sum_over_reached(own * gates, edges) if wants_att else None
            return (gates * att).to(own.dtype) if wants_own else None, att_part

        a_grad = b_grad = by_a = by_b = None
        if wants_a or wants_att:
            a_grad, by_a = at_targets(b, a, edges.reversed(), wants_a)
        if wants_b or wants_att:
            b_grad, by_b = at_targets(a, b, edges, wants_b)
        return a_grad, b_grad, sum_of(by_a, by_b).to(att.dtype) if wants_att else None

    @staticmethod
    def jvp(ctx: Any, da: Tensor | None, db: Tensor | None, datt: Tensor | None, *_: None) -> Any:
        edges, *saved = restore(ctx)
        a, b, att = (widened(primal(x)) for x in saved)

        def at_targets(other: Tensor, own: Tensor, down: Tensor | None, edges: Edges) -> Tensor:
            factors = sum_of(
                None if down is None else down * att, None if datt is None else own * datt
            )
            return _gated_dot(other, own, factors, *edges, ctx.slope)

        by_a = None if da is None and datt is None else at_targets(b, a, da, edges.reversed())
        by_b = None if db is None and datt is None else at_targets(a, b, db, edges)
        return sum_of(by_a, by_b).to(saved[0].dtype)


class GatedSum(Function):
    """Linear in its third argument, and flat in the first two."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        a, b, linear, *edges, ctx.slope = inputs
        ctx.linear_dtype, ctx.shape, ctx.dtype = linear.dtype, output.shape, output.dtype
        Edges(*edges).save(ctx, a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        edges, a, b = restore(ctx)
        result = _gated_dot(widened(a), widened(b), grad, *edges, ctx.slope)
        return (*_zero_gradients(ctx, a, b), result.to(ctx.linear_dtype))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        edges, a, b = restore(ctx)
        if tangents[2] is None:
            return a.new_zeros(ctx.shape, dtype=ctx.dtype)
        return _gated_sum(primal(a), primal(b), tangents[2], *edges, ctx.slope)


def _zero_gradients(ctx: Any, *tensors: Tensor) -> list[Tensor | None]:
    """Zeros, not None, or ``autograd.grad`` would call an input unused."""
    return [
        torch.zeros_like(x) if wanted else None for x, wanted in zip(tensors, ctx.needs_input_grad)
    ]


_score = bind(_score_op, Gatv2Score)
_gated_sum = bind(_gated_sum_op, GatedSum)


@fake(_score_op)
def _score_fake(a: Tensor, b: Tensor, att: Tensor, *rest: Any) -> Tensor:
    edges = Edges(*rest[:-1])
    check_both_ends("gatv2_score", a, b, edges)
    checks.check_dtype("gatv2_score", "att", att.dtype, checks.FLOATS)
    checks.check_same_dtype("gatv2_score", a=a, att=att)
    return a.new_empty(edge_shape(a, edges, a.dim() - 2))


@fake(_gated_sum_op)
def _gated_sum_fake(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return b.new_empty(b.shape, dtype=accumulator_of(b.dtype))


def _score_ids(
    a: Tensor, b: Tensor, att: Tensor, *ids: Tensor, negative_slope: float = 0.2
) -> Tensor:
    sizes = row_count("gatv2_score", "a", a), row_count("gatv2_score", "b", b)
    return score_edges(a, b, att, group_edges(ids[0], ids[1], *sizes), negative_slope)


def _attend_ids(x: Tensor, sources: Tensor, targets: Tensor, count: int, scores: Tensor) -> Tensor:
    edges = group_edges(sources, targets, row_count("graph_attention", "x", x), count)
    return _attend(x, edges, scores)


define(
    "gatv2_score(Tensor a, Tensor b, Tensor att, Tensor sources, Tensor targets, *, "
    "float negative_slope=0.2) -> Tensor",
    _score_ids,
)
define(
    "graph_attention(Tensor x, Tensor sources, Tensor targets, SymInt num_targets, Tensor scores)"
    " -> Tensor",
    _attend_ids,
)
define(  # Earlier releases put it in the programs that they exported.
    "_gated_dot(Tensor a, Tensor b, Tensor factors, Tensor sources, Tensor targets, "
    "Tensor by_target, Tensor? by_source, SymInt num_sources, SymInt num_targets, float slope)"
    " -> Tensor",
    _gated_dot,
)
for _op in (_score_op, _gated_sum_op):
    register_batching(_op)
    sharding_rule(_op, "summed_over_edges" if _op is _gated_sum_op else "for_each_edge")
