"""Reductions and gathering between offsets."""

import torch
from torch import Tensor

from ._layout import csr_gather_layout, csr_layout
from ._reductions import SEGMENT_REDUCTIONS, deliver, extremum, gather, mean, named, total


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduce rows ``indptr[k]`` up to ``indptr[k + 1]`` of ``src``, along ``indptr.dim() - 1``.

    An empty segment is 0. Always deterministic.

    Args:
        indptr: ascending int32 or int64 offsets. Its leading dims broadcast to those of ``src``.
        out: is overwritten with the result, and returned.
        reduce: "sum" (or "add"), "mean", "min" or "max".

    Example:
        >>> segment_csr(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 2, 2, 3]))
        tensor([3., 0., 4.])
    """
    reduction = named("segment_csr", reduce, SEGMENT_REDUCTIONS)
    return deliver(reduction(csr_layout("segment_csr", src, indptr, out), src, None), out)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """:func:`segment_csr` with a sum."""
    return deliver(total(csr_layout("segment_sum_csr", src, indptr, out), src, None), out)


segment_add_csr = segment_sum_csr


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """:func:`segment_csr` with a mean, rounded down for integers."""
    return deliver(mean(csr_layout("segment_mean_csr", src, indptr, out), src, None), out)


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """:func:`segment_csr` with a maximum, and its positions as :func:`scatter_max` gives them."""
    layout = csr_layout("segment_max_csr", src, indptr, out)
    values, positions = extremum(layout, src, None, largest=True)
    return deliver(values, out), positions


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """:func:`segment_csr` with a minimum, and its positions as :func:`scatter_min` gives them."""
    layout = csr_layout("segment_min_csr", src, indptr, out)
    values, positions = extremum(layout, src, None, largest=False)
    return deliver(values, out), positions


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeat row ``k`` of ``src`` from ``indptr[k]`` up to ``indptr[k + 1]``.

    Rows outside the offsets keep what ``out`` holds, or are 0. Without ``out`` the last offset is
    the result's length, and reading it synchronises with the device.
    """
    layout = csr_gather_layout("gather_csr", src, indptr, out)
    rows = gather(layout, src)
    return rows if out is None else out.copy_(torch.where(layout.kept(src), rows, out))
