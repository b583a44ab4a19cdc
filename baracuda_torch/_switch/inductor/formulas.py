"""Reads a sum of pointwise steps as a formula, and finds the formulas that can share a walk."""

from collections.abc import Container, Iterable
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._core.checks import FLOATS
from ..._messages.expression import CAST, GATHER, STORED, VIEW, Expression
from ..._messages.lowering import Leaf, lower
from ..._messages.program import Place, Result, fits_one_call
from . import matching
from .reader import CONVERT, Reader, Rows, rows_of, shape, value

_MAX_ROW_DIMS = 8  # See csrc/formula/kernels.h.
_MAX_DEPTH = 40
# More are a running total over layers, whose terms we would have to keep and read again.
_MAX_STORED_ROWS = 3
_VARYING = 2**31 - 1  # Stands for a width that is a symbol.
_ON_BOOLS = ("gt", "ge", "lt", "le", "eq", "ne", "minimum", "maximum", VIEW)
# Calls that differ in these may end up on different sides of the cut between forward and backward.
_SIDE = ("partitioner_tag", "recompute", "ac_graph_id")


class Operand(NamedTuple):
    """A tensor, and the shape and dtype in which a formula reads it."""

    tensor: Node
    place: Any  # For a gathered table it is the `Rows.end`, and otherwise a `Place`.
    shape: tuple[Any, ...]
    dtype: torch.dtype


class Formula(NamedTuple):
    """What could take the place of ``node``.

    Attributes:
        ends: the target, and the source if any rows are gathered from another end.
        row: what the operands broadcast to, with 1 for a width that varies.
        computed: the rows for each edge that it never stores.
    """

    node: Node
    result: Result
    operands: list[Operand]
    ends: list[Rows]
    row: tuple[int, ...]
    precision: torch.dtype
    computed: list[Node]

    @property
    def edges(self) -> frozenset[Any]:
        return frozenset(rows.end for rows in self.ends)

    @property
    def kind(self) -> Any:
        """Equal for formulas that one call can make."""
        return self.edges, self.row, self.precision, [self.node.meta.get(key) for key in _SIDE]


def read_formula(node: Node, x: Expression, target: Rows | None, reader: Reader) -> Formula | None:
    """``node`` adds ``x`` to ``target``, or without one is a ``sum`` of it."""
    cut, dtype = _Cut(x, target, reader), value(node).dtype
    whole = cut.of(x, 0)
    if whole.step == STORED or not cut.ends or 0 in whole.shape or not (lowered := lower(whole)):
        return None
    term, leaves, groups, row = lowered
    stored = [y for y, _, _ in leaves if y.step == STORED and y.origin in cut.whole_rows]
    # To store one operand for our sake is no better than to store the rows that are added.
    if not all(y.dtype in FLOATS and matching.is_held(y.origin) for y in stored):
        return None
    if len(stored) > _MAX_STORED_ROWS or len(row) > _MAX_ROW_DIMS or not fits_one_call([term]):
        return None
    tensors = [value(leaf.expression.origin) for leaf in leaves]
    if any(y.is_complex() or y.device != value(node).device for y in tensors):
        return None
    if any(n == _VARYING and all(y.row[d] == 1 for y in leaves) for d, n in enumerate(row)):
        return None
    dtypes = dtype, *(part.dtype for part in whole.parts() if part.shape)
    precision = torch.float64 if torch.float64 in dtypes else torch.float32
    result = Result(term, Place.TARGET, dtype)
    if target is None:
        dims = matching.summed_dims(node)
        gone = {dim for summed in dims if summed for dim in groups[summed - 1]}
        kept = tuple(1 if dim in gone else -1 for dim in range(len(row)))
        result = Result(term, Place.SHARED if 0 in dims else Place.EDGE, dtype, row=kept)
    operands = [_operand(leaf, precision) for leaf in leaves]
    # PyTorch would save such an input itself, and hand the backward pass its new values.
    bases = (matching.with_bases(y.tensor)[-1] for y in operands)
    is_backward = node.meta.get("partitioner_tag") == "is_backward"
    if is_backward and any(map(matching.is_written_input, bases)):
        return None
    least_row = tuple(1 if size == _VARYING else size for size in row)
    return Formula(node, result, operands, cut.ends, least_row, precision, cut.computed)


def _operand(leaf: Leaf, precision: torch.dtype) -> Operand:
    x = leaf.expression
    place: Any = Place.EDGE if leaf.has_rows else Place.SHARED
    tensor, place = (x.table.origin, rows_of(x).end) if x.step == GATHER else (x.origin, place)
    symbols = [size for size in shape(tensor)[leaf.has_rows :] if not isinstance(size, int)]
    row = [symbols.pop(0) if size == _VARYING else size for size in leaf.row]
    is_readable = x.dtype in FLOATS and x.dtype.itemsize <= precision.itemsize
    wanted = (*shape(tensor)[: leaf.has_rows], *row)
    return Operand(tensor, place, wanted, x.dtype if is_readable else precision)


