"""Replaces nodes in a graph of ATen calls, and groups each list of edges there only once."""

import operator
from abc import ABC, abstractmethod
from functools import reduce
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..._core.native import ops
from ..semantics import STRICT, WRAP
from .matching import (
    CAST,
    Rows,
    added_rows,
    aten,
    expression,
    gathered_rows,
    identity,
    shape,
    value,
)

# What the partitioner and the debugging tools read of a node's place in the program.
_PLACE = ("partitioner_tag", "recompute", "ac_graph_id", "stack_trace", "seq_nr", "custom")
_WIDE_FROM = 2**28  # Well short of int32's end, since a dynamic size may grow.
_UNKNOWN_SIZE = 2**20  # A size that depends on data, as after removing self-loops, may be large.


def guess(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint or _UNKNOWN_SIZE


def _end(rows: Rows) -> tuple[str, Any]:
    return identity(rows.ids), shape(rows.table)[0]


def _strict_ends(graph: Graph) -> set[tuple[str, Any]]:
    """Ids that some call refuses if negative. The others may as well, and so share a grouping."""
    found = (gathered_rows(node) or (added_rows(node) or [None])[0] for node in graph.nodes)
    return {_end(rows) for rows in found if rows and rows.rule == STRICT}


class Rewriter(ABC):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._shared: dict[Any, Any] = {}  # Sizes, checked ids and groupings, each made once.
        self._strict = _strict_ends(graph)

    @abstractmethod
    def _replacement(self, node: Node) -> Node | None:
        """Emit what takes the place of ``node``, which is also ``self._at``; or emit nothing."""

    def run(self) -> None:
        changed = False
        for node in list(self._graph.nodes):
            if isinstance(value(node), torch.SymInt):
                self._shared.setdefault(expression(value(node)), node)
            self._at = node
            with self._graph.inserting_before(node):
                result = self._replacement(node)
            if result is not None:
                node.replace_all_uses_with(result)
                self._graph.erase_node(node)
                changed = True
        if changed:
            self._graph.eliminate_dead_code()

    def _emit(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        node = self._graph.call_function(op, args, kwargs)
        node.meta.update({key: self._at.meta[key] for key in _PLACE if key in self._at.meta})
        with value(self._at).fake_mode, enable_python_dispatcher():
            node.meta["val"] = op(*map_arg(args, value), **map_arg(kwargs, value))
        return node

    def _once(self, key: Any, op: Any, *args: Any) -> Node:
        if key not in self._shared:
            self._shared[key] = self._emit(op, *args)
        return self._shared[key]

    def _size(self, tensor: Node, dim: int = 0) -> Node | int:
        size = shape(tensor)[dim]
        return size if isinstance(size, int) else self._once(size, aten.sym_size.int, tensor, dim)

    def _cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if value(x).dtype == dtype else self._emit(CAST, x, dtype)

    def _edges(self, source: Rows, target: Rows) -> tuple[Any, ...]:
        """The arguments that describe a graph. Forward and backward share the checked ids."""
        sizes = self._size(source.table), self._size(target.table)
        ends = _end(source), _end(target)
        if ends not in self._shared:
            rules = [STRICT if end in self._strict else WRAP for end in ends]
            # Our operators refuse a graph that has outgrown this guess.
            counts = [guess(value(x).shape[0]) for x in (source.ids, source.table, target.table)]
            options = *sizes, max(counts) >= _WIDE_FROM, *rules
            pair = self._emit(ops._valid_edges.default, source.ids, target.ids, *options)
            checked = [self._emit(operator.getitem, pair, end) for end in (0, 1)]
            self._shared[ends[::-1]], self._shared[ends] = checked[::-1], checked
        sources, targets = self._shared[ends]
        by_target = self._once(targets, ops._adjacency.default, sources, targets, sizes[1])
        return sources, targets, by_target, None, *sizes

    def _alike(self, *tensors: Node) -> list[Node]:
        dtype = reduce(torch.promote_types, (value(x).dtype for x in tensors))
        return [self._cast(x, dtype) for x in tensors]
