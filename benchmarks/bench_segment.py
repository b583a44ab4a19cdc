"""Races of index_add_, index_select and the segment family."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, bfloat16

import baracuda_torch as bt
import baracuda_torch.scatter as torch_scatter

from .harness import peers
from .harness.checks import require, require_close, require_equal
from .harness.inputs import dtype_name, make_ids, normal, scaled, size_name
from .harness.race import Check, Entry, Peer, Race
from .harness.tables import LongTable, Table
from .harness.timing import Call

Recipe = Callable[..., Tensor]

ADDS = (peers.index_add_, peers.scatter_add_, peers.scatter_reduce_)
MEANS = (peers.scatter_mean, peers.index_add_mean, peers.reduce_mean)


@dataclass
class SegmentProblem:
    """Inputs, references and peers are made on first use and shared between the races."""

    rows: int
    width: int
    segments: int
    dtype: torch.dtype = torch.float32
    spread: str = "uniform"
    host_bound: bool = False
    device: str = "cpu"
    layout: str = ""  # of the data: "column-major", or one column "expanded"

    def on(self, device: str, scale: float) -> "SegmentProblem":
        rows, segments = scaled(self.rows, scale), scaled(self.segments, scale)
        return replace(self, rows=rows, segments=segments, device=device)

    def __str__(self) -> str:
        sizes = f"{size_name(self.rows)} x {self.width} -> {size_name(self.segments)}"
        suffix = "" if self.spread == "uniform" else f", {self.spread} ids"
        return f"{sizes} {dtype_name(self.dtype)}{suffix}" + (self.layout and f", {self.layout}")

    @cached_property
    def ids(self) -> Tensor:
        return make_ids(self.spread, self.rows, self.segments, self.device)

    @cached_property
    def data(self) -> Tensor:
        data = self._normal(self.rows, seed=2)
        if self.layout == "expanded":
            return data[:, :1].contiguous().expand_as(data)
        return data.T.contiguous().T if self.layout else data

    @cached_property
    def table(self) -> Tensor:
        return self._normal(self.segments, seed=3)

    def add(self, deterministic: bool = False, deterministic_peers: bool = False) -> Race:
        dst, ids, data = self.table.clone(), self.ids, self.data
        rivals = self._add_peers
        if deterministic_peers:
            rivals = _deterministic(ADDS[:2], self.table.clone(), ids, data)
        ours = partial(bt.index_add_, dst, 0, ids, data, deterministic=deterministic)
        return self._race(ours, self._check_add, rivals, 2 * self._used_table_bytes)

    def mean(self, deterministic: bool = False) -> Race:
        ours = partial(bt.segment_mean, *self._arguments, deterministic=deterministic)
        return self._race(ours, self._check_mean, self._mean_peers, self.table.nbytes)

    def grouped_mean(self) -> Race:
        ours = partial(bt.segment_mean, self.data, bt.Segments.from_ids(self.ids, self.segments))
        return self._race(ours, self._check_mean, self._mean_peers, self.table.nbytes)

    def max(self) -> Race:
        ours = partial(bt.segment_max, *self._arguments)
        rivals = _eager([peers.reduce_amax], *self._arguments)
        positions_bytes = self.table.numel() * torch.int64.itemsize
        return self._race(ours, self._check_max, rivals, self.table.nbytes + positions_bytes)

    def max_values(self) -> Race:
        ours = partial(bt.segment_max, *self._arguments, return_indices=False)
        check = partial(require_equal, peers.reduce_amax(*self._arguments))
        rivals = _eager([peers.reduce_amax], *self._arguments)
        return self._race(ours, check, rivals, self.table.nbytes)

    def select(self) -> Race:
        ours = partial(bt.index_select, self.table, 0, self.ids)
        return self._race(ours, self._check_select, self._gather_peers, self._used_table_bytes)

    def mean_backward(self, against_gather: bool = False) -> Race:
        """`against_gather` races it against a bare gather, which neither counts nor divides."""

        def check(dx: Tensor) -> None:
            exact = (self.table.double() / self._divisors)[self.ids]
            require_close(dx, exact, exact.abs(), self.dtype)

        recipe = _eager([peers.mean_backward], self.table, self.ids)
        ours = partial(bt.segment_mean_backward, self.table, self.ids)
        rivals = self._gather_peers if against_gather else recipe
        return self._race(ours, check, rivals, self._used_table_bytes)

    def softmax(self) -> Race:
        def check(out: Tensor) -> None:
            require_close(out, self._softmax, self._softmax_slack * self._softmax, self.dtype)

        ours = partial(bt.segment_softmax, *self._arguments)
        rivals = _eager([peers.softmax_recipe], *self._arguments)
        return self._race(ours, check, rivals, self.data.nbytes)

    def softmax_backward(self) -> Race:
        x, grad = self.data.detach().requires_grad_(), self._normal(self.rows, seed=4)

        def backward_of(softmax: Recipe) -> Call:
            y = softmax(x, self.ids, self.segments)
            return lambda: torch.autograd.grad(y, x, grad, retain_graph=True)[0]

        def check(dx: Tensor) -> None:
            y, terms = self._softmax, self._softmax * grad
            exact = terms - y * self._sum(terms)[self.ids]
            magnitude = terms.abs() + y * self._sum(terms.abs())[self.ids]
            require_close(dx, exact, self._softmax_slack * magnitude, self.dtype)

        rivals = [Peer("softmax_recipe", backward_of(peers.softmax_recipe))]
        return self._race(backward_of(bt.segment_softmax), check, rivals, 2 * self.data.nbytes)

    def sum_of_elements(self) -> Race:
        data, size = self.data, self.segments
        index = make_ids(self.spread, data.numel(), size, self.device).view_as(data)

        def plain(terms: Tensor) -> Tensor:
            return peers.zeros_for(terms, size).scatter_add_(0, index, terms)

        def check(out: Tensor) -> None:
            require_close(out, plain(data.double()), plain(data.abs().double()), self.dtype)

        ours = partial(torch_scatter.scatter_sum, data, index, 0, dim_size=size)
        rivals = [Peer("scatter_add_", partial(plain, data))]
        compulsory = data.nbytes + index.nbytes + self.table.nbytes
        return Race(str(self), ours, check, rivals, compulsory)

    def sum_between_offsets(self) -> Race:
        """The ids must be sorted."""
        offsets = torch.searchsorted(self.ids, torch.arange(self.segments + 1, device=self.device))
        rows = self.data.view(self.rows, -1)  # For once, PyTorch is far slower on a vector.
        plain = partial(torch.segment_reduce, rows, "sum", offsets=offsets, unsafe=True)
        ours = partial(torch_scatter.segment_csr, self.data, offsets)
        compulsory = self.data.nbytes + offsets.nbytes + self.table.nbytes
        return Race(str(self), ours, self._check_sum, [Peer("segment_reduce", plain)], compulsory)

    def _race(self, ours: Call, check: Check, rivals: Sequence[Peer], other_bytes: int) -> Race:
        compulsory = self.data.untyped_storage().nbytes() + self.ids.nbytes + other_bytes
        return Race(str(self), ours, check, rivals, compulsory, self.host_bound)

    def _normal(self, rows: int, seed: int) -> Tensor:
        # A width of 1 is a vector, as a user would pass it; PyTorch is faster on that, too.
        return normal((rows, self.width), self.dtype, self.device, seed).squeeze(1)

    @property
    def _arguments(self) -> tuple[Tensor, Tensor, int]:
        return self.data, self.ids, self.segments

    @cached_property
    def _add_peers(self) -> list[Peer]:
        arguments = self.table.clone(), self.ids, self.data
        # Inductor lowers scatter_reduce_("sum") and scatter_add_ to the same kernel.
        return _eager(ADDS, *arguments) + _compiled(ADDS[:2], *arguments)

    @cached_property
    def _mean_peers(self) -> list[Peer]:
        # Inductor has no kernel for scatter_reduce_("mean"): it calls the eager one.
        return _eager(MEANS, *self._arguments) + _compiled(MEANS[:2], *self._arguments)

    @cached_property
    def _gather_peers(self) -> list[Peer]:
        eager = _eager([peers.index_select, peers.subscript], self.table, self.ids)
        return eager + _compiled([peers.subscript], self.table, self.ids)

    def _sum(self, terms: Tensor) -> Tensor:
        return peers.scatter_sum(terms, self.ids, self.segments)

    @cached_property
    def _sums(self) -> tuple[Tensor, Tensor]:
        """The float64 sums of the rows and of their absolute values."""
        return self._sum(self.data.double()), self._sum(self.data.abs().double())

    @cached_property
    def _counts(self) -> Tensor:
        return peers.along_rows(self.ids.bincount(minlength=self.segments), self.data)

    @property
    def _divisors(self) -> Tensor:
        return self._counts.clamp(min=1)

    @property
    def _used_table_bytes(self) -> int:
        return int(self._counts.count_nonzero()) * self.width * self.dtype.itemsize

    @cached_property
    def _softmax(self) -> Tensor:
        exp = self.data.double().exp()
        return exp / self._sum(exp)[self.ids]

    @property
    def _softmax_slack(self) -> Tensor:
        """Terms of one sign drift as the root of their count, and exp adds an error of its own."""
        return 2 + self._divisors.sqrt()[self.ids] / 4

    def _check_add(self, out: Tensor) -> None:
        total, magnitude = self._sums
        require_close(out, total + self.table, magnitude + self.table.abs(), self.dtype)

    def _check_select(self, out: Tensor) -> None:
        require_equal(out, self.table[self.ids])

    def _check_sum(self, out: Tensor) -> None:
        require_close(out, *self._sums, self.dtype)

    def _check_mean(self, out: Tensor) -> None:
        total, magnitude = self._sums
        require_close(out, total / self._divisors, magnitude / self._divisors, self.dtype)

    def _check_max(self, result: tuple[Tensor, Tensor]) -> None:
        values, positions = result
        empty = (self._counts == 0).expand_as(values)
        require(torch.where(empty, (positions == -1) & (values == 0), True), "empties")
        require(empty | ((positions >= 0) & (positions < self.rows)), "positions within the rows")
        positions = positions.masked_fill(empty, 0)
        segment = peers.along_rows(torch.arange(self.segments, device=self.device), values)
        require(empty | (self.ids[positions] == segment), "a position in its own segment")
        require(empty | (self.data.gather(0, positions) == values), "the value at the position")
        best, row = values[self.ids], torch.arange(self.rows, device=self.device)
        later = peers.along_rows(row, values) >= positions[self.ids]
        require((self.data < best) | ((self.data == best) & later), "the first largest row")


class LastDimProblem(SegmentProblem):
    """The same numbers stored as [width, rows], with the ids along the last dim."""

    def __str__(self) -> str:
        return f"{super().__str__()}, transposed"

    def add(self) -> Race:
        table, data = self.table.T.contiguous(), self.data.T.contiguous()
        dst, spare = table.clone(), table.clone()
        rivals = [
            Peer("index_add_", partial(spare.index_add_, 1, self.ids, data)),
            Peer("scatter_add_", partial(spare.scatter_add_, 1, self.ids.expand_as(data), data)),
        ]
        ours = partial(bt.index_add_, dst, 1, self.ids, data)
        return self._race(ours, lambda out: self._check_add(out.T), rivals, 2 * dst.nbytes)

    def select(self) -> Race:
        table = self.table.T.contiguous()
        rivals = [
            Peer("index_select", partial(table.index_select, 1, self.ids)),
            Peer("subscript", lambda: table[:, self.ids]),
        ]
        ours = partial(bt.index_select, table, 1, self.ids)
        return self._race(ours, lambda out: self._check_select(out.T), rivals, table.nbytes)


def _eager(recipes: Sequence[Recipe], *args: Any) -> list[Peer]:
    return [Peer(recipe.__name__, partial(recipe, *args)) for recipe in recipes]


def _compiled(recipes: Sequence[Recipe], *args: Any) -> list[Peer]:
    return [
        Peer(f"compiled {r.__name__}", partial(peers.call_compiled, r, *args), compiled=True)
        for r in recipes
    ]


def _deterministic(recipes: Sequence[Recipe], *args: Any) -> list[Peer]:
    return [Peer(f"det. {r.__name__}", partial(peers.deterministically, r, *args)) for r in recipes]


GPU_SEGMENTS = [
    SegmentProblem(2**22, 128, 200_000),
    SegmentProblem(2**22, 128, 200_000, bfloat16),
    SegmentProblem(2**22, 128, 200_000, spread="zipf"),
    SegmentProblem(2**22, 128, 200_000, spread="sorted"),
    SegmentProblem(500_000, 602, 232_965, torch.float16),
    SegmentProblem(2**24, 16, 1_000_000),
    SegmentProblem(2**25, 1, 1_000_000),
    SegmentProblem(2**23, 3, 100_000),
    SegmentProblem(10556, 64, 2708, host_bound=True),
]
CPU_SEGMENTS = [
    SegmentProblem(2**18, 128, 12_500),
    SegmentProblem(2**18, 1, 12_500),
]
LAYOUTS = [
    SegmentProblem(1_166_243, 64, 169_343, layout="column-major"),
    SegmentProblem(1_166_243, 64, 169_343, layout="expanded"),
]
BY_ELEMENT = [SegmentProblem(1_166_243, 16, 169_343)]
BY_OFFSETS = [
    SegmentProblem(1_166_243, 1, 169_343, spread="sorted"),
    SegmentProblem(1_166_243, 64, 169_343, spread="sorted"),
]
LARGE_TABLES = [SegmentProblem(2**16, 64, 2**20), SegmentProblem(2**19, 64, 2**20)]
SOFTMAX = SegmentProblem(2**22, 8, 200_000)

# group: the method that makes its race
ADDING = {"add": SegmentProblem.add, "add-det": partial(SegmentProblem.add, deterministic=True)}
BY_IDS = ADDING | {
    "mean": SegmentProblem.mean,
    "mean-det": partial(SegmentProblem.mean, deterministic=True),
    "segments": SegmentProblem.grouped_mean,
    "select": SegmentProblem.select,
    "mean-bw": partial(SegmentProblem.mean_backward, against_gather=True),
    "max": SegmentProblem.max,
}
NORMALISING = {"softmax": SegmentProblem.softmax, "softmax-bw": SegmentProblem.softmax_backward}

COMPILED_GROUPS = ("add", "add-det", "mean", "mean-det", "segments", "select", "mean-bw")
TABLES = [
    Table(
        "index-add",
        {
            "add": "`index_add_`",
            "add-det": "`index_add_`, deterministic",
            "select": "`index_select`",
        },
    ),
    Table(
        "segment",
        {
            "mean": "`segment_mean`",
            "mean-det": "`segment_mean`, deterministic",
            "segments": "`segment_mean` with `Segments`",
            "mean-bw": "`segment_mean_backward`",
            "max": "`segment_max`",
        },
    ),
    LongTable(
        "scatter",
        {
            "elements": "`scatter_sum`, an id for each element",
            "csr": "`segment_csr`",
            "max-values": "`segment_max` without indices",
            "softmax": "`segment_softmax`",
            "softmax-bw": "`segment_softmax`, backward",
        },
    ),
]


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    for_gpu = options.rows == "cuda"
    for problems, races in (
        (GPU_SEGMENTS if for_gpu else CPU_SEGMENTS, BY_IDS),
        (LAYOUTS, ADDING),
        (BY_ELEMENT, {"elements": SegmentProblem.sum_of_elements}),
        (BY_OFFSETS, {"csr": SegmentProblem.sum_between_offsets}),
        (LARGE_TABLES, {"max-values": SegmentProblem.max_values}),
        ([SOFTMAX] * for_gpu, NORMALISING),
    ):
        for unscaled in problems:
            problem = unscaled.on(options.device, options.scale)
            for group, make_race in races.items():
                yield Entry(group, str(unscaled), partial(make_race, problem))
