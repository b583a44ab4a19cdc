"""``aggregate`` and ``edge_dot``. They share a file because they are each other's derivatives."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import Function

from .._core.autograd import bind, primal
from .._core.native import native_op
from .._core.register import define, fake, sharding_rule
from .._errors import invalid
from .aggregate_extremum import pick_messages
from .edges import (
    Edges,
    accumulator_of,
    check_both_ends,
    check_messages,
    edge_shape,
    group_edges,
    head_dims_of,
    register_batching,
    restore,
    row_count,
    sum_of,
    with_trailing_dims,
)
from .graph import Graph, edges_for
from .segment import segment_mean_backward

_aggregate_op = native_op("_aggregate")
_dot_op = native_op("_edge_dot")


def aggregate(
    x: Tensor,
    graph: Graph,
    weight: Tensor | None = None,
    *,
    reduce: Literal["sum", "mean", "max", "min"] = "sum",
) -> Tensor:
    """Pass messages: ``out[t] = reduce(weight[e] * x[source[e]])`` over the edges into ``t``.

    A target without edges is 0. No tensor of edges x features is made, forward or backward. Always
    deterministic, and a target's bits depend only on its own edges, in their order.

    Args:
        x: floats, a row for each source. 16-bit floats are added in float32 and rounded once.
        weight: for ``x`` of ``[N, H, F]``, one of ``[E]``, ``[E, H]`` and ``[E, H, F]``, and so on
            for any rank. Last dims of size 1 broadcast, as in ``[E, 1]`` and ``[E, H, 1]``. It has
            the dtype of ``x``, or is float32 beside a 16-bit ``x``.
        reduce: ``"mean"`` divides by the number of edges. In ``"max"`` and ``"min"`` NaN wins, and
            the first of tied edges takes the whole gradient.

    Example:
        >>> graph = Graph.from_edges(torch.tensor([[0, 1, 2], [1, 2, 1]]), 3)
        >>> aggregate(torch.tensor([1.0, 2.0, 4.0]), graph, torch.tensor([10.0, 1.0, 0.5]))
        tensor([ 0., 12.,  2.])
    """
    edges = edges_for("aggregate", graph, x=x)
    if reduce == "sum":
        return sum_messages(x, weight, *edges, False)
    return _reduce(x, weight, edges, reduce)


def edge_dot(a: Tensor, b: Tensor, graph: Graph) -> Tensor:
    """Score each edge: ``out[e] = (a[source[e]] * b[target[e]]).sum(-1)``.

    ``[N, H, F]`` gives ``[E, H]``, and a row of one number gives the plain product. A skipped edge
    is 0. ``a`` and ``b`` are floats of one dtype. Always deterministic.

    Example:
        >>> graph = Graph.from_edges(torch.tensor([[0, 1], [1, 1]]), 2)
        >>> x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> edge_dot(x, x, graph)
        tensor([11., 25.])
    """
    return dot_ends(a, b, edges_for("edge_dot", graph, a=a))


def dot_ends(a: Tensor, b: Tensor, edges: Edges) -> Tensor:
    return _dot(a, b, *edges, max(a.dim() - 2, 0), False)


def _reduce(x: Tensor, weight: Tensor | None, edges: Edges, reduce: str) -> Tensor:
    if reduce in ("sum", "mean"):
        return sum_messages(x, weight, *edges, reduce == "mean")
    if reduce in ("max", "min"):
        # Only a hint: a derivative that finds no winning edges looks for them.
        records = x.requires_grad or (weight is not None and weight.requires_grad)
        # A trace is checked against a second one, made without gradients.
        tracks = torch.jit.is_tracing() or (records and torch.is_grad_enabled())
        return pick_messages(x, weight, *edges, reduce == "min", tracks)[0]
    raise invalid("aggregate", "reduce must be 'sum', 'mean', 'max' or 'min'", repr(reduce))


class Aggregate(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        x, weight, *edges, ctx.mean = inputs
        if weight is not None:
            ctx.weight_shape, ctx.weight_dtype = weight.shape, weight.dtype
        wants_x, wants_weight = ctx.needs_input_grad[:2]
        Edges(*edges).save(ctx, x, weight, needed=(wants_weight, wants_x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        edges, x, weight = restore(ctx)
        x_grad = weight_grad = shares = None
        if ctx.mean:  # A sum, with each edge weighted by one over its target's count.
            ones = grad.new_ones(edges.num_targets, dtype=accumulator_of(grad.dtype))
            shares = segment_mean_backward(ones, edges.segments())
        if ctx.needs_input_grad[0]:
            if shares is not None:
                weight = shares if weight is None else weight * with_trailing_dims(shares, weight)
            x_grad = sum_messages(grad, weight, *edges.reversed(), False)
        if ctx.needs_input_grad[1]:
            widen = ctx.mean or ctx.weight_dtype != grad.dtype
            weight_grad = _dot(x, grad, *edges, head_dims_of(ctx.weight_shape), widen)
            while weight_grad.dim() < len(ctx.weight_shape):
                weight_grad = weight_grad.unsqueeze(-1)
            if shares is not None:
                weight_grad = weight_grad * with_trailing_dims(shares, weight_grad)
                weight_grad = weight_grad.to(ctx.weight_dtype)
        return x_grad, weight_grad

    @staticmethod
    def jvp(ctx: Any, dx: Tensor | None, dweight: Tensor | None, *_: None) -> Any:
        edges, x, weight = restore(ctx)
        weight = None if weight is None else primal(weight)
        return sum_of(
            None if dx is None else sum_messages(dx, weight, *edges, ctx.mean),
            None if dweight is None else sum_messages(primal(x), dweight, *edges, ctx.mean),
        )


class EdgeDot(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        a, b, *edges, kept_dims, widen = inputs
        ctx.options = kept_dims, widen
        wants_a, wants_b = ctx.needs_input_grad[:2]
        Edges(*edges).save(ctx, a, b, needed=(wants_b, wants_a))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        edges, a, b = restore(ctx)
        wants_a, wants_b = ctx.needs_input_grad[:2]
        return (
            sum_messages(b, grad, *edges.reversed(), False) if wants_a else None,
            sum_messages(a, grad, *edges, False) if wants_b else None,
        )

    @staticmethod
    def jvp(ctx: Any, da: Tensor | None, db: Tensor | None, *_: None) -> Any:
        edges, a, b = restore(ctx)
        return sum_of(
            None if da is None else _dot(da, primal(b), *edges, *ctx.options),
            None if db is None else _dot(primal(a), db, *edges, *ctx.options),
        )


sum_messages = bind(_aggregate_op, Aggregate)
_dot = bind(_dot_op, EdgeDot)


@fake(_aggregate_op)
def _aggregate_fake(x: Tensor, weight: Tensor | None, *rest: Any) -> Tensor:
    edges = Edges(*rest[:-1])
    check_messages("aggregate", x, weight, edges)
    return x.new_empty((edges.num_targets, *x.shape[1:]))


@fake(_dot_op)
def _dot_fake(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    edges, (kept_dims, widen) = Edges(*rest[:-2]), rest[-2:]
    check_both_ends("edge_dot", a, b, edges)
    dtype = accumulator_of(a.dtype) if widen else a.dtype
    return a.new_empty(edge_shape(a, edges, kept_dims), dtype=dtype)


def _aggregate_ids(
    x: Tensor,
    sources: Tensor,
    targets: Tensor,
    num_targets: int,
    weight: Tensor | None = None,
    *,
    reduce: str = "sum",
) -> Tensor:
    edges = group_edges(sources, targets, row_count("aggregate", "x", x), num_targets)
    return _reduce(x, weight, edges, reduce)


def _dot_ids(a: Tensor, b: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    sizes = row_count("edge_dot", "a", a), row_count("edge_dot", "b", b)
    return dot_ends(a, b, group_edges(sources, targets, *sizes))


define(
    "aggregate(Tensor x, Tensor sources, Tensor targets, SymInt num_targets, Tensor? weight=None, "
    '*, str reduce="sum") -> Tensor',
    _aggregate_ids,
)
define("edge_dot(Tensor a, Tensor b, Tensor sources, Tensor targets) -> Tensor", _dot_ids)
register_batching(_aggregate_op)
register_batching(_dot_op)
sharding_rule(_aggregate_op, "summed_over_edges")
sharding_rule(_dot_op, "for_each_edge")
