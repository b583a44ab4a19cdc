"""The pass for Inductor, which turns gathers, pointwise steps and sums into graph operators.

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

from ..._core.ids import IdRule
from ..._messages import forms
from ..._messages.expression import GATHER, Expression
from ..._messages.program import Place
from ..._messages.terms import in_order
from .. import report, thresholds
from . import matching
from .formulas import Formula, leaves_no_rows, read_formula, shared_walks
from .reader import Reader, Rows, rows_of, shape, value
from .rewriter import Rewriter
from .sizes import Sizes

# Grouping a list of edges by one end takes about as many launches as this many fused calls.
_CALLS_PER_GROUPING = 3
# The kernel interprets each step of a formula, where Inductor's has them compiled in.
_MOST_STEPS = 12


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
        state = keys, self._options, thresholds.THRESHOLDS, _package_digest()
        return repr(state) if all(keys) else None


@cache
def _package_digest() -> str:
    paths = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


class _Call(NamedTuple):
    """A call of ours that could take the place of a node."""

    emit: Callable[[], Node]
    edges: object  # Calls that have this in common share their groupings.
    grouped_by: Rows


class _Fuser:
    def __init__(self, graph: Graph, must_repeat: bool, may_guard: bool) -> None:
        self._graph, self._must_repeat = graph, must_repeat
        self._reader = reader = Reader(graph)
        self._sizes = Sizes(graph, may_guard)
        sums = filter(matching.is_float_sum, graph.nodes)
        self._sums = {node: matching.added_rows(node, reader) for node in sums}
        self._targets = [found[0] for found in self._sums.values() if found]
        gathers = (reader[x] for x in graph.nodes if x in reader and reader[x].step == GATHER)
        rows = *self._targets, *map(rows_of, gathers)
        strict = {x.end for x in rows if x.rule == IdRule.STRICT}
        self._rewriter = Rewriter(graph, self._sizes, strict)
        self._other_ends: dict[Any, Rows] = {}

    def run(self) -> None:
        by_edges: dict[object, dict[Node, _Call]] = defaultdict(dict)
        reasons: dict[Node, str] = {}
        formulas = []
        for node in self._graph.nodes:
            call = self._sum(node) if node in self._sums else self._reduction(node)
            if isinstance(call, str):
                reasons[node] = call
            elif isinstance(call, Formula):
                formulas.append(call)
            elif call and (self._has_to_leave(node) or self._has_long_rows(node, "compiled")):
                by_edges[call.edges][node] = call
            elif call:
                reasons[node] = "no faster on such rows"
        reasons |= {x.node: "Inductor fuses it" for x in formulas if x.node in self._sums}
        for walk in self._walks(formulas, {node for calls in by_edges.values() for node in calls}):
            target = next(x.ends[0] for x in walk if x.node in self._sums)
            for x in walk:
                emit = partial(self._rewriter.formula, walk, x)
                end = x.ends[0] if reasons.pop(x.node, None) else target
                by_edges[x.edges][x.node] = _Call(emit, x.edges, end)
        emitters: dict[Node, Callable[[], Node]] = {}
        for calls in by_edges.values():
            if any(map(self._has_to_leave, calls)) or self._repay_their_host_time(calls):
                emitters |= {node: call.emit for node, call in calls.items()}
            else:
                reasons |= dict.fromkeys(calls, "too small")
        for node, reason in reasons.items():
            if self._has_to_leave(node):
                emitters[node] = self._eager(node)
            else:
                report.count("compiled graph", "declined", reason)
        self._rewriter.replace(emitters)

    def _has_to_leave(self, node: Node) -> bool:
        """A sum that must repeat leaves Inductor in any case, and fused it stores no rows."""
        return self._must_repeat and node in self._sums

    def _walks(self, formulas: list[Formula], others: set[Node]) -> list[list[Formula]]:
        """Inductor needs no atomics for a ``sum``, so that only rides along with a scatter."""
        order = {node: position for position, node in enumerate(self._graph.nodes)}
        while True:
            walks = [
                w for w in shared_walks(formulas, order) if any(x.node in self._sums for x in w)
            ]
            if self._must_repeat:
                return walks
            replaced = others | {x.node for walk in walks for x in walk}
            kept = [x for x in formulas if x.node in replaced and self._clearly_wins(x, replaced)]
            if len(kept) == len(formulas):
                return walks
            formulas = kept

    def _clearly_wins(self, formula: Formula, replaced: set[Node]) -> bool:
        node, kind = formula.node, "compiled formula"
        steps = sum(bool(term.arguments) for term in in_order([formula.result.term]))
        if steps > _MOST_STEPS or not leaves_no_rows(formula, replaced, self._reader):
            return False
        if not self._has_long_rows(node, kind):
            return False
        row, least = self._row(node), self._least(node, kind)
        elements = shape(formula.ends[0].ids)[0] * row
        # The least that Inductor could save in place of our operands is a mask, of a byte each.
        # This also leaves it the sums of stored rows, which gain too little to repay a grouping.
        read = (x for x in formula.operands if x.place is not Place.SHARED)
        return (
            self._sizes.at_least(elements, least.elements)
            and self._sizes.at_least(0, row % max(least.shortest_row, 1))
            and self._sizes.at_least(elements, sum(prod(x.shape) * x.dtype.itemsize for x in read))
        )

    def _row(self, node: Node) -> Any:
        """The elements that ``node`` adds up for each edge."""
        return prod(shape(node if node in self._sums else node.all_input_nodes[0])[1:])

    def _least(self, node: Node, kind: str) -> Any:
        (least,) = thresholds.THRESHOLDS[kind].get(value(node).device.type, [None])
        return least

    def _has_long_rows(self, node: Node, kind: str) -> bool:
        least = self._least(node, kind)
        return least is not None and self._sizes.at_least(self._row(node), least.shortest_row)

    def _repay_their_host_time(self, calls: dict[Node, _Call]) -> bool:
        """Inductor's kernel is one launch, so ours must win even in a step bound by the host."""
        elements = sum(shape(x.grouped_by.ids)[0] * self._row(node) for node, x in calls.items())
        groupings = {call.grouped_by.end for call in calls.values()}
        cost = len(calls) + _CALLS_PER_GROUPING * len(groupings)
        least = self._least(next(iter(calls)), "compiled")
        return self._sizes.at_least(elements, cost * least.elements)

    def _eager(self, node: Node) -> Callable[[], Node]:
        if found := self._sums[node]:
            return partial(self._rewriter.eager_rows, *found)
        arguments: Any = node.args
        return partial(self._rewriter.eager_sum, node.target, *arguments, **node.kwargs)

    def _sum(self, node: Node) -> _Call | Formula | str:
        if (found := self._sums[node]) is None:
            return "not whole rows by one list of ids"
        target, src = found[0], self._reader[found[1]]
        if matching.is_in_memory(src):
            return _Call(self._eager(node), node, target)
        call = self._aggregate(src, target) or self._formula(node, src, target)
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
        if has_full_factor and not is_ready:
            return None
        emit = partial(self._rewriter.aggregate, message, target)
        return self._along(emit, rows_of(message.rows), target)

    def _formula(self, node: Node, src: Expression, target: Rows | None) -> Formula | None:
        formula = read_formula(node, matching.as_term(src, value(node).dtype), target, self._reader)
        if formula and len(ends := formula.ends) == 2:
            self._note_ends(*ends)
        elif formula and ends[0].end in self._other_ends:  # Those edges may be grouped already.
            ends.append(self._other_ends[ends[0].end])
        return formula

    def _along(self, emit: Callable[[], Node], source: Rows, target: Rows) -> _Call:
        self._note_ends(source, target)
        return _Call(emit, frozenset((source.end, target.end)), target)

    def _note_ends(self, a: Rows, b: Rows) -> None:
        self._other_ends |= {a.end: b, b.end: a}

    def _reduction(self, node: Node) -> _Call | Formula | None:
        """A ``sum`` of rows that are made from gathers."""
        if not (dims := matching.summed_dims(node)) or node.args[0] not in self._reader:
            return None
        product = matching.as_term(self._reader[node.args[0]], value(node).dtype)
        if dims[0] and dims == list(range(dims[0], len(product.shape))):
            if ends := forms.both_ends(product, "mul"):
                a, b = self._source_and_target(*ends)
                return self._along(partial(self._rewriter.edge_dot, a, b, dims[0]), a, b)
            if len(dims) == 1 and (score := forms.attended(product)):
                gate, att = score
                a, b = self._source_and_target(gate.a, gate.b)
                return self._along(partial(self._rewriter.gatv2_score, a, b, gate.slope, att), a, b)
        is_plain = value(node).is_contiguous() and not node.kwargs.get("dtype")
        is_on_edges = any(shape(x.ids) == product.shape[:1] for x in self._targets)
        return self._formula(node, product, None) if is_plain and is_on_edges else None

    def _source_and_target(self, first: Expression, second: Expression) -> tuple[Rows, Rows]:
        """Either order is right. This one needs the grouping that the first sum does too."""
        a, b = rows_of(first), rows_of(second)
        summed = (x.end for x in self._targets if x.end in (a.end, b.end))
        return (b, a) if next(summed, None) == a.end else (a, b)
