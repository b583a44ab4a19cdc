"""Filling a tensor with one value."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._core.arguments import Number, checked_size, is_bool, split_scalar
from .._core.autograd import Call, bind, require
from .._core.native import native_op, ops
from .._core.register import define, fake, vmap_rule

_fill_op = native_op("_fill_")
_full_op = native_op("_full")


def fill_(x: Tensor, value: Number) -> Tensor:
    """Set every element of ``x`` to ``value``, bit for bit as ``torch.full`` would; returns ``x``.

    Takes floats, signed integers, uint8 or bool. Every int64 is exact. A finite value that the
    dtype cannot hold is refused; a fraction is cut off for integers, and any non-zero is True.
    The gradient with respect to the old contents is zero.

    Example:
        >>> fill_(torch.empty(2, dtype=torch.int32), 7.9)
        tensor([7, 7], dtype=torch.int32)
    """
    if torch.compiler.is_compiling():
        ops.fill_(x, value)
    else:
        _fill(x, *split_scalar("fill_", "value", value))
    return x


def full(
    size: Sequence[int],
    value: Number,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
) -> Tensor:
    """A new tensor filled with ``value``, under the rules of :func:`fill_`.

    Without ``dtype``, a bool gives bool, an int gives int64 and a float PyTorch's default dtype.

    Example:
        >>> full((2,), 2**63 - 1)
        tensor([9223372036854775807, 9223372036854775807])
    """
    if torch.compiler.is_compiling():
        # Operators do not see the default device, but a factory function does.
        return ops.full(size, value, dtype=dtype, device=torch.empty(0, device=device).device)
    size = [checked_size("full", "each size", length) for length in size]
    return _new_full(_full, size, value, dtype=dtype, device=device)


def _new_full(
    call: Call, size: Sequence[int], value: Any, *, dtype: Any = None, device: Any = None
) -> Tensor:
    if dtype is None and not isinstance(value, float):
        if is_bool(value):
            dtype = torch.bool
        elif isinstance(value, (Integral, torch.SymInt)):
            dtype = torch.int64
    like = torch.empty(0, dtype=dtype, device=device)
    return call(like, size, *split_scalar("full", "value", value))


class Fill(Function):
    """The result is a constant, whether written over the first argument or made like it."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.input_shape, ctx.output_shape = inputs[0].shape, output.shape

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (_full(grad, ctx.input_shape, 0.0, None),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return _full(tangent, ctx.output_shape, 0.0, None)


_full = bind(_full_op, Fill)
_fill = bind(_fill_op, Fill, out_of_place=lambda x, *value: _full_op(x, x.shape, *value))

define(
    "fill_(Tensor(a!) x, Scalar value) -> ()",
    lambda x, value: _fill_op(x, *split_scalar("fill_", "value", value)),
)
define(
    "full(SymInt[] size, Scalar value, *, ScalarType? dtype=None, Device? device=None) -> Tensor",
    lambda size, value, **options: _new_full(_full_op, size, value, **options),
)


@fake(_fill_op)
def _fill_fake(*_: Any) -> None:
    return None


@fake(_full_op)
def _full_fake(like: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    for length in size:
        require(length >= 0, lambda: f"baracuda.full: sizes must not be negative, got {size}")
    return like.new_empty(size)


@vmap_rule(_full_op)
def _full_vmap(info: Any, in_dims: Any, like: Tensor, size: Sequence[int], *value: Any) -> Any:
    return _full_op(like, (info.batch_size, *size), *value), 0
