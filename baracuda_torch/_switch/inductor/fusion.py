"""The pass for Inductor, which turns gather, multiply and scatter chains into graph operators.

It runs on the joint graph of forward and backward, so before the tensors to save are chosen, and
its operators need no autograd.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, Node

from ..._messages import forms
from ..._messages.expression import GATHER, Expression
from .. import report, thresholds
from ..semantics import STRICT
from . import matching
from .reader import Reader, Rows, rows_of, shape, value
from .rewriter import Rewriter
from .sizes import Sizes

# Grouping a list of edges by one end takes about as many launches as this many fused calls.
_CALLS_PER_GROUPING = 3


class FusionPass(CustomGraphPass):
    """Runs after the user's own pass or passes."""

    def __init__(self, earlier: Any, must_repeat: bool, may_guard: bool) -> None:
        listed = earlier if isinstance(earlier, (list, tuple)) else [earlier]
        self._earlier = list(filter(None, listed))
        self._options = must_repeat, may_guard

    def __call__(self, graph: Graph) -> None:
        for earlier in self._earlier:
            earlier(graph)
        if any(matching.is_float_sum(node) or matching.summed_dims(node) for node in graph.nodes):
            _Fuser(graph, *self._options).run()

    def uuid(self) -> Any:
        """Keys Inductor's disk cache. An earlier pass that has no key turns that off."""
        keys = [x.uuid() if isinstance(x, CustomGraphPass) else None for x in self._earlier]
        state = keys, self._options, thresholds.THRESHOLDS["compiled"], _package_digest()
        return repr(state) if all(keys) else None


@cache
def _package_digest() -> str:
    paths = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


class _Call(NamedTuple):
    """A call of ours that could take the place of a node."""

    emit: Callable[[], Node]
    edges: object  # Calls that have this in common share their groupings.
    grouped_by: tuple[Rows, ...]


def _along(emit: Callable[[], Node], source: Rows, target: Rows, both_ways: bool = False) -> _Call:
    grouped_by = (source, target) if both_ways else (target,)
    return _Call(emit, frozenset((source.end, target.end)), grouped_by)


