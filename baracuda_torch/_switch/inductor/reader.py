"""Reads the nodes of a graph of ATen calls as expressions, whose ``origin`` is the node.

Shapes are compared as symbols, so that no question asked here adds a guard.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..._core.checks import HALVES, INDICES
from ..._core.ids import IdRule
from ..._messages.expression import CAST, GATHER, STORED, VIEW, Expression

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default

_POINTWISE = {
    getattr(aten, name): name
    for names in (
        "add sub mul div neg pow abs exp log sqrt rsqrt sin cos tanh sigmoid relu leaky_relu",
        "reciprocal sign minimum maximum clamp_min clamp_max where gt ge lt le eq ne",
    )
    for name in names.split()
}
_LOGICAL = {
    **dict.fromkeys((aten.logical_and, aten.bitwise_and), "minimum"),
    **dict.fromkeys((aten.logical_or, aten.bitwise_or), "maximum"),
}
_COPIES = (aten.alias, aten.clone, aten.detach)
_RESHAPES = (aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.squeeze)
_PARTS = (aten.select, aten.slice, aten.permute)


class Rows(NamedTuple):
    """``table[ids]``: rows that are read, or added to."""

    table: Node
    ids: Node
    rule: IdRule

    @property
    def end(self) -> tuple[Node, Any]:
        """Equal for rows that one grouping of the ids can serve."""
        return self.ids, shape(self.table)[0]


def value(node: Node) -> Any:
    return node.meta.get("val")


def symbolic(size: Any) -> Any:
    if not isinstance(size, torch.SymInt):
        return size
    return int(size.node.expr) if size.node.expr.is_number else size.node.expr


def shape(node: Node) -> tuple[Any, ...]:
    return tuple(map(symbolic, value(node).shape))


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def operator_of(node: Node) -> Any:
    """The operator that ``node`` calls, whatever the overload."""
    return getattr(node.target, "overloadpacket", None)


def rows_of(gather: Expression) -> Rows:
    rule = IdRule.WRAP if gather.origin.target is aten.index.Tensor else IdRule.STRICT
    return Rows(gather.table.origin, gather.ids.origin, rule)


class Reader:
    """``reader[node]`` is the expression for a node that holds a tensor."""

    def __init__(self, graph: Graph) -> None:
        self._expressions: dict[Node, Expression] = {}
        self._stored: dict[Node, Expression] = {}
        self._parts: dict[str, Node] = {}
        for node in graph.nodes:
            if isinstance(value(node), torch.Tensor) and not value(node).is_nested:
                self._expressions[node] = self._read(node) or self._as_stored(node)

    def __getitem__(self, node: Any) -> Expression:
        return self._expressions[node]

    def __contains__(self, node: Any) -> bool:
        return isinstance(node, Node) and node in self._expressions

    def indexed_rows(self, table: Node, indices: Any) -> Rows | None:
        """The rows that ``table[indices]`` names."""
        return self._rows(table, 0, indices[0], IdRule.WRAP) if len(indices) == 1 else None

    def selected_rows(self, table: Node, dim: Any, ids: Node) -> Rows | None:
        """The rows that the arguments of ``index_select`` or ``index_add`` name."""
        return self._rows(table, dim, ids, IdRule.STRICT)

    def spread_rows(self, table: Node, dim: Any, index: Node) -> Rows | None:
        """The same for ``gather`` or ``scatter_add``, if ``index`` repeats 1-D ids across rows."""
        if not shape(index) or shape(index)[1:] != shape(table)[1:]:
            return None
        ids = self[index]
        while len(ids.shape) > 1:
            inner = ids.operands[0] if ids.step == VIEW else self.before_expanding(ids)
            # An expansion puts new dims in front, so the ids would lie along another.
            if inner is ids or (ids.step != VIEW and len(inner.shape) != len(ids.shape)):
                return None
            ids = inner
        if ids.shape != shape(index)[:1]:
            return None
        return self._rows(table, dim, ids.origin, IdRule.STRICT)

    def _rows(self, table: Node, dim: Any, ids: Any, rule: IdRule) -> Rows | None:
        if ids not in self or len(shape(ids)) != 1 or value(ids).dtype not in INDICES:
            return None
        rank = len(shape(table))
        if not rank or dim not in (0, -rank) or value(ids).device != value(table).device:
            return None
        return Rows(self[table].origin, self[ids].origin, rule)

    def _as_stored(self, node: Node) -> Expression:
        if node not in self._stored:
            self._stored[node] = _made(node, STORED)
        return self._stored[node]

    def _read(self, node: Node) -> Expression | None:
        op, args = operator_of(node), node.args
        if op is None or not args or not any(x in self for x in args):
            return None
        if op in _POINTWISE:
            return self._pointwise(node, _POINTWISE[op])
        if op in _LOGICAL and all(x in self and self[x].dtype == torch.bool for x in args):
            return self._pointwise(node, _LOGICAL[op])
        if args[0] not in self:
            return None
        first = self[args[0]]
        if op in _COPIES:
            return first
        if node.target is CONVERT:
            return _cast(node, first)
        if op in (*_RESHAPES, aten.expand) and node.target is not aten.view.dtype:
            if shape(node) == first.shape:
                return first
            keeps_rows = op is not aten.expand and shape(node)[:1] == first.shape[:1]
            return _made(node, VIEW, first) if keeps_rows else None
        if op in _PARTS:  # Each layer takes `edge_index[1]` anew.
            key = op, map_arg((args, node.kwargs), lambda x: self[x].origin if x in self else x)
            return self._as_stored(self._parts.setdefault(repr(key), node))
        return self._gather(node)

    def _gather(self, node: Node) -> Expression | None:
        args: Any = node.args
        if node.target is aten.index.Tensor:
            rows = self.indexed_rows(*args)
        elif node.target is aten.index_select.default:
            rows = self.selected_rows(*args)
        else:
            rows = self.spread_rows(*args[:3]) if node.target is aten.gather.default else None
        if rows is None:
            return None
        return _made(node, GATHER, self._as_stored(rows.table), self._as_stored(rows.ids))

    def _pointwise(self, node: Node, step: str) -> Expression | None:
        if node.kwargs or not all(x in self or type(x) in (int, float, bool) for x in node.args):
            return None
        args: Any = node.args
        operands = [self._expressions.get(x, x) for x in args]
        if step in ("add", "sub") and len(operands) > 2:  # The third is `alpha`.
            return None
        if step == "pow" and isinstance(operands[1], Expression):
            return None
        if step == "leaky_relu":
            operands = [operands[0], argument(node, 1, "negative_slope", 0.01)]
        for position, x in enumerate(operands):
            # The step itself broadcasts, so an expansion is needless beside a full operand.
            others = operands[:position] + operands[position + 1 :]
            if isinstance(x, Expression) and shape(node) in (
                getattr(y, "shape", 0) for y in others
            ):
                operands[position] = self.before_expanding(x)
        if step == "where" and (leaky := _leaky(node, *operands)):
            return leaky
        return _made(node, step, *operands)

    def before_expanding(self, x: Expression) -> Expression:
        return self[x.origin.args[0]] if operator_of(x.origin) is aten.expand else x


def _leaky(node: Node, test: Any, passed: Any, leak: Any) -> Expression | None:
    """``where(tested > 0, passed, passed * slope)`` is a leaky ReLU, or its backward."""
    if getattr(test, "step", None) != "gt" or getattr(leak, "step", None) != "mul":
        return None
    (tested, bound), (leaked, slope) = test.operands, leak.operands
    if bound != 0 or leaked is not passed or isinstance(slope, Expression):
        return None
    if tested is passed:
        return _made(node, "leaky_relu", passed, float(slope))
    return _made(node, "leaky_relu_backward", tested, passed, float(slope))


def _made(node: Node, step: str, *operands: Any) -> Expression:
    return Expression(step, operands, shape(node), value(node).dtype, node)


def _cast(node: Node, x: Expression) -> Expression:
    dtype = value(node).dtype
    if dtype == x.dtype:
        return x
    # Inductor spells a step on 16-bit floats as one in float32, between casts.
    if dtype in HALVES and x.dtype == torch.float32 and x.step in _POINTWISE.values():
        tensors = [y for y in x.operands if isinstance(y, Expression)]
        if all(
            y.step == CAST and (y.operands[0].dtype, y.dtype) == (dtype, x.dtype) for y in tensors
        ):
            operands = tuple(y.operands[0] if y in tensors else y for y in x.operands)
            return replace(x, operands=operands, dtype=dtype, origin=node)
    return _made(node, CAST, x)
