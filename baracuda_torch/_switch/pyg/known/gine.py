"""GINE: the sum of ``relu(x_j + e)``. Its backward pass keeps only where that was zero."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn

from ...._core import nodes
from ...._core.autograd import EagerFunction
from ...._core.torch_private import hidden_from_dynamo
from ...._messages import masks
from ...._messages.program import Place, Result
from ...._messages.steps import apply
from ...._messages.terms import operand
from ...._ops import direct_graph
from ...._ops.formula import Formula, Formulas
from ...semantics import in_plain_eager_mode
from ..attempts import Outcome
from .arguments import Footprint, Inputs, Kind, Size, State, sums
from .plain import adds_own

_PLACES = Place.SOURCE, Place.EDGE, Place.SHARED
_FOOTPRINT = Footprint(1, 1)


@cache
def _sum(dtype: torch.dtype) -> Formula:
    return Formula(apply("relu", operand(0) + operand(1)), _PLACES[:2], Place.TARGET, dtype=dtype)


@cache
def _sum_and_mask(dtype: torch.dtype, digits: int) -> Formulas:
    row = operand(0) + operand(1)
    mask = masks.packed(apply("le", row, 0), operand(2), digits)
    return Formulas([Result(apply("relu", row), Place.TARGET, dtype), mask], _PLACES)


@cache
def _gradients(*dtypes: torch.dtype | None) -> Formulas:
    """On the reversed edges, those of ``x`` and ``e`` that have a dtype here."""
    passed = apply("where", masks.unpacked(operand(1), operand(2)), 0, operand(0))
    wanted = zip((Place.TARGET, Place.EDGE), dtypes)
    return Formulas([Result(passed, into, dtype) for into, dtype in wanted if dtype], _PLACES)


def _result_dtype(x: Tensor, e: Tensor) -> torch.dtype:
    return x.dtype if x.dtype is e.dtype else torch.promote_types(x.dtype, e.dtype)


class _Sums(EagerFunction):
    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, x: Tensor, e: Tensor, eps: Tensor | None, graph: Any) -> Tensor:
        (edges, ends), digits = graph, masks.digits_for(x.shape[1])
        groups = (masks.grouped(y, digits) for y in (x, e))
        formulas = _sum_and_mask(_result_dtype(x, e), digits)
        out, mask = formulas(edges, *groups, masks.powers(0.5, digits, x))
        out = masks.ungrouped(out)
        eps = None if eps is None else direct_graph.add_own_(out, x, eps)
        ctx.save_for_backward(*ends, mask, eps)
        wants_x, wants_e = ctx.needs_input_grad[:2]
        ctx.state = x.dtype if wants_x else None, e.dtype if wants_e else None, edges.num_sources
        return out

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> Any:
        sources, targets, mask, eps = ctx.saved_tensors
        x_dtype, e_dtype, num_sources = ctx.state
        edges = direct_graph.layer_edges(targets, sources, grad.shape[0], num_sources, strict=False)
        digits = masks.digits_for(grad.shape[1])
        operands = masks.grouped(grad, digits), mask, masks.powers(2, digits, mask)
        results = [*map(masks.ungrouped, _gradients(x_dtype, e_dtype)(edges, *operands))]
        if x_dtype and eps is not None:
            if torch.is_grad_enabled() or not in_plain_eager_mode():
                results[0] = results[0] + (1 + eps) * grad
            else:
                direct_graph.add_own_(results[0], grad, eps)
        return results[0] if x_dtype else None, results[-1] if e_dtype else None, None, None


def _is_small(given: Inputs) -> bool:
    return given.x.is_cuda and given.is_small(given.width * given.x.itemsize)


def _size(state: State, given: Inputs) -> Size:
    return "small hop" if _is_small(given) else "rectified", given.width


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
    out = _sum(_result_dtype(x, e))(edges, x, e)
    if eps is not None:
        direct_graph.add_own_(out, x, eps)
    return out


def _gine(layer: Any, given: Inputs, e: Any, size: Any) -> Outcome:
    linear = layer.lin
    if not sums(layer) or not given.is_for_each_edge(e, 2):
        return "another aggregation, or features of another kind on the edges"
    if given.width != (e.shape[1] if linear is None else linear.weight.shape[0]):
        return "sizes that do not fit"
    if reason := given.why_not(given.width, _FOOTPRINT, size):
        return reason
    if linear is not None:
        e = linear(e)
    x, eps = given.x, layer.eps
    is_added = adds_own(eps, given) and (e.dtype is x.dtype or e.itemsize < x.itemsize)
    out = _sums(given, e, eps if is_added else None)
    del e  # PyTorch Geometric does not hold it while the network runs.
    return (layer.nn(out if is_added else out + (1 + eps) * given.own),)


KINDS = (Kind(nn.GINEConv, _size, _gine),)
