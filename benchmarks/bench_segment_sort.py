"""Races of sorting, top-k, medians and running sums inside segments, with a `Segments` at hand."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

import baracuda_torch as bt

from .harness.checks import require_close, require_equal
from .harness.inputs import make_ids, normal, scaled, size_name
from .harness.race import Entry, Peer, Race
from .harness.tables import Table

K = 8


@dataclass
class OrderProblem:
    """float32 values, one for each row, whose ids are in ascending order."""

    rows: int
    segments: int
    spread: str = "uniform"
    device: str = "cpu"

    def on(self, device: str, scale: float) -> "OrderProblem":
        rows, segments = scaled(self.rows, scale), scaled(self.segments, scale)
        return replace(self, rows=rows, segments=segments, device=device)

    def __str__(self) -> str:
        sizes = (
            "sizes as 1/rank"
            if self.spread == "zipf"
            else f"about {self.rows // self.segments} each"
        )
        return f"{size_name(self.rows)} values, {size_name(self.segments)} segments, {sizes}"

    @cached_property
    def inputs(self) -> tuple[Tensor, Tensor, bt.Segments]:
        ids = make_ids(self.spread, self.rows, self.segments, self.device).sort().values
        x = normal((self.rows,), torch.float32, self.device)
        return x, ids, bt.Segments.from_ids(ids, self.segments)

    @cached_property
    def spans(self) -> tuple[Tensor, Tensor]:
        """Each segment's start and length. The peers get them for free."""
        counts = torch.bincount(self.inputs[1], minlength=self.segments)
        return counts.cumsum(0) - counts, counts

    def _two_sorts(self, descending: bool = False) -> Tensor:
        x, ids, _ = self.inputs
        by_value = torch.sort(x, descending=descending, stable=True).indices
        return by_value[torch.sort(ids[by_value], stable=True).indices]

    def sort(self) -> Race:
        x, _, segments = self.inputs

        def check(result: tuple[Tensor, Tensor]) -> None:
            require_equal(result[1], self._two_sorts())
            require_equal(result[0], x[result[1]])

        peers = [Peer("two sorts", lambda: x[self._two_sorts()])]
        return Race(str(self), lambda: bt.segment_sort(x, segments), check, peers, 4 * x.nbytes)

    def topk(self) -> Race:
        x, _, segments = self.inputs
        starts, counts = self.spans

        def plain() -> Tensor:
            ranks = torch.arange(K, device=x.device)
            places = (starts[:, None] + ranks).clamp(max=self.rows - 1)
            return torch.where(ranks < counts[:, None], self._two_sorts(True)[places], -1)

        return Race(
            str(self),
            lambda: bt.segment_topk(x, segments, k=K),
            lambda result: require_equal(result[1], plain()),
            [Peer("two sorts", plain)],
            x.nbytes + 12 * K * self.segments,
        )

    def median(self) -> Race:
        x, _, segments = self.inputs
        starts, counts = self.spans

        def plain() -> Tensor:
            return torch.where(counts > 0, x[self._two_sorts()[starts + (counts - 1) // 2]], 0)

        return Race(
            str(self),
            lambda: bt.segment_median(x, segments),
            lambda result: require_equal(result, plain()),
            [Peer("two sorts", plain)],
            x.nbytes + 4 * self.segments,
        )

    def cumsum(self) -> Race:
        x, ids, segments = self.inputs
        starts = self.spans[0].clamp(max=self.rows - 1)

        def plain(values: Tensor) -> Tensor:
            sums = values.cumsum(0)
            return sums - (sums[starts] - values[starts])[ids]

        def check(result: Tensor) -> None:
            # The reference's own error, from its subtraction, is far below this floor.
            require_close(result, plain(x.double()), plain(x.double().abs()) + 1e-2, x.dtype)

        peers = [Peer("cumsum less starts", lambda: plain(x))]
        return Race(str(self), lambda: bt.segment_cumsum(x, segments), check, peers, 2 * x.nbytes)


GPU_ROWS = [
    OrderProblem(2**24, 2**20),
    OrderProblem(2**24, 65536),
    OrderProblem(2**24, 1024),
    OrderProblem(2**24, 200_000, "zipf"),
]
CPU_ROWS = [
    OrderProblem(2**20, 65536),
    OrderProblem(2**20, 10_000, "zipf"),
]

TABLES = [
    Table(
        "segment-order",
        {
            "seg-sort": "`segment_sort`",
            "seg-topk": "`segment_topk`",
            "seg-median": "`segment_median`",
            "seg-cumsum": "`segment_cumsum`",
        },
    )
]


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    for unscaled in GPU_ROWS if options.rows == "cuda" else CPU_ROWS:
        problem, row = unscaled.on(options.device, options.scale), str(unscaled)
        yield Entry("seg-sort", row, problem.sort)
        yield Entry("seg-topk", row, problem.topk)
        yield Entry("seg-median", row, problem.median)
        yield Entry("seg-cumsum", row, problem.cumsum)
