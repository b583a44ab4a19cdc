"""Races of topk, median and quantile."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, bfloat16

import baracuda_torch as bt

from .bench_sort import SortProblem
from .harness.checks import require_close, require_equal
from .harness.race import Entry, Peer, Race
from .harness.tables import Table

LONGEST_TORCH_QUANTILE = 2**24  # elements in all
LONGEST_QUICK_MEDIAN = 2**20  # PyTorch gives a row to one block, and takes 5 ms for this many


@dataclass
class SelectProblem(SortProblem):
    k: int | None = None

    def on(self, device: str, scale: float) -> "SelectProblem":
        scaled = super().on(device, scale)
        return replace(scaled, k=self.k and min(self.k, scaled.shape[self.dim]))

    def __str__(self) -> str:
        return super().__str__() + (f", k = {self.k}" if self.k else "")

    def topk(self) -> Race:
        x, k, dim = self.x, self.k, self.dim
        written = x.numel() // x.shape[dim] * k * (x.element_size() + torch.int64.itemsize)
        return Race(
            str(self),
            lambda: bt.topk(x, k, dim),
            lambda result: self._check_ranks(result, 0, k, descending=True),
            [Peer("topk", lambda: torch.topk(x, k, dim))],
            x.nbytes + written,
            self.host_bound,
        )

    def median(self) -> Race:
        x, dim, length = self.x, self.dim, self.shape[self.dim]
        peers = [Peer("sort", lambda: torch.sort(x, dim))]
        peers += [Peer("median", lambda: torch.median(x, dim))] * (
            length <= LONGEST_QUICK_MEDIAN or not x.is_cuda
        )
        written = x.numel() // length * (x.element_size() + torch.int64.itemsize)
        return Race(
            str(self),
            lambda: bt.median(x, dim, True),
            lambda result: self._check_ranks(result, (length - 1) // 2, 1),
            peers,
            x.nbytes + written,
            self.host_bound,
        )

    def quantile(self) -> Race:
        x, dim, q = self.x, self.dim, 0.9
        place = q * (x.shape[dim] - 1)

        def by_sorting(keys: Tensor) -> Tensor:
            ordered = torch.sort(keys, dim).values
            high = ordered.select(dim, min(int(place) + 1, x.shape[dim] - 1))
            return ordered.select(dim, int(place)).lerp(high, place % 1)

        def check(result: Tensor) -> None:
            exact = by_sorting(x.double())
            require_close(result, exact, exact.abs(), x.dtype)

        peers = [Peer("sort", lambda: by_sorting(x))]
        peers += [Peer("quantile", lambda: torch.quantile(x, q, dim))] * (
            x.numel() <= LONGEST_TORCH_QUANTILE
        )
        compulsory = x.nbytes + x.nbytes // x.shape[dim]
        return Race(
            str(self), lambda: bt.quantile(x, q, dim), check, peers, compulsory, self.host_bound
        )

    def _check_ranks(
        self, result: tuple[Tensor, Tensor], first: int, count: int, descending: bool = False
    ) -> None:
        keys = self.x + 0  # Makes one zero of the two.
        order = torch.sort(keys, dim=self.dim, descending=descending, stable=True).indices
        require_equal(result[1], order.narrow(self.dim, first, count))
        require_equal(result[0], self.x.gather(self.dim, result[1]))


GPU_TOPK = [
    SelectProblem((2**20, 64), k=8),
    SelectProblem((65536, 1024), k=16),
    SelectProblem((4096, 65536), bfloat16, k=64),
    SelectProblem((64, 131072), k=50),
    SelectProblem((1024, 131072), k=2048),
    SelectProblem((1, 2**26), k=671088),
    SelectProblem((64, 128), host_bound=True, k=8),
]
GPU_MEDIANS = [
    SelectProblem((2**22, 9)),
    SelectProblem((65536, 1024)),
    SelectProblem((2048, 32768)),
    SelectProblem((1, 2**24)),
]
CPU_TOPK = [
    SelectProblem((32768, 64), k=8),
    SelectProblem((2048, 1024), k=16),
    SelectProblem((16, 131072), k=50),
    SelectProblem((1, 2**21), k=20000),
]
CPU_MEDIANS = [
    SelectProblem((2**18, 9)),
    SelectProblem((2048, 1024)),
    SelectProblem((1, 2**21)),
]

TABLES = [
    Table("topk", {"topk": "`topk`"}),
    Table("median", {"median": "`median`", "quantile": "`quantile`"}),
]


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    on_gpu = options.rows == "cuda"
    for unscaled in GPU_TOPK if on_gpu else CPU_TOPK:
        yield Entry("topk", str(unscaled), unscaled.on(options.device, options.scale).topk)
    for unscaled in GPU_MEDIANS if on_gpu else CPU_MEDIANS:
        problem = unscaled.on(options.device, options.scale)
        yield Entry("median", str(unscaled), problem.median)
        yield Entry("quantile", str(unscaled), problem.quantile)
