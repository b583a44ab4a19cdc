"""``propagate`` under Dynamo, which cannot run our tracer.

Dynamo records the call on real rows as a graph of its own, whose inputs include all that the
message closes over. Whatever runs Dynamo's output hands us that graph, and we trace it in its turn.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch.fx import GraphModule, Node, map_arg

from .._core.native import ops
from .._messages.cache import Plans
from .._messages.program import MAX_OPERANDS
from .._messages.tracing.guards import Slot
from .._messages.tracing.trace import Abandon
from .._messages.tracing.tracer import Tracer
from .edges import Edges
from .propagate_plans import FIRST_ROOT, run_planned

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_ON_SIZES: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.sym_size.int: lambda x, dim: x.size(dim),
    torch.sym_float: lambda size: size * 1.0,
    torch.sym_sum: sum,
    torch.sym_sqrt: lambda size: size**0.5,
}


def run_compiled(call: Callable[[], Tensor], reduce: str | None, must_fuse: bool) -> Tensor:
    """``call`` runs ``on_real_rows`` under Dynamo. After a graph break it is called as it is."""
    return dynamo_bypassing_wrapper(partial(_planned, reduce, must_fuse), call)


def _planned(reduce: str | None, must_fuse: bool, call: Any) -> Any:
    if not isinstance(call, GraphModule):
        return call
    if "baracuda" not in call.meta:  # A backend may run the graph at every call.
        call.meta["baracuda"] = _Recorded(call.graph)
    return partial(call.meta["baracuda"].run, call, reduce, must_fuse)


class _Recorded:
    """The graph of ``on_real_rows``. It ends with a formula on the message's rows."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        inputs = graph.find_nodes(op="placeholder")
        # A float that may change arrives in a tensor.
        reads = graph.find_nodes(op="call_method", target="item")
        items = [x for x in reads if x.args[0] in inputs]
        self._floats = [inputs.index(item.args[0]) for item in items]
        self._positions = {node: position for position, node in enumerate(inputs + items)}
        (results,) = graph.find_nodes(op="output")[0].args
        (final,) = results
        self._rows = final.args[0]
        self._edges: Any = Edges(*final.args[MAX_OPERANDS:-2])  # Of nodes, and fixed counts.
        # Dynamo leaves behind sizes that nothing reads, so those are computed on demand.
        self._steps = [
            node
            for node in graph.nodes
            if node.op != "output" and node is not final and node not in self._positions
            if not isinstance(node.meta.get("example_value"), _NUMBERS)
        ]
        self._plans: dict[Any, Plans] = {}

    def _is_gather(self, node: Any) -> bool:
        if node.target is not ops.index_select.default:
            return False
        table, dim, ids = node.args
        return table in self._positions and dim == 0 and ids in self._edges[:2]

    def _evaluated(self, inputs: tuple[Any, ...], node: Any) -> Any:
        """An input, or a count that the graph takes from the shape of one."""
        if node in self._positions:
            return inputs[self._positions[node]]
        first, *others = map_arg(node.args, partial(self._evaluated, inputs))
        if node.op == "call_method":
            return getattr(first, node.target)(*others)
        return node.target(first, *others)

    def run(self, call: GraphModule, reduce: str | None, must_fuse: bool, *inputs: Any) -> Any:
        edges = Edges(*map_arg(tuple(self._edges), partial(self._evaluated, inputs)))
        result = run_planned(
            lambda key: self._plans.setdefault(key, Plans()),
            self._message,
            (*inputs, *(inputs[position].item() for position in self._floats)),
            edges,
            reduce,
            must_fuse,
            both_ways=lambda: edges,
            unplanned=lambda: call(*inputs)[0],
        )
        return (result,)

    def _message(self, tracer: Tracer) -> Any:
        made: dict[Node, Any] = {}
        ends = {
            self._edges.sources: tracer.trace.sources,
            self._edges.targets: tracer.trace.targets,
        }

        def slot(node: Node) -> Slot:
            return Slot(FIRST_ROOT + self._positions[node])

        def stand_in(x: Any) -> Any:
            if isinstance(x, Node):
                if x not in made:
                    made[x] = tracer.read(slot(x)) if x in self._positions else step(x)
                return made[x]
            if isinstance(x, slice):
                return slice(*stand_in((x.start, x.stop, x.step)))
            if isinstance(x, (tuple, list)):  # FX has a subclass of list.
                return (tuple if isinstance(x, tuple) else list)(map(stand_in, x))
            return x

        def step(node: Any) -> Any:
            if self._is_gather(node):
                return tracer.gather(tracer.read_table(slot(node.args[0])), ends[node.args[2]])
            options = {name: stand_in(x) for name, x in node.kwargs.items()}
            return _call(tracer, node, stand_in(node.args), options)

        stand_in(self._steps)
        return stand_in(self._rows)


def _call(tracer: Tracer, node: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    target = node.target
    if node.op == "call_method" and target.startswith("__"):  # As Dynamo spells `abs(x)`.
        return getattr(type(args[0]), target)(*args)
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    if node.op != "call_function":
        raise Abandon("a custom Function, or control flow on tensors")
    if target is getattr or getattr(target, "__module__", None) == operator.add.__module__:
        return target(*args)
    if target in _ON_SIZES:
        return _ON_SIZES[target](*args)
    return tracer.call(tracer.reading.constant(target), args, kwargs)
