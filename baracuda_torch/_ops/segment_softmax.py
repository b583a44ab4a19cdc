"""Softmax within each segment."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._core.autograd import bind
from .._core.checks import FLOATS
from .._core.native import native_op
from .._core.register import sharding_rule
from .._core.shapes import same_shape, with_rank
from .pairing import Pairing, define_reduction, reduce, register_reduction, restore
from .segment import select_rows, sum_rows, widened
from .segments import Segments

_softmax_op = native_op("_segment_softmax")


def segment_softmax(
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None = None,
    *,
    dim: int = 0,
    deterministic: bool | None = None,
) -> Tensor:
    """``exp(data[i])`` over the sum of ``exp`` in the same segment, in the shape of ``data``.

    Takes floats, and the arguments of :func:`segment_sum`. Large values are safe. Skipped rows,
    and segments that are all -inf, give 0. Backward keeps only the result and the ids.

    Example:
        >>> segment_softmax(torch.tensor([900.0, 5.0, 900.0]), torch.tensor([0, 1, 0]), 2)
        tensor([0.5000, 1.0000, 0.5000])
    """
    return reduce("segment_softmax", _softmax, data, segment_ids, num_segments, dim, deterministic)


def _times_jacobian(ctx: Any, vector: Tensor) -> Tensor:
    """``y * (vector - segment_sum(y * vector))``. The Jacobian is symmetric: both modes use it."""
    pairing, output = restore(ctx)
    weights = widened(output)
    # The mask keeps a skipped row's gradient at zero when an infinite one arrives, as from log(0).
    terms = torch.where(output == 0, 0, weights * vector)
    totals = with_rank(select_rows(sum_rows(terms, *pairing), pairing), output.dim())
    return torch.addcmul(terms, weights, totals, value=-1).to(output.dtype)


class SegmentSoftmax(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        Pairing(*inputs[1:]).save(ctx, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (_times_jacobian(ctx, grad),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return _times_jacobian(ctx, tangent)


_softmax = bind(_softmax_op, SegmentSoftmax)
register_reduction(_softmax_op, FLOATS, same_shape)
sharding_rule(_softmax_op, "whole_along")
define_reduction("segment_softmax", _softmax_op)
