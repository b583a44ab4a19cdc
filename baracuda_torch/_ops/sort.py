"""Stable sorting along a dim."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._core import checks
from .._core.autograd import bind
from .._core.batching import batch_first, sample_shape
from .._core.checks import ALL_DTYPES, FLOATS, INDICES
from .._core.native import native_op
from .._core.register import fake, sharding_rule, vmap_rule
from .._core.results import ValuesAndIndices
from .._core.shapes import size_along, wrap_dim
from .permute import batched_move, save_positions, take_along

_msort_op = native_op("msort")
_msort_backward_op = native_op("msort_backward")


def msort(
    x: Tensor, dim: int = -1, descending: bool = False, *, index_dtype: torch.dtype = torch.int64
) -> ValuesAndIndices:
    """Sort each row along ``dim``, stably, and return ``(values, indices)``.

    The result is bit for bit that of ``torch.sort(stable=True)`` on the CPU: ties keep their input
    order in both directions, -0.0 ties with 0.0, and NaN of either sign is the largest value.
    Always deterministic. ``torch.msort(x)`` is ``msort(x, 0).values``.

    Args:
        x: floats, signed integers, uint8 or bool.
        index_dtype: ``torch.int64``, or ``torch.int32`` to write and keep fewer bytes.

    Example:
        >>> msort(torch.tensor([2.0, 1.0, 2.0]), descending=True).indices
        tensor([0, 2, 1])
    """
    if index_dtype is torch.int64:  # A keyword argument costs host time.
        return ValuesAndIndices(*_msort(x, dim, descending))
    return ValuesAndIndices(*_msort(x, dim, descending, index_dtype=index_dtype))


def msort_backward(grad: Tensor, indices: Tensor, dim: int = -1) -> Tensor:
    """Undo a sort: ``out[indices[i]] = grad[i]`` in each row along ``dim``.

    ``grad`` holds floats. A row of ``indices`` that is no permutation gives unspecified values,
    never a write out of bounds.

    Example:
        >>> msort_backward(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([2, 0, 1]))
        tensor([2., 3., 1.])
    """
    return _msort_backward(grad, indices, dim)


class Msort(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        save_positions(ctx, inputs[0], output[1], inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> Any:
        return (_msort_backward(grad, *ctx.saved_tensors, ctx.dim),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return take_along(tangent, *ctx.saved_tensors, ctx.dim), None


class MsortBackward(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        save_positions(ctx, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (take_along(grad, *ctx.saved_tensors, ctx.dim),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return _msort_backward(tangent, *ctx.saved_tensors, ctx.dim)


_msort = bind(_msort_op, Msort)
_msort_backward = bind(_msort_backward_op, MsortBackward)

sharding_rule(_msort_op, "whole_along")
sharding_rule(_msort_backward_op, "whole_along", alike=["indices"])


@fake(_msort_op)
def _msort_fake(
    x: Tensor, dim: int = -1, descending: bool = False, *, index_dtype: torch.dtype = torch.int64
) -> tuple[Tensor, Tensor]:
    checks.check_dtype("msort", "x", x.dtype, ALL_DTYPES)
    checks.check_dtype("msort", "the indices (index_dtype)", index_dtype, INDICES)
    dim = wrap_dim("msort", x.shape, dim, "x")
    checks.check_positions_fit("msort", index_dtype, size_along("msort", x.shape, dim))
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=index_dtype)


@fake(_msort_backward_op)
def _msort_backward_fake(grad: Tensor, indices: Tensor, dim: int = -1) -> Tensor:
    name = "msort_backward"
    checks.check_dtype(name, "grad", grad.dtype, FLOATS)
    checks.check_dtype(name, "indices", indices.dtype, INDICES)
    dim = wrap_dim(name, grad.shape, dim, "grad")
    checks.check_shape(name, "indices", indices.shape, grad.shape)
    checks.check_positions_fit(name, indices.dtype, size_along(name, grad.shape, dim))
    return grad.new_empty(grad.shape)


@vmap_rule(_msort_op)
def _msort_vmap(
    info: Any, in_dims: Any, x: Tensor, dim: int = -1, descending: bool = False, **options: Any
) -> Any:
    shape = sample_shape(x, in_dims[0])
    dim = wrap_dim("msort", shape, dim) + 1
    results = _msort_op(batch_first(info, x, in_dims[0]), dim, descending, **options)
    return tuple(result.reshape(info.batch_size, *shape) for result in results), (0, 0)


@vmap_rule(_msort_backward_op)
def _msort_backward_vmap(
    info: Any, in_dims: Any, grad: Tensor, indices: Tensor, dim: int = -1
) -> Any:
    shape = sample_shape(grad, in_dims[0])
    op = _msort_backward_op
    return batched_move("msort_backward", op, shape, info, in_dims, grad, indices, dim)
