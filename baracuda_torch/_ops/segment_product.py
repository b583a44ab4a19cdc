"""Segment products, which `scatter_mul` is made of."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._core.autograd import bind, primal
from .._core.checks import NUMBERS
from .._core.native import native_op
from .._core.register import sharding_rule
from .._core.shapes import with_rank
from .pairing import Pairing, register_reduction, restore
from .segment import select_rows, sum_rows, widened

_prod_op = native_op("_segment_prod")


def segment_prod(data: Tensor, ids: Tensor, num_segments: int, dim: int) -> Tensor:
    """Multiply the rows that share an id; an empty segment is 1.

    First and second derivatives are exact where factors are zero, too.
    """
    return _prod_rows(data, ids, num_segments, dim, None, True)


def _sum_of_others(x: Tensor, pairing: Pairing) -> Tensor:
    return select_rows(sum_rows(x, *pairing), pairing) - x


def _product_of_other_nonzeros(factors: Tensor, pairing: Pairing) -> Tensor:
    """A segment's product over each factor; by logarithms where that product is out of range."""
    products = select_rows(_prod_rows(factors, *pairing), pairing)
    in_range = products.isfinite() & (products.abs() >= torch.finfo(products.dtype).tiny)
    logs = _sum_of_others(factors.double().abs().log(), pairing)
    signs = 1 - 2 * (_sum_of_others((factors < 0).long(), pairing) % 2)
    by_logs = (signs * torch.where(in_range, 0, logs).exp()).to(factors.dtype)
    return torch.where(in_range, torch.where(in_range, products, 1) / factors, by_logs)


def _product_of_others(data: Tensor, pairing: Pairing) -> Tensor:
    """For each row, the product of the other rows of its segment; 0 for a skipped row."""
    data = widened(data)
    is_zero = data == 0
    is_skipped = _sum_of_others(torch.ones_like(data, dtype=torch.int64), pairing) < 0
    others = _product_of_other_nonzeros(torch.where(is_zero | is_skipped, 1, data), pairing)
    other_zeros = _sum_of_others(is_zero.long(), pairing)
    # A lone zero among the others stays in as a factor, since the second derivative needs it.
    lone_zero = _sum_of_others(torch.where(is_zero, data, 0), pairing)
    largest = torch.finfo(data.dtype).max  # Zero times an overflow is still zero.
    with_zeros = (other_zeros == 1) * lone_zero * others.clamp(-largest, largest)
    return torch.where(is_skipped, 0, torch.where(other_zeros == 0, others, with_zeros))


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


register_reduction(_prod_op, NUMBERS)
sharding_rule(_prod_op, "whole_along")
