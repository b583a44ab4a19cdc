"""Turns an expression into a formula's term, over one shape of row that suits all of its views.

A view only groups neighbouring dims of that row. So ``[H, F]`` serves a product with ``[H, 1]``,
and also its sum, viewed as ``[H * F]``, with a table that has that shape.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .expression import CAST, GATHER, STORED, VIEW, Expression
from .steps import apply, rounded
from .terms import Term, number, operand


class Leaf(NamedTuple):
    """A gather or a stored tensor, and the shape in which the formula reads one of its rows."""

    expression: Expression
    has_rows: bool  # Otherwise all edges share it.
    row: tuple[int, ...]


class Lowered(NamedTuple):
    term: Term
    leaves: list[Leaf]
    dims: list[list[int]]  # The dims of the formula's row that make up each of the expression's.
    row: tuple[int, ...]


class _NeedsAnotherRow(Exception):
    """With the finer row, or with None where two views cut across each other."""


def lower(x: Expression) -> Lowered | None:
    row: tuple[int, ...] | None = x.shape[1:]
    while row is not None:
        try:
            return _Lowering(row).of(x)
        except _NeedsAnotherRow as finer:
            (row,) = finer.args
    return None


class _Lowering:
    def __init__(self, row: tuple[int, ...]) -> None:
        self._row = row
        self._leaves: dict[Any, Leaf] = {}
        self._terms: dict[Any, Term] = {}

    def of(self, x: Expression) -> Lowered:
        dims = tuple(dim for dim, size in enumerate(self._row) if size > 1)
        term = self._term(x, dims, True)
        return Lowered(term, [*self._leaves.values()], self._grouped(x, dims), self._row)

    def _term(self, x: Expression, dims: tuple[int, ...], has_rows: bool) -> Term:
        """``dims`` are those of the row along which ``x`` changes."""
        if (x, dims, has_rows) not in self._terms:
            self._terms[x, dims, has_rows] = self._new_term(x, dims, has_rows)
        return self._terms[x, dims, has_rows]

    def _new_term(self, x: Expression, dims: tuple[int, ...], has_rows: bool) -> Term:
        if x.step in (GATHER, STORED):
            row = tuple(size if dim in dims else 1 for dim, size in enumerate(self._row))
            key = x.key, has_rows, row
            self._leaves.setdefault(key, Leaf(x, has_rows, row))
            return operand([*self._leaves].index(key))
        if x.step in (VIEW, CAST):
            (inner,) = x.operands
            term = self._term(inner, dims, True)
            # Arithmetic is float32 or wider, so only such a cast changes nothing.
            is_idle = x.dtype == inner.dtype or (
                x.dtype == torch.float32 and inner.dtype.itemsize < 4
            )
            return term if x.step == VIEW or is_idle else rounded(term, x.dtype)
        groups = self._grouped(x, dims)
        return apply(x.step, *(self._broadcast(y, x, groups) for y in x.operands))

    def _broadcast(self, x: Any, result: Expression, groups: list[list[int]]) -> Term:
        if not isinstance(x, Expression):
            return number(x)
        shape = (1,) * (len(result.shape) - len(x.shape)) + x.shape
        dims = tuple(dim for size, group in zip(shape[1:], groups) if size > 1 for dim in group)
        return self._term(x, dims, shape[0] != 1)

    def _grouped(self, x: Expression, dims: tuple[int, ...]) -> list[list[int]]:
        groups, left = [], list(dims)
        for size in x.shape[1:]:
            groups.append(group := list[int]())
            while size > 1:
                dim = left.pop(0)
                part = self._row[dim]
                if size % part:
                    finer = (*self._row[:dim], size, part // size, *self._row[dim + 1 :])
                    raise _NeedsAnotherRow(None if part % size else finer)
                group.append(dim)
                size //= part
        return groups
