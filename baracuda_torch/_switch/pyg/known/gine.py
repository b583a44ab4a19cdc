"""GINE: the sum of ``relu(x_j + e)``. Its backward pass keeps only where that was zero."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn

from ...._core.autograd import EagerFunction
from ...._core.torch_private import hidden_from_dynamo
from ...._messages.program import Place, Result
from ...._messages.steps import apply
from ...._messages.terms import operand
from ...._ops.edges import Edges
from ...._ops.formula import Formulas
from ...semantics import in_plain_eager_mode
from .arguments import Inputs, Kind, Outcome, sums
from .native import add_own_, layer_edges
from .plain import adds_own

_PLACES = Place.SOURCE, Place.EDGE


@cache
def _forward(dtype: torch.dtype, records: bool) -> Formulas:
    row = operand(0) + operand(1)
    total = Result(apply("relu", row), Place.TARGET, dtype)
    is_off = Result(apply("le", row, 0), Place.EDGE, torch.bfloat16)
    return Formulas([total, is_off] if records else [total], _PLACES)


@cache
def _backward(*dtypes: torch.dtype | None) -> Formulas:
    """On the reversed edges, the gradients of those of ``x`` and ``e`` that have a dtype here."""
    passed = apply("where", operand(1), 0, operand(0))
    wanted = zip((Place.TARGET, Place.EDGE), dtypes)
    return Formulas([Result(passed, into, dtype) for into, dtype in wanted if dtype], _PLACES)


def _run(x: Tensor, e: Tensor, eps: Tensor | None, edges: Edges, records: bool) -> Any:
    """The sums, a copy of ``eps``, and if it ``records`` where the relu was off."""
    out, *is_off = _forward(torch.promote_types(x.dtype, e.dtype), records)(edges, x, e)
    return out, None if eps is None else add_own_(out, x, eps), *is_off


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
        edges = layer_edges(targets, sources, grad.shape[0], num_sources, strict=False)
        results = _backward(x_dtype, e_dtype)(edges, grad, is_off)
        if x_dtype and eps is not None:
            if torch.is_grad_enabled() or not in_plain_eager_mode():
                results[0] = results[0] + (1 + eps) * grad
            else:
                add_own_(results[0], grad, eps)
        return results[0] if x_dtype else None, results[-1] if e_dtype else None, None, None


def _gine(layer: Any, given: Inputs, e: Any, size: Any) -> Outcome:
    x, linear = given.x, layer.lin
    if not sums(layer) or not given.is_for_each_edge(e, 2):
        return "another aggregation, or features of another kind on the edges"
    if x.shape[1] != (e.shape[1] if linear is None else linear.weight.shape[0]):
        return "sizes that do not fit"
    if reason := given.why_not("rectified", x.shape[1], size):
        return reason
    if linear is not None:
        e = linear(e)
    eps, ends = layer.eps, given.edge_index.unbind()
    edges = layer_edges(ends[0], ends[1], given.num_sources, given.num_targets)
    is_added = adds_own(eps, given) and torch.promote_types(x.dtype, e.dtype) is x.dtype
    if torch.is_grad_enabled() and (x.requires_grad or e.requires_grad):
        out = _Sums.apply(x, e, eps if is_added else None, (edges, ends))
    else:
        out, _ = _run(x, e, eps if is_added else None, edges, False)
    del e, edges  # PyTorch Geometric holds neither while the network runs.
    return (layer.nn(out if is_added else out + (1 + eps) * given.own),)


KINDS = (Kind(nn.GINEConv, _gine),)
