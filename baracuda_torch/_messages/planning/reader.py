"""Reads a trace's per-edge values as expressions, and moves what it can to the nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Set
from functools import reduce
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.checks import FLOATS
from ..._ops.edges import accumulator_of
from ..expression import CAST, GATHER, STORED, VIEW, Expression
from ..tracing import calls
from ..tracing.trace import Trace, Value
from . import pointwise
from .pieces import is_read, only_rows

# An operand with rows this many times shorter is computed once for each edge, not for each column.
_NARROWER = 8


def row_size(x: Value | Expression) -> int:
    return prod(x.shape[1:])


def unviewed(x: Expression) -> Expression:
    return unviewed(x.operands[0]) if x.step == VIEW else x


def _fills(x: Value, result: Value) -> bool:
    return x.is_tensor and x.shape == result.shape


class _NoExpression(Exception):
    pass


class Reader:
    """``held`` values are in memory, and so are the gathers at ``held_ends``. At ``dense_ends``
    there are more edges than nodes. ``fixed`` turns a number that may change into a constant.
    """

    def __init__(
        self,
        trace: Trace,
        held: Set[Value],
        held_ends: Set[Value],
        dense_ends: set[Value],
        fixed: Callable[[Value], float | None],
    ) -> None:
        self._trace, self._fixed = trace, fixed
        self._held, self._held_ends, self._dense_ends = held, held_ends, dense_ends
        self._made: dict[Any, Any] = {}

    def describe(self, value: Value) -> Expression:
        """``value`` as the operand of a fused step."""
        return (value not in self._held and self.expand(value)) or self.stored(value)

    def stored(self, value: Value) -> Expression:
        return self._once(Expression, STORED, (), value.shape, value.dtype, value)

    def expand(self, value: Value) -> Expression | None:
        """``value`` by its last step, if a kernel can take that step."""
        return self._once(self._expand, value)

    def _once(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if (key := (function, arguments)) not in self._made:
            self._made[key] = function(*arguments)
        return self._made[key]

    def _call(self, name: str, function: Any, *args: Any) -> Value:
        return self._once(self._trace.call, name, function, *args)

    def _expand(self, value: Value) -> Expression | None:
        if not self._trace.is_per_edge(value) or not value.inputs or not row_size(value):
            return None
        if value.dtype not in FLOATS and value.name not in ("gt", "ge", "lt", "le", "eq", "ne"):
            return None
        try:
            if gathered := self._gathered(value):
                return self._rows(*gathered, value)
            if value.name in calls.POINTWISE and (step := pointwise.step_of(value)):
                return self._pointwise(step, value, value)
            if value.name == "linear":
                return self._linear(value)
            return self._rearranged(value)
        except _NoExpression:
            return None

    def _gathered(self, value: Value) -> tuple[Value, Value] | None:
        trace, table = self._trace, value.inputs[0]
        if value.name == "index_select" and value.argument(1, "dim") in (0, -len(table.shape)):
            ids = value.argument(2, "index")
        elif value.name == "getitem" and value.fake.is_contiguous():
            ids = value.args[1]  # This wraps a negative id, unless another call refuses it.
        else:
            return None
        if type(ids) is not Value or ids not in trace.checked_ends or ids in self._held_ends:
            return None
        # Kernels would first copy a strided table, which must not cost more than its rows.
        cheap = ids in self._dense_ends or table.fake.is_contiguous()
        return (table, ids) if cheap and table.shape[0] == trace.node_counts[ids].fake else None

    def _rows(self, table: Value, ids: Value, origin: Value | None = None) -> Expression:
        origin = origin or self._once(self._trace.gather, table, ids)
        operands = self.stored(table), self.stored(ids)
        return Expression(GATHER, operands, origin.shape, origin.dtype, origin)

    def _pointwise(self, step: pointwise.Step, result: Value, origin: Value | None) -> Expression:
        name, given = step
        if any(type(x) is Value and x.name != "expand" and _fills(x, result) for x in given):
            given = tuple(self._unexpanded(x) for x in given)
        if name in pointwise.WITH_CONSTANTS:
            operands = self._operand(given[0], result), *map(self._constant, given[1:])
        else:
            operands = tuple(self._operand(x, result) for x in given)
        return Expression(name, operands, result.shape, result.dtype, origin)

    def _unexpanded(self, x: Any) -> Any:
        expands = type(x) is Value and x.name == "expand" and x not in self._held
        return x.inputs[0] if expands else x

    def _constant(self, x: Any) -> float:
        number: Any = self._fixed(x) if type(x) is Value else x
        if type(number) not in (int, float):
            raise _NoExpression
        return number

    def _operand(self, x: Any, result: Value) -> Any:
        trace = self._trace
        if type(x) is tuple:
            return self._pointwise(x, result, None)
        if type(x) is not Value:
            return self._constant(int(x) if type(x) is bool else x)
        floats = accumulator_of(result.dtype) if result.dtype in FLOATS else None
        if not x.is_tensor:
            options = {"dtype": floats or torch.float64, "device": trace.device}
            return self.stored(trace.call("full", torch.full, (), x, **options))
        has_rows = len(x.shape) == len(result.shape) and trace.is_per_edge(x)
        if x.fake.device != trace.device or x.fake.is_complex():
            raise _NoExpression
        if has_rows and (described := self.describe(x)).step != STORED:
            is_cheap = unviewed(described).step in (GATHER, STORED) or x.dtype not in FLOATS
            if is_cheap or row_size(x) * _NARROWER > row_size(result):
                return described
        if x.dtype in FLOATS:
            return self.stored(x)
        # Kernels read floats. Integers in a comparison would lose digits that way.
        if floats is None or (x.dtype != torch.bool and row_size(x) == row_size(result) > 1):
            raise _NoExpression
        return self.stored(self._call("to", Tensor.to, x, result.dtype))

    def _rearranged(self, value: Value) -> Expression | None:
        """A cast, a view or a part of each row."""
        name, x = value.name, value.inputs[0]
        if name == "item":
            return self._piece(x, value) if x.name in ("split", "chunk", "unbind") else None
        if len([v for v in value.inputs if v.is_tensor]) > 1 or not self._trace.is_per_edge(x):
            return None
        inner = self.describe(x)
        if inner.dtype not in FLOATS and inner.step == STORED:
            return None
        if name in calls.CASTS or name == "detach":
            step = "detach" if name == "detach" else CAST
            return Expression(step, (inner,), value.shape, value.dtype, value)
        if name in (*calls.RESHAPES, "contiguous", "clone") and value.dtype == x.dtype:
            return self._viewed(inner, value.shape, value)
        if name in ("getitem", "narrow", "select"):
            for dim, start, length in _ranges(value):
                size = x.shape[dim]
                inner = self._cut(inner, dim, (start, length, size - start - length), 1)
            return self._viewed(inner, value.shape, value)
        return None

    def _viewed(self, x: Expression, shape: tuple[int, ...], origin: Value | None) -> Expression:
        if x.step == GATHER and x.shape != shape:
            table = self._call("reshape", torch.reshape, x.table.origin, (-1, *shape[1:]))
            return self._rows(table, x.ids.origin)
        return x if x.shape == shape else Expression(VIEW, (x,), shape, x.dtype, origin)

    def _piece(self, cut: Value, piece: Value) -> Expression | None:
        whole = cut.inputs[0]
        if not self._trace.is_per_edge(whole):
            return None
        unbinds = cut.name == "unbind"
        dim = cut.argument(1 if unbinds else 2, "dim", 0) % len(whole.shape)
        sizes = tuple(1 if unbinds else x.shape[dim] for x in cut.fake)
        if dim == 0 or (inner := self.describe(whole)).step == STORED:
            return None
        return self._viewed(self._cut(inner, dim, sizes, piece.args[1]), piece.shape, piece)

    def _cut(self, x: Any, dim: int, sizes: tuple[int, ...], index: int) -> Any:
        """Piece ``index`` of a split, taken from the tensors that ``x`` is made of."""
        return self._once(self._cut_from_end, x, dim - len(x.shape), sizes, index)

    def _cut_from_end(self, x: Any, dim: int, sizes: tuple[int, ...], index: int) -> Any:
        if (
            not isinstance(x, Expression)
            or len(x.shape) < -dim
            or x.shape[dim] in (1, sizes[index])
        ):
            return x
        if x.step in (GATHER, STORED):
            whole = (x.table if x.step == GATHER else x).origin
            # The pieces of one split share one pass backward, where slices would each make one.
            pieces = self._call("split", torch.split, whole, sizes, dim)
            piece = self._call("item", operator.getitem, pieces, index)
            return self._rows(piece, x.ids.origin) if x.step == GATHER else self.stored(piece)
        shape = (*x.shape[:dim], sizes[index], *x.shape[dim:][1:])
        if x.step == VIEW and x.operands[0].shape[dim:] != x.shape[dim:]:
            return self._cut_from_end(self._pushed_view(x), dim, sizes, index)
        operands = tuple(self._once(self._cut_from_end, y, dim, sizes, index) for y in x.operands)
        return Expression(x.step, operands, shape, x.dtype, None)

    def _pushed_view(self, view: Expression) -> Expression:
        """The same as a step on views, which only operands of whole rows or one number have."""

        def reshaped(x: Any) -> Any:
            if not isinstance(x, Expression) or (prod(x.shape) == 1 and len(x.shape) <= 1):
                return x
            has_rows = x.shape[0] == view.shape[0] and len(x.shape) == len(inner.shape)
            size = row_size(x) if has_rows else prod(x.shape)
            if size not in (1, row_size(view)):
                raise _NoExpression
            row = view.shape[1:] if size > 1 else (1,) * (len(view.shape) - 1)
            if x.step != STORED:
                return self._viewed(unviewed(x), (view.shape[0], *row), None)
            return self.stored(self._call("reshape", torch.reshape, x.origin, (-1, *row)))

        inner = unviewed(view)
        if inner.step in (STORED, GATHER):
            return reshaped(inner)
        operands = tuple(map(reshaped, inner.operands))
        return Expression(inner.step, operands, view.shape, inner.dtype, None)

    def _blocks(self, x: Value) -> list[Value]:
        """The parts that ``x`` joins along its last dim."""
        if x in self._held:
            return [x]
        rank = len(x.shape)
        if x.name == "cat" and x.argument(1, "dim", 0) in (-1, rank - 1):
            parts = x.argument(0, "tensors")
            if all(len(part.shape) == rank and part.dtype == x.dtype for part in parts):
                return [block for part in parts for block in self._blocks(part)]
        if x.name == "getitem" and len(x.inputs) == 1 and type(index := x.args[1]) is tuple:
            spares_last = len(index) < len(x.inputs[0].shape) and {*map(type, index)} <= {
                int,
                slice,
            }
            if spares_last and len(parts := self._blocks(x.inputs[0])) > 1:
                return [self._trace.call("getitem", operator.getitem, y, index) for y in parts]
        return [x]

    def _linear(self, value: Value) -> Expression | None:
        """Gathered columns are multiplied before the gather, once for each node."""
        x, weight, bias = (value.argument(*x) for x in enumerate(("input", "weight", "bias")))
        if len(x.shape) < 2 or len(weight.shape) != 2 or not self._trace.is_per_edge(x):
            return None
        if bias is not None and len(bias.shape) > 1:
            return None
        blocks = self._blocks(x)
        widths = tuple(block.shape[-1] for block in blocks)
        at_ends: dict[Value | None, list[tuple[Value, Value]]] = {}
        for index, block in enumerate(blocks):
            columns = weight
            if len(blocks) > 1:
                pieces = self._call("split", torch.split, weight, widths, 1)
                columns = self._call("item", operator.getitem, pieces, index)
            rows = self.describe(block)
            moves = rows.step == GATHER and rows.ids.origin in self._dense_ends
            end, source = (rows.ids.origin, rows.table.origin) if moves else (None, block)
            at_ends.setdefault(end, []).append((source, columns))
        staying = sum(block.shape[-1] for block, _ in at_ends.get(None, ()))
        # Adding the two kinds of product costs a pass over the result.
        if staying and 2 * (sum(widths) - staying) < value.shape[-1]:
            return None
        terms = []
        for end, parts in sorted(at_ends.items(), key=lambda item: item[0] is None):
            source, columns = (self._joined(part) for part in zip(*parts))
            if end is not None and weight.requires_grad:
                source = self._once(self._masked, source, end)
            product = self._call("moved linear", functional.linear, source, columns, bias)
            terms.append(self.stored(product) if end is None else self._rows(product, end))
            bias = None
        return reduce(lambda a, b: Expression("add", (a, b), a.shape, a.dtype, None), terms)

    def _joined(self, parts: tuple[Value, ...]) -> Value:
        return parts[0] if len(parts) == 1 else self._call("cat", torch.cat, parts, -1)

    def _masked(self, table: Value, ids: Value) -> Value:
        """Zeros for rows that no edge reads. A NaN there would reach the weight's gradient."""
        return self._call("masked", only_rows, table, self._once(self._is_read, ids))

    def _is_read(self, ids: Value) -> Value:
        count = self._trace.node_counts[ids]
        fake = self._trace.empty([count.fake], torch.bool)
        return self._trace.value("is read", is_read, (ids, count), {}, fake)


