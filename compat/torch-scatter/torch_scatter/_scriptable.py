"""Each function in PyTorch's own operators, for TorchScript, which cannot compile ours.

PyTorch Geometric calls ``torch_scatter`` once it is installed, so without these none of its layers
could be scripted.
"""

# ruff: noqa: RUF005  (TorchScript cannot unpack into a list.)

from functools import partial
from types import ModuleType

import torch
from torch import Tensor


def offer_to_torchscript(module: ModuleType) -> None:
    """Have ``torch.jit.script`` compile the function of the same name here, for each of them."""
    for name in module.__all__:
        function = getattr(module, name)
        function.__prepare_scriptable__ = partial(globals().get, function.__name__)


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    leading = dim % other.dim() if src.dim() == 1 else 0
    shape = [1] * leading + list(src.shape)
    return src.reshape(shape + [1] * (other.dim() - len(shape))).expand(other.shape)


def _zeros(src: Tensor, index: Tensor, dim: int, dim_size: int | None) -> Tensor:
    shape = list(src.shape)
    if dim_size is None:
        dim_size = int(index.max()) + 1 if index.numel() > 0 else 0
    shape[dim] = dim_size
    return src.new_zeros(shape)


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    if reduce in ["min", "max"]:
        return _extremum(src, index, dim, out, dim_size, "a" + reduce)[0]
    if reduce not in ["sum", "add", "mul", "mean"]:
        raise ValueError("reduce must be sum, add, mul, mean, min or max, got " + reduce)
    index = broadcast(index, src, dim).long()
    if out is None:
        out = _zeros(src, index, dim, dim_size) + int(reduce == "mul")
    if reduce == "mul":
        return out.scatter_reduce_(dim, index, src, "prod")
    out.scatter_add_(dim, index, src)
    if reduce != "mean":
        return out
    counts = _counts(index, dim, out.shape[dim]).clamp(min=1)
    return out.div_(counts) if out.is_floating_point() else out.div_(counts, rounding_mode="floor")


def _counts(index: Tensor, dim: int, size: int) -> Tensor:
    return _zeros(index, index, dim, size).scatter_add_(dim, index, torch.ones_like(index))


def _extremum(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, reduce: str
) -> tuple[Tensor, Tensor]:
    index, count = broadcast(index, src, dim).long(), src.shape[dim]
    start = _zeros(src, index, dim, dim_size) if out is None else out.clone()
    best = start.scatter_reduce(dim, index, src, reduce, include_self=out is not None)
    wins = (src == best.gather(dim, index)) | src.isnan()
    if out is not None:
        wins = wins & (src != start.gather(dim, index))
    rows = broadcast(torch.arange(count, device=src.device), src, dim)
    positions = torch.full_like(start, count, dtype=torch.long)
    positions.scatter_reduce_(dim, index, torch.where(wins, rows, count), "amin")
    # Read from the winning row, so that it alone gets the gradient.
    winners = torch.cat([src, _zeros(src, index, dim, 1)], dim).gather(dim, positions)
    return _deliver(torch.where(positions < count, winners, start), out), positions


def _ids_between(indptr: Tensor, src: Tensor, count: int) -> Tensor:
    """Each row's segment plus one, so that rows outside the offsets land in two spare segments."""
    leading = list(src.shape[: indptr.dim() - 1])
    rows = torch.arange(count, device=src.device).expand(leading + [count])
    offsets = indptr.long().expand(leading + [-1])
    return torch.searchsorted(offsets.contiguous(), rows.contiguous(), right=True)


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    return scatter(src, index, index.dim() - 1, out, dim_size, reduce)


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    dim, size = indptr.dim() - 1, indptr.shape[-1]
    padded = scatter(src, _ids_between(indptr, src, src.shape[dim]), dim, None, size + 1, reduce)
    return _deliver(padded.narrow(dim, 1, size - 1), out)


def _extremum_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None, reduce: str
) -> tuple[Tensor, Tensor]:
    dim, size = indptr.dim() - 1, indptr.shape[-1]
    ids = _ids_between(indptr, src, src.shape[dim])
    values, positions = _extremum(src, ids, dim, None, size + 1, reduce)
    return _deliver(values.narrow(dim, 1, size - 1), out), positions.narrow(dim, 1, size - 1)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    dim = index.dim() - 1
    like = _zeros(src, index, dim, index.shape[-1])
    return _deliver(src.gather(dim, broadcast(index, like, dim).long()), out)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    dim = indptr.dim() - 1
    ids = _ids_between(indptr, src, int(indptr.max()) if out is None else out.shape[dim])
    spare = _zeros(src, indptr, dim, 1)
    rows = gather_coo(torch.cat([spare, src, spare], dim), ids)
    if out is None:
        return rows
    inside = broadcast((ids > 0) & (ids < indptr.shape[-1]), rows, dim)
    return out.copy_(torch.where(inside, rows, out))


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    index = broadcast(index, src, dim).long()
    means = scatter(src, index, dim, None, dim_size if out is None else out.shape[dim], "mean")
    squares = scatter((src - means.gather(dim, index)).square(), index, dim, None, means.shape[dim])
    if out is not None:
        squares = squares + out
    counts = (_counts(index, dim, means.shape[dim]) - int(unbiased)).clamp(min=1)
    roots = (torch.where(squares == 0, 1.0, squares) / (counts.to(src.dtype) + 1e-6)).sqrt()
    return _deliver(torch.where(squares == 0, 0.0, roots), out)


def _log_of_sums(
    src: Tensor, index: Tensor, dim: int, dim_size: int | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Each segment's logsumexp but 0 where it has nothing over -inf, and the mask of those."""
    peaks = scatter(src.detach(), index, dim, None, dim_size, "max").nan_to_num(0.0, 0.0, 0.0)
    sums = scatter((src - peaks.gather(dim, index)).exp(), index, dim, None, peaks.shape[dim])
    return peaks + torch.where(sums == 0, 1.0, sums + eps).log(), sums == 0


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    size = dim_size if out is None else out.shape[dim]
    logs, empty = _log_of_sums(src, broadcast(index, src, dim).long(), dim, size, eps)
    if out is None:
        return logs
    start = out.clone()
    return out.copy_(torch.where(empty, start, torch.logaddexp(start, logs)))


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    index = broadcast(index, src, dim).long()
    return src - _log_of_sums(src, index, dim, dim_size, eps)[0].gather(dim, index)


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    return scatter_log_softmax(src, index, dim, 0.0, dim_size).exp()


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    return scatter(src, index, dim, out, dim_size, "sum")


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    return scatter(src, index, dim, out, dim_size, "mul")


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    return scatter(src, index, dim, out, dim_size, "mean")


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return _extremum(src, index, dim, out, dim_size, "amin")


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return _extremum(src, index, dim, out, dim_size, "amax")


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return segment_coo(src, index, out, dim_size, "sum")


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return segment_coo(src, index, out, dim_size, "mean")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _extremum(src, index, index.dim() - 1, out, dim_size, "amin")


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return _extremum(src, index, index.dim() - 1, out, dim_size, "amax")


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "sum")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return segment_csr(src, indptr, out, "mean")


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _extremum_csr(src, indptr, out, "amin")


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _extremum_csr(src, indptr, out, "amax")
