"""Parts of a sort along a dim: the top k, the k-th value and the median."""

from typing import Any, overload

import torch
from torch import Tensor

from .._core import checks
from .._core.autograd import bind
from .._core.batching import batch_first, sample_shape
from .._core.checks import ALL_DTYPES, INDICES
from .._core.dtensor import flattened
from .._core.native import Call, native_op
from .._core.register import fake, sharding_rule, vmap_rule
from .._core.results import ValuesAndIndices
from .._core.shapes import Shape, resized, size_along, wrap_dim
from .picked import Picked

_topk_op = native_op("topk")
_kthvalue_op = native_op("kthvalue")


def topk(
    x: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    index_dtype: torch.dtype = torch.int64,
) -> ValuesAndIndices:
    """The first ``k`` entries of ``msort(x, dim, descending=largest)``, as ``(values, indices)``.

    Ties keep their input order and NaN is the largest value, on every device. ``k`` may be 0, but
    no more than a row. Always deterministic.

    Args:
        x: floats, signed integers, uint8 or bool.
        sorted: False allows the same entries in another order, which is the same on every run.
        index_dtype: ``torch.int64``, or ``torch.int32`` to write and keep fewer bytes.

    Example:
        >>> topk(torch.tensor([1.0, 3.0, 1.0, 3.0]), 3).indices
        tensor([1, 3, 0])
    """
    if index_dtype is torch.int64:  # A keyword argument costs host time.
        return ValuesAndIndices(*_topk(x, k, dim, largest, sorted))
    return ValuesAndIndices(*_topk(x, k, dim, largest, sorted, index_dtype=index_dtype))


def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """Entry ``k - 1`` of ``msort(x, dim)``, as ``(values, indices)``: ``k=1`` is the smallest.

    Example:
        >>> kthvalue(torch.tensor([5, 2, 5, 9]), 3).indices
        tensor(2)
    """
    return ValuesAndIndices(*_kthvalue(x, k, dim, keepdim))


