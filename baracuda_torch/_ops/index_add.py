"""Adding rows into a table."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_compiling

from .._core import checks
from .._core.arguments import Number, split_scalar
from .._core.autograd import bind
from .._core.batching import sample_shape
from .._core.checks import HALVES, NUMBERS
from .._core.native import Call, native_op, public_name
from .._core.register import define, fake, sharding_rule, vmap_rule
from .._core.shapes import Shape, check_id_count, size_along, with_rank, wrap_dim
from .._core.tracing import dispatch
from .pairing import Pairing, id_batch, restore
from .segment import select_rows
from .segment_arguments import check_table, names_public_op, unpack
from .segments import Segments

_add_op = native_op("_index_add")
_add_in_place_op = native_op("_index_add_")


def index_add(
    dst: Tensor,
    dim: int,
    index: Tensor | Segments,
    src: Tensor,
    *,
    alpha: Number = 1,
    deterministic: bool | None = None,
) -> Tensor:
    """A copy of ``dst`` with ``dst[index[i]] += alpha * src[i]`` along ``dim``.

    16-bit floats are added in float32 and rounded once. Backward keeps only ``index``.

    Args:
        dst: floats, int32 or int64.
        index: 1-D int32 or int64 ids, which may repeat, or a :class:`Segments` with one segment
            for each row of ``dst``. A negative or too large id is skipped.
        src: the dtype of ``dst``, or a 16-bit float for a float32 ``dst``.
        alpha: a whole number if ``dst`` holds integers.
        deterministic: True gives the same bits on every run, backward too; False allows the
            fastest kernel; None follows ``torch.are_deterministic_algorithms_enabled()``.

    Example:
        >>> index_add(torch.ones(3), 0, torch.tensor([2, 2, -1]), torch.tensor([1.0, 2.0, 4.0]))
        tensor([1., 1., 4.])
    """
    if names_public_op(index):
        return dispatch(_public_add, dst, dim, index, src, alpha=alpha, deterministic=deterministic)
    return _add("index_add", _add_kernel, dst, dim, index, src, alpha, deterministic)


def index_add_(
    dst: Tensor,
    dim: int,
    index: Tensor | Segments,
    src: Tensor,
    *,
    alpha: Number = 1,
    deterministic: bool | None = None,
) -> Tensor:
    """:func:`index_add` in place; returns ``dst``.

    The cost follows ``src``, not the size of ``dst``. ``dst`` must not overlap the other tensors.
    """
    if type(alpha) is int and alpha == 1 and type(index) is Tensor and not is_compiling():
        # The usual call, whose arguments need no conversion.
        if deterministic is None:
            deterministic = torch.are_deterministic_algorithms_enabled()
        _add_in_place_kernel(dst, dim, index, src, None, 0.0, 1, deterministic)
    elif names_public_op(index):
        dispatch(
            _public_add_in_place, dst, dim, index, src, alpha=alpha, deterministic=deterministic
        )
    else:
        _add("index_add_", _add_in_place_kernel, dst, dim, index, src, alpha, deterministic)
    return dst


def _add(
    name: str,
    call: Call,
    dst: Tensor,
    dim: int,
    index: Tensor | Segments,
    src: Tensor,
    alpha: Number = 1,
    deterministic: bool | None = None,
) -> Any:
    ids, grouping, deterministic = unpack(index, deterministic)
    if grouping is not None:
        check_table(name, dst, dim, index)  # type: ignore[arg-type]
    alpha, exact_alpha = split_scalar(name, "alpha", alpha)
    return call(dst, dim, ids, src, grouping, alpha, exact_alpha, deterministic)


class IndexAdd(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        dst, dim, ids, src, grouping, alpha, exact_alpha, deterministic = inputs
        num_segments = size_along("index_add", dst.shape, dim)
        Pairing(ids, num_segments, dim, grouping, deterministic).save(ctx)
        ctx.alpha = alpha, exact_alpha
        ctx.shape, ctx.dtype, ctx.src_rank = dst.shape, dst.dtype, src.dim()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if not ctx.needs_input_grad[3]:
            return (grad,)
        rows = with_rank(select_rows(grad, *restore(ctx)), ctx.src_rank)
        alpha, exact_alpha = ctx.alpha
        scale = alpha if exact_alpha is None else exact_alpha
        is_one = isinstance(scale, (int, float)) and scale == 1
        return grad, None, None, rows if is_one else rows * scale

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        dst, _, _, src = tangents[:4]
        if src is None:
            return dst.clone()
        if dst is None:
            dst = src.new_zeros(ctx.shape, dtype=ctx.dtype)
        ids, _, dim, grouping, deterministic = restore(ctx)[0]
        return _add_kernel(dst, dim, ids, src, grouping, *ctx.alpha, deterministic)


_add_kernel = bind(_add_op, IndexAdd)
_add_in_place_kernel = bind(_add_in_place_op, IndexAdd, out_of_place=_add_op)

_ADD_ARGUMENTS = "int dim, Tensor index, Tensor src, *, Scalar alpha=1, bool? deterministic=None"
_public_add = define(
    f"index_add(Tensor dst, {_ADD_ARGUMENTS}) -> Tensor", partial(_add, "index_add", _add_op)
)
_public_add_in_place = define(
    f"index_add_(Tensor(a!) dst, {_ADD_ARGUMENTS}) -> ()",
    partial(_add, "index_add_", _add_in_place_op),
)


sharding_rule(_add_op, "added_rows")
sharding_rule(_add_in_place_op, "added_rows_in_place")


def _check_shapes(name: str, dst: Shape, dim: int, ids: Shape, src: Shape) -> None:
    dim = wrap_dim(name, dst, dim, "dst")
    checks.check_same_columns(name, dim, dst=dst, src=src)
    check_id_count(name, dim, src=src, index=ids)


def _check(
    op: Any, dst: Tensor, dim: int, ids: Tensor, src: Tensor, grouping: Any, *rest: Any
) -> None:
    name = public_name(op)
    checks.check_dtype(name, "dst", dst.dtype, NUMBERS)
    checks.check_id_list(name, "index", ids)
    checks.check_dtype(name, "src", src.dtype, NUMBERS)
    if not (dst.dtype == torch.float32 and src.dtype in HALVES):
        checks.check_same_dtype(name, dst=dst, src=src)
    _check_shapes(name, dst.shape, dim, ids.shape, src.shape)
    checks.check_grouping(name, grouping, ids)
    if checks.can_ask_the_kernel(dst):  # Whether the dtype can hold alpha.
        table, index, rows = (x.new_empty(0, device="cpu") for x in (dst, ids, src))
        op(table, 0, index, rows, None, *rest)


@fake(_add_op)
def _add_fake(dst: Tensor, *args: Any) -> Tensor:
    _check(_add_op, dst, *args)
    return dst.new_empty(dst.shape)


@fake(_add_in_place_op)
def _add_in_place_fake(*args: Any) -> None:
    _check(_add_in_place_op, *args)


@vmap_rule(_add_op)
def _add_vmap(info: Any, in_dims: Any, *args: Any) -> Any:
    dst, _, ids, src, grouping, *_ = zip(args, in_dims, strict=True)
    dim, shape = args[1], sample_shape(*dst)
    _check_shapes("index_add", shape, dim, sample_shape(*ids), sample_shape(*src))
    batch = id_batch(
        "index_add", info, shape, dim, size_along("index_add", shape, dim), ids, grouping
    )
    merged = batch.merge(*dst), batch.dim, batch.ids, batch.merge(*src), batch.grouping
    return batch.split(_add_op(*merged, *args[5:]), shape), 0
