"""Segment products, which `scatter_mul` is made of."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._core.autograd import bind, primal
from .._core.native import native_op
from .._core.shapes import with_rank
from .pairing import Pairing, register_reduction, restore
from .segment import select_rows, sum_rows, widened

_prod_op = native_op("_segment_prod")


def segment_prod(data: Tensor, ids: Tensor, num_segments: int, dim: int) -> Tensor:
    """Multiply the rows that share an id; an empty segment is 1.

    First and second derivatives are exact where factors are zero, too.
    """
    return _prod_rows(data, ids, num_segments, dim, None, True)


def _product_of_others(data: Tensor, pairing: Pairing) -> Tensor:
    """For each row, the product of the other rows of its segment. Never divides by zero."""
    data = widened(data)
    is_zero = data == 0

    def sum_of_others(x: Tensor) -> Tensor:
        return select_rows(sum_rows(x, *pairing), pairing) - x

    factors = torch.where(is_zero, 1, data)
    products = select_rows(_prod_rows(factors, *pairing), pairing)
    others = torch.where(products == 0, 0, products / factors)  # A skipped row may hold NaN.
    other_zeros = sum_of_others(is_zero.long())
    # A lone zero among the others stays in as a factor, since the second derivative needs it.
    lone_zero = sum_of_others(torch.where(is_zero, data, 0))
    return torch.where(other_zeros == 0, others, (other_zeros == 1) * lone_zero * others)


class SegmentProd(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        Pairing(*inputs[1:]).save(ctx, inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        pairing, data = restore(ctx)
        result = select_rows(grad, pairing) * _product_of_others(data, pairing)
        return (with_rank(result, data.dim()).to(data.dtype),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        pairing, data = restore(ctx)
        terms = tangent * _product_of_others(primal(data), pairing)
        return sum_rows(terms, *pairing).to(data.dtype)


_prod_rows = bind(_prod_op, SegmentProd)


register_reduction("segment_prod", _prod_op)
