"""Emits our operators into a graph of ATen calls, and groups each list of edges only once."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..._core.ids import IdRule
from ..._core.native import ops
from ..._messages.expression import Expression
from ..._messages.forms import WeightedRows, weight_dims
from ..._messages.program import MAX_OPERANDS, Place
from ..._messages.schedule import schedule
from ..._messages.terms import operand, substituted
from .. import compiled_operators as operators
from .formulas import Formula
from .matching import is_written_input, is_zeros
from .reader import CONVERT, Rows, argument, aten, rows_of, shape, symbolic, value
from .sizes import Sizes

# What the partitioner and the debugging tools read of a node's place in the program.
_PLACE = ("partitioner_tag", "recompute", "ac_graph_id", "stack_trace", "seq_nr", "custom")
_WIDE_FROM = 2**30  # Edges and nodes in all. Short of int32's end, for a size that is a guess.


class Rewriter:
    """Its public methods each emit what takes the place of the node that ``replace`` is at."""

    def __init__(self, graph: Graph, sizes: Sizes, strict: set[Any]) -> None:
        """``strict`` are ends that some call refuses if negative. The others then may as well."""
        self._graph, self._sizes, self._strict = graph, sizes, strict
        self._shared: dict[Any, Any] = {}  # Sizes, checked ids and groupings, each made once.
        self._results: dict[Node, Node] = {}  # Of formulas, by the node that each replaces.

    def replace(self, emitters: dict[Node, Callable[[], Node]]) -> None:
        results = {}
        for node in list(self._graph.nodes):
            if isinstance(value(node), torch.SymInt):
                self._shared.setdefault(symbolic(value(node)), node)
            if node in emitters:
                self._at = node
                with self._graph.inserting_before(node):
                    results[node] = self._cast(emitters[node](), value(node).dtype)
        # Only now, since expressions name the nodes as they were.
        for node, result in results.items():
            node.replace_all_uses_with(result)
            self._graph.erase_node(node)
        if results:
            self._graph.eliminate_dead_code()

    def eager_sum(self, op: Any, table: Any, *args: Any, **kwargs: Any) -> Node:
        """In place for an input that the program writes, which then need not be copied."""
        in_place = operators.EAGER_IN_PLACE.get(op)
        before, after = (list(map(symbolic, value(x).stride())) for x in (table, self._at))
        if in_place is None or before != after or not is_written_input(table):
            return self._emit(operators.EAGER[op], table, *args, **kwargs)
        _, *parameters = in_place._schema.arguments
        named = {x.name: x.default_value for x in parameters}
        named |= dict(zip(named, args)) | kwargs | {"_self_base_index": 0, "_all_bases": [table]}
        return self._emit(
            operator.getitem, self._emit(auto_functionalized_v2, in_place, **named), 1
        )

    def eager_rows(self, target: Rows, src: Node) -> Node:
        table = argument(self._at, 0, "self")
        if target.rule == IdRule.WRAP:
            return self.eager_sum(aten.index_put.default, table, [target.ids], src, True)
        return self.eager_sum(aten.index_add.default, table, 0, target.ids, src)

    def aggregate(self, message: WeightedRows, target: Rows) -> Node:
        source, weight = rows_of(message.rows), None
        dtype = torch.promote_types(message.rows.dtype, value(self._at).dtype)
        wide = torch.promote_types(dtype, torch.float32)
        # Factors are regrouped here, which in float16 could leave its small range.
        x = self._cast(
            source.table, wide if dtype == torch.float16 and message.scale != 1 else dtype
        )
        if message.factors:
            weight, *others = (factor.origin for factor in message.factors)
            for factor in others:
                weight = self._emit(aten.mul.Tensor, self._cast(weight, wide), factor)
            rows = (shape(weight)[0], *shape(x)[1:])
            ones = list(range(weight_dims(shape(weight), rows) or 0, len(rows)))
            weight = self._emit(aten.squeeze.dims, weight, ones) if ones else weight
            if not (value(weight).dtype == torch.float32 and value(x).dtype.itemsize == 2):
                weight = self._cast(weight, value(x).dtype)
        sums = self._emit(operators.AGGREGATE, x, weight, *self._edges(source, target), False)
        if message.scale != 1:
            sums = self._emit(aten.mul.Tensor, sums, message.scale)
        return self._added(target, sums)

    def edge_dot(self, a: Rows, b: Rows, kept_dims: int) -> Node:
        tables = self._alike(a.table, b.table)
        widen = value(tables[0]).dtype.itemsize == 2 < value(self._at).dtype.itemsize
        dots = self._emit(operators.EDGE_DOT, *tables, *self._edges(a, b), kept_dims - 1, widen)
        return self._with_kept_dims(dots)

    def gatv2_score(self, a: Rows, b: Rows, slope: float, att: Expression) -> Node:
        row = att.origin
        if len(att.shape) < len(shape(a.table)):
            row = self._emit(aten.unsqueeze.default, row, 0)
        tensors = self._alike(a.table, b.table, row)
        scores = self._emit(operators.GATV2_SCORE, *tensors, *self._edges(a, b), slope)
        return self._with_kept_dims(scores)

    def formula(self, walk: list[Formula], formula: Formula) -> Node:
        """The first of a walk makes the results of all."""
        if formula is walk[0]:
            self._results.update(zip([x.node for x in walk], self._walk(walk)))
        sums = self._reshaped(self._results[formula.node], shape(formula.node))
        return self._added(formula.ends[0], sums) if formula.result.into is Place.TARGET else sums

    def _walk(self, walk: list[Formula]) -> list[Node]:
        source, target = walk[0].ends[-1], walk[0].ends[0]
        ends = {source.end: Place.SOURCE, target.end: Place.TARGET}
        operands = list(dict.fromkeys(x for formula in walk for x in formula.operands))
        results = []
        for formula in walk:
            moved = {operand(i): operand(operands.index(x)) for i, x in enumerate(formula.operands)}
            (term,), into = substituted([formula.result.term], moved), formula.result.into
            into = ends[formula.ends[0].end] if into is Place.TARGET else into
            results.append(formula.result._replace(term=term, into=into))
        plan = schedule(results, [ends.get(x.place, x.place) for x in operands], walk[0].precision)
        tensors = [self._reshaped(self._cast(x.tensor, x.dtype), x.shape) for x in operands]
        for program, read, count, by_source, _ in plan.launches:
            given = [tensors[i] for i in read] + [None] * (MAX_OPERANDS - len(read))
            edges = self._edges(target, source) if by_source else self._edges(source, target)
            made = self._emit(operators.FORMULAS[count], *given, *edges, [*walk[0].row], program)
            tensors += [
                made if count == 1 else self._emit(operator.getitem, made, i) for i in range(count)
            ]
        return [tensors[i] for i in plan.results]

    def _added(self, target: Rows, sums: Node) -> Node:
        return sums if is_zeros(target.table) else self._emit(aten.add.Tensor, target.table, sums)

    def _with_kept_dims(self, sums: Node) -> Node:
        while value(sums).dim() < value(self._at).dim():
            sums = self._emit(aten.unsqueeze.default, sums, -1)
        return sums

    def _emit(self, op: Any, /, *args: Any, **kwargs: Any) -> Node:
        node = self._graph.call_function(op, args, kwargs)
        node.meta.update({key: self._at.meta[key] for key in _PLACE if key in self._at.meta})
        with value(self._at).fake_mode, enable_python_dispatcher():
            node.meta["val"] = op(*map_arg(args, value), **map_arg(kwargs, value))
        return node

    def _once(self, key: Any, op: Any, *args: Any) -> Node:
        if key not in self._shared:
            self._shared[key] = self._emit(op, *args)
        return self._shared[key]

    def _size(self, tensor: Node, size: Any) -> Node | int:
        """One of the sizes of ``tensor``, or a number, as an argument."""
        if isinstance(size, int):
            return size
        return self._once(size, aten.sym_size.int, tensor, shape(tensor).index(size))

    def _reshaped(self, x: Node, wanted: tuple[Any, ...]) -> Node:
        if shape(x) == wanted:
            return x
        return self._emit(aten.reshape.default, x, [self._size(x, size) for size in wanted])

    def _cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if value(x).dtype == dtype else self._emit(CONVERT, x, dtype)

    def _edges(self, source: Rows, target: Rows) -> tuple[Any, ...]:
        """The arguments that describe a graph. Forward and backward share the checked ids."""
        sizes = [self._size(x.table, shape(x.table)[0]) for x in (source, target)]
        ends = source.end, target.end
        if ends not in self._shared:
            codes = [(IdRule.STRICT if end in self._strict else IdRule.WRAP).value for end in ends]
            count = sum(shape(x)[0] for x in (source.ids, source.table, target.table))
            options = *sizes, self._sizes.at_least(count, _WIDE_FROM), *codes
            pair = self._emit(ops._valid_edges.default, source.ids, target.ids, *options)
            checked = [self._emit(operator.getitem, pair, end) for end in (0, 1)]
            self._shared[ends[::-1]], self._shared[ends] = checked[::-1], checked
        sources, targets = self._shared[ends]
        by_target = self._once(targets, ops._adjacency.default, sources, targets, sizes[1])
        return sources, targets, by_target, None, *sizes

    def _alike(self, *tensors: Node) -> list[Node]:
        dtype = reduce(torch.promote_types, (value(x).dtype for x in tensors))
        return [self._cast(x, dtype) for x in tensors]
