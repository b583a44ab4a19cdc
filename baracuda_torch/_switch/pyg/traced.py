"""Runs ``propagate`` and ``edge_updater`` from a plan, traced from the layer's own code."""

import operator
import weakref
from collections.abc import Hashable
from functools import lru_cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric.nn import MessagePassing

from ..._core.native import Call
from ..._messages.cache import NOTHING_TO_FUSE, Entry, Message, Plans
from ..._messages.tracing.guards import Slot
from ..._messages.tracing.modes import surroundings
from ..._messages.tracing.stand_ins import TensorStandIn, subject_of
from ..._messages.tracing.trace import Abandon, Value
from ..._messages.tracing.tracer import Tracer, definition_of
from .. import report, settings, thresholds
from ..semantics import known_to_be_bad
from . import collecting, conditions, recomputation, wrappers
from .attempts import Outcome, offering
from .collecting import Collected
from .known.arguments import has_kernels
from .known_calls import KNOWN

NEEDS = ("torch_geometric:EdgeIndex.as_tensor", *conditions.NEEDS)

METHODS = ("propagate", "edge_updater")

_BASE_MODULE = MessagePassing.__module__
_LAYER, _GIVEN = (Slot(Collected._fields.index(name)) for name in ("layer", "given"))
# A plan takes the place of these, so a layer must not have its own.
_INTERNALS = (
    "_check_input",
    "_set_size",
    "_collect",
    "_lift",
    "_index_select",
    "_index_select_safe",
)
_internals = operator.attrgetter(*_INTERNALS)
# None stands for one that the program had already replaced, and equals no method.
_STOCK_INTERNALS = tuple(
    method if definition_of(method) == (_BASE_MODULE, name) else None
    for name, method in zip(_INTERNALS, _internals(MessagePassing))
)
_USUAL_MESSAGE, _WIDEST_ROW = 64, 2048  # Elements for each edge.
_IDS = {"index": "targets", "edge_index_i": "targets", "edge_index_j": "sources"}

# For each layer, up to how many edges no plan paid, and why. Checking the guards would itself slow
# the layer.
_in_vain = WeakIdKeyDictionary()


def wrapper_of(stock: FunctionType) -> Call | None:
    module, name = definition_of(stock) or ("", "")
    if name in METHODS and (module == _BASE_MODULE or collecting.is_generated(stock)):
        return wrappers.in_front_of(stock, offering(partial(_attempt, stock), 1))
    return None


@lru_cache(maxsize=1024)
def _plans(key: Hashable) -> Plans:
    return Plans()


def _row_elements(arguments: Any) -> int:
    """How many elements the arguments have for one edge."""
    total = 0
    for x in arguments:
        if x is None:
            continue
        if type(x) in (tuple, list) and x:
            x = x[0]
        if isinstance(x, Tensor) and x.is_floating_point() and (shape := x.shape) and shape[0]:
            total += x.numel() // shape[0]
    return total


def _attempt(stock: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
    layer, edges = args[0], args[1] if len(args) > 1 else kwargs.get("edge_index")
    if type(edges) is not Tensor and (edges := conditions.plain_edges(edges)) is None:
        return conditions.OTHER_EDGES
    if type(ids := edges.numel()) is not int:  # Under torch.jit.trace a size is a tensor.
        return conditions.OBSERVED
    count, device = ids // 2, "cuda" if edges.is_cuda else "cpu"
    if reason := thresholds.too_small("layer", device, count * _WIDEST_ROW, _WIDEST_ROW):
        return reason
    row = _row_elements((*args[2:], *kwargs.values()))
    # Such a layer often widens a few coordinates, and PyTorch's maximum takes many passes.
    if row < _USUAL_MESSAGE and vars(layer).get("aggr") in ("max", "min"):
        row = _USUAL_MESSAGE
    if reason := thresholds.too_small("layer", device, count * row, row):
        return reason
    if conditions.plain_edges(edges) is None:
        return conditions.OTHER_EDGES
    return _run(stock, args, kwargs, edges, row)


def _run(
    stock: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any], edges: Tensor, row: int
) -> Outcome:
    layer, found, device = args[0], list[Any](), "cuda" if edges.is_cuda else "cpu"

    def collect() -> Collected | str:
        given = collecting.bound(stock, args, kwargs)
        return (
            collecting.collect(stock, layer, edges, given) if given else "arguments that do not fit"
        )

    def decide() -> Entry | str:
        if not settings.enabled:
            return "the switch is off"
        case = stock, row, device, layer.training, torch.is_grad_enabled()
        most_edges, reason = _in_vain.get(layer, {}).get(case, (0, ""))
        if edges.shape[1] <= most_edges:
            return reason

        def in_vain(reason: str) -> str:
            _in_vain.setdefault(layer, {})[case] = edges.shape[1], reason
            return reason

        roots = conditions.why_watched(layer) or collect()
        if isinstance(roots, str):
            return roots
        key: Any = (
            stock,
            weakref.ref(type(layer)),  # The class of a parametrized layer holds the layer.
            row,
            vars(layer)["flow"],
            *roots.given,
            surroundings(edges.device),
        )
        planned = _plans(key).find(roots, partial(_message, stock, device))
        if isinstance(planned, str):
            return in_vain(planned) if planned.startswith(NOTHING_TO_FUSE) else planned
        assert not isinstance(planned[0].plan, str)
        spared = int(edges.shape[1] * planned[0].plan.gain)
        if thresholds.too_small("planned call", device, spared, row):
            return in_vain("too small for so many calls")
        if planned[0].plan.excess.matters(roots.counts):
            return "it would hold more memory for the backward pass"
        if any(map(known_to_be_bad, roots[:2], roots.counts[1:])):
            return "an id out of range"
        if edges.is_cuda and not has_kernels(edges.get_device()):
            return "no kernels for this GPU"
        found.extend((roots, planned[1]))
        return planned[0]

    entry, is_repeated = recomputation.decided(stock, decide)
    if isinstance(entry, str):
        return entry
    if is_repeated:
        roots = collect()
        found = [
            roots,
            None if isinstance(roots, str) else entry.guards.fetch(roots, checked=False),
        ]
        if found[1] is None:
            return "other arguments than in the forward pass"
    roots, objects = found
    result = entry.plan.run(objects)
    if settings.enabled:
        for piece in entry.plan.pieces:
            report.count(type(layer).__name__, "fused", piece)
    if stock.__name__ == "propagate":
        result = layer.update(result, **_arguments_of_update(roots))
    return (result,)