class _Cut:
    """Keeps the steps on whole rows that the kernel has. The rest is Inductor's, and is stored."""

    def __init__(self, whole: Expression, target: Rows | None, reader: Reader) -> None:
        self._shape, self._reader = whole.shape, reader
        self._is_fixed = all(isinstance(size, int) for size in whole.shape[1:])
        self._made: dict[Expression, Expression] = {}
        self.ends = [target] if target else []
        self.whole_rows: set[Node] = set()
        self.computed: list[Node] = []

    def of(self, x: Expression, depth: int) -> Expression:
        if x not in self._made:
            made = None
            if x.shape[:1] == self._shape[:1] != (1,) and prod(x.shape) == prod(self._shape):
                self.whole_rows.add(x.origin)
                made = self._gather(x) if x.step == GATHER else self._step(x, depth + 1)
            self._made[x] = _with_plain_sizes(made or replace(x, step=STORED, operands=()))
        return self._made[x]

    def _gather(self, x: Expression) -> Expression | None:
        if x.dtype not in FLOATS:
            return None
        if rows_of(x).end not in [rows.end for rows in self.ends]:
            if len(self.ends) == 2:
                return None
            self.ends.append(rows_of(x))
        return x

    def _step(self, x: Expression, depth: int) -> Expression | None:
        if (repeated := self._reader.before_expanding(x)) is not x:
            return replace(x, step="mul", operands=(self.of(repeated, depth), 1))
        has_kernel = x.dtype in FLOATS or (x.dtype == torch.bool and x.step in _ON_BOOLS)
        if x.step == STORED or not has_kernel or depth > _MAX_DEPTH or matching.is_held(x.origin):
            return None
        if x.step == VIEW and not self._is_fixed:
            return None
        keeps_shape = x.step in (VIEW, CAST)
        operands = [self.of(y, depth) if keeps_shape else self._input(y, depth) for y in x.operands]
        tensors = [y for y in operands if isinstance(y, Expression)]
        # An extremum's gradient goes to the rows that equal it, and our last bit might differ.
        if x.step in ("eq", "ne") and len(tensors) == 2 and any(map(_is_computed, tensors)):
            return None
        self.computed.append(x.origin)
        made = replace(x, operands=tuple(operands))
        if x.step == "leaky_relu_backward":
            slopes = replace(made, step="leaky_relu_slope", operands=(operands[0], operands[2]))
            return replace(x, step="mul", operands=(operands[1], _with_plain_sizes(slopes)))
        if x.origin.target is CONVERT and x.step != CAST:  # The reader took in a cast that rounds.
            wide = _with_plain_sizes(replace(made, dtype=torch.float32))
            return replace(x, step=CAST, operands=(wide,))
        return made

    def _input(self, x: Any, depth: int) -> Any:
        if not isinstance(x, Expression):
            return x
        return (
            0 if matching.is_zeros(x.origin) else self.of(self._reader.before_expanding(x), depth)
        )


def _is_computed(x: Expression) -> bool:
    return any(part.step not in (GATHER, STORED, VIEW, CAST) for part in x.parts())


def _with_plain_sizes(x: Expression) -> Expression:
    return replace(x, shape=tuple(n if isinstance(n, int) else _VARYING for n in x.shape))


def shared_walks(formulas: Iterable[Formula], order: dict[Node, int]) -> list[list[Formula]]:
    """Those that can be made together, where the first of them stands, and share an operand."""
    walks: list[list[Formula]] = []
    for formula in formulas:
        ready = max((order[x.tensor] for x in formula.operands), default=0)
        for walk in walks:
            read = {y for x in walk for y in x.operands if y.place is not Place.SHARED}
            fits = walk[0].kind == formula.kind and ready < order[walk[0].node]
            if fits and read.intersection(formula.operands):
                walk.append(formula)
                break
        else:
            walks.append([formula])
    return walks


def leaves_no_rows(formula: Formula, replaced: Container[Node], reader: Reader) -> bool:
    """Whether nothing that stays in the graph needs the rows that ``formula`` computes."""
    seen, waiting = set(formula.computed), list(formula.computed)
    while waiting:
        node = waiting.pop()
        for user in node.users.keys() - seen:
            if user in replaced or isinstance(value(user), torch.SymInt):
                continue
            if user not in reader or reader[user].step in (STORED, GATHER):
                return False
            if prod(shape(user)) != prod(shape(node)):
                return False
            seen.add(user)
            waiting.append(user)
    return True
