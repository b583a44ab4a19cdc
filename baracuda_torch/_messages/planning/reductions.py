"""Recognises the calls in a trace that reduce per-edge rows: into nodes, or within each row."""

from typing import NamedTuple

from ..tracing import calls
from ..tracing.trace import Trace, Value

# Whoever makes a trace adds these, with these arguments.
SCATTER = "scatter"  # (rows, ids, 0, number of nodes, reduce): nodes without edges get 0.
EDGE_SOFTMAX = "edge softmax"  # (scores, ids of the targets, ...)
KEPT_EDGES = "kept edges"  # (rows, ...): a copy in which skipped edges are 0.

_REDUCES = {"sum": "sum", "add": "sum", "mean": "mean"} | {
    prefix + name: name for name in ("max", "min") for prefix in ("", "a")
}


class IntoNodes(NamedTuple):
    rows: Value
    ids: Value
    reduce: str
    start: Value | None = None  # What a sum is added to.


def into_nodes(trace: Trace, value: Value) -> IntoNodes | None:
    if value.name == SCATTER:
        rows, ids, dim, _, reduce = value.args
        start = None
    elif value.name in ("index_add", "scatter_add") and len(value.inputs) == 3:
        start, dim, ids = (value.argument(*x) for x in enumerate(("input", "dim", "index")))
        rows, reduce = value.inputs[2], "sum"
        if rows in (start, ids) or value.kwargs.get("alpha", 1) != 1 or rows.dtype != value.dtype:
            return None
        if value.name == "scatter_add":
            ids = _repeated_ids(ids) if ids.shape == rows.shape else None
    else:
        return None
    if ids not in trace.node_counts or reduce not in _REDUCES or not trace.is_per_edge(rows):
        return None
    is_whole = value.shape == (trace.node_counts[ids].fake, *rows.shape[1:])
    if not (is_whole and dim in (0, -len(rows.shape)) and value.fake.is_contiguous()):
        return None
    return IntoNodes(
        rows, ids, _REDUCES[reduce], start if start and start.name != "zeros" else None
    )


def _repeated_ids(index: Value) -> Value:
    """The ids that ``index`` repeats along each row, if that is how it was made."""
    while len(index.shape) > 1 and index.inputs and index.shape[0] == index.inputs[0].shape[0]:
        earlier = index.inputs[0]
        adds_ones = index.name in (*calls.RESHAPES, "getitem") and len(earlier.shape) == 1
        repeats = index.name in ("expand", "repeat") and len(earlier.shape) == len(index.shape)
        if not (repeats or (adds_ones and not any(x.is_tensor for x in index.inputs[1:]))):
            break
        index = earlier
    return index


def summed_dims(trace: Trace, value: Value) -> set[int] | None:
    """The dims of each row that a ``sum`` or a ``mean`` removes, counted as the row counts them."""
    if value.name not in ("sum", "mean") or not trace.is_per_edge(rows := value.inputs[0]):
        return None
    dims = value.argument(1, "dim")
    dims = [dims] if type(dims) is int else dims
    if not dims or not all(type(dim) is int for dim in dims) or value.kwargs.get("dtype"):
        return None
    found = {dim % len(rows.shape) - 1 for dim in dims}
    return None if -1 in found or not value.fake.is_contiguous() else found
