"""The functions of PyTorch Geometric that a trace records as one step, or cuts short."""

from typing import Any

import torch_geometric.typing

from ..._messages.planning.reader import row_size
from ..._messages.planning.reductions import EDGE_SOFTMAX, SCATTER
from ..._messages.tracing.guards import Slot
from ..._messages.tracing.stand_ins import ObjectStandIn, kind_of, subject_of
from ..._messages.tracing.trace import Abandon
from ..._messages.tracing.tracer import Known, Tracer, definition_of

# A softmax of up to this many scores for each edge stores them. For more it is computed from its
# maximum and its sum wherever it is used.
_MOST_HEADS = 16


def _recorded(tracer: Tracer, name: str, function: Slot, *arguments: Any) -> Any:
    value = tracer.trace.call(name, tracer.reading[function], *tracer.tensors.values_of(arguments))
    return tracer.tensors.stand_in(tracer.tensors.add(value))


def _scatter(
    tracer: Tracer,
    function: Slot,
    src: Any,
    index: Any,
    dim: int = 0,
    dim_size: Any = None,
    reduce: str = "sum",
) -> Any:
    if dim_size is None:
        raise Abandon("scatter without dim_size")
    # Its kernel gives the whole gradient of a tied maximum to one edge.
    has_torch_scatter = tracer.reading.observe(
        getattr, torch_geometric.typing, "WITH_TORCH_SCATTER"
    )
    is_extremum = reduce[-3:] in ("max", "min")
    name = (
        "torch_scatter"
        if has_torch_scatter and is_extremum and src.is_cuda and subject_of(src).requires_grad
        else SCATTER
    )
    return _recorded(tracer, name, function, src, index, dim, dim_size, reduce)


def _softmax(
    tracer: Tracer,
    function: Slot,
    src: Any,
    index: Any = None,
    ptr: Any = None,
    num_nodes: Any = None,
    dim: int = 0,
) -> Any:
    trace = tracer.trace
    scores, ids, offsets, count = tracer.tensors.values_of((src, index, ptr, num_nodes))
    if count is None and ids in trace.checked_ends:  # Any count above the ids gives the same.
        count = trace.node_counts[ids]
        num_nodes = tracer.numbers.size(count.fake)
    by_targets = ids is trace.targets and trace.is_per_edge(scores) and dim in (0, -src.dim())
    if not by_targets or getattr(count, "fake", count) != trace.node_counts[ids].fake:
        return tracer.enter(function, (src, index, ptr, num_nodes, dim), {})
    trace.checked_ends.add(trace.targets)
    if offsets is not None and offsets is not trace.offsets:
        raise Abandon("softmax by a ptr of its own")
    if row_size(scores) > _MOST_HEADS or not scores.fake.is_contiguous():
        shares = tracer.enter(function, (src, index, None, num_nodes, 0), {})
        divisor = subject_of(shares).inputs[-1]
        if divisor.name == "index_select" and divisor.inputs[0].name == "add":  # Of 1e-16.
            trace.totals.add(divisor.inputs[0])
        return shares
    return _recorded(tracer, EDGE_SOFTMAX, function, src, index, None, num_nodes)


def _is_aggregation_call(function: Any) -> bool:
    inner = definition_of(getattr(function, "__wrapped__", None))
    return inner == ("torch_geometric.nn.aggr.base", "__call__")


def _aggregation_call(tracer: Tracer, function: Slot, /, *args: Any, **kwargs: Any) -> Any:
    """``Aggregation.__call__`` fills in missing sizes, and rewords errors about bad ids."""
    if not tracer.reading.observe(_is_aggregation_call, function):
        return tracer.enter(function, args, kwargs)
    module, *rest = args
    given = {"ptr": None, "dim": -2, **dict(zip(("x", "index", "ptr", "dim_size", "dim"), rest))}
    given.update(kwargs)
    x = given.pop("x")
    if given.get("index") is None or given.get("dim_size") is None:
        raise Abandon(f"{kind_of(module).__name__} without index or dim_size")
    if not -x.dim() <= given["dim"] < x.dim() or type(module) is not ObjectStandIn:
        raise Abandon("a dim out of range")
    if given["ptr"] is not None:
        offsets, count = tracer.tensors.values_of((given["ptr"], given["dim_size"]))
        fits = offsets.shape[0] == getattr(count, "fake", count) + 1
        if not fits or offsets is not tracer.trace.offsets:
            raise Abandon("an aggregation by a ptr of its own")
    return tracer.objects.forward(module, x, **given)


KNOWN: Known = {
    ("torch_geometric.utils._scatter", "scatter"): _scatter,
    ("torch_geometric.utils._softmax", "softmax"): _softmax,
    ("torch_geometric.experimental", "wrapper"): _aggregation_call,
}
