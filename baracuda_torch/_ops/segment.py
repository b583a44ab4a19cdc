"""Segment sums and means, and the kernels that read rows back by id.

They share a file because they are each other's derivatives.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._core import checks
from .._core.autograd import bind
from .._core.checks import FLOATS, NUMBERS
from .._core.native import native_op, ops
from .._core.register import define, fake, sharding_rule, vmap_rule
from .._core.shapes import selected, size_along, with_rank, wrap_dim
from .._core.tracing import dispatch
from .pairing import Pairing, define_reduction, read_batch, reduce, register_reduction, restore
from .segment_arguments import check_table, names_public_op, unpack
from .segments import Segments

_sum_op = native_op("_segment_sum")
_mean_op = native_op("_segment_mean")
_mean_backward_op = native_op("_segment_mean_backward")
_select_op = native_op("_index_select")


def segment_sum(
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None = None,
    *,
    dim: int = 0,
    deterministic: bool | None = None,
) -> Tensor:
    """Sum the rows that share an id: ``out[k] = sum(data[i] for i if segment_ids[i] == k)``.

    An empty segment is 0. 16-bit floats are added in float32 and rounded once.

    Args:
        data: floats, int32 or int64, with one row along ``dim`` for each id.
        segment_ids: 1-D int32 or int64 ids in any order, or a :class:`Segments`. A row whose id
            is outside ``[0, num_segments)`` is skipped and gets zero gradient.
        num_segments: the result's size along ``dim``. None means the largest id + 1, which
            synchronises with the device; a ``Segments`` knows its own.
        deterministic: True gives the same bits on every run, backward too; False allows the
            fastest kernel; None follows ``torch.are_deterministic_algorithms_enabled()``.

    Example:
        >>> segment_sum(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([2, 0, 2]), 3)
        tensor([2., 0., 4.])
    """
    return reduce("segment_sum", sum_rows, data, segment_ids, num_segments, dim, deterministic)


def segment_mean(
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None = None,
    *,
    dim: int = 0,
    deterministic: bool | None = None,
) -> Tensor:
    """Average the rows that share an id. Takes floats, and the arguments of :func:`segment_sum`.

    An empty segment is 0, never NaN. Skipped rows do not count.

    Example:
        >>> segment_mean(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([2, 0, 2]), 3)
        tensor([2.0000, 0.0000, 2.5000])
    """
    return reduce("segment_mean", _mean_rows, data, segment_ids, num_segments, dim, deterministic)


def unsorted_segment_mean(
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None = None,
    *,
    dim: int = 0,
    deterministic: bool | None = None,
) -> Tensor:
    """:func:`segment_mean` under its TensorFlow name."""
    return segment_mean(data, segment_ids, num_segments, dim=dim, deterministic=deterministic)


def index_select(
    x: Tensor, dim: int, index: Tensor | Segments, *, deterministic: bool | None = None
) -> Tensor:
    """The rows of ``x`` along ``dim`` that ``index`` names: ``out[i] = x[index[i]]``.

    Takes floats (8-bit ones too), signed integers, uint8 or bool, and the ids of :func:`index_add`.
    A negative or too large id reads as zero. ``deterministic`` governs the backward pass, which
    adds rows.

    Example:
        >>> index_select(torch.tensor([1.0, 2.0]), 0, torch.tensor([1, 1, 7]))
        tensor([2., 2., 0.])
    """
    if names_public_op(index):
        return dispatch(ops.index_select.default, x, dim, index, deterministic=deterministic)
    if isinstance(index, Segments):
        check_table("index_select", x, dim, index)
    return _select(x, dim, *unpack(index, deterministic))


def segment_mean_backward(grad: Tensor, segment_ids: Tensor | Segments, *, dim: int = 0) -> Tensor:
    """The gradient of :func:`segment_mean`: ``out[i] = grad[id[i]] / count[id[i]]``.

    ``grad`` holds floats, one row along ``dim`` for each segment. A skipped id reads as zero.
    Always deterministic.

    Example:
        >>> segment_mean_backward(torch.tensor([1.0, 3.0]), torch.tensor([1, 0, 1]))
        tensor([1.5000, 1.0000, 1.5000])
    """
    if names_public_op(segment_ids):
        return dispatch(ops.segment_mean_backward.default, grad, segment_ids, dim=dim)
    if isinstance(segment_ids, Segments):
        check_table("segment_mean_backward", grad, dim, segment_ids)
    ids, grouping, _ = unpack(segment_ids, True)
    return _mean_backward(grad, ids, dim, grouping, True)


def select_rows(table: Tensor, pairing: Pairing) -> Tensor:
    """For each id, its segment's row of ``table``."""
    return _select(table, pairing.dim, pairing.ids, pairing.grouping, pairing.deterministic)


