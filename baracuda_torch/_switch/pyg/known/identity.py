"""Whether a layer would run the very code that its known form stands for.

The source is vetted once, against ``digests.py``. A call then only checks that each name on the way
still holds the same object, and that the layer and its parts have no hooks or methods of their own.
"""

import hashlib
import linecache
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from itertools import repeat
from operator import is_, itemgetter
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch.nn import ModuleList, Sequential
from torch_geometric.nn import MeanAggregation, MessagePassing, SumAggregation

from ...._core.in_place import PLAIN_TYPES
from .. import collecting, wrappers
from .arguments import Kind
from .digests import DIGESTS

UNKNOWN = "code that we do not know"

_METHODS = (
    *("forward", "propagate", "message", "aggregate", "update"),
    *("_check_input", "_set_size", "_collect", "_lift", "_index_select", "_index_select_safe"),
)
# PyTorch Geometric generates these for a class when it makes its first layer.
_GENERATED = {"propagate": "collect", "edge_updater": "edge_collect"}
_AGGREGATIONS = SumAggregation, MeanAggregation
_PARTS = (
    "torch_geometric.nn:Linear.forward",
    "torch_geometric.nn.aggr.base:scatter",
    *(
        f"torch_geometric.nn:{aggregation.__name__}.{method}"
        for aggregation in _AGGREGATIONS
        for method in ("__call__", "forward", "reduce")
    ),
)
_PART_OVERRIDES = "forward", "reduce", "weight", "bias"
_hooks_of = itemgetter(
    "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
)
_PARAMETER_TYPES = frozenset((*PLAIN_TYPES, type(None)))


class Identity:
    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._overrides = *_METHODS, *kind.methods, *_GENERATED.values(), "bias", "att"
        # Owners, names, what these held when they were vetted, and the verdict.
        self._vetted: tuple[Any, Any, Any, bool] = [kind], ["run"], [None], False

    def why_unknown(self, layer: Any) -> str | None:
        state, kind = vars(layer), self._kind
        parts = state["_modules"]
        if kind.opaque != "aggr_module" and type(parts.get("aggr_module")) not in _AGGREGATIONS:
            return "another aggregation"
        owners, names, held, is_known = self._vetted
        if not all(map(is_, map(getattr, owners, names, repeat(None)), held)):
            self._vetted = *self._bindings(), self.digest() in DIGESTS
            is_known = self._vetted[3]
        if not is_known or not state.keys().isdisjoint(self._overrides):
            return UNKNOWN
        if state["flow"] != "source_to_target" or state["node_dim"] not in (0, -2):
            return "another flow or node_dim"
        if not _PARAMETER_TYPES.issuperset(map(type, state["_parameters"].values())):
            return "parameters of another kind"
        is_plain = _are_plain(parts, kind.linear, kind.opaque)
        return None if is_plain else "hooks on its parts, or parts of another kind"

    def digest(self) -> str:
        """Of the source of all that the layer would run."""
        origins = [(name, _origin(owner, name)) for owner, name in self._places()]
        return hashlib.sha256(repr(origins).encode()).hexdigest()[:16]

    def _places(self) -> Iterator[tuple[Any, str]]:
        layer_type = self._kind.layer_type
        for method in (*_METHODS, *self._kind.methods):
            yield layer_type, method
        for path in (*_PARTS, *self._kind.helpers):
            module, _, names = path.rpartition(":")
            owner: Any = import_module(module or layer_type.__module__)
            *between, name = names.split(".")
            for step in between:
                yield owner, step
                owner = getattr(owner, step, None)
            yield owner, name

    def _bindings(self) -> tuple[Any, Any, Any]:
        places = dict.fromkeys(self._places())
        for owner, name in list(places):
            if type(function := wrappers.unwrapped(getattr(owner, name, None))) is FunctionType:
                places[function, "__code__"] = None
                if name in _GENERATED:
                    places[owner, _GENERATED[name]] = None
        owners, names = zip(*places)
        return owners, names, [getattr(owner, name, None) for owner, name in places]


def _are_plain(parts: dict[str, Any], linear: type, opaque: str | None = None) -> bool:
    """Whether these modules are stock and unwatched, and their parameters ordinary tensors."""
    for name, part in parts.items():
        if part is None or name == opaque:
            continue
        kind, state = type(part), vars(part)
        if any(_hooks_of(state)) or not state.keys().isdisjoint(_PART_OVERRIDES):
            return False
        if kind is linear:
            if not _PARAMETER_TYPES.issuperset(map(type, state["_parameters"].values())):
                return False
        elif kind not in _AGGREGATIONS and not (
            kind in (ModuleList, Sequential) and _are_plain(state["_modules"], linear)
        ):
            return False
    return True


def _origin(owner: Any, name: str) -> object:
    """Where the object of this name comes from, in terms that are the same on every machine."""
    found = wrappers.unwrapped(getattr(owner, name, None))
    if isinstance(found, (ModuleType, type)):
        return found.__name__
    if type(found) is not FunctionType:
        return None
    module, code = found.__globals__.get("__name__", ""), found.__code__
    if module.startswith("torch."):
        return module, code.co_name
    if name in _GENERATED and collecting.is_generated(found):
        collect = _GENERATED[name]
        is_own = module == f"{owner.__module__}_{owner.__name__}_{name}"
        if not is_own or getattr(owner, collect, None) is not found.__globals__.get(collect):
            return None
        return _origin(MessagePassing, name)  # whose work it does
    if not module.startswith("torch_geometric."):
        return None
    digest, codes = _source("".join(linecache.getlines(code.co_filename, found.__globals__)))
    return (digest, code.co_firstlineno) if code in codes else None


@cache
def _source(text: str) -> tuple[str, list[CodeType]]:
    """A file's digest, and the code of each function in it."""
    try:
        codes = [compile(text, "", "exec", dont_inherit=True)]
    except SyntaxError:  # It has been edited since it was imported.
        codes = []
    for code in codes:
        codes += (inner for inner in code.co_consts if type(inner) is CodeType)
    return hashlib.sha256(text.encode()).hexdigest(), codes
