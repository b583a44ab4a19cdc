"""Filling a tensor with one value."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._core import checks
from .._core.arguments import Number, checked_size, split_scalar
from .._core.autograd import bind
from .._core.checks import ALL_DTYPES
from .._core.native import Call, native_op, ops
from .._core.register import define, fake, sharding_rule, vmap_rule
from .._core.tracing import dispatch, plain_number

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
        dispatch(ops.fill_.default, x, value)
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
    size = [checked_size("full", "each size", length) for length in size]
    if torch.compiler.is_compiling():
        # Operators do not see the default device, but a factory function does.
        device = torch.empty(0, device=device).device
        return dispatch(ops.full.default, size, value, dtype=dtype, device=device)
    return _new_full(_full, size, plain_number(value), dtype=dtype, device=device)


def _new_full(
    call: Call, size: Sequence[int], value: Any, *, dtype: Any = None, device: Any = None
) -> Tensor:
    if dtype is None and not isinstance(value, float):
        if isinstance(value, (bool, torch.SymBool)):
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


sharding_rule(_fill_op, "written_locally")
sharding_rule(_full_op, "made_like")


@fake(_fill_op)
def _fill_fake(x: Tensor, *value: Any) -> None:
    checks.check_dtype("fill_", "x", x.dtype, ALL_DTYPES)
    if checks.can_ask_the_kernel(x):  # Whether the dtype can hold the value.
        _fill_op(x.new_empty(0, device="cpu"), *value)


@fake(_full_op)
def _full_fake(like: Tensor, size: Sequence[int], *value: Any) -> Tensor:
    checks.check_dtype("full", "the result", like.dtype, ALL_DTYPES)
    for length in size:
        checks.check(length >= 0, "full", "sizes must not be negative", size)
    if checks.can_ask_the_kernel(like):
        _full_op(like.new_empty(0, device="cpu"), [0], *value)
    return like.new_empty(size)


@vmap_rule(_full_op)
def _full_vmap(info: Any, in_dims: Any, like: Tensor, size: Sequence[int], *value: Any) -> Any:
    return _full_op(like, (info.batch_size, *size), *value), 0