def _arguments_of_update(roots: Collected) -> dict[str, Any]:
    layer, given, arguments = roots.layer, roots.given, {}
    for name in layer.inspector.get_signature("update").param_dict:
        if name in _IDS:
            is_forward = vars(layer)["flow"] == "source_to_target"
            arguments[name] = given["edge_index"][int((_IDS[name] == "targets") == is_forward)]
        elif name in given:
            arguments[name] = given[name]
    return arguments


def _message(stock: FunctionType, device: str) -> Message:
    return Message(partial(_trace, stock), KNOWN, thresholds.shortest_row("layer", device))


def _parameters(layer: Any, stock: FunctionType) -> tuple[tuple[str, ...], ...] | None:
    """Those of each method that ``stock`` calls, or None if the layer changes how it gets there."""
    propagates, kind = stock.__name__ == "propagate", type(layer)
    if _internals(kind) != _STOCK_INTERNALS or not vars(layer).keys().isdisjoint(_INTERNALS):
        return None
    methods = ("message", "aggregate", "update") if propagates else ("edge_update",)
    signature = layer.inspector.get_signature
    names = tuple([tuple(signature(method).param_dict) for method in methods])
    if collecting.is_generated(stock):  # Perhaps for a parent class, with other parameters.
        collect, made = "collect" if propagates else "edge_collect", stock.__globals__
        if collect in vars(layer) or getattr(kind, collect) is not made[collect]:
            return None
        if set(made["CollectArgs"]._fields) != set().union(*names):
            return None
    return names


def _trace(stock: FunctionType, tracer: Tracer) -> Value:
    if (parameters := tracer.reading.observe(_parameters, _LAYER, stock)) is None:
        raise Abandon("its own version of a private method")
    if any("adj_t" in names for names in parameters):
        raise Abandon("a method that takes adj_t")
    layer, arguments = tracer.read(_LAYER), _Arguments(tracer, parameters)
    if stock.__name__ == "edge_updater":
        result = layer.edge_update(**arguments.named(parameters[0]))
    else:
        message, aggregate, update = parameters
        if any(name.endswith(("_i", "_j")) for name in {*update} - {"size_i", "size_j", *_IDS}):
            raise Abandon("update takes rows for each edge")
        if definition_of(tracer.reading.observe(_aggregate_of, _LAYER)) == (
            _BASE_MODULE,
            "aggregate",
        ):
            tracer.trace.checked_ends.add(tracer.trace.targets)
        result = layer.aggregate(
            layer.message(**arguments.named(message)), **arguments.named(aggregate)
        )
    if type(result) is not TensorStandIn:
        raise Abandon("a result that is not one tensor")
    return subject_of(result)


def _aggregate_of(layer: Any) -> Any:
    return None if "aggregate" in vars(layer) else type(layer).aggregate


def _is_none(x: object) -> bool:
    return x is None


class _Arguments:
    """The stand-ins for what a layer's methods ask for. All rows are gathered before any runs."""

    def __init__(self, tracer: Tracer, parameters: tuple[tuple[str, ...], ...]) -> None:
        self._tracer = tracer
        names = dict.fromkeys(name for method in parameters[:2] for name in method)
        given = tracer.reading[_GIVEN]
        self._made = {name: self._make(name) for name in names if name in given or name in _IDS}

    def named(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: self._made[name] for name in names if name in self._made}

    def _make(self, name: str) -> Any:
        tracer, trace, reading = self._tracer, self._tracer.trace, self._tracer.reading
        if name in _IDS:
            return tracer.tensors.stand_in(getattr(trace, _IDS[name]))
        slot = reading.derive(operator.getitem, _GIVEN, name)
        if name == "ptr" and not reading.observe(_is_none, slot):
            count = trace.node_counts[trace.targets].fake + 1
            trace.offsets = trace.input(slot, trace.empty([count], trace.targets.dtype))
            return tracer.tensors.stand_in(trace.offsets)
        if name == "edge_index":
            if reading.observe(type, slot) is not Tensor:
                raise Abandon("a method that takes the EdgeIndex")
            whole = trace.input(slot, trace.empty([2, trace.edge_count.fake], trace.targets.dtype))
            rows = [trace.sources, trace.targets]
            is_forward = vars(reading[_LAYER])["flow"] == "source_to_target"
            tracer.tensors.known_rows[whole] = rows if is_forward else rows[::-1]
            return tracer.tensors.stand_in(whole)
        if name in ("size_i", "size_j") or not name.endswith(("_i", "_j")):
            return tracer.read(slot)
        table = tracer.read_table(slot)
        return (
            table
            if table is None
            else tracer.gather(table, trace.sources if name[-1] == "j" else trace.targets)
        )
