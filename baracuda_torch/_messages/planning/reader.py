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
from ..steps import CLAMPS_TO_TENSORS
from ..tracing import calls
from ..tracing.numbers import as_tensor
from ..tracing.trace import Trace, Value
from . import pointwise
from .pieces import is_unread, is_unread_or_skipped, without_rows
from .reductions import summed_dims
from .saving import stored_behind_views

# An operand with rows this many times shorter is computed once for each edge, not for each column.
_NARROWER = 8
# A sum of up to this many elements, such as a vector's, is written out. Its result is not stored.
_SHORT_SUM = 4
# Up to this many numbers for each edge, such as weights of heads, are operands of their own where a
# view or a slice cuts across their broadcast.
_MOST_CHOICES = 8
_TESTS = {"gt", "ge", "lt", "le", "eq", "ne", *calls.LOGICAL}
_MAY_COPY = {"reshape", "flatten", "contiguous"}


def row_size(x: Value | Expression) -> int:
    return prod(x.shape[1:])


def unviewed(x: Expression) -> Expression:
    return unviewed(x.operands[0]) if x.step == VIEW else x


def _may_be_test(value: Value) -> bool:
    """Whether ``value`` compares floats, joins comparisons, or is a view of such a mask."""
    is_view = value.name in (*calls.RESHAPES, "getitem") and len(value.inputs) == 1
    return value.dtype == torch.bool and (is_view or value.name in _TESTS)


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

    def without_views(self, x: Any) -> Any:
        """``x`` with each view taken from its tensors, for when two views cut across each other."""
        if not isinstance(x, Expression) or x.step in (GATHER, STORED):
            return x
        if x.step == VIEW:
            return self.without_views(self._pushed_view(x))
        operands = tuple(self._once(self.without_views, y) for y in x.operands)
        return Expression(x.step, operands, x.shape, x.dtype, None)

    def _once(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if (key := (function, arguments)) not in self._made:
            self._made[key] = function(*arguments)
        return self._made[key]

    def _call(self, name: str, function: Any, *args: Any) -> Value:
        return self._once(self._trace.call, name, function, *args)

    def _expand(self, value: Value) -> Expression | None:
        if not self._trace.is_per_edge(value) or not value.inputs or not row_size(value):
            return None
        if value.dtype not in FLOATS and not _may_be_test(value):
            return None
        try:
            if gathered := self._gathered(value):
                return self._rows(*gathered, value)
            if value.name in calls.POINTWISE and (step := pointwise.step_of(value)):
                return self._pointwise(step, value, value)
            if value.name == "linear":
                return self._linear(value)
            if value.name == "expand" and self._trace.is_public and value.dtype in FLOATS:
                return self._expanded(value)
            if value.name == "sum":
                return self._short_sum(value)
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
        cheap = trace.is_public or ids in self._dense_ends or table.fake.is_contiguous()
        return (table, ids) if cheap and table.shape[0] == trace.node_counts[ids].fake else None

    def _rows(self, table: Value, ids: Value, origin: Value | None = None) -> Expression:
        origin = origin or self._once(self._trace.gather, table, ids)
        operands = self.stored(table), self.stored(ids)
        return Expression(GATHER, operands, origin.shape, origin.dtype, origin)

    def _pointwise(self, step: pointwise.Step, result: Value, origin: Value | None) -> Expression:
        name, given = step
        compares = name in _TESTS or name.startswith("clamp")
        if name in CLAMPS_TO_TENSORS and type(given[1]) is Value and given[1].is_tensor:
            name = CLAMPS_TO_TENSORS[name]
        plain = tuple(map(self._unexpanded, given))
        shapes = [x.shape for x in plain if type(x) is Value and x.is_tensor]
        if torch.broadcast_shapes(*shapes) == result.shape:
            given = plain
        count = len(given) - pointwise.settings_of(name)
        operands = tuple(self._operand(x, result) for x in given[:count])
        operands += tuple(map(self._constant, given[count:]))
        if compares:
            operands = self._as_compared(operands)
        return Expression(name, operands, result.shape, result.dtype, origin)

    def _as_compared(self, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        """PyTorch rounds a number, or a 0-dim tensor, to the dtype that it is compared with."""
        dtype = next(x.dtype for x in operands if isinstance(x, Expression) and x.shape)

        def rounded(x: Any) -> Any:
            if not isinstance(x, Expression):
                return torch.tensor(x, dtype=torch.float64, device="cpu").to(dtype).item()
            is_ready = x.shape or x.dtype == dtype
            return x if is_ready else self.stored(self._call("to", Tensor.to, x.origin, dtype))

        return tuple(map(rounded, operands)) if dtype in FLOATS else operands

    def _unexpanded(self, x: Any) -> Any:
        """What ``x`` repeats. For the result of ``zeros_like`` that is a number."""
        if type(x) is not Value or x in self._held:
            return x
        if x.name in ("zeros", "ones", "full") and self._trace.is_per_edge(x) and x.dtype in FLOATS:
            return {"zeros": 0, "ones": 1}.get(x.name, x.argument(1, "fill_value"))
        return x.inputs[0] if x.name == "expand" else x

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
        if not x.is_tensor or (x.fake.device != trace.device and not x.shape and x.dtype in FLOATS):
            # A comparison is made in the width of its tensor.
            dtypes = [
                y.dtype for y in result.inputs if y.is_tensor and y.dtype in FLOATS and y.shape
            ]
            dtype = floats or accumulator_of(dtypes[0] if dtypes else torch.float64)
            return self.stored(self._once(self._number, x, dtype))
        has_rows = len(x.shape) == len(result.shape) and trace.is_per_edge(x)
        if x.fake.device != trace.device or x.fake.is_complex():
            raise _NoExpression
        if has_rows and (described := self.describe(x)).step != STORED:
            is_cheap = unviewed(described).step in (GATHER, STORED) or x.dtype not in FLOATS
            if is_cheap or row_size(x) * _NARROWER > row_size(result):
                return described
        if x.dtype in FLOATS:
            return self.stored(x)
        if x.dtype == result.dtype == torch.bool and result.name in calls.LOGICAL:
            return self.stored(self._call("to", Tensor.to, x, torch.float32))
        # Kernels read floats. Integers in a comparison would lose digits that way.
        if floats is None or (x.dtype != torch.bool and row_size(x) == row_size(result) > 1):
            raise _NoExpression
        return self.stored(self._call("to", Tensor.to, x, result.dtype))

    def _number(self, x: Value, dtype: torch.dtype) -> Value:
        return self._trace.call("full", as_tensor, x, dtype=dtype, device=self._trace.device)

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
            # PyTorch saves the copy for its backward pass, so the original may be overwritten.
            may_copy = name == "clone" or (name in _MAY_COPY and not x.fake.is_contiguous())
            if may_copy and stored_behind_views(inner) and not self._trace.is_public:
                return None
            return self._viewed(inner, value.shape, value)
        if name in ("getitem", "narrow", "select"):
            for dim, taken in _ranges(value):
                size = x.shape[dim]
                sizes = taken.start, len(taken), size - taken.start - len(taken)
                inner = self._cut(inner, dim, sizes, 1 if taken.step == 1 else taken)
            return self._viewed(inner, value.shape, value)
        if name in calls.PERMUTES and self._trace.is_public:
            # The strides of a probe say which dim went where.
            probe = torch.empty([2] * len(x.shape), device="meta")
            moved = value.function(probe, *value.args[1:], **value.kwargs)  # type: ignore[misc]
            dims = tuple(map(probe.stride().index, moved.stride()))
            return self._permuted(inner, dims) if dims[0] == 0 else None
        return None

    def _expanded(self, value: Value) -> Expression | None:
        """A formula's row is that of its operands, so a row of ones gives it the new shape."""
        x = value.inputs[0]
        if not (self._trace.is_per_edge(x) and len(x.shape) == len(value.shape)):
            return None
        options = {"dtype": value.dtype, "device": self._trace.device}
        ones = self.stored(self._trace.call("ones", torch.ones, value.shape[1:], **options))
        return Expression("mul", (self._operand(x, value), ones), value.shape, value.dtype, value)

    def _short_sum(self, value: Value) -> Expression | None:
        rows, dims = value.inputs[0], summed_dims(self._trace, value)
        if not (self._trace.is_public and dims and len(dims) == 1 and rows.dtype in FLOATS):
            return None
        dim, x = min(dims) + 1, self.describe(rows)
        size = x.shape[dim]
        if size > _SHORT_SUM or row_size(value) == 1 or x.step == STORED:
            return None
        parts = (self._cut(x, dim, (1,) * size, index) for index in range(size))
        total = reduce(lambda a, b: Expression("add", (a, b), a.shape, value.dtype, None), parts)
        return self._viewed(total, value.shape, value)

    def _permuted(self, x: Any, dims: tuple[int, ...]) -> Any:
        """The dims of each row in another order, taken from the tensors that ``x`` is made of."""
        if not isinstance(x, Expression) or not x.shape:
            return x
        padded = (1,) * (len(dims) - len(x.shape)) + x.shape
        shape = tuple(padded[dim] for dim in dims)
        if x.step in (GATHER, STORED):
            whole = (x.table if x.step == GATHER else x).origin
            if padded != x.shape:
                whole = self._call("reshape", torch.reshape, whole, padded)
            moved = self._call("permute", torch.permute, whole, dims)
            return self._rows(moved, x.ids.origin) if x.step == GATHER else self.stored(moved)
        if x.step == VIEW:
            if row_size(x) in shape[1:]:  # Only dims of size 1 move past another.
                return Expression(VIEW, x.operands, shape, x.dtype, None)
            return self._permuted(self._pushed_view(x), dims)
        operands = tuple(self._once(self._permuted, y, dims) for y in x.operands)
        return Expression(x.step, operands, shape, x.dtype, None)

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

    def _cut(self, x: Any, dim: int, sizes: tuple[int, ...], index: int | range) -> Any:
        """Piece ``index`` of a split, or a range with gaps, taken from each tensor in ``x``."""
        return self._once(self._cut_from_end, x, dim - len(x.shape), sizes, index)

    def _cut_from_end(self, x: Any, dim: int, sizes: tuple[int, ...], index: int | range) -> Any:
        length = len(index) if isinstance(index, range) else sizes[index]
        if not isinstance(x, Expression) or len(x.shape) < -dim or x.shape[dim] in (1, length):
            return x
        if x.step in (GATHER, STORED):
            whole = (x.table if x.step == GATHER else x).origin
            if isinstance(index, range):
                part = ..., slice(index.start, index.stop, index.step), *[slice(None)] * (-dim - 1)
                piece = self._trace.call("getitem", operator.getitem, whole, part)
            else:
                # The pieces of one split share one pass backward, where slices would each make one.
                pieces = self._call("split", torch.split, whole, sizes, dim)
                piece = self._call("item", operator.getitem, pieces, index)
            return self._rows(piece, x.ids.origin) if x.step == GATHER else self.stored(piece)
        shape = (*x.shape[:dim], length, *x.shape[dim:][1:])
        if x.step == VIEW and x.operands[0].shape[dim:] != x.shape[dim:]:
            if isinstance(index, int) and (whole_blocks := _cut_before_view(x, dim, sizes)):
                part = self._cut(x.operands[0], *whole_blocks, index)
                return Expression(VIEW, (part,), shape, x.dtype, None)
            return self._cut_from_end(self._pushed_view(x), dim, sizes, index)
        operands = tuple(self._once(self._cut_from_end, y, dim, sizes, index) for y in x.operands)
        return Expression(x.step, operands, shape, x.dtype, None)

    def _pushed_view(self, view: Expression) -> Expression:
        """The same as a step on views. For that, its operands must be whole rows or one number."""

        def reshaped(x: Any) -> Any:
            if not isinstance(x, Expression) or (prod(x.shape) == 1 and len(x.shape) <= 1):
                return x
            has_rows = x.shape[0] == view.shape[0] and len(x.shape) == len(inner.shape)
            size = row_size(x) if has_rows else prod(x.shape)
            row = view.shape[1:] if size > 1 else (1,) * (len(view.shape) - 1)
            if x.step != STORED:
                return self._viewed(unviewed(x), (view.shape[0], *row), None)
            return self.stored(self._call("reshape", torch.reshape, x.origin, (-1, *row)))

        inner = unviewed(view)
        if inner.step in (STORED, GATHER):
            return reshaped(inner)
        operands = tuple(reshaped(self._once(self._spread, x, inner.shape)) for x in inner.operands)
        return Expression(inner.step, operands, view.shape, inner.dtype, None)

    def _spread(self, x: Any, shape: tuple[int, ...]) -> Any:
        """``x`` repeated along the dims of the row that it lacks, unless it lacks all."""
        if not isinstance(x, Expression):
            return x
        has_rows = x.shape[:1] == shape[:1] and len(x.shape) == len(shape)
        size = row_size(x) if has_rows else prod(x.shape)
        if size in (1, prod(shape[1:])):
            return x
        if x.step == VIEW:
            return self._spread(self._pushed_view(x), shape)
        if x.step not in (GATHER, STORED):
            operands = tuple(self._once(self._spread, y, shape) for y in x.operands)
            return Expression(x.step, operands, shape, x.dtype, None)
        if x.step == STORED and has_rows and size <= _MOST_CHOICES:
            return self._chosen(x, shape)
        whole = (x.table if x.step == GATHER else x).origin
        repeated = self._call("expand", Tensor.expand, whole, (-1 if has_rows else 1, *shape[1:]))
        return self._rows(repeated, x.ids.origin) if x.step == GATHER else self.stored(repeated)

    def _chosen(self, x: Expression, shape: tuple[int, ...]) -> Expression:
        """Each column picks one of the elements of ``x``, so that no repeated row is stored."""
        size, options = row_size(x), {"dtype": torch.float32, "device": self._trace.device}
        numbers = self._trace.call("arange", torch.arange, size, **options)
        numbers = self._call("reshape", torch.reshape, numbers, x.shape[1:])
        wanted = self._spread(self.stored(numbers), shape)
        column = self._call("reshape", torch.reshape, x.origin, (-1, size, *[1] * (len(shape) - 2)))
        chosen, *others = (self._cut(self.stored(column), 1, (1,) * size, i) for i in range(size))
        for number, other in enumerate(others, 1):
            is_wanted = Expression("eq", (wanted, number), shape, torch.bool, None)
            chosen = Expression("where", (is_wanted, other, chosen), shape, x.dtype, None)
        return chosen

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
        return self._call("masked", without_rows, table, self._once(self._is_unread, ids))

    def _is_unread(self, ids: Value) -> Value:
        count = self._trace.node_counts[ids]
        fake = self._trace.empty([count.fake, 1], torch.bool)
        find = is_unread if self._trace.select is Tensor.index_select else is_unread_or_skipped
        return self._trace.value("is unread", find, (ids, count), self._trace.grouping(), fake)


def _cut_before_view(
    view: Expression, dim: int, sizes: tuple[int, ...]
) -> tuple[int, tuple[int, ...]] | None:
    """The dim and sizes of the same split of the view's operand, such as one into whole heads."""
    shape, step = view.operands[0].shape, prod(view.shape[dim:][1:])
    for inner in range(1, len(shape)):
        block = prod(shape[inner + 1 :])
        starts_alike = shape[inner] * block == view.shape[dim] * step
        if starts_alike and not any(size * step % block for size in sizes):
            return inner, tuple(size * step // block for size in sizes)
    return None


def _ranges(cut: Value) -> list[tuple[int, range]]:
    """Each dim of the rows, with the range that a slice takes from it."""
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
        ranges.append((dim, taken))
    return ranges
