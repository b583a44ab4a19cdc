"""Reductions and gathering along the last dim of an index."""

from torch import Tensor

from ._layout import Layout, gather_layout, last_dim, scatter_layout
from ._reductions import SEGMENT_REDUCTIONS, deliver, extremum, gather, mean, named, total


def _layout(op: str, src: Tensor, index: Tensor, out: Tensor | None, size: int | None) -> Layout:
    return scatter_layout(op, src, index, last_dim(op, src, index, "index"), out, size)


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """:func:`scatter` along ``index.dim() - 1``, without "mul". The index need not be sorted.

    Example:
        >>> import torch
        >>> segment_coo(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 0, 2]))
        tensor([3., 0., 4.])
    """
    reduction = named("segment_coo", reduce, SEGMENT_REDUCTIONS)
    return reduction(_layout("segment_coo", src, index, out, dim_size), src, out)


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """:func:`scatter_sum` along ``index.dim() - 1``."""
    return total(_layout("segment_sum_coo", src, index, out, dim_size), src, out)


segment_add_coo = segment_sum_coo


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """:func:`scatter_mean` along ``index.dim() - 1``."""
    return mean(_layout("segment_mean_coo", src, index, out, dim_size), src, out)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """:func:`scatter_max` along ``index.dim() - 1``."""
    return extremum(_layout("segment_max_coo", src, index, out, dim_size), src, out, largest=True)


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """:func:`scatter_min` along ``index.dim() - 1``."""
    return extremum(_layout("segment_min_coo", src, index, out, dim_size), src, out, largest=False)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """For each id, its row of ``src`` along ``index.dim() - 1``; zeros for one out of range."""
    return deliver(gather(gather_layout("gather_coo", src, index, out), src), out)
