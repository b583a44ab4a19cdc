"""The pass for Inductor, which turns gather, multiply and scatter chains into graph operators.

It runs on the joint graph of forward and backward, so before the tensors to save are chosen, and
its operators need no autograd.
"""

import hashlib
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from ..._core.native import ops
from ..._core.torch_private import hidden_from_dynamo
from .. import report, settings, thresholds
from ..semantics import WRAP, weight_dims
from . import matching
from .matching import Gate, Message, Rows, aten, identity, shape, value
from .rewriter import Rewriter, guess

_library = torch.library.Library("baracuda_switch", "DEF")


def _twin(op: Any, fused_as: str | None = None) -> Any:
    """An operator that Inductor cannot see into, and that calls ``op`` when the program runs.

    For one of PyTorch's that leads to the eager routes. One of ours is counted in the report.
    """
    qualified, _, signature = str(op._schema).partition("(")
    name = qualified.partition("::")[2].strip("_").replace(".", "_")

    @hidden_from_dynamo
    def run(*args: Any, **kwargs: Any) -> Any:
        if fused_as and settings.enabled:
            report.count("compiled graph", "fused", fused_as)
        return op(*args, **kwargs)

    _library.define(f"{name}({signature}")
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"baracuda_switch::{name}", lambda *a, **k: op(*a, **k), lib=_library
    )
    return getattr(torch.ops.baracuda_switch, name).default


_AGGREGATE = _twin(ops._aggregate.default, "aggregate")
_EDGE_DOT = _twin(ops._edge_dot.default, "edge_dot")
_GATV2_SCORE = _twin(ops._gatv2_score.default, "gatv2_score")
_GATED_SUM = _twin(ops._gated_sum.default, "gatv2_score's backward")
_EAGER: dict[Any, Any] = {
    op: _twin(op)
    for op in (
        aten.index_add.default,
        aten.index_put.default,
        aten._unsafe_index_put.default,
        aten._unsafe_masked_index_put_accumulate.default,
        aten.scatter_add.default,
        aten.scatter_reduce.two,
        aten.scatter.reduce,
    )
}


def add_pass() -> None:
    if not isinstance(config.joint_custom_pre_pass, FusionPass):
        config.joint_custom_pre_pass = FusionPass(config.joint_custom_pre_pass)


def remove_pass() -> None:
    if isinstance(config.joint_custom_pre_pass, FusionPass):
        config.joint_custom_pre_pass = config.joint_custom_pre_pass.earlier


class FusionPass(CustomGraphPass):
    """Runs after the pass or passes that were there before."""

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier

    def _earlier_passes(self) -> list[Any]:
        listed = isinstance(self.earlier, (list, tuple))
        return list(filter(None, self.earlier if listed else [self.earlier]))

    def __call__(self, graph: Graph) -> None:
        for earlier in self._earlier_passes():
            earlier(graph)
        # A package compiled ahead of time has to run without Python.
        if settings.enabled and not V.aot_compilation:
            _Fuser(graph).run()

    def uuid(self) -> Any:
        """Keys Inductor's disk cache. An earlier pass that has no key turns that off."""
        keys = [
            x.uuid() if isinstance(x, CustomGraphPass) else None for x in self._earlier_passes()
        ]
        if not all(keys):
            return None
        state = keys, settings.enabled, settings.deterministic, thresholds.THRESHOLDS
        digest = hashlib.sha256(repr(state).encode())
        for path in sorted(Path(__file__).parents[2].rglob("*.py")):
            digest.update(path.read_bytes())
        return digest.digest()


def _too_small(kind: str, rows: Node) -> str | None:
    count, *row = map(guess, value(rows).shape)
    return thresholds.too_small(kind, value(rows).device.type, count * prod(row), prod(row))


