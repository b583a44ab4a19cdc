"""Routes for every spelling of a gather, and of a scatter-add, of whole rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import segment_max, segment_mean, segment_min, segment_sum
from ..._core.native import Call, native_op
from .. import settings, thresholds
from ..semantics import FLOATS, ID_DTYPES, repeated_ids, strict_segments

# The reason for a call whose result repeats whichever kernel runs it.
NO_SUM = "not a sum of floats"
_NOT_ROWS = "not whole rows by one list of ids"

_checked_select = native_op("_checked_select")
_checked_add_ = native_op("_checked_add_")


def _why_not_gather(
    device: str, x: Tensor, dim: int, count: int, kind: str = "gather"
) -> str | None:
    elements = x.numel()
    if not (count and elements and x.dim()):
        return "too small"
    row = elements // x.size(dim)
    return thresholds.too_small(kind, device, count * row, row) or (
        "dtype" if x.is_complex() else None
    )


def _index_select(device: str, x: Tensor, dim: int, index: Tensor) -> Tensor | str:
    if reason := _why_not_gather(device, x, dim, index.numel()):
        return reason
    return _checked_select(x, dim, index, False) if index.dim() == 1 else _NOT_ROWS


def _gather(
    device: str, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False
) -> Tensor | str:
    if reason := _why_not_gather(device, x, dim, index.size(dim) if index.numel() else 0):
        return reason
    ids = _row_ids(x, dim, index)
    return _NOT_ROWS if ids is None else _checked_select(x, dim, ids, False)


def _index(device: str, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor | str:
    dim, index = _only_index(indices)
    if index is None:
        return _NOT_ROWS
    if reason := _why_not_gather(device, x, dim, index.numel(), "index"):
        return reason
    if not (x.is_contiguous() and (index.dim() == 1 or index.is_contiguous())):
        return "not contiguous"  # PyTorch's result would follow their strides.
    rows = _checked_select(x, dim, index.reshape(-1), True)
    return rows if index.dim() == 1 else _reshaped(rows, _indexed_shape(x, dim, index))


def _reshaped(fresh: Tensor, shape: Sequence[int]) -> Tensor:
    """A new tensor in another shape, which unlike a view has no base."""
    return torch.ops.aten._unsafe_view(fresh, shape)


def _indexed_shape(x: Tensor, dim: int, index: Tensor) -> tuple[int, ...]:
    return (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])


def _only_index(indices: Sequence[Tensor | None]) -> tuple[int, Tensor | None]:
    """The dim and the ids of ``x[:, ids]`` and its like, or no ids for any other indexing."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 and given[0][1].dtype in ID_DTYPES else (0, None)


def _row_ids(table: Tensor, dim: int, index: Tensor) -> Tensor | None:
    """The 1-D ids, if an index in the style of ``gather`` names whole rows of ``table``."""
    rank, shape, rows = table.dim(), table.shape, index.shape
    if len(rows) != rank or not -rank <= dim < rank:
        return None
    dim %= rank
    if shape[:dim] != rows[:dim] or shape[dim + 1 :] != rows[dim + 1 :]:
        return None
    return repeated_ids(index, dim)


