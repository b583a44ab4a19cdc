"""The sum of a matrix's diagonal."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._core import checks
from .._core.autograd import bind
from .._core.batching import sample_shape
from .._core.checks import NUMBERS
from .._core.native import native_op
from .._core.register import fake, sharding_rule, vmap_rule
from .._core.shapes import Shape
from .._errors import invalid

_trace_op = native_op("trace")
_trace_backward_op = native_op("_trace_backward")


def trace(x: Tensor) -> Tensor:
    """The sum of the diagonal of the last two dims, which may differ in size.

    Takes floats, int32 or int64; integers give int64. An empty diagonal gives 0.
    Always deterministic.

    Example:
        >>> trace(torch.arange(12.0).reshape(2, 2, 3))
        tensor([ 4., 16.])
    """
    return _trace(x)


class Trace(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.rows, ctx.columns = inputs[0].shape[-2:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (_trace_backward(grad, ctx.rows, ctx.columns),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return _trace(tangent)


class TraceBackward(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, ctx.rows, ctx.columns = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (_trace(grad),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return _trace_backward(tangent, ctx.rows, ctx.columns)


_trace = bind(_trace_op, Trace)
_trace_backward = bind(_trace_backward_op, TraceBackward)

sharding_rule(_trace_op, "whole_along", dims=[-2, -1])
sharding_rule(_trace_backward_op, "whole_along", dims=[])


def _check_matrices(shape: Shape) -> None:
    if len(shape) < 2:
        raise invalid("trace", "x must have at least 2 dims", f"shape {list(shape)}")


@fake(_trace_op)
def _trace_fake(x: Tensor) -> Tensor:
    checks.check_dtype("trace", "x", x.dtype, NUMBERS)
    _check_matrices(x.shape)
    return x.new_empty(x.shape[:-2], dtype=x.dtype if x.is_floating_point() else torch.int64)


@fake(_trace_backward_op)
def _trace_backward_fake(grad: Tensor, rows: int, columns: int) -> Tensor:
    return grad.new_empty((*grad.shape, rows, columns))


@vmap_rule(_trace_op)
def _trace_vmap(info: Any, in_dims: Any, x: Tensor) -> Any:
    _check_matrices(sample_shape(x, in_dims[0]))
    return _trace_op(x.movedim(in_dims[0], 0)), 0


@vmap_rule(_trace_backward_op)
def _trace_backward_vmap(info: Any, in_dims: Any, grad: Tensor, rows: int, columns: int) -> Any:
    return _trace_backward_op(grad, rows, columns), in_dims[0]
