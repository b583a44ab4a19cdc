"""The maximum or minimum of real rows, which keeps only where they won for its backward pass."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..._core.autograd import EagerFunction
from ..._core.torch_private import hidden_from_dynamo
from ..._ops.edges import Edges, accumulator_of
from ..._ops.formula import Formula, Formulas
from .. import masks
from ..program import Place, Result
from ..steps import apply
from ..terms import operand

_PLACES = Place.EDGE, Place.TARGET, Place.SHARED


@cache
def _extremum(reduce: str, dtype: torch.dtype) -> Formula:
    return Formula(operand(0), _PLACES[:1], Place.TARGET, reduce, dtype=dtype)


@cache
def _ties_and_mask(dtype: torch.dtype, digits: int) -> Formulas:
    wins = apply("eq", operand(0), operand(1))
    ties = Result(wins, Place.TARGET, accumulator_of(dtype))
    return Formulas([ties, masks.packed(wins, operand(2), digits)], _PLACES)


@cache
def _gradient(dtype: torch.dtype) -> Formula:
    share = masks.unpacked(operand(0), operand(2)) * operand(1)
    return Formula(share, _PLACES, Place.EDGE, dtype=dtype)


class _Extremum(EagerFunction):
    """Ties share a gradient as they do in ``scatter_reduce`` on zeros."""

    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, rows: Tensor, edges: Edges, reduce: str) -> Tensor:
        out = _extremum(reduce, rows.dtype)(edges, rows)
        digits = masks.digits_for(rows.shape[-1] if rows.dim() > 1 else 1)
        operands = masks.grouped(rows, digits), masks.grouped(out, digits)
        halves = masks.powers(0.5, digits, rows)
        ties, mask = _ties_and_mask(rows.dtype, digits)(edges, *operands, halves)
        ctx.save_for_backward(*edges[:3], None, mask, ties.add_(operands[1] == 0))
        ctx.sizes = edges[4:]
        return out

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> Any:
        *graph, mask, ties = ctx.saved_tensors
        edges, digits = Edges(*graph, *ctx.sizes), ties.shape[2]
        shares, twos = masks.grouped(grad, digits) / ties, masks.powers(2, digits, mask)
        rows = _gradient(grad.dtype)(edges, mask, shares, twos)
        return masks.ungrouped(rows, grad.shape[1:]), None, None


extremum_of_rows = _Extremum.apply
