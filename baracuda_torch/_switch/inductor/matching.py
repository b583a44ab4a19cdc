"""The sums in a graph of ATen calls, and the forms that only a traced backward pass has."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._core.checks import FLOATS
from ..._messages import forms
from ..._messages.expression import CAST, VIEW, Expression
from ..._messages.forms import LeakySum
from .reader import Reader, Rows, argument, aten, leaky_gate, operator_of, shape, value

_MATMULS = (aten.mm, aten.addmm, aten.bmm)
_UPDATES = (aten.index_put, aten.index_add, aten.scatter, aten.scatter_add, aten.scatter_reduce)


class Gated(NamedTuple):
    """A term of the backward pass of GATv2's score."""

    gate: LeakySum
    grad: Expression  # The score's, with a last dim of 1.
    att: Expression | None = None


def is_float_sum(node: Node) -> bool:
    """Whether Inductor might add floats with atomics here, in an order that varies."""
    if node.target in (aten.index_put.default, aten._unsafe_index_put.default):
        adds = argument(node, 3, "accumulate", False)
    elif node.target is aten.scatter_reduce.two:
        adds = argument(node, 4, "reduce") in ("sum", "mean")
    elif node.target is aten.scatter.reduce:
        adds = node.kwargs["reduce"] == "add"
    else:
        masked = aten._unsafe_masked_index_put_accumulate.default  # An embedding's backward.
        adds = node.target in (aten.scatter_add.default, aten.index_add.default, masked)
    return bool(adds) and value(node).dtype in FLOATS


def added_rows(node: Node, reader: Reader) -> tuple[Rows, Node] | None:
    """Where a float sum adds whole rows, and the rows that it adds."""
    args: Any = node.args
    plain = node.kwargs.get("include_self", True) and node.kwargs.get("alpha", 1) == 1
    if node.target is aten.index_put.default:
        rows, src = reader.indexed_rows(*args[:2]), args[2]
    elif node.target is aten.index_add.default:
        rows, src = reader.selected_rows(*args[:3]), args[3]
    elif node.target is aten.scatter_add.default or (
        node.target is aten.scatter_reduce.two and argument(node, 4, "reduce") == "sum"
    ):
        rows, src = reader.spread_rows(*args[:3]), args[3]
    else:
        return None
    if rows is None or not plain or not value(node).is_contiguous():
        return None
    return (rows, src) if shape(src) == (*shape(rows.ids), *shape(node)[1:]) else None


def summed_dims(node: Node) -> list[int]:
    """The dims, in order, over which ``node`` is a ``sum`` of floats."""
    if node.target is not aten.sum.dim_IntList or value(node).dtype not in FLOATS:
        return []
    rank = len(shape(argument(node, 0, "self")))
    return sorted(dim % rank for dim in argument(node, 1, "dim") or ()) if rank else []


def as_term(x: Expression, dtype: torch.dtype) -> Expression:
    """``x`` before any last casts that round it no more than adding it in ``dtype`` does."""
    while x.step == CAST and x.operands[0].dtype in FLOATS:
        if x.dtype not in FLOATS or torch.promote_types(x.dtype, dtype) != x.dtype:
            break
        x = x.operands[0]
    return x


def _is_one_for_each_head(x: Any, rows: Expression) -> bool:
    return isinstance(x, Expression) and x.dtype in FLOATS and x.shape == (*rows.shape[:-1], 1)


def gatv2_end_gradient(src: Expression, reader: Reader) -> Gated | None:
    """``where(a + b > 0, 1, slope) * grad * att``, which the backward pass adds to each end."""
    term = as_term(src, src.dtype)
    if term.step != "where" or not (gate := leaky_gate(*term.operands)):
        return None
    ends = forms.both_ends(gate.tested, "add")
    if not ends or gate.tested.shape != src.shape or len(src.shape) < 2:
        return None
    for repeated, att in forms.factor_pairs(as_term(gate.passed, src.dtype)):
        if forms.is_one_row(att, src) and isinstance(repeated, Expression):
            grad = reader.before_expanding(forms.unwidened(repeated))
            if _is_one_for_each_head(grad, src):
                return Gated(LeakySum(*ends, gate.slope), grad, att)
    return None


def gatv2_att_gradient(product: Expression) -> Gated | None:
    """``grad * leaky_relu(a + b)``, which the backward pass sums over the edges."""
    for grad, rows in forms.factor_pairs(product):
        if (gate := forms.leaky_sum(rows)) and _is_one_for_each_head(grad, rows):
            return Gated(gate, grad)
    return None


def is_zeros(node: Node) -> bool:
    return (
        node.target is aten.full.default and type(node.args[1]) in (int, float) and not node.args[1]
    )


def is_written_input(table: Any) -> bool:
    """Whether ``table`` is an input that the graph writes back, perhaps after earlier additions."""
    while operator_of(table) in _UPDATES:
        table = table.args[0]
    return any(x.target is aten.copy_.default and x.args[0] is table for x in table.users)


def is_in_memory(x: Expression) -> bool:
    """Whether ``x`` is stored anyway, so that Inductor has nothing to fuse with it."""
    while x.step == VIEW:
        x = x.operands[0]
    node = x.origin
    if operator_of(node) in (aten.view, aten._unsafe_view):  # As after a Linear of 3-D rows.
        node = node.args[0]
    return node.op == "placeholder" or operator_of(node) in _MATMULS
