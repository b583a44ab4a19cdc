"""Running sums inside each segment."""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from .._core.autograd import bind
from .._core.checks import NUMBERS
from .._core.native import native_op, ops
from .._core.register import define, sharding_rule
from .._core.shapes import same_shape
from .._core.tracing import dispatch
from .pairing import Pairing, register_reduction, restore
from .segment_arguments import names_public_op, resolve_num_segments, unpack
from .segments import Segments

_cumsum_op = native_op("_segment_cumsum")


def segment_cumsum(
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None = None,
    *,
    dim: int = 0,
    exclusive: bool = False,
    reverse: bool = False,
) -> Tensor:
    """``out[i]`` is the sum of the rows of ``i``'s segment up to ``i``, in the shape of ``data``.

    Takes floats, int32 or int64, which keep their dtype, and ids as :func:`segment_sum` does. A
    skipped row gives 0. No segment's values affect another's precision. Always deterministic.
    Despite rounding, a float sum never moves against the sign of the value added, nor at all for 0.

    Args:
        exclusive: leave row ``i`` itself out.
        reverse: sum from the segment's last row back to ``i``.

    Example:
        >>> segment_cumsum(torch.tensor([1, 10, 2, 20]), torch.tensor([0, 1, 0, 1]), 2)
        tensor([ 1, 10,  3, 30])
    """
    count = resolve_num_segments("segment_cumsum", segment_ids, num_segments)
    if names_public_op(segment_ids):
        options = {"dim": dim, "exclusive": exclusive, "reverse": reverse}
        return dispatch(ops.segment_cumsum.default, data, segment_ids, count, **options)
    ids, grouping, _ = unpack(segment_ids, True)
    return _cumsum(data, ids, count, dim, grouping, exclusive, reverse)


def _scan_again(ctx: Any, vector: Tensor, reverse: bool) -> Tensor:
    (pairing,) = restore(ctx)
    ids, count, dim, grouping, _ = pairing
    return _cumsum(vector, ids, count, dim, grouping, ctx.exclusive, reverse)


class SegmentCumsum(Function):
    """It is linear, and its adjoint runs the other way."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, ids, count, dim, grouping, ctx.exclusive, ctx.reverse = inputs
        Pairing(ids, count, dim, grouping, True).save(ctx)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (_scan_again(ctx, grad, not ctx.reverse),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return _scan_again(ctx, tangent, ctx.reverse)


_cumsum = bind(_cumsum_op, SegmentCumsum)
register_reduction(_cumsum_op, NUMBERS, same_shape)
sharding_rule(_cumsum_op, "whole_along")
define(
    "segment_cumsum(Tensor data, Tensor segment_ids, SymInt num_segments, *, int dim=0,"
    " bool exclusive=False, bool reverse=False) -> Tensor",
    lambda *args, dim=0, exclusive=False, reverse=False: _cumsum_op(
        *args, dim, None, exclusive, reverse
    ),
)