class _Fuser:
    def __init__(self, graph: Graph, must_repeat: bool, may_guard: bool) -> None:
        self._graph, self._must_repeat = graph, must_repeat
        self._reader = reader = Reader(graph)
        self._sizes = Sizes(graph, may_guard)
        sums = filter(matching.is_float_sum, graph.nodes)
        self._sums = {node: matching.added_rows(node, reader) for node in sums}
        self._targets = [found[0] for found in self._sums.values() if found]
        gathers = (reader[x] for x in graph.nodes if x in reader and reader[x].step == GATHER)
        strict = {x.end for x in (*self._targets, *map(rows_of, gathers)) if x.rule == STRICT}
        self._rewriter = Rewriter(graph, self._sizes, strict)

    def run(self) -> None:
        by_edges: dict[object, dict[Node, _Call]] = defaultdict(dict)
        reasons: dict[Node, str] = {}
        for node in self._graph.nodes:
            call = self._sum(node) if node in self._sums else self._reduction(node)
            if isinstance(call, str):
                reasons[node] = call
            elif call and self._has_long_rows(node):
                by_edges[call.edges][node] = call
            elif call:
                reasons[node] = "no faster on such rows"
        emitters: dict[Node, Callable[[], Node]] = {}
        for calls in by_edges.values():
            # A sum that must repeat leaves Inductor in any case, and fused it stores no rows.
            is_needed = self._must_repeat and any(node in self._sums for node in calls)
            if is_needed or self._repay_their_host_time(calls):
                emitters |= {node: call.emit for node, call in calls.items()}
            else:
                reasons |= dict.fromkeys(calls, "too small")
        for node, reason in reasons.items():
            if self._must_repeat and node in self._sums:
                emitters[node] = self._eager(node)
            else:
                report.count("compiled graph", "declined", reason)
        self._rewriter.replace(emitters)

    def _row(self, node: Node) -> Any:
        """The elements that ``node`` adds up for each edge."""
        return prod(shape(node if node in self._sums else node.all_input_nodes[0])[1:])

    def _least(self, node: Node) -> Any:
        (least,) = thresholds.THRESHOLDS["compiled"].get(value(node).device.type, [None])
        return least

    def _has_long_rows(self, node: Node) -> bool:
        least = self._least(node)
        return least is not None and self._sizes.at_least(self._row(node), least.shortest_row)

    def _repay_their_host_time(self, calls: dict[Node, _Call]) -> bool:
        """Inductor's kernel is one launch, so ours must win even in a step bound by the host."""
        elements = sum(shape(x.grouped_by[0].ids)[0] * self._row(node) for node, x in calls.items())
        groupings = {rows.end for call in calls.values() for rows in call.grouped_by}
        cost = len(calls) + _CALLS_PER_GROUPING * len(groupings)
        return self._sizes.at_least(elements, cost * self._least(next(iter(calls))).elements)

    def _eager(self, node: Node) -> Callable[[], Node]:
        if found := self._sums[node]:
            return partial(self._rewriter.eager_rows, *found)
        arguments: Any = node.args
        return partial(self._rewriter.eager_sum, node.target, *arguments, **node.kwargs)

    def _sum(self, node: Node) -> _Call | str:
        if (found := self._sums[node]) is None:
            return "not whole rows by one list of ids"
        target, src = found[0], self._reader[found[1]]
        if matching.is_in_memory(src):
            return _Call(self._eager(node), node, (target,))
        call = self._aggregate(src, target) or self._end_gradient(src, target)
        if call is None:
            return "Inductor fuses it"
        # Adding a fused result to a table costs a pass over all of it.
        if matching.is_zeros(target.table) or self._sizes.at_least(src.shape[0], shape(node)[0]):
            return call
        return "fewer rows than the table has"

    def _aggregate(self, src: Expression, target: Rows) -> _Call | None:
        if (message := forms.weighted_rows(matching.as_term(src, src.dtype))) is None:
            return None
        # Inductor computes a factor for each feature on the fly, where we would have to store it.
        has_full_factor = any(factor.shape == src.shape for factor in message.factors)
        is_ready = len(message.factors) == 1 and matching.is_in_memory(message.factors[0])
        if has_full_factor and not (is_ready or self._must_repeat):
            return None
        emit = partial(self._rewriter.aggregate, message, target)
        return _along(emit, rows_of(message.rows), target)

    def _end_gradient(self, src: Expression, target: Rows) -> _Call | None:
        if term := matching.gatv2_end_gradient(src, self._reader):
            a, b = rows_of(term.gate.a), rows_of(term.gate.b)
            for other, end in ((b, a), (a, b)):
                if end.end == target.end:
                    emit = partial(self._rewriter.gatv2_end_gradient, term, other, end, target)
                    return _along(emit, other, end)
        return None

    def _reduction(self, node: Node) -> _Call | None:
        """A ``sum`` over a product of rows from both ends of the edges."""
        if not (dims := matching.summed_dims(node)) or node.args[0] not in self._reader:
            return None
        product = matching.as_term(self._reader[node.args[0]], value(node).dtype)
        rank, rewriter = len(product.shape), self._rewriter
        if dims == [0] and (term := matching.gatv2_att_gradient(product)):
            a, b = self._source_and_target(term.gate.a, term.gate.b)
            return _along(partial(rewriter.gatv2_att_gradient, term, a, b), a, b, both_ways=True)
        if dims[0] == 0 or dims != list(range(dims[0], rank)):
            return None
        if ends := forms.both_ends(product, "mul"):
            a, b = self._source_and_target(*ends)
            return _along(partial(rewriter.edge_dot, a, b, dims[0]), a, b)
        if len(dims) == 1 and (score := forms.attended(product)):
            gate, att = score
            a, b = self._source_and_target(gate.a, gate.b)
            return _along(partial(rewriter.gatv2_score, a, b, gate.slope, att), a, b)
        return None

    def _source_and_target(self, first: Expression, second: Expression) -> tuple[Rows, Rows]:
        """Either order is right. This one needs the grouping that the first sum does too."""
        a, b = rows_of(first), rows_of(second)
        summed = (x.end for x in self._targets if x.end in (a.end, b.end))
        return (b, a) if next(summed, None) == a.end else (a, b)
