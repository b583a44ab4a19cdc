"""Races of the neighbour searches.

Plain PyTorch runs everywhere, and SciPy's k-d tree on the CPU. torch-cluster and vesin-torch join
if they are installed.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec

import torch
from scipy.spatial import cKDTree
from torch import Tensor

import baracuda_torch as bt

from .harness.checks import require, require_equal
from .harness.inputs import normal, scaled, size_name
from .harness.race import Entry, Peer, Race
from .harness.tables import LongTable

CHECKED_QUERIES = 16
MOST_DISTANCES = 2**28  # that plain PyTorch holds at once
MOST_PAIRS = 2**37  # beyond which comparing all pairs is no rival
MOST_TREES = 64  # or a k-d tree for each example would time Python
TORCH_CLUSTER_MAX_K = 100


def _uniform(noise: Tensor) -> Tensor:
    return torch.special.ndtr(noise)


def _clusters(noise: Tensor) -> Tensor:
    """64 of them, whose widths go from a tenth of the cube to a ten-thousandth."""
    members = torch.arange(noise.shape[1], device=noise.device) % 64
    return _uniform(noise)[:, members] + noise * 10 ** (-1 - members / 21).unsqueeze(1)


# Each turns normal random numbers `[examples, size, dims]` into points about the unit cube.
SHAPES: dict[str, Callable[[Tensor], Tensor]] = {
    "uniform": _uniform,
    "surface": lambda noise: (1 + torch.nn.functional.normalize(noise, dim=2)) / 2,
    "clusters": _clusters,
    "outliers": lambda noise: torch.where(noise > 3.5, 1e9 * noise, _uniform(noise)),
    "half copies": lambda noise: _uniform(noise) * (noise[..., :1] > 0),
}


@dataclass(frozen=True)
class Clouds:
    """Examples of equal size. `wanted` is k, the samples, or a radius's neighbours if uniform."""

    examples: int
    size: int
    wanted: int
    dims: int = 3
    shape: str = "uniform"
    periodic: bool = False
    device: str = "cpu"

    def on(self, device: str, scale: float) -> "Clouds":
        size = max(scaled(self.size, scale), min(self.size, 512))
        wanted = self.wanted if size == self.size else min(self.wanted, size // 8)
        examples = scaled(self.examples, scale)
        return replace(self, examples=examples, size=size, wanted=wanted, device=device)

    def __str__(self) -> str:
        sizes = [*[self.examples][: self.examples > 1], size_name(self.size), self.dims]
        kinds = [self.shape] * (self.shape != "uniform") + ["periodic"] * self.periodic
        return ", ".join([f"{self.wanted} of {' x '.join(map(str, sizes))}", *kinds])

    @cached_property
    def stacked(self) -> Tensor:
        noise = normal((self.examples, self.size, self.dims), torch.float32, self.device)
        return SHAPES[self.shape](noise)

    @cached_property
    def points(self) -> Tensor:
        return self.stacked.flatten(0, 1)

    @cached_property
    def batch(self) -> Tensor | None:
        if self.examples == 1:
            return None
        return torch.arange(len(self.points), device=self.device) // self.size

    def nearest(self) -> Race:
        k, points, batch = self.wanted, self.points, self.batch

        def check(found: bt.Neighbors) -> None:
            queries, distances = self._some_distances()
            sources = found.edge_index[0].view(-1, k)[queries] % self.size
            least = distances.topk(k, largest=False).values
            require(distances.gather(1, sources).isclose(least), "the least float64 distances")

        def top(block: Tensor) -> Tensor:
            return block.topk(k, largest=False).indices

        workers = torch.get_num_threads()
        peers = [
            *self._by_trees(lambda tree: tree.query(tree.data, k, workers=workers)),
            *self._by_all_pairs("cdist and topk", top),
        ]
        if k <= TORCH_CLUSTER_MAX_K:
            peers += _by_torch_cluster(lambda module: module.knn(points, points, k, batch, batch))
        return Race(
            str(self), lambda: bt.nearest_neighbors(points, k, batch=batch, loop=True), check, peers
        )

    def radius(self) -> Race:
        r = (self.wanted / self.size * 3 / (4 * math.pi)) ** (1 / 3)
        points, batch = self.points, self.batch
        cell = torch.eye(3, device=self.device) if self.periodic else None

        def check(found: bt.Neighbors) -> None:
            sources, targets = found.edge_index
            for query, distances in zip(*self._some_distances()):
                distances[query % self.size] = math.inf
                require_equal(
                    sources[targets == query] % self.size, (distances < r).nonzero()[:, 0]
                )

        peers = self._by_trees(lambda tree: tree.query_pairs(r, output_type="ndarray"))
        if not self.periodic:
            peers += self._by_all_pairs("cdist and nonzero", lambda block: (block < r).nonzero())
            cap = min(self.size, 4 * self.wanted)
            peers += _by_torch_cluster(
                lambda module: module.radius_graph(points, r, batch, False, cap)
            )
        if self.examples == 1 and self.shape == "uniform" and find_spec("vesin_torch"):
            peers.append(self._by_vesin(r))
        peers = peers or [self._trees_peer(lambda tree: tree.query_pairs(r, output_type="ndarray"))]
        return Race(
            str(self), lambda: bt.radius_neighbors(points, r, batch=batch, cell=cell), check, peers
        )

    def farthest(self) -> Race:
        count, points, batch = self.wanted, self.points, self.batch

        def by_steps(clouds: Tensor) -> Tensor:
            distances = torch.full_like(clouds[..., 0], math.inf)
            rows, samples = torch.arange(len(clouds), device=self.device), []
            for _ in range(count):
                samples.append(distances.argmax(1))
                offsets = clouds - clouds[rows, samples[-1]].unsqueeze(1)
                distances = distances.minimum(offsets.square().sum(2))
            return torch.stack(samples, 1)

        def check(samples: Tensor) -> None:
            cloud = self.stacked[-1].double()
            least = torch.cdist(cloud[samples[-1, :256] % self.size], cloud).cummin(0).values[:-1]
            chosen = least.gather(1, samples[-1, 1:256, None] % self.size)[:, 0]
            require(chosen.isclose(least.amax(1)), "each sample to be the farthest")

        def ours() -> Tensor:
            return bt.farthest_points(points, count, batch=batch, num_examples=self.examples)

        peers = [
            *_by_torch_cluster(lambda module: module.fps(points, batch, count / self.size, False)),
            Peer("a loop in PyTorch", lambda: by_steps(self.stacked)),
        ]
        return Race(str(self), ours, check, peers)

    def _some_distances(self) -> tuple[Tensor, Tensor]:
        """A few queries, and their float64 distances to the points of their examples."""
        queries = torch.linspace(0, len(self.points) - 1, CHECKED_QUERIES).long().to(self.device)
        offsets = self.stacked[queries // self.size].double() - self.points[queries].unsqueeze(1)
        return queries, (offsets - offsets.round() * self.periodic).norm(dim=2)

    def _by_all_pairs(self, name: str, finish: Callable[[Tensor], Tensor]) -> list[Peer]:
        pairs = len(self.points) * self.size
        if pairs > (MOST_PAIRS if self.device == "cuda" else MOST_DISTANCES):
            return []
        parts = self.stacked.chunk(math.ceil(pairs / MOST_DISTANCES), 1)
        return [Peer(name, lambda: [finish(torch.cdist(part, self.stacked)) for part in parts])]

    def _by_trees(self, search: Callable[[cKDTree], object]) -> list[Peer]:
        suits = self.device == "cpu" and self.examples <= MOST_TREES and self.dims <= 8
        too_many_pairs = len(self.points) * self.size > MOST_PAIRS and not self.periodic
        return [self._trees_peer(search)] if suits or too_many_pairs else []

    def _trees_peer(self, search: Callable[[cKDTree], object]) -> Peer:
        """It runs on the CPU, so against a GPU it is only the rival of last resort."""
        clouds, box = self.stacked.cpu().double().numpy(), 1 + 1e-9 if self.periodic else None
        return Peer("cKDTree", lambda: [search(cKDTree(cloud, boxsize=box)) for cloud in clouds])

    def _by_vesin(self, r: float) -> Peer:
        from vesin_torch import NeighborList

        search, points = NeighborList(r, full_list=True), self.points.double()
        cell = torch.eye(3, dtype=torch.float64, device=self.device)
        quantities = "PS" if self.periodic else "P"
        return Peer("vesin", lambda: search.compute(points, cell, self.periodic, quantities, False))


def _by_torch_cluster(search: Callable[..., Tensor]) -> list[Peer]:
    if not find_spec("torch_cluster"):
        return []
    import torch_cluster

    return [Peer("torch-cluster", lambda: search(torch_cluster))]


ROWS = {
    "cuda": [
        ("nearest", Clouds(32, 1024, 20)),
        ("nearest", Clouds(32, 1024, 20, dims=64)),
        ("nearest", Clouds(16, 8192, 16)),
        ("nearest", Clouds(1, 2**18, 16)),
        ("farthest", Clouds(32, 1024, 512)),
        ("farthest", Clouds(16, 8192, 2048)),
        ("radius", Clouds(4096, 25, 25)),
        ("radius", Clouds(1, 9112, 52, periodic=True)),
        ("radius", Clouds(1, 133_100, 52, periodic=True)),
        ("radius", Clouds(1, 1_064_800, 52, periodic=True)),
    ],
    "cpu": [
        ("nearest", Clouds(32, 1024, 20)),
        ("nearest", Clouds(8, 1024, 20, dims=64)),
        ("nearest", Clouds(1, 2**18, 16)),
        ("farthest", Clouds(32, 1024, 512)),
        ("radius", Clouds(4096, 25, 25)),
        ("radius", Clouds(1, 133_100, 52)),
        ("radius", Clouds(1, 133_100, 52, periodic=True)),
    ],
}

TABLES = [
    LongTable(
        "neighbors",
        {
            "nearest": "`nearest_neighbors`",
            "radius": "`radius_neighbors`",
            "farthest": "`farthest_points`",
        },
    )
]


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    for search, unscaled in ROWS[options.rows]:
        clouds = unscaled.on(options.device, options.scale)
        yield Entry(search, str(unscaled), getattr(clouds, search))
