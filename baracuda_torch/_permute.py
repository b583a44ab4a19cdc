"""Element-wise moves along a dim: the derivatives of sorting and of segment maxima and minima."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from ._autograd import bind, register_namedtuple
from ._batching import batch_first, sample_shape
from ._native import kernel
from ._operator import fake, vmap_rule
from ._shapes import Shape, resized, size_along, with_rank, wrap_dim

_take_along_op = kernel("_take_along")
_put_along_op = kernel("_put_along")


class ValuesAndIndices(NamedTuple):
    """Elements of a tensor, and their positions in it along one dim."""

    values: Tensor
    indices: Tensor


# Unlike `torch.return_types`, a registered tuple can be the output of a saved export.
ValuesAndIndices.__module__ = "baracuda_torch"
register_namedtuple(ValuesAndIndices, serialized_type_name="baracuda_torch.ValuesAndIndices")
torch.serialization.add_safe_globals([ValuesAndIndices])


def save_positions(ctx: Any, x: Tensor, positions: Tensor, dim: int) -> None:
    """Keep what the derivatives of ``take_along(x, positions, dim)`` or its adjoint need."""
    ctx.save_for_backward(positions)
    ctx.save_for_forward(positions)
    ctx.shape, ctx.dim = x.shape, dim


class TakeAlong(Function):
    """``out[i] = x[positions[i]]`` in each row, for distinct positions."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        save_positions(ctx, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        size = size_along("take_along", ctx.shape, ctx.dim)
        return (with_rank(put_along(grad, *ctx.saved_tensors, ctx.dim, size), len(ctx.shape)),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return take_along(tangent, *ctx.saved_tensors, ctx.dim)


class PutAlong(Function):
    """``out[positions[i]] = x[i]`` in each row, and zero elsewhere."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        x, positions, dim, ctx.size = inputs
        save_positions(ctx, x, positions, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (with_rank(take_along(grad, *ctx.saved_tensors, ctx.dim), len(ctx.shape)),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return put_along(tangent, *ctx.saved_tensors, ctx.dim, ctx.size)


take_along = bind(_take_along_op, TakeAlong)
put_along = bind(_put_along_op, PutAlong)


@fake(_take_along_op)
def _take_along_fake(x: Tensor, positions: Tensor, dim: int) -> Tensor:
    return x.new_empty(positions.shape)


@fake(_put_along_op)
def _put_along_fake(x: Tensor, positions: Tensor, dim: int, size: int) -> Tensor:
    return x.new_empty(resized("put_along", x.shape, dim, size))


def batched_move(
    name: str, op: Any, shape: Shape, info: Any, in_dims: Any, *args: Any
) -> tuple[Tensor, int]:
    """Batch ``op(x, positions, dim, ...)``, whose result for one sample has ``shape``."""
    x, positions, dim, *rest = args
    dim = wrap_dim(name, sample_shape(x, in_dims[0]), dim) + 1
    x, positions = batch_first(info, x, in_dims[0]), batch_first(info, positions, in_dims[1])
    return op(x, positions, dim, *rest).reshape(info.batch_size, *shape), 0


@vmap_rule(_take_along_op)
def _take_along_vmap(info: Any, in_dims: Any, x: Tensor, positions: Tensor, dim: int) -> Any:
    shape = sample_shape(positions, in_dims[1])
    return batched_move("take_along", _take_along_op, shape, info, in_dims, x, positions, dim)


@vmap_rule(_put_along_op)
def _put_along_vmap(
    info: Any, in_dims: Any, x: Tensor, positions: Tensor, dim: int, size: int
) -> Any:
    shape = resized("put_along", sample_shape(x, in_dims[0]), dim, size)
    return batched_move("put_along", _put_along_op, shape, info, in_dims, x, positions, dim, size)
