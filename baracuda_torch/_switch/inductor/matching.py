"""Recognises gathers, scatter-adds and the products between them in a graph of ATen calls.

Shapes are compared as expressions, so that no question asked here adds a guard.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..semantics import FLOATS, ID_DTYPES, STRICT, WRAP, weight_dims

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default

_RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
_BROADCASTS = (*_RESHAPES, aten.unsqueeze.default, aten.expand.default)
_COPIES = (aten.alias.default, aten.clone.default, aten.detach.default)
_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar)
_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default)


class Rows(NamedTuple):
    """``table[ids]``: rows that are read, or added to."""

    table: Node
    ids: Node
    rule: int


class Message(NamedTuple):
    """Gathered rows, times a factor for each edge, times a number."""

    rows: Rows
    factors: tuple[Node, ...] = ()
    scale: float = 1


class Gate(NamedTuple):
    """The leaky ReLU of GATv2: 1 where ``a + b`` is positive, and ``slope`` elsewhere."""

    a: Rows
    b: Rows
    slope: float


def value(node: Node) -> Any:
    return node.meta.get("val")


def expression(size: Any) -> Any:
    if not isinstance(size, torch.SymInt):
        return size
    return int(size.node.expr) if size.node.expr.is_number else size.node.expr


def shape(node: Node) -> tuple[Any, ...]:
    return tuple(map(expression, value(node).shape))


def is_float(node: Any) -> bool:
    tensor = value(node) if isinstance(node, Node) else None
    return isinstance(tensor, torch.Tensor) and tensor.dtype in FLOATS


def identity(node: Any) -> str:
    """Equal for nodes that hold the same ids: each layer takes ``edge_index[1]`` anew."""
    if not isinstance(node, Node):
        return repr(node)
    node = _source(node)
    if node.target in (aten.select.int, aten.slice.Tensor, aten.permute.default):
        return f"{node.target}({', '.join(map(identity, node.args))})"
    return node.name


def _first(node: Node) -> Any:
    return node.args[0]


def _source(node: Node) -> Node:
    """The node before any calls that change neither shape nor, but for rounding, values."""
    while True:
        unchanged = node.target in _BROADCASTS and shape(node) == shape(_first(node))
        rounded = node.target is CAST and is_float(node) and is_float(_first(node))
        if not (unchanged or rounded or node.target in _COPIES):
            return node
        node = _first(node)


def _listed_ids(ids: Any, table: Node) -> Node | None:
    if not isinstance(ids, Node) or value(ids).dim() != 1 or value(ids).dtype not in ID_DTYPES:
        return None
    return ids if value(ids).device == value(table).device else None


def _repeated_ids(index: Node, table: Node) -> Node | None:
    """The 1-D ids that ``index`` repeats across whole rows of ``table``."""
    if not shape(index) or shape(index)[1:] != shape(table)[1:]:
        return None
    count = shape(index)[0]
    while value(index).dim() > 1 and index.target in _BROADCASTS:
        earlier = _first(index)
        if shape(earlier)[:1] != (count,):
            return None
        if index.target is aten.expand.default and len(shape(earlier)) != len(shape(index)):
            return None  # New dims go in front, so the ids would lie along another.
        index = earlier
    return _listed_ids(index, table)


def _rows(table: Any, dim: Any, ids: Node | None, rule: int) -> Rows | None:
    rank = value(table).dim()
    return Rows(table, ids, rule) if ids is not None and rank and dim in (0, -rank) else None


def gathered_rows(node: Node) -> Rows | None:
    node = _source(node)
    args: Any = node.args
    if node.target is aten.index.Tensor and len(args[1]) == 1:
        return _rows(args[0], 0, _listed_ids(args[1][0], args[0]), WRAP)
    if node.target is aten.index_select.default:
        return _rows(args[0], args[1], _listed_ids(args[2], args[0]), STRICT)
    if node.target is aten.gather.default:
        return _rows(args[0], args[1], _repeated_ids(args[2], args[0]), STRICT)
    return None


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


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
    return bool(adds) and is_float(node)


def added_rows(node: Node) -> tuple[Rows, Node] | None:
    """Where a float sum adds whole rows, and the rows that it adds."""
    args: Any = node.args
    plain = node.kwargs.get("include_self", True) and node.kwargs.get("alpha", 1) == 1
    if node.target is aten.index_put.default and len(args[1]) == 1:
        rows, src = _rows(args[0], 0, _listed_ids(args[1][0], args[0]), WRAP), args[2]
    elif node.target is aten.index_add.default:
        rows, src = _rows(args[0], args[1], _listed_ids(args[2], args[0]), STRICT), args[3]
    elif node.target is aten.scatter_add.default or (
        node.target is aten.scatter_reduce.two and argument(node, 4, "reduce") == "sum"
    ):
        rows, src = _rows(args[0], args[1], _repeated_ids(args[2], args[0]), STRICT), args[3]
    else:
        return None
    if rows is None or not plain or not value(node).is_contiguous():
        return None
    return (rows, src) if shape(src) == (*shape(rows.ids), *shape(node)[1:]) else None


def message(node: Node) -> Message | None:
    if rows := gathered_rows(node):
        return Message(rows) if is_float(rows.table) else None
    node = _source(node)
    if node.target not in _PRODUCTS:
        return None
    operands: Any = node.args
    for inner, factor in (operands, operands[::-1]):
        if not is_float(inner) or shape(inner) != shape(node) or not (found := message(inner)):
            continue
        if type(factor) in (int, float):
            return found._replace(scale=found.scale * factor)
        if not is_float(factor) or not weight_dims(shape(factor), shape(node)):
            continue
        # Inductor reads a second gather of whole rows in place, where we would have to store it.
        if shape(factor) != shape(node) or not gathered_rows(factor):
            return found._replace(factors=(*found.factors, factor))
    return None


def _summed_product(node: Node) -> tuple[Node, Node, int] | None:
    """The operands of a product that is summed over its last dims, and how many dims remain."""
    if node.target is not aten.sum.dim_IntList or not is_float(node):
        return None
    product, dims = _source(_first(node)), argument(node, 1, "dim")
    if product.target is not aten.mul.Tensor or not dims or not all(map(is_float, product.args)):
        return None
    rank = len(shape(product))
    kept = rank - len(dims)
    if kept < 1 or sorted(dim % rank for dim in dims) != list(range(kept, rank)):
        return None
    operands: Any = product.args
    return operands[0], operands[1], kept


def _both_ends(a: Node, b: Node) -> tuple[Rows, Rows] | None:
    first, second = gathered_rows(a), gathered_rows(b)
    if not (first and second and shape(a) == shape(b)):
        return None
    if not (is_float(first.table) and is_float(second.table)):
        return None
    # Either order is right. That of edge_index's rows gives the grouping that sums use too.
    return (first, second) if identity(first.ids) <= identity(second.ids) else (second, first)


def dot(node: Node) -> tuple[Rows, Rows, int] | None:
    """``(a[ids] * b[other_ids]).sum(last dims)``, with the number of dims that remain."""
    if (found := _summed_product(node)) and (ends := _both_ends(*found[:2])):
        return *ends, found[2]
    return None


def _gated(node: Node) -> tuple[Gate, Node, bool] | None:
    """``where(a + b > 0, x, x * slope)``: the gate, ``x``, and whether that is ``a + b`` itself."""
    node = _source(node)
    if node.target is not aten.where.self:
        return None
    arguments: Any = node.args
    test, x, leak = map(_source, arguments)
    if test.target is not aten.gt.Scalar or test.args[1] != 0 or leak.target not in _PRODUCTS:
        return None
    total, slope = _source(_first(test)), leak.args[1]
    if _source(_first(leak)) is not x or not isinstance(slope, (int, float)):
        return None
    if total.target is not aten.add.Tensor or total.kwargs or not all(map(is_float, total.args)):
        return None
    operands: Any = total.args
    if shape(x) != shape(total) or len(shape(x)) < 2 or not (ends := _both_ends(*operands)):
        return None
    return Gate(*ends, float(slope)), x, x is total


def _operands(node: Node) -> list[tuple[Any, Any]]:
    """Those of a product of two tensors, in both orders."""
    node = _source(node)
    if node.target is not aten.mul.Tensor or not all(map(is_float, node.args)):
        return []
    return [(node.args[0], node.args[1]), (node.args[1], node.args[0])]


def _is_one_row(att: Node, rows: Node) -> bool:
    return shape(att) in (shape(rows)[1:], (1, *shape(rows)[1:]))


def _before_last_dim_repeats(node: Node, rows: Node) -> Node | None:
    """``x``, if ``node`` is ``x`` with a last dim of 1 expanded to the shape of ``rows``."""
    node = _source(node)
    if node.target is not aten.expand.default or shape(node) != shape(rows):
        return None
    return _first(node) if shape(_first(node)) == (*shape(rows)[:-1], 1) else None


def gatv2_score(node: Node) -> tuple[Gate, Node] | None:
    """``(leaky_relu(a + b) * att).sum(-1)``: the gate and ``att``."""
    if (found := _summed_product(node)) is None:
        return None
    for rows, att in _operands(_first(node)):
        gated = _gated(rows)
        if gated and gated[2] and _is_one_row(att, rows) and found[2] == len(shape(rows)) - 1:
            return gated[0], att
    return None


def gatv2_end_gradient(src: Node) -> tuple[Gate, Node, Node] | None:
    """What the score's backward adds to each end: the gate, the score's gradient and ``att``."""
    if (gated := _gated(src)) is None:
        return None
    for repeated, att in _operands(gated[1]):
        if _is_one_row(att, src) and (grad := _before_last_dim_repeats(repeated, src)):
            return gated[0], grad, att
    return None


def gatv2_att_gradient(node: Node) -> tuple[Gate, Node] | None:
    """``(grad * leaky_relu(a + b)).sum(0)``: the gate and the score's gradient."""
    if node.target is not aten.sum.dim_IntList or argument(node, 1, "dim") != [0]:
        return None
    for repeated, rows in _operands(_first(node)):
        gated = _gated(rows)
        if gated and gated[2] and (grad := _before_last_dim_repeats(repeated, rows)):
            return gated[0], grad
    return None


def is_zeros(node: Node) -> bool:
    node = _source(node)
    return (
        node.target is aten.full.default and type(node.args[1]) in (int, float) and not node.args[1]
    )


def is_stored(node: Node) -> bool:
    """Whether ``node`` is in memory anyway, so that Inductor has nothing to fuse with it."""
    while node.target in (*_RESHAPES, aten.alias.default):
        node = _first(node)
    return node.op == "placeholder" or node.target in _MATMULS
