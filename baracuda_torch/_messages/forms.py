"""The expressions that have kernels of their own: ``aggregate``, ``edge_dot`` and GATv2's score."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any, NamedTuple

import torch

from .._core.checks import FLOATS
from .expression import CAST, GATHER, Expression


class WeightedRows(NamedTuple):
    """Gathered rows, times factors for each edge, head or feature, times a number."""

    rows: Expression
    factors: tuple[Expression, ...] = ()
    scale: float = 1


class LeakySum(NamedTuple):
    """``leaky_relu(a + b, slope)`` of two gathers."""

    a: Expression
    b: Expression
    slope: float


def unwidened(x: Expression) -> Expression:
    """``x`` before any casts that keep every value. A cast that rounds is part of the meaning."""
    while x.step == CAST and x.operands[0].dtype in FLOATS:
        if torch.promote_types(x.operands[0].dtype, x.dtype) != x.dtype:
            break
        x = x.operands[0]
    return x


def gathered(x: Any) -> Expression | None:
    """The gather of floats that ``x`` equals."""
    if not isinstance(x, Expression):
        return None
    x = unwidened(x)
    return x if x.step == GATHER and x.dtype in FLOATS else None


def weight_dims(factor: Sequence[object], rows: Sequence[object]) -> int | None:
    """How many leading dims ``factor`` shares with ``rows``, if it has 1s for all the others."""
    if len(factor) != len(rows):
        return None
    dims = len(factor)
    while dims > 1 and factor[dims - 1] == 1:
        dims -= 1
    return dims if tuple(factor[:dims]) == tuple(rows[:dims]) else None


def factor_pairs(x: Expression) -> list[tuple[Any, Any]]:
    """The operands of a product, in both orders."""
    x = unwidened(x)
    return list(dict.fromkeys(permutations(x.operands))) if x.step == "mul" else []


def weighted_rows(x: Expression) -> WeightedRows | None:
    """The message that ``aggregate`` sums."""
    if rows := gathered(x):
        return WeightedRows(rows)
    for inner, factor in factor_pairs(x):
        if not isinstance(inner, Expression) or inner.shape != x.shape:
            continue
        if (found := weighted_rows(inner)) is None:
            continue
        if not isinstance(factor, Expression):
            return found._replace(scale=found.scale * factor)
        # A second gather of whole rows would have to be stored, which is what fusing avoids.
        is_rows = factor.shape == x.shape and gathered(factor)
        if factor.dtype in FLOATS and weight_dims(factor.shape, x.shape) and not is_rows:
            return found._replace(factors=(*found.factors, factor))
    return None


def both_ends(x: Expression, step: str) -> tuple[Expression, Expression] | None:
    """The two gathers of one shape that ``step`` joins. Their product is what ``edge_dot`` sums."""
    x = unwidened(x)
    if x.step != step:
        return None
    a, b = map(gathered, x.operands)
    return (a, b) if a and b and a.shape == b.shape else None


def leaky_sum(x: Any) -> LeakySum | None:
    if not isinstance(x, Expression) or (x := unwidened(x)).step != "leaky_relu":
        return None
    ends = both_ends(x.operands[0], "add")
    return LeakySum(*ends, float(x.operands[1])) if ends and len(x.shape) > 1 else None


def is_one_row(x: Any, rows: Expression) -> bool:
    """Whether ``x`` holds floats, the same for every edge."""
    shapes = rows.shape[1:], (1, *rows.shape[1:])
    return isinstance(x, Expression) and x.dtype in FLOATS and x.shape in shapes


def attended(x: Expression) -> tuple[LeakySum, Expression] | None:
    """``leaky_relu(a + b) * att``, which ``gatv2_score`` sums over the last dim."""
    for rows, att in factor_pairs(x):
        if (activated := leaky_sum(rows)) and is_one_row(att, rows):
            return activated, att
    return None
