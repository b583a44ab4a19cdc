"""Races of fill_, full and trace."""

import argparse
from collections.abc import Iterator
from functools import partial

import torch

import baracuda_torch as bt

from .harness.checks import require_close, require_equal
from .harness.inputs import dtype_name, normal, scaled, size_name
from .harness.race import Entry, Peer, Race
from .harness.tables import LongTable

VALUE = 3


def fill(numel: int, dtype: torch.dtype, device: str, host_bound: bool = False) -> Race:
    x = torch.zeros(numel, dtype=dtype, device=device)
    return Race(
        f"{size_name(numel)} {dtype_name(dtype)}",
        lambda: bt.fill_(x, VALUE),
        lambda out: require_equal(out, torch.full_like(x, VALUE)),
        [Peer("fill_", lambda: x.fill_(VALUE))],
        x.nbytes,
        host_bound,
    )


def full(numel: int, dtype: torch.dtype, device: str, host_bound: bool = False) -> Race:
    peer = Peer("full", lambda: torch.full((numel,), VALUE, dtype=dtype, device=device))
    return Race(
        f"{size_name(numel)} {dtype_name(dtype)}",
        lambda: bt.full((numel,), VALUE, dtype=dtype, device=device),
        lambda out: require_equal(out, peer.call()),
        [peer],
        numel * dtype.itemsize,
        host_bound,
    )


def trace(numel: int, dtype: torch.dtype, device: str, host_bound: bool = False) -> Race:
    n = round(numel**0.5)
    x = normal((n, n), dtype, device)
    diagonal = x.diagonal().double()
    return Race(
        f"{n} x {n} {dtype_name(dtype)}",
        lambda: bt.trace(x),
        lambda out: require_close(out, diagonal.sum(), diagonal.abs().sum(), dtype),
        [Peer("trace", lambda: torch.trace(x))],
        host_bound=host_bound,
    )


TABLES = [LongTable("dense", {"fill": "`fill_`", "full": "`full`", "trace": "`trace`"})]


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    if options.rows != "cuda":
        return
    for race in (fill, trace):
        large = partial(race, scaled(2**28, options.scale), torch.float32, options.device)
        yield Entry(race.__name__, "large", large)
    for race in (fill, full, trace):
        small = partial(race, 4096, torch.float32, options.device, host_bound=True)
        yield Entry(race.__name__, "small", small)
