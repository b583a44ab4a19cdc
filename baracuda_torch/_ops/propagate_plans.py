"""Runs ``propagate`` from a plan, traced from the message's own code."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core.checks import FLOATS
from .._core.torch_private import hidden_from_dynamo
from .._errors import unsupported
from .._messages.cache import RAISES, Message, Plans, plan_once
from .._messages.planning import reductions
from .._messages.tracing.guards import Slot
from .._messages.tracing.modes import is_faking, surroundings
from .._messages.tracing.stand_ins import TensorStandIn, subject_of
from .._messages.tracing.trace import Value
from .._messages.tracing.tracer import Tracer
from .._messages.tracing.widening import widen
from .edges import Edges
from .propagate_rows import OP, SOURCE, TARGET, gather_rows, reduce_rows, segments_at

# The tracer's own three roots come first, then these two, then a call's.
_EDGES, _SEGMENTS, FIRST_ROOT = Slot(3), Slot(4), 5

Rows = Callable[[Tracer], Any]  # Calls the message on stand-ins.


@hidden_from_dynamo
def run_planned(
    plans: Callable[[Hashable], Plans],
    rows: Rows,
    roots: Sequence[Any],
    edges: Edges,
    reduce: str | None,
    must_fuse: bool,
    *,
    both_ways: Callable[[], Edges],
    unplanned: Callable[[], Tensor],
) -> Tensor:
    """Reduce what ``rows`` makes of ``roots``.

    Args:
        plans: gives this message's plans for a key.
        both_ways: gives ``edges``, grouped by source too if the message reads there.
        unplanned: makes the call on real rows.
    """
    counts = edges.sources.shape[0], edges.num_sources, edges.num_targets
    segments_of = partial(segments_at, both_ways, edges)
    roots = edges.sources, edges.targets, counts, edges, segments_of, *roots

    def message() -> Message:
        return Message(partial(_trace, rows, reduce), {}, edges=_EDGES)

    if is_faking():
        found = plan_once(roots, message())
    else:
        found = plans((reduce, surroundings(edges.sources.device))).find(roots, message)
    if isinstance(found, str):
        # A lone edge cannot always be told from a dim that broadcasts, and takes no memory.
        must_fuse = must_fuse and not (type(counts[0]) is int and counts[0] < 2)
        if must_fuse and not found.startswith(RAISES):
            raise refusal(found)
        result = unplanned()  # The message's own error comes first.
        if must_fuse and result.numel():
            raise refusal(found)
        return result
    entry, objects = found
    plan: Any = entry.plan
    if must_fuse and plan.unfused:
        raise refusal(", ".join(dict.fromkeys(plan.unfused)))
    if entry.requires_grad:
        objects[_EDGES.index] = both_ways()
    return plan.run(objects)


def refusal(step: str) -> Exception:
    return unsupported(OP, "with must_fuse every step must fuse", step)


def call_message(names: Sequence[str], tracer: Tracer) -> Any:
    """The ``Rows`` for roots that are the message and an argument for each of ``names``."""
    trace, arguments = tracer.trace, {}
    for index, name in enumerate(names, FIRST_ROOT + 1):
        if not name.endswith((SOURCE, TARGET)):
            arguments[name] = tracer.read(Slot(index))
        elif (table := tracer.read_table(Slot(index))) is None:
            arguments[name] = None
        else:
            ids = trace.sources if name.endswith(SOURCE) else trace.targets
            arguments[name] = tracer.gather(table, ids)
    return tracer.read(Slot(FIRST_ROOT))(**arguments)


def _trace(rows_of: Rows, reduce: str | None, tracer: Tracer) -> Value:
    trace = tracer.trace
    trace.select, trace.segments = gather_rows, _SEGMENTS
    trace.checked_ends.update((trace.sources, trace.targets))
    result = rows_of(tracer)
    rows = subject_of(result) if type(result) is TensorStandIn else None
    if rows is None or not trace.is_per_edge(rows) or rows.dtype not in FLOATS or 0 in rows.shape:
        raise ValueError("reduce_rows will name the broken rule, or return an empty tensor")
    count = trace.node_counts[trace.targets] if reduce else trace.edge_count
    fake = trace.empty((count.fake, *rows.shape[1:]), rows.dtype)
    name = reductions.SCATTER if reduce else reductions.KEPT_EDGES
    arguments = rows, trace.targets, 0, count, reduce
    value = trace.value(
        name, _reduce, arguments, {"edges": trace.input(_EDGES), "dtype": rows.dtype}, fake
    )
    widen(trace, tracer.tensors.add(value))
    return value


def _reduce(rows: Tensor, *scatter_arguments: Any, edges: Edges, dtype: torch.dtype) -> Tensor:
    return reduce_rows(rows, edges, scatter_arguments[-1]).to(dtype)
