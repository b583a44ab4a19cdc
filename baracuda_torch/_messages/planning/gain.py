"""Weighs the GPU's time that a plan saves against the host's time that its calls cost."""

import operator
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ..tracing import calls
from ..tracing.trace import INPUT, Trace, Value
from .reader import row_size
from .reductions import SCATTER

_VIEWS = (operator.getitem, torch.reshape, Tensor.detach)
# The tensors of the size of its rows that PyTorch's maximum makes for its gradient.
_EXTREMUM_TEMPORARIES = 3
# Even the shortest plan has guards to check, and groups the edges in both passes.
_FEWEST_CALLS = 3
# One with a formula, which has a backward pass in Python, takes the host as long as this many.
_FEWEST_CALLS_WITH_FORMULA = 6


def spared_by_each_call(
    trace: Trace, made: Collection[Value], planned: Sequence[Value], has_formula: bool
) -> float:
    """The elements for each edge that are never made, over the calls that take their place.

    The first call, which groups the edges, stands against those of PyTorch's that are left out.
    A formula's fixed cost may also hide behind the rows that are still made.
    """
    spared = kept = 0
    for x in trace.values:
        if trace.is_per_edge(x) and x.name not in calls.ALIASES:
            if x not in made:
                spared += row_size(x)
            elif x.name != INPUT:
                kept += row_size(x)
        if x.name == SCATTER and x.requires_grad and x.args[-1][-3:] in ("max", "min"):
            spared += _EXTREMUM_TEMPORARIES * row_size(x)
    own = {(x.name, x.function) for x in trace.values}
    added = [
        x
        for x in planned
        if (x.name, x.function) not in own and x.function not in _VIEWS and x.name != "split"
    ]
    gain = spared / max(len(added) - 1, _FEWEST_CALLS)
    return min(gain, (spared + kept) / _FEWEST_CALLS_WITH_FORMULA) if has_formula else gain
