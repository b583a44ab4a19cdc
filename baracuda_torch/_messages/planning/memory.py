"""Estimates how much more than PyTorch's calls a plan holds until the backward pass.

A formula saves its operands, where PyTorch saves a few of its steps. With about as many nodes as
edges, or with several operands for each edge, that is more, and it adds up over a model's layers.
"""

from collections.abc import Collection, Iterable
from itertools import permutations
from typing import NamedTuple

from ..._core.checks import FLOATS
from ..expression import GATHER, Expression
from ..tracing import calls
from ..tracing.trace import INPUT, Trace, Value
from .reader import row_size
from .reductions import EDGE_SOFTMAX, SCATTER

_SAVE_NOTHING = {
    *(calls.ALIASES - {"einsum"}),
    *("add", "sub", "rsub", "neg", "sum", "mean", "clone", "cat", "stack", "repeat", "masked"),
    *("index_select", "scatter_add", "where", "masked_fill"),
}
SAVE_RESULT = {"relu", "sigmoid", "tanh", "exp", "sqrt", "rsqrt", "reciprocal", EDGE_SOFTMAX}
_PRODUCTS = {"mul", "matmul", "linear", "moved linear"}
_GROUPING = 20, 0, 8  # Bytes for each edge, source and target.
# PyTorch's peak has this many tensors that a plan never makes, once for a model this deep.
_TEMPORARIES, _LAYERS = 2, 8
_TOLERATED = 0.03  # Of what PyTorch holds for the edges.
_NEGLIGIBLE_BYTES = 2**15


class Excess(NamedTuple):
    """In bytes for each edge, source and target. A saving is negative."""

    edge: float = 0
    source: float = 0
    target: float = 0

    def matters(self, counts: tuple[int, int, int]) -> bool:
        edges, sources, targets = counts
        return self.edge * edges + self.source * sources + self.target * targets > _NEGLIGIBLE_BYTES


def excess(
    trace: Trace,
    made: Collection[Value],
    ordinary: Iterable[Value],
    read: Collection[Expression],
    keeps_grouping: bool,
) -> Excess:
    """For a plan that makes ``made``, and whose kernels ``read`` these in the backward pass."""
    pytorchs = {x for value in trace.values for x in _saved_by(value)}
    ours = {x for value in ordinary for x in _saved_by(value)}
    tables = {_owner(x.table.origin) for x in read if x.step == GATHER}
    ours |= tables | {_owner(x.origin) for x in read if x.step != GATHER}
    counts = [x.fake for x in (trace.edge_count, *trace.node_counts.values())]
    # Attention scores are narrow, but go on to weigh a message whose rows are then not saved.
    is_attention = any(value.name == EDGE_SOFTMAX for value in trace.values)
    totals = [float(size * (keeps_grouping and not is_attention)) for size in _GROUPING]
    totals[0] -= _TOLERATED * sum(_bytes(x) for x in pytorchs if trace.is_per_edge(x))
    for x in ours ^ pytorchs:
        if x.shape and x.shape[0] in counts:
            # An argument for each edge is often the same for many layers, which share its copy.
            share = 0.5 if x.name == INPUT and x not in tables else 1
            totals[counts.index(x.shape[0])] += _bytes(x) * (share if x in ours else -1)
    skipped = (x for x in trace.values if trace.is_per_edge(x) and x not in made)
    sizes = [_bytes(x) for x in skipped if _owner(x) is x]
    # The backward pass of PyTorch's maximum makes several more of the size of its rows.
    extrema = (x for x in pytorchs - ours if x.name == SCATTER and _saved_by(x))
    sizes += [_bytes(x) for x in extrema] * _TEMPORARIES
    spared = sum(sorted(sizes)[-_TEMPORARIES:]) / _LAYERS
    # With many nodes the peak comes when their gradients are made, and less is spared.
    return Excess(totals[0] - spared, totals[1], totals[2] + spared / 2)


def is_saved_by_another(trace: Trace, x: Value, call: Value) -> bool:
    """Whether one of PyTorch's calls other than ``call`` keeps ``x`` for the backward pass."""
    return any(_owner(x) in _saved_by(other) for other in trace.values if other is not call)


def _saved_by(value: Value) -> list[Value]:
    tensors = [x for x in value.inputs if x.is_tensor and x.dtype in FLOATS]
    if not value.requires_grad or value.name in _SAVE_NOTHING:
        return []
    if value.name == SCATTER:  # The value stands for the zeros that an extremum starts from.
        return [] if value.args[-1] in ("sum", "add", "mean") else [_owner(tensors[0]), value]
    if value.name in SAVE_RESULT:
        return [value]
    if value.name in _PRODUCTS:
        pairs = permutations(tensors[:2], 2)
        tensors = [x for x, other in pairs if other.requires_grad]
    return [*map(_owner, tensors)]


def _owner(x: Value) -> Value:
    """The tensor whose memory ``x`` is in."""
    return [y for y in x.aliased() if y.is_tensor][-1]


def _bytes(x: Value) -> int:
    return row_size(x) * x.dtype.itemsize
