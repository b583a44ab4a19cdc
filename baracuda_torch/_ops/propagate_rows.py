"""``propagate`` on real rows: what it means, and what runs around a step that does not fuse."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.checks import FLOATS, check_dtype
from .._core.tracing import check_same_size
from .._errors import blame, invalid
from .._messages.program import Place
from .._messages.terms import operand
from .edges import Edges
from .formula import Formula
from .segment import index_select
from .segments import Segments

OP = "propagate"
REDUCES = ("sum", "mean", "max", "min", None)
SOURCE, TARGET = "_j", "_i"  # How the name of a parameter that gets gathered rows ends.

_REDUCERS = {
    (reduce, dtype): Formula(
        operand(0),
        [Place.EDGE],
        Place.TARGET if reduce else Place.EDGE,
        reduce or "sum",
        dtype=dtype,
    )
    for reduce in REDUCES
    for dtype in FLOATS
}


def segments_at(both_ways: Callable[[], Edges], edges: Edges, ids: Tensor) -> Segments:
    """Those of one end. With them backward need not sort, and strict ids excuse a skipped edge."""
    return (edges if ids is edges.targets else both_ways().reversed()).segments()


def gather_rows(
    table: Tensor, dim: int, ids: Tensor, segments_of: Callable[[Tensor], Segments]
) -> Tensor:
    try:
        return index_select(table, dim, segments_of(ids))
    except RuntimeError as error:
        blame(OP, error)
        raise


def reduce_rows(rows: Any, edges: Edges, reduce: str | None) -> Tensor:
    if not isinstance(rows, Tensor):
        raise invalid(OP, "message must return a tensor", type(rows).__name__)
    check_dtype(OP, "the result of message", rows.dtype, FLOATS)
    if rows.dim() == 0:
        raise invalid(OP, "the result of message must have a row for each edge", "shape []")
    rule = "the result of message must have a row for each of the graph's {} edges"
    check_same_size(OP, rule, rows.shape[0], edges.sources.shape[0])
    return _REDUCERS[reduce, rows.dtype](edges, rows)


def on_real_rows(
    message: Callable[..., Any],
    arguments: dict[str, Any],
    edges: Edges,
    both_ways: Callable[[], Edges],
    reduce: str | None,
) -> Tensor:
    """``arguments`` has a table, or None, for each parameter that gets rows."""
    rows = dict(arguments)
    for name, table in arguments.items():
        if table is not None and name.endswith((SOURCE, TARGET)):
            ids = edges.sources if name.endswith(SOURCE) else edges.targets
            # Dynamo's graph is traced in its turn, and must hold no call but the message's.
            index = ids if is_dynamo_compiling() else segments_at(both_ways, edges, ids)
            rows[name] = index_select(table, 0, index, deterministic=True)
    return reduce_rows(message(**rows), edges, reduce)
