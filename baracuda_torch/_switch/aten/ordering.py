"""Routes for sorts and selections."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import kthvalue, median, msort, nanmedian, topk
from ..._core.native import Call
from .. import thresholds
from ..semantics import FLOATS

_MOST_DIMS = 24  # On a GPU, PyTorch's median refuses more.
_ORDERED = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def why_not_order(kind: str, device: str, x: Tensor, dim: int | None) -> str | None:
    elements = x.numel()
    if not (elements and x.dim()):
        return "too small"
    row = elements if dim is None else x.shape[dim]
    if reason := thresholds.too_small(kind, device, elements, row):
        return reason
    if any(getattr(x, "names", ())) or x.dim() > _MOST_DIMS:
        return "named dims, or very many"
    return None if x.dtype in _ORDERED else "dtype"


def _sort(
    device: str, x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False
) -> Any:
    if reason := why_not_order("sort", device, x, dim):
        return reason
    # PyTorch's results keep the strides of a permuted input: sort it as it lies in memory.
    in_memory = x
    if not x.is_contiguous():
        order = sorted(range(x.dim()), key=x.stride, reverse=True)
        in_memory, dim = x.permute(order), order.index(dim % x.dim())
        if not in_memory.is_contiguous():
            return "not contiguous"
    results = msort(in_memory, dim, descending)
    return tuple(result.as_strided_(x.shape, x.stride()) for result in results)


def _topk(
    device: str, x: Tensor, k: int, dim: int = -1, largest: bool = True, in_order: bool = True
) -> Any:
    return why_not_order("topk", device, x, dim) or tuple(topk(x, k, dim, largest, in_order))


def _kthvalue(device: str, x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return why_not_order("rank", device, x, dim) or tuple(kthvalue(x, k, dim, keepdim))


def _median(
    function: Call, device: str, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Any:
    if reason := why_not_order("rank", device, x, dim):
        return reason
    return function(x) if dim is None else tuple(function(x, dim, keepdim))


ROUTES: dict[str, Call] = {
    "sort.stable": _sort,  # Every sort and argsort ends here.
    "topk": _topk,
    "kthvalue": _kthvalue,
    "median": partial(_median, median),
    "median.dim": partial(_median, median),
    "nanmedian": partial(_median, nanmedian),
    "nanmedian.dim": partial(_median, nanmedian),
}
