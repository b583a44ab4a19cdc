"""Element-wise moves along a dim: the derivatives of sorting and of segment maxima and minima."""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from .._core.autograd import bind
from .._core.batching import batch_first, sample_shape
from .._core.native import native_op
from .._core.register import fake, sharding_rule, vmap_rule
from .._core.shapes import Shape, resized, size_along, with_rank, wrap_dim

_take_along_op = native_op("_take_along")
_put_along_op = native_op("_put_along")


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
    def backward(ctx: Any, grad: Tensor, *_: None) -> Any:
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

sharding_rule(_take_along_op, "whole_along", alike=["indices"])
sharding_rule(_put_along_op, "whole_along", alike=["indices"])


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
