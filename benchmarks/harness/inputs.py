"""Seeded keys and ids, made on the device, and short names for their sizes."""

from collections.abc import Callable

import torch
from torch import Tensor

# Each turns normal random float32 numbers into keys to be sorted along `dim`.
KEYS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "normal": lambda x, dim: x,
    "close": lambda x, dim: 1 + 1e-5 * x,
    "zeros": lambda x, dim: (x - 1).relu(),
    "half zero": lambda x, dim: x.relu(),
    "mostly -inf": lambda x, dim: x.masked_fill(x < 3, -torch.inf),
    "ties": lambda x, dim: (2 * x).round(),
    "softmax": lambda x, dim: (4 * x).softmax(dim),
    "equal": lambda x, dim: torch.ones_like(x),
    "sorted": lambda x, dim: x.sort(dim).values.contiguous(),
    "reversed": lambda x, dim: x.sort(dim, descending=True).values.contiguous(),
    "outlier": lambda x, dim: torch.where(x > 3, -1e4, 1 + 1e-5 * x),
}


def normal(shape: tuple[int, ...], dtype: torch.dtype, device: str, seed: int = 0) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=device, generator=_generator(device, seed))


def make_keys(
    kind: str, shape: tuple[int, ...], dim: int, dtype: torch.dtype, device: str
) -> Tensor:
    if not dtype.is_floating_point:
        limits, generator = torch.iinfo(dtype), _generator(device, 0)
        keys = torch.empty(shape, dtype=dtype, device=device)
        low, high = (0, 1000) if kind == "labels" else (limits.min, limits.max)
        return keys.random_(low, high, generator=generator)
    wide = torch.promote_types(dtype, torch.float32)
    return KEYS[kind](normal(shape, wide, device), dim).to(dtype)


def make_ids(kind: str, rows: int, segments: int, device: str) -> Tensor:
    """`kind` is uniform, sorted, zipf (weight 1/k, relabelled at random) or hot (9 in 10 equal)."""
    drawn = {"device": device, "generator": _generator(device, 1)}
    if kind == "zipf":
        weights = 1 / torch.arange(1, segments + 1, dtype=torch.float64, device=device)
        bounds = weights.cumsum(0) / weights.sum()
        ranks = torch.searchsorted(bounds, torch.rand(rows, dtype=torch.float64, **drawn))
        return torch.randperm(segments, **drawn)[ranks.clamp_(max=segments - 1)]
    ids = torch.randint(segments, (rows,), **drawn)
    if kind == "hot":
        return ids.masked_fill_(torch.rand(rows, **drawn) < 0.9, segments // 2)
    return ids.sort().values if kind == "sorted" else ids


def scaled(size: int, scale: float) -> int:
    return max(round(size * scale), 1)


def size_name(size: int) -> str:
    is_large_power = size > 2**17 and size.bit_count() == 1
    return f"2^{size.bit_length() - 1}" if is_large_power else str(size)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _generator(device: str, seed: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)
