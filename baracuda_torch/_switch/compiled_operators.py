"""The operators that the pass for Inductor puts in a graph, and that Inductor cannot see into.

They are defined on import, since a saved function may call them in a process that compiles nothing.
"""

from typing import Any

import torch

from .._core.native import Call, ops
from .._core.torch_private import SkipAutograd, hidden_from_dynamo
from .._ops.formula import NATIVE_OPS
from . import report, settings

aten = torch.ops.aten

_library = torch.library.Library("baracuda_switch", "DEF")


def _define(op: Any, run: Call, writes: bool = False) -> Any:
    """An operator with the arguments of ``op``. Inductor needs one that writes to return None."""
    qualified, _, signature = str(op._schema).partition("(")
    name = qualified.partition("::")[2].lstrip("_").replace(".", "_")
    if writes:
        signature = signature.rpartition("->")[0] + "-> ()"
    _library.define(f"{name}({signature}")
    _library.impl(name, hidden_from_dynamo(run), "CompositeExplicitAutograd")
    fake = (lambda *_, **__: None) if writes else (lambda *args, **kwargs: op(*args, **kwargs))
    torch.library.register_fake(f"baracuda_switch::{name}", fake, lib=_library)
    return getattr(torch.ops.baracuda_switch, name).default


def _counted(op: Any, fused_as: str) -> Any:
    """One of ours, with its calls in the report."""
    calls = report.tally("compiled graph", "fused")

    def run(*args: Any) -> Any:
        if settings.enabled:
            calls[fused_as] += 1
        with SkipAutograd():  # The graph holds its own backward pass.
            return op(*args)

    return _define(op, run)


def _eager(op: Any) -> Any:
    """One of PyTorch's, called when the program runs, so that it passes through the gate."""
    writes = op._schema.is_mutable

    def run(*args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        return None if writes else result

    return _define(op, run, writes)


AGGREGATE = _counted(ops._aggregate.default, "aggregate")
EDGE_DOT = _counted(ops._edge_dot.default, "edge_dot")
GATV2_SCORE = _counted(ops._gatv2_score.default, "gatv2_score")
FORMULAS = {count: _counted(op, "a formula") for count, op in NATIVE_OPS.items()}

# Each of PyTorch's calls that may add floats, with its in-place form.
_SUMS = {
    aten.index_add.default: aten.index_add_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.scatter_add.default: aten.scatter_add_.default,
    aten.scatter_reduce.two: aten.scatter_reduce_.two,
    aten.scatter.reduce: aten.scatter_.reduce,
    aten._unsafe_index_put.default: None,
    aten._unsafe_masked_index_put_accumulate.default: None,
}
EAGER = {op: _eager(op) for op in _SUMS}
EAGER_IN_PLACE = {op: _eager(in_place) for op, in_place in _SUMS.items() if in_place}
