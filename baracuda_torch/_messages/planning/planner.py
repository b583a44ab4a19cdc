"""Cuts a trace into fused pieces and ordinary calls on real tensors.

It works back from the result and the effects. A value that is needed in memory is made by a kernel
if that can take in the steps before it, and otherwise by the call that the code itself made.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.checks import FLOATS
from ..._ops.aggregate import dot_ends, sum_messages
from ..._ops.aggregate_extremum import pick_messages
from ..._ops.direct_graph import layer_edges
from ..._ops.edges import accumulator_of
from ..._ops.graph_attention import score_edges
from .. import forms
from ..expression import GATHER, STORED, Expression
from ..lowering import Leaf, lower
from ..program import Place, Result
from ..tracing import calls
from ..tracing.numbers import Numbers
from ..tracing.trace import INPUT, Trace, Value, map_values
from . import memory, pieces, reductions
from .copies import copy_of, no_view
from .extremum import extremum_of_rows
from .gain import spared_by_each_call
from .merging import FormulaCall, with_merged_formulas
from .plan import Plan
from .reader import Reader, row_size, unviewed
from .reductions import IntoNodes
from .saving import gradient_receivers, saved_operands

_TAKE_SHAPES = (torch.reshape, torch.ones, Tensor.expand)


class Rules(NamedTuple):
    """What the planner may assume.

    Attributes:
        dense_ends: the ids of the ends that have more edges than nodes.
        shortest_row: a piece with shorter rows does not repay a grouping of its own.
        edges: the grouping, if the caller has one. Without it the plan stands in for PyTorch's
            calls: it refuses bad ids, shares ties as they do, and lets the program overwrite
            whatever they would not have saved.
    """

    dense_ends: set[Value]
    shortest_row: int = 0
    edges: Value | None = None


def plan(trace: Trace, result: Value, rules: Rules, numbers: Numbers) -> Plan:
    effects = [value for value in trace.values if value.has_effect]
    # What the program can get hold of is real, and every later step goes through it.
    given_out = [result, *(x for store in effects if store.name == "store" for x in store.inputs)]
    escaped = {x for value in given_out if value.is_tensor for x in value.aliased()}
    for value in trace.values:
        if found := reductions.into_nodes(trace, value):
            trace.checked_ends.add(found.ids)
    known = _Known(frozenset(escaped), frozenset(), 0)
    while True:
        cut = _Cut(trace, rules, escaped, known, numbers.fixed)
        final = [cut.real(value) for value in (*effects, result)][-1]
        if (learnt := cut.learnt()) == known:
            for call in cut.calls:
                takes_shape = call.function in _TAKE_SHAPES and call.args
                if takes_shape and type(call.args[-1]) is tuple:
                    call.args = *call.args[:-1], numbers.with_open_sizes(call.args[-1])
            excess, planned = cut.excess(), with_merged_formulas(cut.calls)
            gain = spared_by_each_call(trace, cut.made, planned, "a formula" in cut.pieces)
            return Plan(planned, final, cut.pieces, cut.unfused, excess, gain)
        known = learnt


class _Known(NamedTuple):
    """What one attempt at a cut tells the next. Each field only grows."""

    held: frozenset[Value]  # In memory anyway, so cheaper to read than to compute again.
    held_ends: frozenset[Value]
    pieces: int


class _Cut:
    def __init__(
        self,
        trace: Trace,
        rules: Rules,
        escaped: set[Value],
        known: _Known,
        fixed: Callable[[Value], Any],
    ) -> None:
        self._trace, self._rules, self._escaped, self._known = trace, rules, escaped, known
        self._reader = Reader(trace, known.held, known.held_ends, rules.dense_ends, fixed)
        self._stands_in = rules.edges is None
        self._real: dict[Value, Value] = {}
        self._emitted: dict[Any, Any] = {}
        self._held_ends = set(known.held_ends)
        self._read_backward: list[Expression] = []
        self._as_they_were: list[Value] = []
        self._keeps_grouping = False
        self.calls: list[Value] = []
        self.pieces: list[str] = []
        self.unfused: list[str] = []

    @property
    def made(self) -> Collection[Value]:
        return self._real.keys()

    def learnt(self) -> _Known:
        if self.pieces and not self._known.pieces:  # With a grouping at hand, more will fuse.
            return self._known._replace(pieces=1)
        computed = {x for x in self._trace.values if x in self._real and x.name != "index_select"}
        held = self._known.held | computed
        return _Known(held, frozenset(self._held_ends), max(self._known.pieces, len(self.pieces)))

    def excess(self) -> memory.Excess:
        if not self._stands_in:
            return memory.Excess()
        made = self._real, self._as_they_were, self._read_backward
        return memory.excess(self._trace, *made, self._keeps_grouping)

    def real(self, value: Value) -> Value:
        """The call that leaves ``value`` in memory."""
        if value.name == INPUT:
            return value
        if value not in self._real:
            self._real[value] = self._fused(value) or self._ordinary(value)
        return self._real[value]

    def _ordinary(self, value: Value) -> Value:
        function, given = value.function, value.args
        is_moved = value.name == "moved linear" and value.args[1].requires_grad
        if is_moved and self._stands_in and given[0].name == "masked":
            # One copy of the table then serves both ends.
            (table, unread), function = given[0].args, pieces.linear_of_read_rows
            given = table, *given[1:], unread
        args, kwargs = map_values(self.real, (given, value.kwargs))
        if is_moved:
            args = self._safe(given[0]), *args[1:]  # PyTorch saves the result of a `cat`.
        self.calls.append(Value(value.name, function, args, kwargs, value.fake))
        self.calls[-1].has_effect = value.has_effect
        self._as_they_were.append(value)
        is_own_step = value.name not in calls.POINTWISE | calls.ALIASES | {"moved linear", "masked"}
        reads_rows = any(self._trace.is_per_edge(x) and x.dtype in FLOATS for x in value.inputs)
        if (is_own_step and reads_rows) or any(map(self._made_for_this, value.inputs)):
            self.unfused.append(value.name)
        return self.calls[-1]

    def _made_for_this(self, x: Value) -> bool:
        """Whether ``x`` is rows that a kernel could have computed on its way."""
        return (found := self._reader.expand(x)) is not None and found.has_gathers

    def _emit(self, function: Any, *args: Any) -> Value:
        if (key := (function, args)) not in self._emitted:
            self._emitted[key] = Value("piece", function, args, {}, None)
            self.calls.append(self._emitted[key])
        return self._emitted[key]

    def _piece(self, name: str, function: Any, *args: Any) -> Value:
        """Unlike a helper's, its result is never shared: the code may overwrite it."""
        self.pieces.append(name)
        self.calls.append(Value(name, function, args, {}, None))
        return self.calls[-1]

    def _edges(self) -> Value:
        if self._rules.edges:
            return self._rules.edges
        ends = self._ends()
        counts = [self._trace.node_counts[end] for end in ends]
        # Each piece would otherwise group by source for itself in the backward pass.
        both_ways = self._known.pieces > 1 and any(x.requires_grad for x in self._trace.values)
        adds_loops = False
        return self._emit(layer_edges, *ends, *counts, adds_loops, both_ways)

    def _ends(self) -> list[Value]:
        """An end that the code never looks at may hold anything, so the other takes its place."""
        trace = self._trace
        ends = [end for end in (trace.sources, trace.targets) if end in trace.checked_ends]
        return ends * (2 // len(ends))

    def _fused(self, value: Value) -> Value | None:
        if not value.is_tensor or value.dtype not in FLOATS or not value.fake.numel():
            return None
        if found := reductions.into_nodes(self._trace, value):
            if value.name != reductions.SCATTER or value in self._escaped:
                return self._into_nodes(found, value)
            if (key := (found, value.dtype)) not in self._emitted:  # As a deviation's mean is.
                self._emitted[key] = self._into_nodes(found, value)
            return self._emitted[key]
        if dims := reductions.summed_dims(self._trace, value):
            return self._within_rows(dims, value)
        if value.name == reductions.KEPT_EDGES:
            return self._formula(self._reader.describe(value.inputs[0]), Place.EDGE, value)
        if value.name == reductions.EDGE_SOFTMAX:
            return self._softmax(value)
        is_laid_out = value.fake.is_contiguous() or not self._stands_in
        if value.name in (*calls.POINTWISE, "linear") and is_laid_out:
            return self._rows(value)
        if value.name in calls.ALIASES and not self._stands_in:  # Such as one column of a product.
            x = self._reader.expand(value)
            return self._rows(value) if x and unviewed(x).step not in (GATHER, STORED) else None
        return None

    def _pays(self, x: Expression | Value) -> bool:
        if not self._trace.checked_ends:
            return False
        return row_size(x) >= self._rules.shortest_row or self._known.pieces > 0

    def _rows(self, value: Value) -> Value | None:
        if (x := self._reader.expand(value)) is None:
            return None
        if x.step == GATHER:  # Of a table that a Linear has moved to.
            self.pieces.append("a Linear on the nodes")
            return self._ordinary(x.origin)
        # On real rows alone, PyTorch's own kernels are as good.
        if self._stands_in and not (x.has_gathers and self._pays(x)):
            return None
        return self._formula(x, Place.EDGE, value)

    def _softmax(self, value: Value) -> Value | None:
        scores = value.args[0]
        if self._trace.targets not in self._trace.checked_ends or not self._pays(value):
            return None
        scores = self._as(scores, value.dtype)
        shares = self._piece("segment_softmax", pieces.softmax_at_targets, scores, self._edges())
        return self._emit(torch.clone, shares) if value in self._escaped else shares

    def _into_nodes(self, found: IntoNodes, value: Value) -> Value | None:
        trace = self._trace
        x = unviewed(self._reader.describe(found.rows))
        is_extremum = found.reduce in ("max", "min")
        # PyTorch's sum of real rows is one pass each way. Its other reductions are several.
        beats_pytorch = found.reduce != "sum" and (
            self._known.pieces or (is_extremum and value.requires_grad)
        )
        if self._stands_in and x.step == STORED and not beats_pytorch:
            return None
        # Adding the sums to a table is a pass over all of it.
        if not self._pays(x) or (found.start and found.ids not in self._rules.dense_ends):
            return None
        place = Place.TARGET if found.ids is trace.targets else Place.SOURCE
        fused = self._aggregate(x, found, value) if place is Place.TARGET else None
        fused = fused or self._over_total(x, found, value)
        fused = fused or self._extremum_of_rows(x, found, value)
        fused = fused or self._formula(x, place, value, found.reduce)
        if found.start:
            return self._emit(torch.add, fused, self.real(found.start))  # In the strides of fused.
        return fused

    def _extremum_of_rows(self, x: Expression, found: IntoNodes, value: Value) -> Value | None:
        """A formula would keep the rows, which only costs nothing if another call does too."""
        is_extremum = found.reduce in ("max", "min") and found.ids is self._trace.targets
        if not (is_extremum and self._stands_in and x.step == STORED and value.requires_grad):
            return None
        if not x.origin.fake.is_contiguous() or memory.is_saved_by_another(
            self._trace, x.origin, value
        ):
            return None
        self._keeps_grouping = True
        rows = self.real(x.origin)
        fused = self._piece("a formula", extremum_of_rows, rows, self._edges(), found.reduce)
        return self._shaped(fused, x.shape[1:], value)

    def _over_total(self, x: Expression, found: IntoNodes, value: Value) -> Value | None:
        """A softmax's division, made after the sum. The sum and the total then share a pass."""
        if found[1:3] != (self._trace.targets, "sum") or value.dtype == torch.float16:
            return None
        for factor, shares in forms.factor_pairs(x):
            if not isinstance(shares, Expression) or shares.step != "div":
                continue
            weights, total = shares.operands[0], forms.gathered(shares.operands[1])
            if total is None or total.table.origin not in self._trace.totals:
                continue
            if total.shape == shares.shape == x.shape and total.dtype == value.dtype:
                product = Expression("mul", (factor, weights), x.shape, x.dtype, None)
                totals = self._reshaped(self.real(total.table.origin), x.shape[1:], value.shape[1:])
                sums = self._formula(product, Place.TARGET, value)
                return self._emit(torch.div, sums, totals)
        return None

    def _aggregate(self, x: Expression, found: IntoNodes, value: Value) -> Value | None:
        message, is_sum = forms.weighted_rows(x), found.reduce in ("sum", "mean")
        if not message or message.rows.ids.origin is not self._trace.sources:
            return None
        rows, factors, scale = message
        if any(unviewed(factor).step not in (GATHER, STORED) for factor in factors):
            return None
        regroups = len(factors) > 1 or scale != 1
        if regroups and (not factors or any(factor.shape == x.shape for factor in factors)):
            return None
        # Only a formula makes no tensor on the way, and hides a skipped edge's NaN from gradients.
        widths = value.dtype, accumulator_of(value.dtype)
        are_ready = all(unviewed(y).step == STORED and y.dtype in widths for y in factors)
        if not self._stands_in and (regroups or not are_ready):
            return None
        if not is_sum and (regroups or value.requires_grad or not self._stands_in):
            return None
        if rows.dtype != value.dtype and rows.ids.origin not in self._rules.dense_ends:
            return None
        saved = self._newly_saved(x)
        table = self._table(rows, value.dtype, saved)
        weight = self._weight(factors, scale, x, saved) if factors else None
        edges, mean = self._edges(), found.reduce == "mean"
        if not is_sum:
            fused = self._piece("aggregate", _extremum, table, weight, edges, found.reduce == "min")
        elif self._stands_in:
            ids = self._trace.sources, self._trace.targets
            fused = self._piece("aggregate", pieces.weighted_sum, table, weight, edges, *ids, mean)
        else:
            fused = self._piece("aggregate", _sum, table, weight, edges, mean)
        return self._shaped(fused, x.shape[1:], value)

    def _weight(
        self, factors: tuple[Expression, ...], scale: float, x: Expression, saved: set[Any]
    ) -> Value:
        dims = max(forms.weight_dims(factor.shape, x.shape) or 1 for factor in factors)
        # A product of factors could leave the range of float16.
        dtype = x.dtype if len(factors) == 1 and scale == 1 else accumulator_of(x.dtype)
        dtype = dtype if self._stands_in else factors[0].dtype
        weights = []
        for factor in factors:
            stored = unviewed(factor)
            weight = self._as(stored.origin, dtype)
            if stored.step == STORED:
                weight = self._kept(stored, weight, saved)
            weights.append(self._reshaped(weight, stored.shape[1:], factor.shape[1:dims]))
        product = reduce(partial(self._emit, operator.mul), weights)
        return product if scale == 1 else self._emit(operator.mul, product, scale)

    def _within_rows(self, dims: set[int], value: Value) -> Value | None:
        x = self._reader.describe(value.inputs[0])
        if self._stands_in and not (x.has_gathers and self._pays(x)):
            return None
        sums_last = value.name == "sum" and dims == {len(x.shape) - 2}
        if sums_last and (fused := self._score(x, value)):
            return self._shaped(fused, x.shape[1:-1], value)
        if value.name == "mean":
            count = prod(x.shape[1 + dim] for dim in dims)
            x = Expression("div", (x, count), x.shape, x.dtype, None)
        return self._formula(x, Place.EDGE, value, summed=dims)

    def _score(self, x: Expression, value: Value) -> Value | None:
        attended = forms.attended(x)
        ends = attended[0][:2] if attended else forms.both_ends(x, "mul")
        by_ids = {rows.ids.origin: rows for rows in ends or ()}
        if len(by_ids) < 2 or (attended and attended[1].step != STORED):
            return None
        converts = any(rows.dtype != value.dtype for rows in by_ids.values())
        if converts and not by_ids.keys() <= self._rules.dense_ends:
            return None
        saved = self._newly_saved(x)
        a, b = (self._table(by_ids[end], value.dtype, saved) for end in self._ends())
        if not attended:
            return self._piece("edge_dot", dot_ends, a, b, self._edges())
        (*_, slope), att = attended
        kept = self._kept(att, self._as(att.origin, value.dtype), {att})
        row = self._emit(torch.reshape, kept, x.shape[1:])
        return self._piece("gatv2_score", score_edges, a, b, row, self._edges(), slope)

    def _formula(
        self, x: Expression, into: Place, value: Value, reduce: str = "sum", summed: Any = ()
    ) -> Value:
        if (lowered := lower(x)) is None:
            return self._formula(self._reader.without_views(x), into, value, reduce, summed)
        term, leaves, groups, row = lowered
        gone = {dim for index in summed for dim in groups[index]}
        row = tuple(1 if dim in gone else size for dim, size in enumerate(row))
        places = tuple(map(self._place, leaves))
        result = Result(term, into, value.dtype, reduce, row if gone else None, self._stands_in)
        if into is Place.EDGE and not gone and self._keeps_result(x, value):
            result, saved = result._replace(kept=True), set()
            self._read_backward.append(self._reader.stored(value))
        else:
            saved = self._newly_saved(x, reduce in ("max", "min"))
        receivers = gradient_receivers(x)
        self._keeps_grouping |= bool(receivers)
        operands = [self._operand(leaf, saved, leaf.expression.key in receivers) for leaf in leaves]
        formula = FormulaCall(result, places, lowered.row, bool(receivers))
        fused = self._piece("a formula", formula, self._edges(), *operands)
        return self._shaped(fused, row, value)

    def _keeps_result(self, x: Expression, value: Value) -> bool:
        """Whether the result, which PyTorch keeps, is all that backward needs, and is no larger."""
        if not (self._stands_in and value.requires_grad and value.name == x.step):
            return False
        if x.step not in memory.SAVE_RESULT or saved_operands(x.operands[0])[0]:
            return False
        has_rows = any(part.step == STORED and part.shape == x.shape for part in x.parts())
        return has_rows or memory.is_saved_by_another(self._trace, value, value)

    def _place(self, leaf: Leaf) -> Place:
        if leaf.expression.step == STORED:
            return Place.EDGE if leaf.has_rows else Place.SHARED
        return Place.SOURCE if leaf.expression.ids.origin is self._trace.sources else Place.TARGET

    def _operand(self, leaf: Leaf, saved: set[Any], has_gradient: bool) -> Value:
        x = leaf.expression
        if x.step == GATHER:
            tensor, origin = self._table(x, x.dtype, saved), x.table.origin
        else:
            tensor, origin = self._kept(x, self.real(x.origin), saved), x.origin
        if origin.requires_grad and not has_gradient:
            tensor = self._emit(Tensor.detach, tensor)
        if leaf.has_rows:
            return self._reshaped(tensor, x.shape[1:], leaf.row)
        return tensor if x.shape == leaf.row else self._emit(torch.reshape, tensor, leaf.row)

    def _table(self, rows: Expression, dtype: torch.dtype, saved: set[Any]) -> Value:
        end, table = rows.ids.origin, self._as(rows.table.origin, dtype)
        if rows.key not in saved:
            return table
        if self._stands_in and end not in self._rules.dense_ends:
            self._held_ends.add(end)  # Its rows take less memory than the table.
        return self._kept(rows.table, table, {rows.table})

    def _newly_saved(self, x: Expression, recomputed: bool = False) -> set[Any]:
        saved, new = saved_operands(x, recomputed)
        self._read_backward += (part for part in x.parts() if part.key in saved)
        return new

    def _kept(self, x: Expression, tensor: Value, saved: set[Any]) -> Value:
        """``tensor``, which holds ``x``, made safe if it is saved."""
        return self._safe(x.origin) if x in saved and tensor is self.real(x.origin) else tensor

    def _safe(self, x: Value) -> Value:
        """``x`` in memory, as a copy if the program could overwrite it before the backward pass."""
        is_exposed = any(y.name == INPUT or y in self._escaped for y in x.aliased())
        return self._emit(copy_of, self.real(x)) if self._stands_in and is_exposed else self.real(x)

    def _as(self, x: Value, dtype: torch.dtype) -> Value:
        return self.real(x) if x.dtype == dtype else self._emit(Tensor.to, self.real(x), dtype)

    def _reshaped(self, x: Value, row: tuple[int, ...], wanted: tuple[int, ...]) -> Value:
        return x if row == wanted else self._emit(torch.reshape, x, (-1, *wanted))

    def _shaped(self, fused: Value, row: tuple[int, ...], value: Value) -> Value:
        shaped = self._reshaped(fused, row, value.shape[1:])
        is_seen_as_view = self._stands_in and shaped is not fused and value in self._escaped
        return self._emit(no_view, shaped) if is_seen_as_view else shaped


def _sum(x: Tensor, weight: Tensor | None, edges: Any, mean: bool) -> Tensor:
    return sum_messages(x, weight, *edges, mean)


def _extremum(x: Tensor, weight: Tensor | None, edges: Any, smallest: bool) -> Tensor:
    return pick_messages(x, weight, *edges, smallest, False)[0]
