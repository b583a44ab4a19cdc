"""Runs the whole ``forward`` of those of PyTorch Geometric's layers whose code we know.

A trace sees one ``propagate`` at a time. Knowing the layer, we can also add its self-loops and
normalise with no wait for the GPU, and let all its steps share one grouping of the edges. A call
that is declined here runs the stock ``forward``, whose ``propagate`` may still be traced.
"""

import inspect
from functools import partial
from types import FunctionType
from typing import Any

from ...._core import nodes
from ...._core.native import Call
from ...._core.torch_private import allow_single_level
from ... import report, settings, thresholds
from .. import conditions, recomputation, wrappers
from ..attempts import Outcome, offering
from . import filtered, gat, gine, normalised, plain, relations, towers, transformer
from .arguments import Inputs, Kind, inputs_of
from .identity import UNKNOWN, Identity

KINDS = [
    kind
    for module in (filtered, gat, gine, normalised, plain, relations, towers, transformer)
    for kind in module.KINDS
]


def install() -> None:
    for kind in KINDS:
        wrappers.put(kind.layer_type, "forward", partial(_wrapper_of, kind))


def _wrapper_of(kind: Kind, stock: FunctionType) -> Call | None:
    if stock.__globals__.get("__name__") != kind.layer_type.__module__:
        return None
    offer = offering(_KnownLayer(kind, stock).attempt, 2, "{} as a whole")
    wrapper: Any = wrappers.in_front_of(stock, offer)
    wrapper.__signature__ = inspect.signature(stock)  # getfullargspec would not unwrap it.
    return wrapper


class _KnownLayer:
    def __init__(self, kind: Kind, stock: FunctionType) -> None:
        self._kind, self._stock, self._identity = kind, stock, Identity(kind)
        self._parameters = stock.__code__.co_varnames[: stock.__code__.co_argcount]
        self._fused = report.tally(kind.layer_type.__name__, "fused")

    def attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome | None:
        layer, names = args[0], self._parameters[len(args) :]
        if type(layer) is not self._kind.layer_type or len(args) > len(self._parameters):
            return None
        if kwargs and not kwargs.keys() <= {*names}:
            return None
        _, x, edge_index, *options = args + tuple(map(kwargs.get, names))  # Each default is None.
        given = inputs_of(x, edge_index)
        if recomputation.checkpoint_hooks():
            outcome = self._run_in_checkpoint(layer, given, options)
        else:
            outcome = self._why_not(layer, given) or self._run(layer, given, options)
        if type(outcome) is not str and settings.enabled:
            self._fused["whole layer"] += 1
        return outcome

    def _why_not(self, layer: Any, given: Inputs | str) -> str | None:
        """The size comes first, since the rest takes several times as long."""
        if isinstance(given, str):
            return given
        try:
            kind, row = self._kind.size(vars(layer), given)
            device = "cuda" if given.x.is_cuda else "cpu"
            reason = thresholds.too_small(kind, device, given.num_edges * row, row)
        except (KeyError, TypeError):  # It lacks the attributes of the releases that we know.
            return UNKNOWN
        if reason:
            return reason
        if not settings.enabled:
            return "the switch is off"
        if nodes.hop is None:
            return "the gate is missing"
        return conditions.why_watched(layer) or self._identity.why_unknown(layer)

    def _run(self, layer: Any, given: Inputs | str, options: list[Any]) -> Outcome:
        if isinstance(given, str):
            return given
        return given.why_not_plain() or self._kind.run(layer, given, *options)

    def _run_in_checkpoint(self, layer: Any, given: Inputs | str, options: list[Any]) -> Outcome:
        # A list, since the layer's own function may yet decline, and by then have filled a cache.
        reasons, _ = recomputation.decided(self._stock, lambda: [self._why_not(layer, given)])
        if type(reasons) is str:
            return reasons
        with allow_single_level():  # A recomputation may run under vmap, on ordinary tensors.
            outcome = reasons[0] or self._run(layer, given, options)
        reasons[0] = outcome if type(outcome) is str else None
        return outcome