@overload
def median(x: Tensor, dim: None = None, keepdim: bool = False) -> Tensor: ...
@overload
def median(x: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | ValuesAndIndices:
    """The lower middle entry of ``msort(x, dim)``, as ``(values, indices)``.

    A row that holds NaN gives its first NaN. Without ``dim``, the result is the value alone, over
    all of ``x``; that of no floats is NaN. The entry takes the whole gradient, even if others tie.

    Example:
        >>> median(torch.tensor([7.0, 7.0, 7.0, 7.0]), 0).indices
        tensor(1)
    """
    if dim is None:
        return _median_of_all(_median, x, keepdim)
    return ValuesAndIndices(*_median(x, dim, keepdim))


@overload
def nanmedian(x: Tensor, dim: None = None, keepdim: bool = False) -> Tensor: ...
@overload
def nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
def nanmedian(
    x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor | ValuesAndIndices:
    """:func:`median` of the values that are not NaN. A row of only NaN gives its first.

    Example:
        >>> nanmedian(torch.tensor([3.0, float("nan"), 1.0, 2.0]))
        tensor(2.)
    """
    if dim is None:
        return _median_of_all(_nanmedian, x, keepdim)
    return ValuesAndIndices(*_nanmedian(x, dim, keepdim))


def _median_of_all(call: Call, x: Tensor, keepdim: bool) -> Tensor:
    is_empty = not torch.jit.is_tracing() and x.numel() == 0 and x.is_floating_point()
    value = x.sum() * torch.nan if is_empty else call(flattened(x), 0, False)[0]
    return value.reshape((1,) * x.dim()) if keepdim else value


class Topk(Picked):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        Picked.save(ctx, inputs[0], output[1], dim=inputs[2])


class Median(Picked):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        Picked.save(ctx, inputs[0], output[1], dim=inputs[1])


def checked_rows(name: str, x: Tensor, dim: int) -> int:
    """The checks of an operator that needs an element in each row. Returns ``dim``, wrapped."""
    checks.check_dtype(name, "x", x.dtype, ALL_DTYPES)
    dim = wrap_dim(name, x.shape, dim, "x")
    rule, found = f"dim {dim} must not be empty", f"shape {list(x.shape)}"
    checks.check(size_along(name, x.shape, dim) > 0, name, rule, found)
    return dim


def _check_rank(name: str, x: Tensor, k: int, dim: int, least: int) -> None:
    checks.check_dtype(name, "x", x.dtype, ALL_DTYPES)
    length = size_along(name, x.shape, wrap_dim(name, x.shape, dim, "x"))
    for holds in (k >= least, k <= length):
        checks.check(holds, name, f"k must be in [{least}, {length}], the length of a row", k)


def _topk_shape(shape: Shape, k: int, dim: int) -> Shape:
    return shape if len(shape) == 0 and k == 1 else resized("topk", shape, dim, k)


def _one_entry_shape(name: str, shape: Shape, dim: int, keepdim: bool) -> Shape:
    dim = wrap_dim(name, shape, dim)
    return (*shape[:dim], *[1] * (keepdim and len(shape) > 0), *shape[dim + 1 :])


def _empty_pair(x: Tensor, shape: Shape, index_dtype: torch.dtype = torch.int64) -> Any:
    return x.new_empty(shape), x.new_empty(shape, dtype=index_dtype)


def _batched_pair(info: Any, results: Any, shape: Shape) -> Any:
    return tuple(result.reshape(info.batch_size, *shape) for result in results), (0, 0)


@fake(_topk_op)
def _topk_fake(
    x: Tensor, k: int, dim: int = -1, *_: bool, index_dtype: torch.dtype = torch.int64
) -> Any:
    checks.check_dtype("topk", "the indices (index_dtype)", index_dtype, INDICES)
    _check_rank("topk", x, k, dim, 0)
    checks.check_positions_fit("topk", index_dtype, size_along("topk", x.shape, dim))
    return _empty_pair(x, _topk_shape(x.shape, k, dim), index_dtype)


@vmap_rule(_topk_op)
def _topk_vmap(
    info: Any, in_dims: Any, x: Tensor, k: int, dim: int = -1, *flags: bool, **options: Any
) -> Any:
    shape = sample_shape(x, in_dims[0])
    rows = batch_first(info, x, in_dims[0])
    results = _topk_op(rows, k, wrap_dim("topk", shape, dim) + 1, *flags, **options)
    return _batched_pair(info, results, _topk_shape(shape, k, dim))


@fake(_kthvalue_op)
def _kthvalue_fake(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    _check_rank("kthvalue", x, k, dim, 1)
    return _empty_pair(x, _one_entry_shape("kthvalue", x.shape, dim, keepdim))


@vmap_rule(_kthvalue_op)
def _kthvalue_vmap(
    info: Any, in_dims: Any, x: Tensor, k: int, dim: int = -1, keepdim: bool = False
) -> Any:
    shape = sample_shape(x, in_dims[0])
    rows = batch_first(info, x, in_dims[0])
    results = _kthvalue_op(rows, k, wrap_dim("kthvalue", shape, dim) + 1)
    return _batched_pair(info, results, _one_entry_shape("kthvalue", shape, dim, keepdim))


def _register_median(name: str) -> Call:
    op = native_op(name)

    @fake(op)
    def _(x: Tensor, dim: int, keepdim: bool = False) -> Any:
        return _empty_pair(x, _one_entry_shape(name, x.shape, checked_rows(name, x, dim), keepdim))

    @vmap_rule(op)
    def _(info: Any, in_dims: Any, x: Tensor, dim: int, keepdim: bool = False) -> Any:
        shape = sample_shape(x, in_dims[0])
        results = op(batch_first(info, x, in_dims[0]), wrap_dim(name, shape, dim) + 1)
        return _batched_pair(info, results, _one_entry_shape(name, shape, dim, keepdim))

    sharding_rule(op, "whole_along")
    return bind(op, Median)


_topk = bind(_topk_op, Topk)
_kthvalue = bind(_kthvalue_op, Topk)
_median = _register_median("median")
_nanmedian = _register_median("nanmedian")

sharding_rule(_topk_op, "whole_along")
sharding_rule(_kthvalue_op, "whole_along")
