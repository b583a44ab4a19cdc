"""Races of msort and its backward."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, bfloat16

import baracuda_torch as bt

from .harness.checks import require, require_equal
from .harness.inputs import dtype_name, make_keys, normal, scaled, size_name
from .harness.race import Check, Entry, Peer, Race
from .harness.tables import Table
from .harness.timing import Call


@dataclass
class SortProblem:
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    keys: str = "normal"
    dim: int = -1
    host_bound: bool = False
    device: str = "cpu"

    def on(self, device: str, scale: float) -> "SortProblem":
        """A copy with `scale` times the keys. Rows keep their length while there are several."""
        shape = list(self.shape)
        sorted_dim = self.dim % len(shape)
        for dim in sorted(range(len(shape)), key=lambda dim: dim == sorted_dim):
            size = scaled(shape[dim], scale)
            shape[dim], scale = size, scale * shape[dim] / size
            if size > 1:
                break
        return replace(self, shape=tuple(shape), device=device)

    def __str__(self) -> str:
        words = [" x ".join(map(size_name, self.shape)) + f" {dtype_name(self.dtype)}"]
        words += [f"{self.keys} keys"] * (self.keys != "normal")
        words += [f"dim {self.dim}"] * (self.dim != -1)
        return ", ".join(words)

    @property
    def output_bytes(self) -> int:
        return torch.Size(self.shape).numel() * (self.dtype.itemsize + torch.int64.itemsize)

    @cached_property
    def x(self) -> Tensor:
        return make_keys(self.keys, self.shape, self.dim, self.dtype, self.device)

    def forward(self) -> Race:
        x, dim = self.x, self.dim
        peer = Peer("sort", lambda: torch.sort(x, dim=dim, stable=True))
        return self._race(lambda: bt.msort(x, dim), self._check_sorted, peer, weigh=True)

    def backward(self) -> Race:
        dim, grad = self.dim, normal(self.shape, self.dtype, self.device, seed=2)
        indices = torch.sort(self.x, dim=dim, stable=True).indices.contiguous()
        return self._race(
            lambda: bt.msort_backward(grad, indices, dim),
            lambda dx: require_equal(dx.gather(dim, indices), grad),
            Peer("scatter_", lambda: torch.empty_like(grad).scatter_(dim, indices, grad)),
        )

    def step(self) -> Race:
        """Forward and backward together, through autograd."""
        x, dim = self.x.detach().requires_grad_(), self.dim
        grad = normal(self.shape, self.dtype, self.device, seed=2)

        def plain() -> Tensor:
            return torch.autograd.grad(torch.sort(x, dim=dim, stable=True)[0], x, grad)[0]

        return self._race(
            lambda: torch.autograd.grad(bt.msort(x, dim)[0], x, grad)[0],
            lambda dx: require_equal(dx, plain()),
            Peer("sort", plain),
            passes=2,
        )

    def _race(
        self, ours: Call, check: Check, peer: Peer, passes: int = 1, weigh: bool = False
    ) -> Race:
        compulsory = passes * (self.x.nbytes + self.output_bytes)
        return Race(str(self), ours, check, [peer], compulsory, self.host_bound, weigh)

    def _check_sorted(self, result: tuple[Tensor, Tensor]) -> None:
        """These facts admit only one answer, so no other sort has to be trusted."""
        values, indices = result
        require((indices >= 0) & (indices < self.shape[self.dim]), "indices within the row")
        require_equal(values, self.x.gather(self.dim, indices))
        values, indices = values.movedim(self.dim, 0), indices.movedim(self.dim, 0)
        stable = (values[:-1] == values[1:]) & (indices[:-1] < indices[1:])
        require((values[:-1] < values[1:]) | stable, "ascending values, ties in input order")


GPU_SORTS = [
    SortProblem((2**21, 32)),
    SortProblem((65536, 1024)),
    SortProblem((65536, 1024), bfloat16),
    SortProblem((2048, 32768)),
    SortProblem((256, 131072)),
    SortProblem((1, 2**26)),
    SortProblem((1024, 65536), dim=0),
]
CPU_SORTS = [
    SortProblem((16384, 128)),
    SortProblem((2048, 1024)),
    SortProblem((1, 2**21)),
    SortProblem((1024, 2048), dim=0),
]
SMALL = SortProblem((64, 128), host_bound=True)

TABLES = [
    Table(
        "sort",
        {"sort": "`msort`", "sort-bw": "`msort_backward`", "sort-step": "Both, through autograd"},
    )
]


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    for unscaled in [*GPU_SORTS, SMALL] if options.rows == "cuda" else CPU_SORTS:
        problem = unscaled.on(options.device, 1 if unscaled is SMALL else options.scale)
        yield Entry("sort", str(unscaled), problem.forward)
        yield Entry("sort-bw", str(unscaled), problem.backward)
        if unscaled is SMALL:
            yield Entry("sort-step", str(unscaled), problem.step)
