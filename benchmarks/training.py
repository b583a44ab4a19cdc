"""Times whole training steps (forward, loss, backward) against the same model in plain PyTorch."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, float32
from torch.nn.functional import cross_entropy

import baracuda_torch as bt

from .harness import peers, runner
from .harness.checks import require
from .harness.inputs import make_ids, normal, scaled, size_name
from .harness.race import Entry, Peer, Race

Loss = Callable[..., Tensor]

NODES, EDGES, WIDTHS = 100_000, 2**21, (128, 128, 128, 40)
POINTS, FEATURES, DIRECTIONS = 2**17, 64, 256
TOLERANCE = 1e-3  # of each result's norm, against the plain model in float64


def plain_mean(sources: Tensor, targets: Tensor, nodes: int) -> Loss:
    return lambda h: peers.scatter_mean(h.index_select(0, sources), targets, nodes)


def our_mean(sources: Tensor, targets: Tensor, nodes: int) -> Loss:
    return grouped_mean(bt.Graph.from_edges((sources, targets), nodes), nodes)


def grouped_mean(graph: bt.Graph, nodes: int) -> Loss:
    return lambda h: bt.aggregate(h, graph, reduce="mean")


def graph_loss(
    make_mean: Callable[..., Loss],
    weights: Sequence[Tensor],
    h: Tensor,
    labels: Tensor,
    *edges: Any,
) -> Tensor:
    """GraphSAGE: each layer maps a node's features and the mean of its neighbours'."""
    mean = make_mean(*edges, len(h))
    for layer, (own, neighbours) in enumerate(weights):
        h = h.relu() if layer else h
        h = h @ own + mean(h) @ neighbours
    return cross_entropy(h, labels)


def plain_sort(x: Tensor) -> Tensor:
    return torch.sort(x, stable=True).values


def our_sort(x: Tensor) -> Tensor:
    return bt.msort(x).values


def wasserstein_loss(sort: Loss, weights: Sequence[Tensor], goal: Tensor, axes: Tensor) -> Tensor:
    (points,) = weights
    return (sort(axes @ points.T) - sort(axes @ goal.T)).square().mean()


def step(loss: Loss, operator: Loss, weights: Sequence[Tensor], *inputs: Any) -> list[Tensor]:
    value = loss(operator, weights, *inputs)
    return [value.detach(), *torch.autograd.grad(value, weights)]


class Model:
    """A loss that takes the operator to use, its weights, and its other inputs."""

    def __init__(
        self, name: str, loss: Loss, plain: Loss, make: Callable[[], tuple[list, list]]
    ) -> None:
        self.name, self.loss, self.plain, self.make = name, loss, plain, make

    @cached_property
    def tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        weights, inputs = self.make()
        return [weight.requires_grad_() for weight in weights], inputs

    def race(self, operator: Loss, compiled: bool = False, grouped: bool = False) -> Race:
        weights, inputs = self.tensors
        if grouped:
            h, labels, *edges = inputs
            inputs = [h, labels, bt.Graph.from_edges(edges, len(h)).for_training()]
        loss = partial(peers.call_compiled, self.loss) if compiled else self.loss
        ours = partial(step, loss, operator, weights, *inputs)
        return Race(self.name, ours, self._check, self._peers, weigh=True, compiled=compiled)

    @cached_property
    def _peers(self) -> list[Peer]:
        weights, inputs = self.tensors
        compiled = partial(peers.call_compiled, self.loss)
        return [
            Peer("eager", partial(step, self.loss, self.plain, weights, *inputs)),
            Peer("compiled", partial(step, compiled, self.plain, weights, *inputs), compiled=True),
        ]

    @cached_property
    def _exact(self) -> list[Tensor]:
        weights, inputs = (
            [t.double() if t.is_floating_point() else t for t in ts] for ts in self.tensors
        )
        return step(self.loss, self.plain, weights, *inputs)

    def _check(self, results: list[Tensor]) -> None:
        for actual, exact in zip(results, self._exact, strict=True):
            error = ((actual - exact).norm() / exact.norm()).item()
            require(error <= TOLERANCE, f"the float64 loss and gradients, off by {error:.2g}")


def _graph_tensors(nodes: int, edges: int, device: str) -> tuple[list[Tensor], list[Tensor]]:
    weights = [
        normal((2, fan_in, fan_out), float32, device, seed) * fan_in**-0.5
        for seed, (fan_in, fan_out) in enumerate(pairwise(WIDTHS), start=2)
    ]
    targets = make_ids("zipf", edges, nodes, device)
    sources = targets.flip(0)  # the hubs send as much as they receive
    labels = make_ids("uniform", nodes, WIDTHS[-1], device)
    return weights, [normal((nodes, WIDTHS[0]), float32, device), labels, sources, targets]


def _cloud_tensors(points: int, device: str) -> tuple[list[Tensor], list[Tensor]]:
    moving, goal = (normal((points, FEATURES), float32, device, seed) for seed in (0, 1))
    axes = normal((DIRECTIONS, FEATURES), float32, device, seed=2)
    return [moving], [2 * goal + 1, axes / axes.norm(dim=1, keepdim=True)]


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    nodes, edges, points = (scaled(size, options.scale) for size in (NODES, EDGES, POINTS))
    graph = Model(
        f"3 layers of width {WIDTHS[0]}, {nodes} nodes, {size_name(edges)} Zipf edges",
        graph_loss,
        plain_mean,
        partial(_graph_tensors, nodes, edges, options.device),
    )
    clouds = Model(
        f"{size_name(points)} points, {FEATURES} features, {DIRECTIONS} directions",
        wasserstein_loss,
        plain_sort,
        partial(_cloud_tensors, points, options.device),
    )
    for row, model, operator, grouped in (
        ("graph", graph, our_mean, False),
        ("graph-reused", graph, grouped_mean, True),
        ("wasserstein", clouds, our_sort, False),
    ):
        yield Entry("eager", row, partial(model.race, operator, False, grouped))
        if not options.no_compile:
            yield Entry("compiled", row, partial(model.race, operator, True, grouped))


def main() -> int:
    options = runner.make_parser("benchmarks.training", __doc__, budget_ms=100).parse_args()
    return runner.run(entries, options, compiled_groups=("eager", "compiled"))


if __name__ == "__main__":
    sys.exit(main())
