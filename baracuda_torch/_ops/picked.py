"""The derivatives of operators that pick entries of rows or segments, or blend pairs of them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._core.shapes import size_along, with_rank, wrap_dim
from .permute import put_along, take_along
from .segment import widened


def _merged(x: Tensor, dim: int) -> Tensor:
    """``x.flatten(dim, dim + 1)``, which batched gradients do not allow."""
    return x.reshape(*x.shape[:dim], x.shape[dim] * x.shape[dim + 1], *x.shape[dim + 2 :])


def _as_row(ctx: Any, picks: Tensor) -> Tensor:
    """``picks`` along one dim, if the operator has dropped that dim or made two of it."""
    if picks.dim() < len(ctx.shape):
        return picks.unsqueeze(ctx.dim)
    return _merged(picks, ctx.dim) if picks.dim() > max(len(ctx.shape), 1) else picks


def _put(ctx: Any, picks: Tensor, positions: Tensor) -> Tensor:
    length = size_along("put_along", ctx.shape, ctx.dim)
    return with_rank(put_along(picks, positions, ctx.dim, length), len(ctx.shape))


class Picked(Function):
    """``(values, positions)``, where a row has no position twice, and -1 reads as zero."""

    @staticmethod
    def save(ctx: Any, x: Tensor, *kept: Tensor, dim: int) -> None:
        ctx.save_for_backward(*kept)
        ctx.save_for_forward(*kept)
        ctx.shape, ctx.dim = x.shape, wrap_dim("take_along", x.shape, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> Any:
        (positions,) = ctx.saved_tensors
        return (_put(ctx, _as_row(ctx, grad), _as_row(ctx, positions)),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        (positions,) = ctx.saved_tensors
        return take_along(tangent, _as_row(ctx, positions), ctx.dim).view(positions.shape), None


class Blended(Function):
    """``(values, positions, weights)``: each value is the weighted sum of two picked entries."""

    @staticmethod
    def save(ctx: Any, x: Tensor, output: Any, dim: int) -> None:
        ctx.mark_non_differentiable(output[2])
        Picked.save(ctx, x, *output[1:], dim=dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> Any:
        positions, weights = ctx.saved_tensors
        return (_put(ctx, shares(grad, weights, ctx.dim), positions),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        positions, weights = ctx.saved_tensors
        return blend(take_along(tangent, positions, ctx.dim), weights, ctx.dim), None, None


def blend(picks: Tensor, weights: Tensor, dim: int) -> Tensor:
    """The weighted sum of each pair of neighbours along ``dim``."""
    wide, shape = widened(picks), picks.shape
    terms = wide * weights.to(wide.dtype)
    pairs = terms.reshape(*shape[:dim], shape[dim] // 2, 2, *shape[dim + 1 :])
    return pairs.sum(dim + 1).to(picks.dtype)


def shares(grad: Tensor, weights: Tensor, dim: int) -> Tensor:
    """The adjoint of ``blend``."""
    wide = widened(grad)
    return (_merged(torch.stack([wide, wide], dim + 1), dim) * weights.to(wide.dtype)).to(
        grad.dtype
    )
