"""Statistics made of several reductions. They take the arguments of :func:`scatter`."""

import torch
from torch import Tensor

from .._core.tracing import plain_number
from .._ops.segment import segment_mean, segment_sum, widened
from .._ops.segment_extremum import segment_max
from .._ops.segment_softmax import segment_softmax
from ._layout import Layout, scatter_layout
from ._reductions import InvalidValueError, deliver

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]

_STD_EPSILON = 1e-6  # torch-scatter adds this to the count that it divides by.


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Each segment's standard deviation; 0, with zero gradient, where nothing varies.

    What ``out`` holds is added to the sum of squared deviations. Integers give float32.
    """
    layout = scatter_layout("scatter_std", src, index, dim, out, dim_size)
    rows = widened(src)
    deviations = rows - layout.gather(layout.reduce(segment_mean, rows))
    deviations = torch.where(layout.kept(src), deviations, 0)
    scale = _scale_for_squares(layout, deviations, out)
    squares = layout.reduce(segment_sum, (deviations * layout.gather(scale)).square())
    if out is not None:
        squares = squares + out * scale * scale
    counts = (layout.counts(src) - int(plain_number(unbiased))).clamp(min=1).to(rows.dtype)
    constant = squares == 0  # The root has no derivative there.
    roots = (torch.where(constant, 1, squares) / (counts + _STD_EPSILON)).sqrt()
    result = torch.where(constant, 0, roots) / scale
    return deliver(result.to(src.dtype) if src.is_floating_point() else result, out)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """``log(sum(exp(src)))`` in each segment; 0 for one that is empty or all -inf.

    What ``out`` holds counts as one more element. ``eps`` is added to the sum, after the segment's
    maximum has been factored out.
    """
    layout = _layout_of_floats("scatter_logsumexp", src, index, dim, out, dim_size)
    peaks, shifted = _below_peaks(layout, src)
    logs, empty = _log_of_sums(layout, shifted, eps)
    if out is None:
        return (peaks + logs).to(src.dtype)
    # Backward keeps this copy, as `out` itself is about to change.
    start = out.to(logs.dtype, copy=True)
    return out.copy_(torch.where(empty, start, torch.logaddexp(start, peaks + logs)))


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """The softmax within each segment. Skipped rows, and segments that are all -inf, give 0."""
    layout = _layout_of_floats("scatter_softmax", src, index, dim, None, dim_size)
    result = layout.split(layout.call(segment_softmax, src), layout.num_rows)
    # Backward needs the operator's result, and torch-scatter lets the caller edit theirs.
    return result.clone() if result.requires_grad or torch.jit.is_tracing() else result


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """``src`` less the :func:`scatter_logsumexp` of its segment. Skipped rows give 0."""
    layout = _layout_of_floats("scatter_log_softmax", src, index, dim, None, dim_size)
    _, shifted = _below_peaks(layout, src)
    logs, _ = _log_of_sums(layout, shifted, eps)
    return (shifted - layout.gather(logs)).to(src.dtype)


def _layout_of_floats(
    op: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None
) -> Layout:
    if not src.is_floating_point():
        raise InvalidValueError(f"baracuda.{op}: src must hold floats, got {src.dtype}")
    return scatter_layout(op, src, index, dim, out, size)


def _scale_for_squares(layout: Layout, deviations: Tensor, out: Tensor | None) -> Tensor:
    """For each segment, a factor that keeps its squares from overflowing or vanishing."""
    largest = layout.reduce(segment_max, deviations.detach().abs(), return_indices=False)
    if out is not None:
        largest = largest.maximum(out.detach().abs().sqrt())
    tiny = torch.finfo(largest.dtype).tiny
    return 1 / torch.where(largest > 0, largest.clamp(tiny, 1 / tiny), 1)


def _below_peaks(layout: Layout, src: Tensor) -> tuple[Tensor, Tensor]:
    """Each segment's maximum, and the rows less it, whose exp is safe. Skipped rows are 0."""
    peaks = layout.reduce(segment_max, src.detach(), return_indices=False)
    peaks = widened(peaks).nan_to_num(nan=0, posinf=0, neginf=0)
    return peaks, torch.where(layout.kept(src), src - layout.gather(peaks), 0)


def _log_of_sums(layout: Layout, shifted: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """``log(sum(exp(shifted)) + eps)`` but 0 where the sum is 0, and the mask of those places."""
    sums = layout.reduce(segment_sum, shifted.exp())
    empty = sums == 0
    return torch.where(empty, 1, sums + plain_number(eps)).log(), empty
