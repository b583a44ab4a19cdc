"""Races of propagate against torch.compile of the same gathers, message and index_add_."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from inspect import signature

import torch
from torch import Tensor, bfloat16

import baracuda_torch as bt

from .bench_graph import GraphProblem, both_ways
from .harness import peers
from .harness.checks import require_close
from .harness.inputs import normal
from .harness.race import Entry, Peer, Race
from .harness.tables import Table

Message = Callable[..., Tensor]


def added(x_j: Tensor, e: Tensor) -> Tensor:
    return (x_j + e).relu()


def gated(q_j: Tensor, k_i: Tensor, v_j: Tensor) -> Tensor:
    return (q_j + k_i).sigmoid() * v_j


def weighed(x_j: Tensor, e: Tensor, top_i: Tensor) -> Tensor:
    m = (x_j + e).relu() + 1e-7
    return m * (m / 2 - top_i).exp()


FORMULAS = {
    added: "`relu(x_j + e)`",
    gated: "`sigmoid(q_j + k_i) * v_j`",
    weighed: "`m * exp(m / 2 - top_i)`",
}


@cache
def plain(message: Message) -> Callable[..., Tensor]:
    """``message`` summed into the targets, as a function of its tensors and the edges' ends."""
    names = list(signature(message).parameters)

    def summed(*args: Tensor) -> Tensor:
        *tensors, sources, targets = args
        rows = [
            x[sources] if name.endswith("_j") else x[targets] if name.endswith("_i") else x
            for name, x in zip(names, tensors, strict=True)
        ]
        return peers.index_add_sum(message(*rows), targets, len(tensors[0]))

    return summed


@dataclass(frozen=True)
class MessageProblem:
    message: Message
    on: GraphProblem

    def __str__(self) -> str:
        return f"{FORMULAS[self.message]}, {self.on}"

    def race(self, trains: bool) -> Race:
        on, names = self.on, list(signature(self.message).parameters)
        inputs = [
            normal((on.nodes if "_" in name else on.edges, *on.row), on.dtype, on.device, seed)
            for seed, name in enumerate(names)
        ]
        keywords, graph = [name.partition("_")[0] for name in names], on.graph

        def fused(*tensors: Tensor) -> Tensor:
            given = dict(zip(keywords, tensors, strict=True))
            return bt.propagate(self.message, graph, must_fuse=True, **given)

        def run(call: Callable[..., Tensor], tensors: list[Tensor], *ends: Tensor) -> list[Tensor]:
            if trains:
                return both_ways(call, [x.requires_grad_() for x in tensors], *ends)
            return [call(*tensors, *ends)]

        def check(results: list[Tensor]) -> None:
            exact = run(plain(self.message), [x.detach().double() for x in inputs], *on.edge_index)
            # A step's gradient is its own output, which 16 bits have rounded.
            rounding = torch.finfo(on.dtype).eps / torch.finfo(torch.float32).eps if trains else 1
            for result, expected in zip(results, exact, strict=True):
                require_close(result, expected, rounding * expected.abs().max(), on.dtype)

        eager = partial(run, plain(self.message), inputs, *on.edge_index)
        compile_plain = partial(peers.call_compiled, plain(self.message))
        compiled = partial(run, compile_plain, inputs, *on.edge_index)
        rivals = [Peer("eager", eager), Peer("compiled", compiled, compiled=True)]
        return Race(str(self), partial(run, fused, inputs), check, rivals, weigh=trains)


EDGES = GraphProblem(40_000, 1_000_000, (128,), shuffled=True)
FEWER_EDGES = replace(EDGES, nodes=10_000, edges=250_000)

ROWS = {
    "cuda": [
        (added, EDGES),
        (gated, EDGES),
        (weighed, EDGES),
        (added, replace(EDGES, row=(300,), skew=0.65)),
        (gated, replace(EDGES, row=(75,))),
        (gated, replace(EDGES, dtype=bfloat16)),
        (added, replace(EDGES, row=(3,))),
    ],
    "cpu": [
        (added, FEWER_EDGES),
        (gated, FEWER_EDGES),
        (added, replace(FEWER_EDGES, row=(3,))),
    ],
}

TABLES = [
    Table(
        "formula",
        {"propagate": "`propagate`", "propagate-step": "`propagate`, forward and backward"},
    )
]
COMPILED_GROUPS = ("propagate", "propagate-step")


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    for message, unscaled in ROWS[options.rows]:
        problem = MessageProblem(message, unscaled.on(options.device, options.scale))
        row = str(MessageProblem(message, unscaled))
        yield Entry("propagate", row, partial(problem.race, False))
        yield Entry("propagate-step", row, partial(problem.race, True))
