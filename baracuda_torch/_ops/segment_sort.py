"""Sorting, top-k, medians and quantiles inside each segment."""

from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.arguments import checked_size
from .._core.autograd import bind
from .._core.batching import batch_first, sample_shape
from .._core.checks import ALL_DTYPES
from .._core.native import native_op, ops
from .._core.register import define, fake, sharding_rule, vmap_rule
from .._core.results import ValuesAndIndices
from .._core.shapes import Shape, reduced, resized, same_shape, wrap_dim
from .._core.tracing import dispatch
from .grouping import kept_ids
from .pairing import check_reduction, reduce_batch
from .permute import save_positions, take_along
from .picked import Blended, Picked
from .quantile import checked_fraction, empty_blend, interpolation_code
from .segment_arguments import names_public_op, resolve_num_segments, unpack
from .segments import Segments
from .sort import Msort

_sort_op = native_op("_segment_sort")
_topk_op = native_op("_segment_topk")
_median_op = native_op("_segment_median")
_quantile_op = native_op("_segment_quantile")


def segment_sort(
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None = None,
    *,
    dim: int = 0,
    descending: bool = False,
) -> ValuesAndIndices:
    """Segment 0's values in the order of :func:`msort`, then segment 1's, and so on.

    Takes the dtypes of ``msort``, and ids as :func:`segment_sum` does. Each column is sorted by
    itself. ``values`` and ``indices``, which are positions along ``dim``, have the shape of
    ``data``. Skipped rows come last, in input order. Always deterministic.

    Example:
        >>> segment_sort(torch.tensor([4, 9, 2, 1]), torch.tensor([1, 0, 1, 0]), 2).values
        tensor([1, 9, 2, 4])
    """
    count = resolve_num_segments("segment_sort", segment_ids, num_segments)
    if names_public_op(segment_ids):
        op = ops.segment_sort.default
        pair = dispatch(op, data, segment_ids, count, dim=dim, descending=descending)
    else:
        ids, grouping, _ = unpack(segment_ids, True)
        pair = _sort(data, ids, count, dim, grouping, descending)
    return ValuesAndIndices(*pair)


def segment_topk(
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None = None,
    *,
    dim: int = 0,
    k: int,
    largest: bool = True,
) -> ValuesAndIndices:
    """:func:`topk` of each segment: ``dim`` becomes the two dims ``[num_segments, k]``.

    ``indices`` are positions along ``dim``. A segment of fewer than ``k`` rows is padded with
    value 0 and index -1, which never displace a real entry. Always deterministic.

    Example:
        >>> segment_topk(torch.tensor([-4, 9, -2]), torch.tensor([1, 0, 1]), 2, k=2).indices
        tensor([[ 1, -1],
                [ 2,  0]])
    """
    count = resolve_num_segments("segment_topk", segment_ids, num_segments)
    k = checked_size("segment_topk", "k", k)
    if names_public_op(segment_ids):
        op = ops.segment_topk.default
        pair = dispatch(op, data, segment_ids, count, dim=dim, k=k, largest=largest)
    else:
        ids, grouping, _ = unpack(segment_ids, True)
        pair = _topk(data, ids, count, dim, grouping, k, largest)
    return ValuesAndIndices(*pair)


def segment_median(
    data: Tensor, segment_ids: Tensor | Segments, num_segments: int | None = None, *, dim: int = 0
) -> Tensor:
    """The value of :func:`median` for each segment and column; 0 for an empty segment.

    Example:
        >>> segment_median(torch.tensor([4, 9, 2, 1]), torch.tensor([0, 0, 0, 2]), 3)
        tensor([4, 0, 1])
    """
    count = resolve_num_segments("segment_median", segment_ids, num_segments)
    if names_public_op(segment_ids):
        return dispatch(ops.segment_median.default, data, segment_ids, count, dim=dim)
    ids, grouping, _ = unpack(segment_ids, True)
    return _median(data, ids, count, dim, grouping)[0]


def segment_quantile(
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None = None,
    *,
    dim: int = 0,
    q: float,
    interpolation: str = "linear",
) -> Tensor:
    """:func:`quantile` of each segment and column, for a number ``q``; 0 for an empty segment.

    Example:
        >>> segment_quantile(torch.tensor([4.0, 9.0, 2.0]), torch.tensor([0, 1, 0]), 2, q=0.25)
        tensor([2.5000, 9.0000])
    """
    name = "segment_quantile"
    count, q = resolve_num_segments(name, segment_ids, num_segments), checked_fraction(name, q)
    code = interpolation_code(name, interpolation)
    if names_public_op(segment_ids):
        op = ops.segment_quantile.default
        return dispatch(op, data, segment_ids, count, dim=dim, q=q, interpolation=interpolation)
    ids, grouping, _ = unpack(segment_ids, True)
    return _quantile(data, ids, count, dim, grouping, q, code)[0]