def _why_not_sum(
    device: str, dst: Tensor, src: Tensor, count: int, kind: str = "sum"
) -> str | None:
    if dst.dtype not in FLOATS:
        return "dtype" if dst.is_complex() else NO_SUM
    elements = src.numel()
    if not (count and elements):
        return "too small"
    reason = thresholds.too_small(kind, device, elements, elements // count)
    if reason and not settings.sums_must_repeat():
        return reason
    if src.dtype != dst.dtype:
        return "dtype"
    return None if dst.dim() == src.dim() > 0 else _NOT_ROWS


def _written(dst: Tensor, in_place: bool) -> Tensor:
    return dst if in_place else dst.clone(memory_format=torch.contiguous_format)


def _added(
    dst: Tensor,
    dim: int,
    ids: Tensor,
    src: Tensor,
    alpha: float = 1.0,
    wraps: bool = False,
    repeats: bool = False,
) -> Tensor:
    """``repeats`` says that PyTorch's GPU kernel is deterministic, as its CPU kernels are."""
    deterministic = repeats or not dst.is_cuda or settings.sums_must_repeat()
    _checked_add_(dst, dim, ids, src, alpha, deterministic, wraps)
    return dst


def _index_add(
    in_place: bool, device: str, dst: Tensor, dim: int, index: Tensor, src: Tensor, alpha: Any = 1
) -> Tensor | str:
    if reason := _why_not_sum(device, dst, src, index.numel()):
        return reason
    if type(alpha) not in (int, float) or abs(alpha) > torch.finfo(dst.dtype).max:
        return "alpha"
    if index.dim() != 1:
        return _NOT_ROWS
    return _added(_written(dst, in_place), dim, index, src, float(alpha))


def _scatter_add(
    in_place: bool, device: str, dst: Tensor, dim: int, index: Tensor, src: Tensor
) -> Tensor | str:
    if reason := _why_not_sum(device, dst, src, index.size(dim) if index.dim() else 0):
        return reason
    ids = _row_ids(dst, dim, index) if index.shape == src.shape else None
    return _NOT_ROWS if ids is None else _added(_written(dst, in_place), dim, ids, src)


def _scatter(in_place: bool, device: str, *args: Any, reduce: str) -> Tensor | str:
    return _scatter_add(in_place, device, *args) if reduce == "add" else NO_SUM


def _scatter_reduce(
    in_place: bool,
    device: str,
    dst: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Tensor | str:
    if reduce == "sum" and include_self:
        return _scatter_add(in_place, device, dst, dim, index, src)
    if not index.numel() or index.shape != src.shape or (ids := _row_ids(dst, dim, index)) is None:
        return _NOT_ROWS if reduce in ("sum", "mean") else NO_SUM
    return _reduce_rows(in_place, device, dst, dim, ids, src, reduce, include_self)


def _index_reduce(
    in_place: bool,
    device: str,
    dst: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Tensor | str:
    others = [(*x.shape[:dim], *x.shape[dim:][1:]) for x in (dst, src)]
    if reduce == "sum" or index.dim() != 1 or others[0] != others[1]:  # PyTorch has no such "sum".
        return _NOT_ROWS
    return _reduce_rows(in_place, device, dst, dim, index, src, reduce, include_self)


def _reduce_rows(
    in_place: bool,
    device: str,
    dst: Tensor,
    dim: int,
    ids: Tensor,
    src: Tensor,
    reduce: str,
    include_self: bool,
) -> Tensor | str:
    """Only the values: PyTorch's formula still shares the gradient among tied maxima."""
    count = ids.shape[0]
    if reduce in ("amax", "amin"):
        elements = src.numel()
        if reason := thresholds.too_small("reduce", device, elements, elements // max(count, 1)):
            return reason
    elif reduce not in ("sum", "mean"):
        return NO_SUM
    if reason := _why_not_sum(device, dst, src, count, "reduce"):
        return reason
    if in_place and not (dst.is_contiguous() and _apart(dst, ids) and _apart(dst, src)):
        return "may overlap"
    segments = strict_segments(ids, dst.shape[dim])
    counts = segments.counts.view(-1, *[1] * (dst.dim() - 1 - dim % dst.dim()))
    if reduce == "sum":
        reduced = segment_sum(src, segments, dim=dim)
    elif reduce == "mean":
        reduced = segment_mean(src, segments, dim=dim)
        if include_self:
            share = 1 / (counts + 1).to(torch.promote_types(dst.dtype, torch.float32))
            reduced = (dst * share + reduced * (1 - share)).to(dst.dtype)
    else:
        largest = reduce == "amax"
        reduced = (segment_max if largest else segment_min)(src, segments, dim=dim).values
        if include_self:
            reduced = reduced.maximum(dst) if largest else reduced.minimum(dst)
    return torch.where(counts > 0, reduced, dst, out=dst if in_place else reduced.contiguous())


def _apart(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr()


def _index_put(
    device: str,
    dst: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Tensor | str:
    if not accumulate:
        return NO_SUM
    dim, index = _only_index(indices)
    if index is None or len(indices) > dst.dim():
        return _NOT_ROWS
    shape = _indexed_shape(dst, dim, index)
    if values.shape != shape:
        values = values.expand(shape)
    if index.dim() != 1:
        values = values.reshape(*dst.shape[:dim], index.numel(), *dst.shape[dim + 1 :])
    reason = _why_not_sum(device, dst, values, index.numel(), "put")
    return reason or _added(dst, dim, index.reshape(-1), values, wraps=True, repeats=True)


def _put(
    device: str, dst: Tensor, index: Tensor, src: Tensor, accumulate: bool = False
) -> Tensor | str:
    """The backward of ``take``."""
    if not accumulate:
        return NO_SUM
    if index.dtype != torch.int64 or not dst.is_contiguous():
        return _NOT_ROWS
    flat, src = dst.view(-1), src.reshape(-1)
    if reason := _why_not_sum(device, flat, src, index.numel()):
        return reason
    _added(flat, 0, index.reshape(-1), src, wraps=True)
    return dst


def _embedding_backward(
    device: str, grad: Tensor, index: Tensor, num_rows: int, padding: int, by_frequency: bool
) -> Tensor | str:
    if by_frequency:
        return "scale_grad_by_freq"
    rows = grad.reshape(index.numel(), grad.shape[-1])
    if reason := _why_not_sum(device, rows, rows, index.numel()):
        return reason
    table = _added(
        grad.new_zeros(num_rows, grad.shape[-1]), 0, index.reshape(-1), rows, repeats=True
    )
    if 0 <= padding < num_rows:
        table[padding].zero_()
    return table


def _into_out(device: str, *args: Any, **kwargs: Any) -> str:
    """Only there so that the call takes PyTorch's deterministic kernel when it has to."""
    return "out="


def _variants(name: str, overload: str, out: str, route: Call) -> dict[str, Call]:
    return {
        f"{name}{overload}": partial(route, False),
        f"{name}_{overload}": partial(route, True),
        f"{name}.{out}": _into_out,
    }


SUMS: dict[str, Call] = {
    **_variants("index_add", "", "out", _index_add),
    **_variants("index_reduce", "", "out", _index_reduce),
    **_variants("scatter_add", "", "out", _scatter_add),
    **_variants("scatter_reduce", ".two", "two_out", _scatter_reduce),
    **_variants("scatter", ".reduce", "reduce_out", _scatter),
    "_index_put_impl_": _index_put,  # Every index_put ends here, as does the backward of x[ids].
    "put_": _put,
    "embedding_dense_backward": _embedding_backward,
}
ROUTES: dict[str, Any] = SUMS | {
    "index_select": _index_select,
    "gather": _gather,
    "index.Tensor": _index,
}
