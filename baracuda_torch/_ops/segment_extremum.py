"""Segment maxima and minima, with their positions."""

from typing import Any

import torch
from torch import Tensor

from .._core.autograd import bind
from .._core.checks import NUMBERS
from .._core.native import Call, native_op, ops
from .._core.register import define, fake, sharding_rule, vmap_rule
from .._core.results import ValuesAndIndices
from .._core.shapes import reduced
from .._core.tracing import dispatch
from .pairing import check_reduction, reduce_batch
from .permute import TakeAlong, save_positions
from .segment_arguments import names_public_op, resolve_num_segments, unpack
from .segments import Segments


def segment_max(
    data: Tensor, segment_ids: Tensor | Segments, num_segments: int | None = None, *, dim: int = 0
) -> ValuesAndIndices:
    """The largest of the rows that share an id, element by element, as ``(values, indices)``.

    Takes floats, int32 or int64, and ids as :func:`segment_sum` does. ``indices`` are int64
    positions along ``dim``. The first of tied rows wins and takes the whole gradient. NaN
    propagates, with the first NaN's index. An empty segment has value 0 and index -1.
    Always deterministic.

    Example:
        >>> segment_max(torch.tensor([5.0, 2.0, 5.0]), torch.tensor([2, 0, 2]), 3).indices
        tensor([ 1, -1,  0])
    """
    return ValuesAndIndices(*_pick("segment_max", max_rows, data, segment_ids, num_segments, dim))


def segment_min(
    data: Tensor, segment_ids: Tensor | Segments, num_segments: int | None = None, *, dim: int = 0
) -> ValuesAndIndices:
    """The smallest of the rows that share an id, under the rules of :func:`segment_max`.

    Example:
        >>> segment_min(torch.tensor([5.0, 2.0, 4.0]), torch.tensor([2, 0, 2]), 3).values
        tensor([2., 0., 4.])
    """
    return ValuesAndIndices(*_pick("segment_min", min_rows, data, segment_ids, num_segments, dim))


def _pick(
    name: str,
    call: Call,
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None,
    dim: int,
) -> tuple[Tensor, Tensor]:
    num_segments = resolve_num_segments(name, segment_ids, num_segments)
    if names_public_op(segment_ids):
        return dispatch(getattr(ops, name).default, data, segment_ids, num_segments, dim=dim)
    ids, grouping, _ = unpack(segment_ids, True)
    return call(data, ids, num_segments, dim, grouping, -1)


class SegmentExtremum(TakeAlong):
    """The values are ``take_along(data, indices)``, and have its derivatives."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        save_positions(ctx, inputs[0], output[1], dim=inputs[3])

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return TakeAlong.jvp(ctx, tangent), None


def _register(name: str) -> Call:
    op = native_op(f"_{name}")

    @fake(op)
    def _(data: Tensor, ids: Tensor, num_segments: int, dim: int, grouping: Any, *_: int) -> Any:
        check_reduction(name, NUMBERS, data, ids, num_segments, dim, grouping)
        shape = reduced(name, data.shape, dim, ids.shape, num_segments)
        return data.new_empty(shape), data.new_empty(shape, dtype=torch.int64)

    @vmap_rule(op)
    def _(info: Any, in_dims: Any, *args: Any) -> Any:
        (values, indices), batch, shape = reduce_batch(name, op, reduced, info, in_dims, *args[:5])
        indices = batch.split_positions(indices, shape)
        if len(args) > 5:  # The position of an empty segment, where that is not -1.
            indices = torch.where(indices < 0, args[5], indices)
        return (batch.split(values, shape), indices), (0, 0)

    define(
        f"{name}(Tensor data, Tensor segment_ids, SymInt num_segments, *, int dim=0)"
        " -> (Tensor values, Tensor indices)",
        lambda data, ids, num_segments, *, dim=0: op(data, ids, num_segments, dim, None),
    )
    sharding_rule(op, "whole_along")
    return bind(op, SegmentExtremum)


# Each takes (data, ids, num_segments, dim, grouping, the position to give an empty segment).
max_rows = _register("segment_max")
min_rows = _register("segment_min")
