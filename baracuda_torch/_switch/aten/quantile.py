"""The route for ``quantile``, which PyTorch turns into a whole sort before autograd sees it.

So this one sits at the autograd keys. Our operator only finds the two neighbours of each rank: the
ranks and the interpolation are PyTorch's arithmetic, which differs from ours in rounding and beside
an infinity.
"""

from typing import Any

import torch
from torch import DispatchKey, Tensor

from ... import quantile
from ..._core.native import Call
from ..._core.torch_private import hidden_from_dynamo
from .. import report, semantics
from .ordering import why_not_order

NEEDS = ("torch:ops.aten.quantile.default._op_dk", *semantics.NEEDS)

_LONGEST_ROW = 2**24  # PyTorch refuses more.
_MOST_RANKS = 2  # For more, one sort is as fast.
_ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}


def install(library: torch.library.Library) -> None:
    for op in (torch.ops.aten.quantile.default, torch.ops.aten.quantile.scalar):
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl(op, _kernel(op), key)


def _kernel(op: Any) -> Call:
    @hidden_from_dynamo
    def kernel(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if type(x) in semantics.PLAIN_TYPES and semantics.in_plain_eager_mode():
            result = _quantile(x, *args, **kwargs)
            if not isinstance(result, str):
                report.count("quantile", "routed")
                return result
            report.count("quantile", "declined", result)
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, x, *args, **kwargs)

    return kernel


def _why_not(x: Tensor, q: Tensor | float, dim: int | None, interpolation: str) -> str | None:
    refused = "arguments that PyTorch refuses"
    if dim is not None and not -x.dim() <= dim < x.dim():
        return refused
    if reason := why_not_order("quantile", x.device.type, x, dim):
        return reason
    if x.dtype not in (torch.float32, torch.float64):
        return "dtype"
    if (x.numel() if dim is None else x.shape[dim]) > _LONGEST_ROW:
        return refused
    if interpolation not in (*_ROUNDINGS, "linear", "midpoint"):
        return refused
    if not isinstance(q, Tensor):
        return None if 0 <= q <= 1 else refused
    if type(q) is not Tensor or q.requires_grad or not 0 < q.numel() <= _MOST_RANKS:
        return "many ranks, or ranks with a gradient"
    if q.is_cuda:
        return "ranks that only the GPU can check"
    fits = q.dim() <= 1 and q.dtype == x.dtype and q.device == x.device
    return None if fits and bool(((q >= 0) & (q <= 1)).all()) else refused


def _quantile(
    x: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor | str:
    if reason := _why_not(x, q, dim, interpolation):
        return reason
    if not isinstance(q, Tensor):
        q = x.new_full((), q)
    # Rows and ranks lie along the last dim, as in PyTorch, whose strides follow from that.
    if dim is None:
        rows = x.reshape(*[1] * (x.dim() * keepdim), -1)
    else:
        rows = x.unsqueeze(-1).transpose(dim % x.dim(), -1)
        rows = rows if keepdim else rows.squeeze(dim % x.dim())
    last = rows.shape[-1] - 1
    ranks = q.reshape(-1) * last

    def at(whole_ranks: Tensor) -> Tensor:
        shares = whole_ranks.double() / max(last, 1)
        return quantile(rows, shares, -1, interpolation="nearest").movedim(0, -1)

    if interpolation in _ROUNDINGS:
        result = at(_ROUNDINGS[interpolation](ranks))
    else:
        below, above = at(torch.cat([ranks.floor(), ranks.ceil()])).chunk(2, -1)
        result = below.lerp(above, ranks.frac() if interpolation == "linear" else 0.5)
    if q.dim():
        return result.contiguous().movedim(-1, 0).clone()  # These strides, but no view.
    return result.squeeze(-1).clone(memory_format=torch.contiguous_format)
