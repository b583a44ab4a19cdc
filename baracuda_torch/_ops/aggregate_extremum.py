"""``aggregate``'s maximum and minimum. Their derivatives follow the edge that won each element."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._core.autograd import bind, primal
from .._core.dtensor import flattened
from .._core.native import native_op
from .._core.register import fake, sharding_rule
from .edges import Edges, check_messages, register_batching, restore, sum_of
from .segment import index_select, segment_sum, widened

_extremum_op = native_op("_aggregate_extremum")
_winners_op = native_op("_aggregate_winners")


def _flat_ids(shape: torch.Size, rows: Tensor) -> Tensor:
    """Where each element of ``rows`` points in a table of ``shape``; -1 points to row 0."""
    columns = prod(shape[1:])
    # An arange that is a DTensor if `rows` is one.
    within = rows.new_ones(columns, dtype=torch.int64).cumsum(0) - 1
    within = within.view((*shape[1:], *[1] * (rows.dim() - len(shape))))
    return flattened(rows.clamp(min=0).long() * columns + within, rows)


def _pick(table: Tensor, rows: Tensor, absent: int = 0) -> Tensor:
    """``out[t, h, f] = table[rows[t, h, f], h, f]``, as far as the table has those dims."""
    ids = _flat_ids(table.shape, rows)
    picked = index_select(flattened(table, rows), 0, ids, deterministic=True)
    return torch.where(rows < 0, absent, picked.reshape(rows.shape))


def _winning_rows(x: Tensor, ends: Tensor, winners: Tensor) -> Tensor:
    return widened(_pick(x, _pick(ends, winners, -1)))


def _restore_with_winners(ctx: Any) -> tuple[Any, ...]:
    edges, x, weight, winners = restore(ctx)
    if not ctx.tracks:
        inputs = (None if t is None else t.detach() for t in (x, weight))
        winners = pick_messages(*inputs, *edges, ctx.smallest, True)[1]
    return edges, x, weight, winners


class AggregateExtremum(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        x, weight, *edges, ctx.smallest, ctx.tracks = inputs
        if weight is not None:
            ctx.weight_shape, ctx.weight_dtype = weight.shape, weight.dtype
        wants_x, wants_weight = ctx.needs_input_grad[:2] if ctx.tracks else (True, True)
        Edges(*edges).save(ctx, x, weight, output[1], needed=(wants_weight, wants_x, True))

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> Any:
        edges, x, weight, winners = _restore_with_winners(ctx)
        x_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            terms = grad if weight is None else widened(grad) * _pick(weight, winners)
            x_grad = _sum_winners(terms, winners, *edges.reversed()).to(grad.dtype)
        if ctx.needs_input_grad[1]:
            terms = torch.where(winners < 0, 0, grad * _winning_rows(x, edges.sources, winners))
            ids, size = _flat_ids(ctx.weight_shape, winners), prod(ctx.weight_shape)
            sums = segment_sum(flattened(terms, winners), ids, size, deterministic=True)
            weight_grad = sums.reshape(ctx.weight_shape).to(ctx.weight_dtype)
        return x_grad, weight_grad

    @staticmethod
    def jvp(ctx: Any, dx: Tensor | None, dweight: Tensor | None, *_: None) -> Any:
        edges, x, weight, winners = _restore_with_winners(ctx)
        by_x = by_weight = None
        if dx is not None:
            by_x = _winning_rows(dx, edges.sources, winners)
            by_x = by_x if weight is None else by_x * _pick(primal(weight), winners)
        if dweight is not None:
            by_weight = _winning_rows(primal(x), edges.sources, winners) * _pick(dweight, winners)
        return sum_of(by_x, by_weight).to(x.dtype), None


class SumWinners(Function):
    """Each element of ``x`` goes along the one edge that ``winners`` names for it."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        Edges(*inputs[2:]).save(ctx, inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        edges, winners = restore(ctx)
        return (_winning_rows(grad, edges.targets, winners).to(grad.dtype),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        edges, winners = restore(ctx)
        return _sum_winners(tangent, winners, *edges)


pick_messages = bind(_extremum_op, AggregateExtremum)
_sum_winners = bind(_winners_op, SumWinners)


@fake(_extremum_op)
def _extremum_fake(x: Tensor, weight: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    edges, tracks = Edges(*rest[:6]), rest[7] if len(rest) > 7 else True
    check_messages("aggregate", x, weight, edges)
    values = x.new_empty((edges.num_targets, *x.shape[1:]))
    return values, edges.sources.new_empty((edges.num_targets if tracks else 0, *x.shape[1:]))


@fake(_winners_op)
def _winners_fake(x: Tensor, winners: Tensor, *edges: Any) -> Tensor:
    return x.new_empty((Edges(*edges).num_targets, *x.shape[1:]))


for _op in (_extremum_op, _winners_op):
    register_batching(_op)
    sharding_rule(_op, "on_all_edges")
