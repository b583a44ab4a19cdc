"""Runs the whole ``forward`` of those of PyTorch Geometric's layers whose code we know.

A trace sees one ``propagate`` at a time. Knowing the layer, we can also add its self-loops and
normalise with no wait for the GPU, and let all its steps share one grouping of the edges. A call
that is declined here runs the stock ``forward``, whose ``propagate`` may still be traced.
"""

import inspect
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

from ...._core.native import Call
from ... import report, settings
from .. import conditions, recomputation, wrappers
from ..wrappers import DECLINED
from . import attention, gine, normalised, plain, relations
from .arguments import Kind, inputs_of
from .identity import Identity

KINDS = (*attention.KINDS, *gine.KINDS, *normalised.KINDS, *plain.KINDS, *relations.KINDS)


def install() -> None:
    for kind in KINDS:
        wrappers.put(kind.layer_type, "forward", partial(_wrapper_of, kind))


def _wrapper_of(kind: Kind, stock: FunctionType) -> Call | None:
    if stock.__globals__.get("__name__") != kind.layer_type.__module__:
        return None
    wrapper: Any = wrappers.in_front_of(stock, _KnownLayer(kind, stock).attempt)
    wrapper.__signature__ = inspect.signature(stock)  # getfullargspec would not unwrap it.
    return wrapper


@dataclass
class _Decision:
    """What became of a call, for its recomputation. The layer's own function may yet decline."""

    reason: str | None


class _KnownLayer:
    def __init__(self, kind: Kind, stock: FunctionType) -> None:
        self._kind, self._stock, self._identity = kind, stock, Identity(kind)
        self._parameters = stock.__code__.co_varnames[: stock.__code__.co_argcount]
        name = kind.layer_type.__name__
        self._fused = report.tally(name, "fused")
        self._declined = report.tally(f"{name} as a whole", "declined")

    def attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A checkpoint that was fused has to be recomputed so, even with the switch off by then.
        if not settings.enabled and not recomputation.is_counting():
            return DECLINED
        names = self._parameters[len(args) :]
        if len(args) > len(self._parameters) or (kwargs and not kwargs.keys() <= {*names}):
            return DECLINED
        layer, x, edge_index, *options = *args, *map(kwargs.get, names)  # Each default is None.
        if type(layer) is not self._kind.layer_type:
            return DECLINED
        decision, _ = recomputation.decided(self._stock, partial(self._decide, layer))
        if type(decision) is str:
            return DECLINED
        outcome: Any = decision.reason or inputs_of(x, edge_index)
        if type(outcome) is not str:
            outcome = self._kind.run(layer, outcome, *options)
        if type(outcome) is str:
            decision.reason = outcome
            if settings.enabled:
                self._declined[outcome] += 1
            return DECLINED
        if settings.enabled:
            self._fused["whole layer"] += 1
        return outcome[0]

    def _decide(self, layer: Any) -> _Decision:
        if not settings.enabled:
            return _Decision("the switch is off")
        return _Decision(conditions.why_watched(layer) or self._identity.why_unknown(layer))
