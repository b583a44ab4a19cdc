"""GINE: the sum of ``relu(x_j + e)``. Its backward pass keeps only where that was zero."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn

from ...._core import nodes
from ...._core.autograd import EagerFunction
from ...._core.torch_private import SkipVersioning, hidden_from_dynamo
from ...._messages.program import MAX_OPERANDS, Place, Result
from ...._messages.schedule import schedule
from ...._messages.steps import apply
from ...._messages.terms import operand
from ...._ops import direct_graph
from ...._ops.edges import Edges
from ...._ops.formula import Formulas
from ...semantics import in_plain_eager_mode
from .arguments import Footprint, Inputs, Kind, Outcome, sums
from .plain import adds_own

_PLACES = Place.SOURCE, Place.EDGE
_FOOTPRINT = Footprint(1, 1)
_ABSENT = (None,) * (MAX_OPERANDS - len(_PLACES))


class _Pass:
    """Some results of a table at the sources and one for the edges, from a single launch."""

    def __init__(self, results: list[Result]) -> None:
        self.formulas = Formulas(results, _PLACES)
        (self._launch,) = schedule(results, _PLACES, torch.float32).launches
        self._run = direct_graph.formulas[len(results)]

    def below_autograd(self, edges: Edges, *tensors: Tensor) -> Sequence[Tensor]:
        program, (first, second), count, *_ = self._launch
        with SkipVersioning():
            made = self._run(tensors[first], tensors[second], *_ABSENT, *edges, (), program)
        return (made,) if count == 1 else made


@cache
def _forward(dtype: torch.dtype, records: bool) -> _Pass:
    row = operand(0) + operand(1)
    total = Result(apply("relu", row), Place.TARGET, dtype)
    is_off = Result(apply("le", row, 0), Place.EDGE, torch.bfloat16)
    return _Pass([total, is_off] if records else [total])


@cache
def _backward(*dtypes: torch.dtype | None) -> _Pass:
    """On the reversed edges, the gradients of those of ``x`` and ``e`` that have a dtype here."""
    passed = apply("where", operand(1), 0, operand(0))
    wanted = zip((Place.TARGET, Place.EDGE), dtypes)
    return _Pass([Result(passed, into, dtype) for into, dtype in wanted if dtype])


def _run(x: Tensor, e: Tensor, eps: Tensor | None, edges: Edges, records: bool) -> Any:
    """The sums, a copy of ``eps``, and if it ``records`` where the relu was off."""
    dtype = x.dtype if x.dtype is e.dtype else torch.promote_types(x.dtype, e.dtype)
    out, *is_off = _forward(dtype, records).below_autograd(edges, x, e)
    return out, None if eps is None else direct_graph.add_own_(out, x, eps), *is_off


class _Sums(EagerFunction):
    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, x: Tensor, e: Tensor, eps: Tensor | None, graph: Any) -> Tensor:
        edges, ends = graph
        out, eps, is_off = _run(x, e, eps, edges, True)
        ctx.save_for_backward(*ends, is_off, eps)
        wants_x, wants_e = ctx.needs_input_grad[:2]
        ctx.state = x.dtype if wants_x else None, e.dtype if wants_e else None, edges.num_sources
        return out

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> Any:
        sources, targets, is_off, eps = ctx.saved_tensors
        x_dtype, e_dtype, num_sources = ctx.state
        edges = direct_graph.layer_edges(targets, sources, grad.shape[0], num_sources, strict=False)
        gradients = _backward(x_dtype, e_dtype)
        if torch.is_grad_enabled() or not in_plain_eager_mode():
            results: Any = gradients.formulas(edges, grad, is_off)
            if x_dtype and eps is not None:
                results[0] = results[0] + (1 + eps) * grad
        else:
            results = gradients.below_autograd(edges, grad, is_off)
            if x_dtype and eps is not None:
                direct_graph.add_own_(results[0], grad, eps)
        return results[0] if x_dtype else None, results[-1] if e_dtype else None, None, None


def _is_small(given: Inputs) -> bool:
    return given.x.is_cuda and given.is_small(given.x.shape[1] * given.x.itemsize)


def _sums(given: Inputs, e: Tensor, eps: Tensor | None) -> Tensor:
    x, (sources, targets) = given.x, given.edge_index.unbind()
    if _is_small(given) and (e.dtype is x.dtype or e.itemsize < x.itemsize):
        wide = e if e.dtype is x.dtype else e.to(x.dtype)
        out = nodes.rectified_hop(x, wide, eps, sources, targets, given.num_targets)
        if out is not None:
            return out
    edges = direct_graph.layer_edges(sources, targets, given.num_sources, given.num_targets)
    if torch.is_grad_enabled() and (x.requires_grad or e.requires_grad):
        return _Sums.apply(x, e, eps, (edges, (sources, targets)))
    return _run(x, e, eps, edges, False)[0]


def _gine(layer: Any, given: Inputs, e: Any, size: Any) -> Outcome:
    x, linear = given.x, layer.lin
    if not sums(layer) or not given.is_for_each_edge(e, 2):
        return "another aggregation, or features of another kind on the edges"
    if x.shape[1] != (e.shape[1] if linear is None else linear.weight.shape[0]):
        return "sizes that do not fit"
    kind = "small hop" if _is_small(given) else "rectified"
    if reason := given.why_not(kind, x.shape[1], _FOOTPRINT, size):
        return reason
    if linear is not None:
        e = linear(e)
    eps = layer.eps
    is_added = adds_own(eps, given) and (e.dtype is x.dtype or e.itemsize < x.itemsize)
    out = _sums(given, e, eps if is_added else None)
    del e  # PyTorch Geometric does not hold it while the network runs.
    return (layer.nn(out if is_added else out + (1 + eps) * given.own),)


KINDS = (Kind(nn.GINEConv, _gine),)
