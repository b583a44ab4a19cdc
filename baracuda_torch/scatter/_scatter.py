"""Reductions by an index in any order."""

from torch import Tensor

from ._layout import scatter_layout
from ._reductions import SCATTER_REDUCTIONS, extremum, mean, named, product, total


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce the elements of ``src`` along ``dim`` that share a value of ``index``.

    A segment that gets no element is 0, or 1 for a product. Sums follow
    ``torch.are_deterministic_algorithms_enabled()``.

    Args:
        index: int32 or int64 ids; one out of range is skipped. A 1-D index lies along ``dim``.
            Any other is matched with the leading dims of ``src``, and broadcast.
        out: takes part in the reduction with what it holds, receives the result, and is returned.
            For a sum or a mean it may be larger than ``src`` in the other dims.
        dim_size: the result's size along ``dim`` when there is no ``out``. None means the largest
            id + 1, which synchronises with the device.
        reduce: "sum" (or "add"), "mul", "mean", "min" or "max".

    Example:
        >>> import torch
        >>> scatter(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([2, 0, 2]), reduce="max")
        tensor([2., 0., 4.])
    """
    reduction = named("scatter", reduce, SCATTER_REDUCTIONS)
    adds = reduce in ("sum", "add", "mean")
    layout = scatter_layout("scatter", src, index, dim, out, dim_size, larger_out=adds)
    return reduction(layout, src, out)


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """:func:`scatter` with a sum, added to ``out`` if there is one."""
    layout = scatter_layout("scatter_sum", src, index, dim, out, dim_size, larger_out=True)
    return total(layout, src, out)


scatter_add = scatter_sum


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """:func:`scatter` with a product, multiplied into ``out`` if there is one."""
    return product(scatter_layout("scatter_mul", src, index, dim, out, dim_size), src, out)


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """:func:`scatter` with a mean, floored for integers. ``out`` adds to the sum, uncounted."""
    layout = scatter_layout("scatter_mean", src, index, dim, out, dim_size, larger_out=True)
    return mean(layout, src, out)


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """:func:`scatter` with a maximum, and its positions along ``dim``.

    The first of tied elements wins, and NaN propagates. The position is ``src.size(dim)`` where a
    segment is empty or nothing beats ``out``.
    """
    layout = scatter_layout("scatter_max", src, index, dim, out, dim_size)
    return extremum(layout, src, out, largest=True)


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The minimum and its positions, under the rules of :func:`scatter_max`."""
    layout = scatter_layout("scatter_min", src, index, dim, out, dim_size)
    return extremum(layout, src, out, largest=False)