def _ranges(cut: Value) -> list[tuple[int, int, int]]:
    """The dim, start and length of each range that a slice takes from the rows."""
    shape = cut.inputs[0].shape
    if len(cut.inputs) > 1:
        raise _NoExpression
    if cut.name == "getitem":
        index = [*cut.args[1]] if type(cut.args[1]) is tuple else [cut.args[1]]
        if index[:1] == [None] or not {*map(type, index)} <= {int, slice, type(None), type(...)}:
            raise _NoExpression
        index = [x for x in index if x is not None]
        if ... in index:
            at = index.index(...)
            index[at : at + 1] = [slice(None)] * (len(shape) - len(index) + 1)
    else:
        start = cut.argument(2, "start" if cut.name == "narrow" else "index")
        dim = cut.argument(1, "dim") % len(shape)
        start %= shape[dim]
        index = [slice(None)] * dim + [slice(start, start + cut.argument(3, "length", 1))]
    if index and index[0] != slice(None):
        raise _NoExpression
    ranges = []
    for dim, part in enumerate(index[1:], 1):
        taken = range(shape[dim])[part]
        taken = range(taken, taken + 1) if isinstance(taken, int) else taken
        if taken.step != 1:
            raise _NoExpression
        ranges.append((dim, taken.start, len(taken)))
    return ranges