class _Fuser(Rewriter):
    def _replacement(self, node: Node) -> Node | None:
        return self._sum(node) if matching.is_float_sum(node) else self._reduction(node)

    def _sum(self, node: Node) -> Node | None:
        found = matching.added_rows(node)
        must_repeat = settings.sums_must_repeat()
        if found is None:
            if must_repeat:
                return self._emit(_EAGER[node.target], *node.args, **node.kwargs)
            return self._decline("not whole rows by one list of ids")
        target, src = found
        # Adding a fused result to a table costs a pass over all of it.
        worthwhile = matching.is_zeros(target.table) or (
            guess(value(src).shape[0]) >= guess(value(node).shape[0])
        )
        reason = _too_small("compiled", src)
        if not reason and worthwhile:
            message = matching.message(src)
            sums = self._aggregate(message, target) if message else self._end_gradient(src, target)
            if sums is not None:
                sums = self._cast(sums, value(node).dtype)
                zeros = matching.is_zeros(target.table)
                return sums if zeros else self._emit(aten.add.Tensor, target.table, sums)
        if not must_repeat and (reason or not matching.is_stored(src) or _too_small("sum", src)):
            return self._decline(reason or "Inductor fuses it")
        if target.rule == WRAP:
            return self._emit(_EAGER[aten.index_put.default], target.table, [target.ids], src, True)
        return self._emit(_EAGER[aten.index_add.default], target.table, 0, target.ids, src)

    def _decline(self, reason: str) -> Any:
        report.count("compiled graph", "declined", reason)

    def _aggregate(self, message: Message, target: Rows) -> Node:
        x, dtype, weight = message.rows.table, value(self._at).dtype, None
        dtype = torch.promote_types(value(x).dtype, dtype)
        wide = torch.promote_types(dtype, torch.float32)
        # Factors are regrouped here, which in float16 could leave its small range.
        x = self._cast(x, wide if dtype == torch.float16 and message.scale != 1 else dtype)
        if message.factors:
            weight, *others = message.factors
            for factor in others:
                weight = self._emit(aten.mul.Tensor, self._cast(weight, wide), factor)
            rows = (shape(weight)[0], *shape(x)[1:])
            ones = list(range(weight_dims(shape(weight), rows) or 0, len(rows)))
            weight = self._emit(aten.squeeze.dims, weight, ones) if ones else weight
            if not (value(weight).dtype == torch.float32 and value(x).dtype.itemsize == 2):
                weight = self._cast(weight, value(x).dtype)
        sums = self._emit(_AGGREGATE, x, weight, *self._edges(message.rows, target), False)
        return sums if message.scale == 1 else self._emit(aten.mul.Tensor, sums, message.scale)

    def _reduction(self, node: Node) -> Node | None:
        """Fuse a ``sum`` over a product of rows from both ends of the edges."""
        if node.target is not aten.sum.dim_IntList or not matching.is_float(node):
            return None
        if dot := matching.dot(node):
            fuse = partial(self._dot, *dot)
        elif score := matching.gatv2_score(node):
            fuse = partial(self._score, *score)
        elif att_gradient := matching.gatv2_att_gradient(node):
            fuse = partial(self._att_gradient, *att_gradient)
        else:
            return None
        if _too_small("compiled", matching.argument(node, 0, "self")):
            return None
        result = fuse()
        while value(result).dim() < value(node).dim():  # keepdim
            result = self._emit(aten.unsqueeze.default, result, -1)
        return self._cast(result, value(node).dtype)

    def _dot(self, a: Rows, b: Rows, kept_dims: int) -> Node:
        tables = self._alike(a.table, b.table)
        widen = value(tables[0]).dtype.itemsize == 2 < value(self._at).dtype.itemsize
        return self._emit(_EDGE_DOT, *tables, *self._edges(a, b), kept_dims - 1, widen)

    def _score(self, gate: Gate, att: Node) -> Node:
        if value(att).dim() < value(gate.a.table).dim():
            att = self._emit(aten.unsqueeze.default, att, 0)
        tensors = self._alike(gate.a.table, gate.b.table, att)
        return self._emit(_GATV2_SCORE, *tensors, *self._edges(gate.a, gate.b), gate.slope)

    def _gated_sum(self, gate: Gate, grad: Node, end: Rows) -> Node:
        """For each node at one end, the sum of ``grad`` times the gate over its edges."""
        if (gate, grad, end) not in self._shared:
            other = gate.b if end is gate.a else gate.a
            tensors = self._alike(other.table, end.table, self._emit(aten.squeeze.dim, grad, -1))
            sums = self._emit(_GATED_SUM, *tensors, *self._edges(other, end), gate.slope)
            self._shared[gate, grad, end] = sums
        return self._shared[gate, grad, end]

    def _end_gradient(self, src: Node, target: Rows) -> Node | None:
        if (found := matching.gatv2_end_gradient(src)) is None:
            return None
        gate, grad, att = found
        for end in (gate.a, gate.b):
            if identity(end.ids) == identity(target.ids) and shape(end.table) == shape(self._at):
                return self._emit(aten.mul.Tensor, self._gated_sum(gate, grad, end), att)
        return None

    def _att_gradient(self, gate: Gate, grad: Node) -> Node:
        parts = []
        for end in (gate.a, gate.b):
            sums = self._gated_sum(gate, grad, end)
            # A node without edges adds nothing, even if it holds NaN.
            unreached = self._emit(aten.eq.Scalar, sums, 0)
            terms = self._emit(aten.mul.Tensor, end.table, sums)
            terms = self._emit(aten.where.self, unreached, sums, terms)
            keepdim = matching.argument(self._at, 2, "keepdim", False)
            parts.append(self._emit(aten.sum.dim_IntList, terms, [0], keepdim))
        return self._emit(aten.add.Tensor, *parts)
