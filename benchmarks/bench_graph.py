"""Races of aggregate, edge_dot, attention and the building of a Graph."""

import argparse
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from math import isqrt, prod

import torch
from torch import Tensor, bfloat16, float32
from torch.nn.functional import leaky_relu

import baracuda_torch as bt

from .harness import peers
from .harness.checks import require_close, require_equal
from .harness.inputs import dtype_name, normal, scaled
from .harness.race import Entry, Peer, Race
from .harness.tables import LongTable, Table

CHECKED_ELEMENTS = 2**24  # of the messages, which may not all fit in memory
MOST_COMPILED_EDGES = 10**7  # in a sum; a compiled one may store every message


@lru_cache(maxsize=1)
def make_edges(
    nodes: int, edges: int, skew: float, reach: int, shuffled: bool, device: str
) -> Tensor:
    """Both ends are drawn with weight ``rank ** -skew`` and relabelled, or lie within ``reach``."""
    drawn = {"device": device, "generator": torch.Generator(device).manual_seed(0)}
    if reach:
        targets = torch.randint(nodes, (edges,), **drawn)
        sources = (targets + torch.randint(-reach, reach + 1, (edges,), **drawn)) % nodes
        ends = torch.stack([sources, targets])
    else:
        weights = torch.arange(1, nodes + 1, dtype=torch.float64, device=device) ** -skew
        draws = torch.rand(2, edges, dtype=torch.float64, **drawn)
        ranks = torch.searchsorted(weights.cumsum(0) / weights.sum(), draws)
        ends = torch.randperm(nodes, **drawn)[ranks.clamp_(max=nodes - 1)]
    return ends if shuffled else ends[:, ends[1].argsort(stable=True)]


def messages(x: Tensor, sources: Tensor, weight: Tensor) -> Tensor:
    return x[sources] * weight.view(*weight.shape, *[1] * (x.dim() - weight.dim()))