class SegmentSort(Msort):
    """The indices are a permutation, as those of a sort are."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        save_positions(ctx, inputs[0], output[1], dim=inputs[3])


class SegmentPick(Picked):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        Picked.save(ctx, inputs[0], output[1], dim=inputs[3])


class SegmentQuantile(Blended):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        Blended.save(ctx, inputs[0], output, dim=inputs[3])


_sort = bind(_sort_op, SegmentSort)
_topk = bind(_topk_op, SegmentPick)
_median = bind(_median_op, SegmentPick)
_quantile = bind(_quantile_op, SegmentQuantile)

for _op in (_sort_op, _topk_op, _median_op, _quantile_op):
    sharding_rule(_op, "whole_along")


def _empty_pair(data: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    return data.new_empty(shape), data.new_empty(shape, dtype=torch.int64)


def _with_slots(shape: Shape, dim: int, k: int) -> Shape:
    dim = wrap_dim("segment_topk", shape, dim)
    return (*shape[: dim + 1], k, *shape[dim + 1 :])


@fake(_sort_op)
def _sort_fake(data: Tensor, ids: Tensor, count: int, dim: int, grouping: Any, _: bool) -> Any:
    check_reduction("segment_sort", ALL_DTYPES, data, ids, count, dim, grouping)
    return _empty_pair(data, data.shape)


@fake(_topk_op)
def _topk_fake(
    data: Tensor, ids: Tensor, count: int, dim: int, grouping: Any, k: int, _: bool
) -> Any:
    check_reduction("segment_topk", ALL_DTYPES, data, ids, count, dim, grouping)
    checks.check_not_negative("segment_topk", "k", k)
    return _empty_pair(data, _with_slots(resized("segment_topk", data.shape, dim, count), dim, k))


@fake(_median_op)
def _median_fake(data: Tensor, ids: Tensor, count: int, dim: int, grouping: Any) -> Any:
    check_reduction("segment_median", ALL_DTYPES, data, ids, count, dim, grouping)
    return _empty_pair(data, resized("segment_median", data.shape, dim, count))


@fake(_quantile_op)
def _quantile_fake(
    data: Tensor, ids: Tensor, count: int, dim: int, grouping: Any, q: float, _: int
) -> Any:
    check_reduction("segment_quantile", ALL_DTYPES, data, ids, count, dim, grouping)
    return empty_blend("segment_quantile", data, q, dim, count)


@vmap_rule(_sort_op)
def _sort_vmap(
    info: Any, in_dims: Any, data: Tensor, ids: Tensor, count: int, dim: int, *rest: Any
) -> Any:
    name, shape = "segment_sort", sample_shape(data, in_dims[0])
    same_shape(name, shape, dim, sample_shape(ids, in_dims[1]), count)
    dim = wrap_dim(name, shape, dim)
    rows = keys = batch_first(info, data, in_dims[0])
    in_dims = (0, *in_dims[1:])
    if in_dims[1] is not None or in_dims[4] is not None:
        # Each sample's skipped rows become one more segment, of equal keys, so as to stay with it.
        ids = batch_first(info, ids, in_dims[1]).long()
        kept = kept_ids(ids, count) if rest[0] is None else (ids >= 0) & (ids < count)
        mask = kept.reshape(info.batch_size, *[1] * dim, -1, *[1] * (rows.dim() - dim - 2))
        keys = torch.where(mask, rows, rows.new_zeros(()))
        ids, count, in_dims = torch.where(kept, ids, count), count + 1, (0, 0, *in_dims[2:])
    results, batch, kept_shape = reduce_batch(
        name, _sort_op, same_shape, info, in_dims, keys, ids, count, dim, *rest
    )
    indices = batch.split_positions(results[1], kept_shape)
    values = batch.split(results[0], shape) if keys is rows else take_along(rows, indices, dim + 1)
    return tuple(t.reshape(info.batch_size, *shape) for t in (values, indices)), (0, 0)


@vmap_rule(_topk_op)
def _topk_vmap(info: Any, in_dims: Any, *args: Any) -> Any:
    results, batch, shape = reduce_batch("segment_topk", _topk_op, reduced, info, in_dims, *args)
    shape = _with_slots(shape, wrap_dim("segment_topk", shape, args[3]), args[5])
    return (batch.split(results[0], shape), batch.split_positions(results[1], shape)), (0, 0)


@vmap_rule(_median_op)
def _median_vmap(info: Any, in_dims: Any, *args: Any) -> Any:
    name = "segment_median"
    (values, indices), batch, shape = reduce_batch(name, _median_op, reduced, info, in_dims, *args)
    return (batch.split(values, shape), batch.split_positions(indices, shape)), (0, 0)


@vmap_rule(_quantile_op)
def _quantile_vmap(info: Any, in_dims: Any, *args: Any) -> Any:
    name = "segment_quantile"
    results, batch, shape = reduce_batch(name, _quantile_op, reduced, info, in_dims, *args)
    pairs = resized(name, shape, args[3], 2 * args[2])
    values, weights = batch.split(results[0], shape), batch.split(results[2], pairs)
    return (values, batch.split_positions(results[1], pairs), weights), (0, 0, 0)


_ARGUMENTS = "Tensor data, Tensor segment_ids, SymInt num_segments, *, int dim=0"
_PAIR = "(Tensor values, Tensor indices)"

define(
    f"segment_sort({_ARGUMENTS}, bool descending=False) -> {_PAIR}",
    lambda *args, dim=0, descending=False: _sort_op(*args, dim, None, descending),
)
define(
    f"segment_topk({_ARGUMENTS}, SymInt k, bool largest=True) -> {_PAIR}",
    lambda *args, dim=0, k, largest=True: _topk_op(*args, dim, None, k, largest),
)
define(
    f"segment_median({_ARGUMENTS}) -> Tensor",
    lambda *args, dim=0: _median_op(*args, dim, None)[0],
)
define(
    f'segment_quantile({_ARGUMENTS}, float q, str interpolation="linear") -> Tensor',
    lambda *args, dim=0, q, interpolation="linear": _quantile_op(
        *args, dim, None, q, interpolation_code("segment_quantile", interpolation)
    )[0],
)
