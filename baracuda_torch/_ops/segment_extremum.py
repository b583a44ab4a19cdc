"""Segment maxima and minima, with or without their positions."""

from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.autograd import Function

from .._core.autograd import bind
from .._core.checks import NUMBERS
from .._core.native import Call, native_op, ops
from .._core.register import define, fake, sharding_rule, vmap_rule
from .._core.results import ValuesAndIndices
from .._core.shapes import reduced, size_along, with_rank
from .._core.tracing import dispatch
from .pairing import Pairing, check_reduction, reduce_batch, register_reduction, restore
from .permute import TakeAlong, put_along, save_positions, take_along
from .segment_arguments import names_public_op, resolve_num_segments, unpack
from .segments import Segments


@overload
def segment_max(
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None = None,
    *,
    dim: int = 0,
    return_indices: Literal[True] = True,
) -> ValuesAndIndices: ...
@overload
def segment_max(
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None = None,
    *,
    dim: int = 0,
    return_indices: Literal[False],
) -> Tensor: ...
def segment_max(
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None = None,
    *,
    dim: int = 0,
    return_indices: bool = True,
) -> ValuesAndIndices | Tensor:
    """The largest of the rows that share an id, element by element, as ``(values, indices)``.

    Takes floats, int32 or int64, and ids as :func:`segment_sum` does. ``indices`` are int64
    positions along ``dim``. The first of tied rows wins and takes the whole gradient. NaN
    propagates, with the first NaN's index. An empty segment has value 0 and index -1.
    Always deterministic.

    ``return_indices=False`` returns the values alone. Where no gradient is recorded, the indices
    are then never written, which matters if the result is large beside ``data``.

    Example:
        >>> segment_max(torch.tensor([5.0, 2.0, 5.0]), torch.tensor([2, 0, 2]), 3).indices
        tensor([ 1, -1,  0])
    """
    arguments = data, segment_ids, num_segments, dim
    if return_indices:
        return _pick("segment_max", max_rows, *arguments)
    return _pick_values("segment_max", max_values, *arguments)


@overload
def segment_min(
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None = None,
    *,
    dim: int = 0,
    return_indices: Literal[True] = True,
) -> ValuesAndIndices: ...
@overload
def segment_min(
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None = None,
    *,
    dim: int = 0,
    return_indices: Literal[False],
) -> Tensor: ...
def segment_min(
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None = None,
    *,
    dim: int = 0,
    return_indices: bool = True,
) -> ValuesAndIndices | Tensor:
    """The smallest of the rows that share an id, under the rules of :func:`segment_max`.

    Example:
        >>> segment_min(torch.tensor([5.0, 2.0, 4.0]), torch.tensor([2, 0, 2]), 3).values
        tensor([2., 0., 4.])
    """
    arguments = data, segment_ids, num_segments, dim
    if return_indices:
        return _pick("segment_min", min_rows, *arguments)
    return _pick_values("segment_min", min_values, *arguments)


def _pick(
    name: str,
    call: Call,
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None,
    dim: int,
) -> ValuesAndIndices:
    num_segments = resolve_num_segments(name, segment_ids, num_segments)
    if names_public_op(segment_ids):
        op = getattr(ops, name).default
        return ValuesAndIndices(*dispatch(op, data, segment_ids, num_segments, dim=dim))
    ids, grouping, _ = unpack(segment_ids, True)
    return ValuesAndIndices(*call(data, ids, num_segments, dim, grouping, -1))


def _pick_values(
    name: str,
    call: Call,
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None,
    dim: int,
) -> Tensor:
    num_segments = resolve_num_segments(name, segment_ids, num_segments)
    ids, grouping, _ = unpack(segment_ids, True)
    return call(data, ids, num_segments, dim, grouping)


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


def _register_values(name: str, with_rows: Call) -> Call:
    op = native_op(f"_{name}_values")

    class SegmentExtremumValues(Function):
        """For a derivative that nobody foresaw, which has to look for the positions."""

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            data, ids, num_segments, dim, grouping = inputs
            Pairing(ids, num_segments, dim, grouping, True).save(ctx, data)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Any:
            pairing, data = restore(ctx)
            positions = with_rows(data.detach(), *pairing[:-1], -1)[1]
            rows = put_along(grad, positions, ctx.dim, size_along(name, data.shape, ctx.dim))
            return (with_rank(rows, data.dim()),)

        @staticmethod
        def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
            pairing, data = restore(ctx)
            return take_along(tangent, with_rows(data.detach(), *pairing[:-1], -1)[1], ctx.dim)

    register_reduction(op, NUMBERS)
    sharding_rule(op, "whole_along")
    without_rows = bind(op, SegmentExtremumValues)

    def values(data: Tensor, *pairing: Any) -> Tensor:
        # A trace is checked against a second one, made without gradients.
        if torch.jit.is_tracing() or (data.requires_grad and torch.is_grad_enabled()):
            return with_rows(data, *pairing, -1)[0]
        return without_rows(data, *pairing)

    return values


# Each takes (data, ids, num_segments, dim, grouping, the position to give an empty segment).
max_rows = _register("segment_max")
min_rows = _register("segment_min")
# The same without that last argument, and without the positions.
max_values = _register_values("segment_max", max_rows)
min_values = _register_values("segment_min", min_rows)
