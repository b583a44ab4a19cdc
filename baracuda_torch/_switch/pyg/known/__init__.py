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
from ... import report, settings
from .. import conditions, recomputation, wrappers
from ..wrappers import DECLINED
from . import filtered, gat, gine, normalised, plain, relations, towers, transformer
from .arguments import Kind, Outcome, inputs_of
from .identity import Identity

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
    wrapper: Any = wrappers.in_front_of(stock, _KnownLayer(kind, stock).attempt)
    wrapper.__signature__ = inspect.signature(stock)  # getfullargspec would not unwrap it.
    return wrapper


class _KnownLayer:
    def __init__(self, kind: Kind, stock: FunctionType) -> None:
        self._kind, self._stock, self._identity = kind, stock, Identity(kind)
        self._parameters = stock.__code__.co_varnames[: stock.__code__.co_argcount]
        name = kind.layer_type.__name__
        self._fused = report.tally(name, "fused")
        self._declined = report.tally(f"{name} as a whole", "declined")

    def attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A checkpoint that was fused has to be recomputed so, even with the switch off by then.
        is_checkpointed = recomputation.is_counting()
        if not (settings.enabled or is_checkpointed):
            return DECLINED
        names = self._parameters[len(args) :]
        if len(args) > len(self._parameters) or (kwargs and not kwargs.keys() <= {*names}):
            return DECLINED
        # Each default is None.
        layer, x, edge_index, *options = args + tuple(map(kwargs.get, names))
        if type(layer) is not self._kind.layer_type:
            return DECLINED
        if is_checkpointed:
            outcome = self._run_in_checkpoint(layer, x, edge_index, options)
        else:
            outcome = self._why_not(layer) or self._run(layer, x, edge_index, options)
        if type(outcome) is str:
            if settings.enabled:
                self._declined[outcome] += 1
            return DECLINED
        if settings.enabled:
            self._fused["whole layer"] += 1
        return outcome[0]

    def _why_not(self, layer: Any) -> str | None:
        if not settings.enabled:
            return "the switch is off"
        if nodes.hop is None:
            return "the gate is missing"
        return conditions.why_watched(layer) or self._identity.why_unknown(layer)

    def _run(self, layer: Any, x: Any, edge_index: Any, options: list[Any]) -> Outcome:
        given = inputs_of(x, edge_index)
        return given if type(given) is str else self._kind.run(layer, given, *options)

    def _run_in_checkpoint(self, layer: Any, *arguments: Any) -> Outcome:
        # A list, since the layer's own function may yet decline, and by then have filled a cache.
        reasons, _ = recomputation.decided(self._stock, lambda: [self._why_not(layer)])
        if type(reasons) is str:
            return reasons
        with allow_single_level():  # A recomputation may run under vmap, on ordinary tensors.
            outcome = reasons[0] or self._run(layer, *arguments)
        reasons[0] = outcome if type(outcome) is str else None
        return outcome
