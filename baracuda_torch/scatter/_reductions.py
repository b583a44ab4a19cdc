"""The reductions that the scatter, COO and CSR functions share.

Each takes ``(layout, src, out)``. What ``out`` holds counts as the start of each segment, and the
result is written to it.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._errors import InvalidProblemError
from .._ops.index_add import index_add, index_add_
from .._ops.segment import segment_mean, segment_sum, widened
from .._ops.segment_product import segment_prod
from .._ops.segments import unpack
from ._layout import Layout

_NARROW_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16)


class InvalidValueError(InvalidProblemError, ValueError):
    """For the mistakes that torch-scatter answers with a ``ValueError``."""


def served(x: Tensor) -> Tensor:
    """``x`` in a dtype that the kernels take."""
    return x.int() if x.dtype in _NARROW_DTYPES else x


def _like(result: Tensor, src: Tensor) -> Tensor:
    return result if result.dtype == src.dtype else result.to(src.dtype)


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)


def gather(layout: Layout, table: Tensor) -> Tensor:
    return _like(layout.gather(served(table)), table)


def total(layout: Layout, src: Tensor, out: Tensor | None) -> Tensor:
    if src.is_complex():
        parts = total(layout, torch.view_as_real(src.resolve_conj()), None)
        result = torch.view_as_complex(parts)
        return result if out is None else out.add_(result)
    if out is None:
        return _like(layout.reduce(segment_sum, served(src)), src)
    if not layout.is_merged and src.dtype not in _NARROW_DTYPES:
        return index_add_(out, layout.dim, layout.ids, src)
    start, rows = layout.merge(served(out)), layout.merge(served(src))
    return out.copy_(
        layout.split(index_add(start, layout.merged_dim, layout.ids, rows), layout.size)
    )


def mean(layout: Layout, src: Tensor, out: Tensor | None) -> Tensor:
    if src.is_floating_point() and out is None:
        return layout.reduce(segment_mean, src)
    # Sums stay wide until they have been divided.
    is_integer = not (src.is_floating_point() or src.is_complex())
    sums = total(layout, src.long() if is_integer else widened(src), None)
    if out is not None:
        sums = sums + out
    counts = layout.counts(src).clamp(min=1)
    result = torch.div(sums, counts, rounding_mode="floor" if is_integer else None)
    return deliver(_like(result, src), out)


def product(layout: Layout, src: Tensor, out: Tensor | None) -> Tensor:
    result = _like(layout.reduce(segment_prod, served(src)), src)
    return result if out is None else out.mul_(result)


def extremum(
    layout: Layout, src: Tensor, out: Tensor | None, *, largest: bool
) -> tuple[Tensor, Tensor]:
    """The values, and their positions in ``src``: the number of rows where none of them won."""
    # The kernel marks empty segments itself: another pass over int64 would cost a tenth or more.
    kernel = torch.ops.baracuda._segment_max if largest else torch.ops.baracuda._segment_min
    ids, grouping, _ = unpack(layout.ids, True)
    rows, nowhere = layout.merge(served(src)), layout.merged_length(layout.num_rows)
    size = layout.merged_length(layout.size)
    values, positions = kernel(rows, ids, size, layout.merged_dim, grouping, nowhere)
    values = _like(layout.split(values, layout.size), src)
    if layout.is_merged:
        along_dim = positions // max(math.prod(layout.inner), 1) % max(layout.num_rows, 1)
        positions = torch.where(positions == nowhere, layout.num_rows, along_dim)
        positions = layout.split(positions, layout.size)
    if out is None:
        return values, positions
    # A tie goes to `out`, and NaN on either side propagates.
    beats_out = ~(values <= out if largest else values >= out) & ~out.isnan()
    wins = beats_out & (positions != layout.num_rows)
    return out.copy_(torch.where(wins, values, out)), torch.where(wins, positions, layout.num_rows)


_Reduction = Callable[[Layout, Tensor, Tensor | None], Tensor]
SEGMENT_REDUCTIONS: dict[str, _Reduction] = {
    "sum": total,
    "add": total,
    "mean": mean,
    "min": lambda layout, src, out: extremum(layout, src, out, largest=False)[0],
    "max": lambda layout, src, out: extremum(layout, src, out, largest=True)[0],
}
SCATTER_REDUCTIONS: dict[str, _Reduction] = {**SEGMENT_REDUCTIONS, "mul": product}


def named(op: str, name: str, reductions: dict[str, _Reduction]) -> _Reduction:
    if name not in reductions:
        choices = ", ".join(reductions)
        raise InvalidValueError(f"baracuda.{op}: reduce must be one of {choices}, got {name!r}")
    return reductions[name]
