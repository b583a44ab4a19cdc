"""The reductions that the scatter, COO and CSR functions share.

Each takes ``(layout, src, out)``. What ``out`` holds counts as the start of each segment, and the
result is written to it.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._errors import InvalidProblemError
from .._ops.index_add import index_add, index_add_
from .._ops.segment import widened
from .._ops.segment_arguments import unpack
from .._ops.segment_extremum import max_rows, min_rows, segment_max, segment_min
from .._ops.segment_product import segment_prod
from ._layout import Layout, leading_part, names_the_caller

_Reduction = Callable[[Layout, Tensor, Tensor | None], Tensor]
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
    if out is not None:
        _add_into(layout, leading_part(out, src, layout.dim), src)
        return out
    if src.is_complex():
        return _by_parts(total, layout, src)
    return _like(layout.sum(served(src)), src)


@names_the_caller
def _add_into(layout: Layout, out: Tensor, src: Tensor) -> None:
    if src.is_complex():
        out.add_(total(layout, src, None))
    elif not layout.is_merged and src.dtype not in _NARROW_DTYPES:
        index_add_(out, layout.dim, layout.ids, src)
    else:
        start, rows = layout.merge(served(out)), layout.merge(served(src))
        out.copy_(layout.split(index_add(start, layout.merged_dim, layout.ids, rows), layout.size))


def _by_parts(reduction: _Reduction, layout: Layout, src: Tensor) -> Tensor:
    return torch.view_as_complex(reduction(layout, torch.view_as_real(src.resolve_conj()), None))


def mean(layout: Layout, src: Tensor, out: Tensor | None) -> Tensor:
    if out is None and src.is_floating_point():
        return layout.sum(src, mean=True)
    if out is None and src.is_complex():
        return _by_parts(mean, layout, src)
    counts = layout.counts(src).clamp(min=1)
    if out is None:
        return _like(total(layout, src.long(), None) // counts, src)
    # As in torch-scatter, a 1-D index divides the whole of a larger `out`.
    start = leading_part(out, src, layout.dim) if layout.is_merged else out
    if src.is_floating_point() or src.is_complex():
        # Dividing first, since the sum may overflow where the mean does not.
        result = widened(start) / counts
        leading_part(result, src, layout.dim).add_(mean(layout, widened(src), None))
    else:
        result = total(layout, src.long(), start.to(torch.int64, copy=True)) // counts
    start.copy_(result)
    return out


@names_the_caller
def product(layout: Layout, src: Tensor, out: Tensor | None) -> Tensor:
    dim, size = layout.merged_dim, layout.merged_length(layout.size)
    rows, ids = layout.merge(served(src)), layout.ids
    if out is not None:  # One more factor, since the product of the others alone may overflow.
        rows = torch.cat([layout.merge(served(out)), rows], dim)
        ids = torch.cat([torch.arange(size, device=ids.device), ids])
    return deliver(_like(layout.split(segment_prod(rows, ids, size, dim), layout.size), src), out)


@names_the_caller
def extremum(
    layout: Layout, src: Tensor, out: Tensor | None, *, largest: bool
) -> tuple[Tensor, Tensor]:
    """The values, and their positions in ``src``: the number of rows where none of them won."""
    # The kernel marks empty segments itself: another pass over int64 would cost a tenth or more.
    kernel = max_rows if largest else min_rows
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


def extreme_values(layout: Layout, src: Tensor, out: Tensor | None, *, largest: bool) -> Tensor:
    if out is not None:  # The positions tell which segments are empty.
        return extremum(layout, src, out, largest=largest)[0]
    function = segment_max if largest else segment_min
    return _like(layout.reduce(function, served(src), return_indices=False), src)


SEGMENT_REDUCTIONS: dict[str, _Reduction] = {
    "sum": total,
    "add": total,
    "mean": mean,
    "min": partial(extreme_values, largest=False),
    "max": partial(extreme_values, largest=True),
}
SCATTER_REDUCTIONS: dict[str, _Reduction] = {**SEGMENT_REDUCTIONS, "mul": product}


def named(op: str, name: str, reductions: dict[str, _Reduction]) -> _Reduction:
    if name not in reductions:
        choices = ", ".join(reductions)
        raise InvalidValueError(f"baracuda.{op}: reduce must be one of {choices}, got {name!r}")
    return reductions[name]