def plain_sum(x: Tensor, sources: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
    return peers.index_add_sum(messages(x, sources, weight), targets, len(x))


def plain_dot(a: Tensor, b: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    return (a[sources] * b[targets]).sum(-1)


def plain_gatv2(a: Tensor, b: Tensor, att: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    return (leaky_relu(a[sources] + b[targets], 0.2) * att).sum(-1)


def plain_attention(x: Tensor, scores: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    return plain_sum(x, sources, targets, peers.softmax_recipe(scores, targets, len(x)))


def csr(edge_index: Tensor, values: Tensor, nodes: int) -> Tensor:
    """The adjacency as cuSPARSE likes it best: int32, with each row's columns ascending."""
    sources, targets = edge_index
    order = (targets * nodes + sources).argsort()
    offsets = torch.searchsorted(targets[order], torch.arange(nodes + 1, device=targets.device))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that CSR tensors are in beta
        return torch.sparse_csr_tensor(
            offsets.int(), sources[order].int(), values[order], (nodes, nodes)
        )


def both_ways(call: Callable[..., Tensor], inputs: list[Tensor], *rest: object) -> list[Tensor]:
    out = call(*inputs, *rest)
    return [out.detach(), *torch.autograd.grad(out, inputs, out.detach())]


@dataclass(frozen=True)
class GraphProblem:
    nodes: int
    edges: int
    row: tuple[int, ...]
    skew: float = 0.0
    reach: int = 0
    dtype: torch.dtype = float32
    weight_dims: int = 0  # how many dims of a row the weights have too
    shuffled: bool = False
    device: str = "cpu"

    def on(self, device: str, scale: float) -> "GraphProblem":
        edges = scaled(self.edges, scale)
        # cuSPARSE refuses more edges than there are pairs of nodes.
        nodes = max(scaled(self.nodes, scale), isqrt(edges) + 1)
        return replace(self, device=device, nodes=nodes, edges=edges)

    def __str__(self) -> str:
        ends = f"within {self.reach}" if self.reach else f"skew {self.skew:g}"
        parts = [f"{self.nodes} nodes", f"{self.edges} edges", ends]
        parts.append(f"{' x '.join(map(str, self.row))} {dtype_name(self.dtype)}")
        if self.weight_dims:
            parts.append(
                "weights by " + ("column" if self.weight_dims == len(self.row) else "head")
            )
        return ", ".join(parts + ["shuffled"] * self.shuffled)

    @cached_property
    def edge_index(self) -> Tensor:
        return make_edges(self.nodes, self.edges, self.skew, self.reach, self.shuffled, self.device)

    @cached_property
    def graph(self) -> bt.Graph:
        return bt.Graph.from_edges(self.edge_index, self.nodes)

    @cached_property
    def x(self) -> Tensor:
        return self._table(0)

    @cached_property
    def weight(self) -> Tensor:
        return normal((self.edges, *self.row[: self.weight_dims]), self.dtype, self.device, 1)

    def _table(self, seed: int) -> Tensor:
        return normal((self.nodes, *self.row), self.dtype, self.device, seed)

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor]:
        """Some targets, the busiest among them, and all their edges."""
        targets = self.edge_index[1]
        chosen = torch.zeros(self.nodes, dtype=torch.bool, device=self.device)
        chosen[:: self.edges * prod(self.row) // CHECKED_ELEMENTS + 1] = True
        chosen[targets.bincount().argmax()] = True
        return chosen, chosen[targets].nonzero().flatten()

    def _peers(
        self, sparse: Peer | None, plain: Callable[..., Tensor], *args: Tensor
    ) -> list[Peer]:
        compiled = Peer("compiled", partial(peers.call_compiled, plain, *args), compiled=True)
        return [sparse or Peer("eager", partial(plain, *args)), compiled]

    def _has_csr(self, *dtypes: torch.dtype) -> bool:
        return len(self.row) == 1 and (
            self.dtype == float32 or (self.dtype in dtypes and self.device == "cuda")
        )

    def sum(self) -> Race:
        x, weight, (sources, targets) = self.x, self.weight, self.edge_index

        def check(out: Tensor) -> None:
            chosen, edges = self._sample
            terms = messages(x.double(), sources[edges], weight[edges].double())
            exact, magnitude = (
                peers.index_add_sum(t, targets[edges], self.nodes)[chosen]
                for t in (terms, terms.abs())
            )
            require_close(out[chosen], exact, magnitude, self.dtype)

        sparse = None
        if self._has_csr(bfloat16) and not self.weight_dims:
            sparse = Peer("CSR", partial(torch.matmul, csr(self.edge_index, weight, self.nodes), x))
        rivals = self._peers(sparse, plain_sum, x, sources, targets, weight)
        if self.edges > MOST_COMPILED_EDGES:
            rivals = rivals[:1]
        moved = 2 * x.nbytes + weight.nbytes + 4 * self.edges
        return Race(str(self), partial(bt.aggregate, x, self.graph, weight), check, rivals, moved)

    def dot(self) -> Race:
        a, b, (sources, targets) = self.x, self._table(2), self.edge_index

        def check(out: Tensor) -> None:
            edges = self._sample[1]
            terms = a[sources[edges]].double() * b[targets[edges]].double()
            require_close(out[edges], terms.sum(-1), terms.abs().sum(-1), self.dtype)

        sparse = None
        # The CPU's refuses a matrix with more entries than places, as a scaled-down graph may have.
        if self._has_csr() and self.edges < self.nodes**2:
            pattern = csr(self.edge_index, a.new_zeros(self.edges), self.nodes)
            sparse = Peer("CSR", partial(torch.sparse.sampled_addmm, pattern, b, a.T, beta=0))
        rivals = self._peers(sparse, plain_dot, a, b, sources, targets)
        moved = 2 * a.nbytes + self.edges * (4 + a[0].nbytes // self.row[-1])
        return Race(str(self), partial(bt.edge_dot, a, b, self.graph), check, rivals, moved)

    def build(self) -> Race:
        ones = torch.ones(self.nodes, device=self.device)

        def check(graph: bt.Graph) -> None:
            counts = self.edge_index[1].bincount(minlength=self.nodes)
            require_equal(bt.aggregate(ones, graph), counts.float())

        def sort_by_target() -> tuple[Tensor, Tensor]:
            targets, order = self.edge_index[1].int().sort(stable=True)
            nodes = torch.arange(self.nodes + 1, dtype=torch.int32, device=self.device)
            return torch.searchsorted(targets, nodes), self.edge_index[0][order]

        ours = partial(bt.Graph.from_edges, self.edge_index, self.nodes)
        return Race(str(self), ours, check, [Peer("sort", sort_by_target)])

    def gatv2(self) -> Race:
        inputs = [
            self.x,
            self._table(2),
            normal(self.row, self.dtype, self.device, 3) / self.row[-1],
        ]
        return self._training(partial(bt.gatv2_score, graph=self.graph), plain_gatv2, inputs)

    def attention(self) -> Race:
        def ours(x: Tensor, scores: Tensor) -> Tensor:
            return bt.graph_attention(x, self.graph, scores)

        return self._training(ours, plain_attention, [self.x, self.weight])

    def _training(
        self, ours: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: list[Tensor]
    ) -> Race:
        inputs = [x.detach().requires_grad_() for x in inputs]
        eager = partial(both_ways, plain, inputs, *self.edge_index)
        compiled = partial(both_ways, partial(peers.call_compiled, plain), inputs, *self.edge_index)

        def check(results: list[Tensor]) -> None:
            exact = both_ways(plain, [x.double() for x in inputs], *self.edge_index)
            for result, expected in zip(results, exact, strict=True):
                require_close(result, expected, 8 * expected.abs().max(), self.dtype)

        rivals = [Peer("eager", eager), Peer("compiled", compiled, compiled=True)]
        return Race(str(self), partial(both_ways, ours, inputs), check, rivals, weigh=True)


CITATIONS = GraphProblem(169_343, 2_315_598, (128,), skew=0.65)
MOLECULES = GraphProblem(100_000, 4_000_000, (128,), reach=40)
HEADS = replace(CITATIONS, row=(4, 64), weight_dims=1)

ROWS = {
    "cuda": [
        CITATIONS,
        replace(CITATIONS, shuffled=True),
        replace(CITATIONS, row=(256,), dtype=bfloat16),
        replace(CITATIONS, row=(16,)),
        GraphProblem(232_965, 114_615_892, (128,), skew=0.3),
        GraphProblem(2_449_029, 123_718_280, (100,), skew=0.4),
        MOLECULES,
        replace(HEADS, shuffled=True),
        replace(MOLECULES, weight_dims=1),
    ],
    "cpu": [
        CITATIONS,
        replace(CITATIONS, row=(16,)),
        replace(MOLECULES, nodes=25_000, edges=1_000_000),
        GraphProblem(12_000, 1_000_000, (47,)),
        replace(CITATIONS, row=(1,)),
    ],
}

TABLES = [
    Table("graph", {"aggregate": "`aggregate`", "edge-dot": "`edge_dot`"}),
    LongTable(
        "graph-attention",
        {"attention": "`graph_attention`", "gatv2": "`gatv2_score`", "from-edges": "`from_edges`"},
    ),
]
COMPILED_GROUPS = ("aggregate", "edge-dot", "attention", "gatv2")


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    for unscaled in ROWS[options.rows]:
        problem, row = unscaled.on(options.device, options.scale), str(unscaled)
        yield Entry("aggregate", row, problem.sum)
        yield Entry("edge-dot", row, problem.dot)
    if options.rows == "cuda":
        unscaled = replace(HEADS, shuffled=True)
        problem, row = unscaled.on(options.device, options.scale), str(unscaled)
        yield Entry("attention", row, problem.attention)
        yield Entry("gatv2", row, problem.gatv2)
        yield Entry("from-edges", row, problem.build)
