"""Keeps what one fused piece hands to the next in float32, so that 16-bit floats round once."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import HALVES
from ..._core.native import Call
from . import calls
from .trace import Trace, Value

_ARITHMETIC = calls.POINTWISE | {"sum", "mean"}
_REARRANGING = calls.RESHAPES | calls.CUTS | calls.PERMUTES | {"item", "expand", "contiguous"}


def widen(trace: Trace, result: Value) -> None:
    """Make float32 each 16-bit value that leads to ``result`` by steps that fuse, and only so."""
    readers = defaultdict(list)
    for value in trace.values:
        for x in value.inputs:
            readers[x].append(value)
    # Each of these takes floats of any width.
    tolerant = {result, *(value for value in trace.values if value.name in calls.CASTS)}
    inner = set()
    for value in reversed(trace.values):
        if value.name in _ARITHMETIC | _REARRANGING and tolerant.issuperset(readers[value]):
            tolerant.add(value)
            inner.add(value)
    wide = set()
    for value in trace.values:
        if value not in inner:
            continue
        if value.name in _ARITHMETIC and value.dtype in HALVES:
            assert value.function is not None
            value.function = partial(_in_float32, value.function)
        elif value.name in _ARITHMETIC or value.inputs[0] not in wide:
            continue
        wide.add(value)
        results = [value.fake] if value.is_tensor else value.fake
        fakes = [trace.empty(x.shape, torch.float32, x.device, x.is_contiguous()) for x in results]
        value.fake = fakes[0] if value.is_tensor else tuple(fakes)


def _in_float32(function: Call, /, *args: Any, **kwargs: Any) -> Tensor:
    def widened(x: Any) -> Any:
        return x.float() if isinstance(x, Tensor) and x.dtype in HALVES else x

    return function(*map(widened, args), **{name: widened(x) for name, x in kwargs.items()}).float()
