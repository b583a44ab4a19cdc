"""The sums in a graph of ATen calls, and which of its tensors are in memory."""

import operator
from typing import Any

import torch
from torch.fx import Node

from ..._core.checks import FLOATS
from ..._messages.expression import CAST, VIEW, Expression
from .reader import Reader, Rows, argument, aten, operator_of, shape, value

_MATMULS = (aten.mm, aten.addmm, aten.bmm)
_VIEWS = (aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.permute, aten.alias)
_PARTS = (aten.select, aten.slice, aten.split, aten.split_with_sizes)
_UPDATES = (aten.index_put, aten.index_add, aten.scatter, aten.scatter_add, aten.scatter_reduce)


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


def is_zeros(node: Any) -> bool:
    position = {aten.full.default: 1, aten.scalar_tensor.default: 0}.get(node.target)
    return position is not None and node.args[position] == 0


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


def is_held(node: Node) -> bool:
    """Whether ``node`` is part of a tensor that is stored, for its maker's sake or a reader's."""
    return any(
        x.op == "placeholder" or operator_of(x) in _MATMULS or _has_reader_of_memory(x)
        for x in with_bases(node)
    )


def with_bases(node: Any) -> list[Node]:
    """``node``, and each tensor that it is a view or a part of."""
    is_view = operator_of(node) in (*_VIEWS, *_PARTS) or node.target is operator.getitem
    return [node, *with_bases(node.args[0])] if is_view else [node]


def _has_reader_of_memory(node: Node) -> bool:
    return any(
        user.op == "output"
        or operator_of(user) in (*_MATMULS, aten.cat)
        or (operator_of(user) in _VIEWS and _has_reader_of_memory(user))
        for user in node.users
    )