def _share_rows(table: Tensor, pairing: Pairing) -> Tensor:
    """For each id, an equal share of its segment's row of ``table``."""
    return _mean_backward(table, pairing.ids, pairing.dim, pairing.grouping, pairing.deterministic)


def widened(x: Tensor) -> Tensor:
    """``x`` as floats of at least 32 bits."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class SegmentSum(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.rank = inputs[0].dim()
        Pairing(*inputs[1:]).save(ctx)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (with_rank(select_rows(grad, *restore(ctx)), ctx.rank),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return sum_rows(tangent, *restore(ctx)[0])


class SegmentMean(SegmentSum):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (with_rank(_share_rows(grad, *restore(ctx)), ctx.rank),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return _mean_rows(tangent, *restore(ctx)[0])


def _save_table(ctx: Any, table: Tensor, ids: Tensor, dim: int, *rest: Any) -> None:
    ctx.rank = table.dim()
    Pairing(ids, size_along("index_select", table.shape, dim), dim, *rest).save(ctx)


class IndexSelect(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        table, dim, ids, grouping, deterministic = inputs
        _save_table(ctx, table, ids, dim, grouping, deterministic)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (with_rank(sum_rows(grad, *restore(ctx)[0]), ctx.rank),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return select_rows(tangent, *restore(ctx))


class SegmentMeanBackward(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save_table(ctx, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (with_rank(_mean_rows(grad, *restore(ctx)[0]), ctx.rank),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return _share_rows(tangent, *restore(ctx))


sum_rows = bind(_sum_op, SegmentSum)
_mean_rows = bind(_mean_op, SegmentMean)
_select = bind(_select_op, IndexSelect)
_mean_backward = bind(_mean_backward_op, SegmentMeanBackward)

register_reduction(_sum_op, NUMBERS)
register_reduction(_mean_op, FLOATS)

sharding_rule(_sum_op, "summed_rows")
sharding_rule(_mean_op, "summed_rows")
sharding_rule(_select_op, "read_by_ids")
sharding_rule(_mean_backward_op, "shared_by_ids")

define_reduction("segment_sum", _sum_op)
define_reduction("segment_mean", _mean_op)
define_reduction("unsorted_segment_mean", _mean_op)
define(
    "index_select(Tensor x, int dim, Tensor index, *, bool? deterministic=None) -> Tensor",
    lambda x, dim, index, *, deterministic=None: _select_op(x, dim, *unpack(index, deterministic)),
)
define(
    "segment_mean_backward(Tensor grad, Tensor segment_ids, *, int dim=0) -> Tensor",
    lambda grad, ids, *, dim=0: _mean_backward_op(grad, ids, dim, None, True),
)


@fake(_select_op)
def _select_fake(table: Tensor, dim: int, ids: Tensor, grouping: Any, _: bool) -> Tensor:
    checks.check_dtype("index_select", "x", table.dtype, checks.MOVABLE_DTYPES)
    checks.check_id_list("index_select", "index", ids)
    wrap_dim("index_select", table.shape, dim, "x")
    checks.check_grouping("index_select", grouping, ids)
    return table.new_empty(selected("index_select", table.shape, dim, ids.shape))


@fake(_mean_backward_op)
def _mean_backward_fake(table: Tensor, ids: Tensor, dim: int, grouping: Any, _: bool) -> Tensor:
    name = "segment_mean_backward"
    checks.check_dtype(name, "grad", table.dtype, FLOATS)
    checks.check_id_list(name, "segment_ids", ids)
    wrap_dim(name, table.shape, dim, "grad")
    checks.check_grouping(name, grouping, ids)
    return table.new_empty(selected(name, table.shape, dim, ids.shape))


@vmap_rule(_select_op)
def _select_vmap(info: Any, in_dims: Any, *args: Any) -> Any:
    table, _, ids, grouping, _ = zip(args, in_dims, strict=True)
    return read_batch("index_select", select_rows, info, table, args[1], ids, grouping, args[4])


@vmap_rule(_mean_backward_op)
def _mean_backward_vmap(info: Any, in_dims: Any, *args: Any) -> Any:
    table, ids, _, grouping, _ = zip(args, in_dims, strict=True)
    name = "segment_mean_backward"
    return read_batch(name, _share_rows, info, table, args[2], ids, grouping, args[4])
