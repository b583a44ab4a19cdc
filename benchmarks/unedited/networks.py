"""Models of one graph whose degrees follow a power law, with its edges in no order."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch_geometric import nn as pyg

from ..harness.inputs import scaled
from .model import Model, Stack, both_ways, class_loss, two_layers

ARXIV = 169_343, 2_315_598  # The nodes and edges of ogbn-arxiv, with both directions.
SKEW = 0.65  # The node of rank k has edges in proportion to k^-SKEW.
MILD_SKEW = 0.4  # for graphs whose busiest node has tens of times the mean degree, not thousands


def _draw(choices: int, count: int, skew: float = SKEW) -> Tensor:
    bounds = (torch.arange(1, choices + 1, dtype=torch.float64) ** -skew).cumsum(0)
    ranks = torch.searchsorted(bounds, bounds[-1] * torch.rand(count, dtype=torch.float64))
    return torch.randperm(choices)[ranks]


def _graph(
    nodes: int, edges: int, features: int, scale: float, skew: float = SKEW
) -> tuple[Tensor, Tensor]:
    nodes, edges = max(scaled(nodes, scale), 8), scaled(edges, scale)
    return torch.randn(nodes, features), _draw(nodes, 2 * edges, skew).view(2, edges)


def _classifier(model: nn.Module, classes: int, x: Tensor, *edges: Tensor) -> Model:
    return Model(model, (x, *edges), class_loss(len(x), classes))


def _on_arxiv(kind: type[nn.Module], scale: float, **options: object) -> Model:
    return _classifier(kind(128, 256, 3, 40, **options), 40, *_graph(*ARXIV, 128, scale))


gcn = partial(_on_arxiv, pyg.GCN)
sage = partial(_on_arxiv, pyg.GraphSAGE)
gat = partial(_on_arxiv, pyg.GAT, heads=4)
gatv2 = partial(gat, v2=True)


def gcn_cora(scale: float) -> Model:
    x, citations = _graph(2708, 10_556 // 2, 1433, scale)
    return _classifier(pyg.GCN(1433, 16, 2, 7), 7, x, both_ways(citations))


def gat_ppi(scale: float) -> Model:
    x, edge_index = _graph(4800, 140_000, 50, scale, MILD_SKEW)
    loss = partial(binary_cross_entropy_with_logits, target=torch.rand(len(x), 121).round())
    return Model(pyg.GAT(50, 1024, 3, 121, heads=4), (x, edge_index), loss)


def sage_max(scale: float) -> Model:
    model = pyg.GraphSAGE(128, 256, 3, 40, aggr="max")
    return _classifier(model, 40, *_graph(89_250, 899_756, 128, scale))


def sage_sampled(scale: float) -> Model:
    """A batch as NeighborLoader gives it from ogbn-products: nodes are numbered hop by hop."""
    seeds, population, fan_outs = scaled(1024, scale), scaled(2_449_029, scale), (15, 10, 5)
    numbers = torch.full((population,), -1)
    numbers[:seeds] = frontier = torch.arange(seeds)
    nodes, hops = seeds, []
    for fan_out in fan_outs:
        drawn = _draw(population, len(frontier) * fan_out)
        targets = frontier.repeat_interleave(fan_out)
        new = drawn[numbers[drawn] < 0].unique()
        numbers[new] = frontier = nodes + torch.arange(len(new))
        nodes += len(new)
        hops.append(torch.stack([numbers[drawn], targets]))
    inputs, loss = (torch.randn(nodes, 100), torch.cat(hops, 1)), class_loss(seeds, 47)
    return Model(pyg.GraphSAGE(100, 256, 3, 47), inputs, lambda out: loss(out[:seeds]))


def rgcn(scale: float) -> Model:
    x, edge_index = _graph(14_541, 544_230, 200, scale)
    model = Stack((pyg.RGCNConv(200, 200, 46) for _ in range(2)), 200, 40)
    relations = _draw(46, edge_index.shape[1], skew=1)
    return _classifier(model, 40, x.requires_grad_(), edge_index, relations)


def lightgcn(scale: float) -> Model:
    """The size of Gowalla. Each step ranks some known pairs above random ones."""
    users, items, known, ranked = (scaled(n, scale) for n in (29_858, 40_981, 810_128, 8192))
    pairs = torch.stack([_draw(users, known, MILD_SKEW), users + _draw(items, known, MILD_SKEW)])
    unknown = torch.stack([pairs[0, :ranked], users + torch.randint(items, (ranked,))])
    scored = torch.cat([pairs[:, :ranked], unknown], 1)
    model, touched = pyg.LightGCN(users + items, 64, 3), scored.unique()
    nn.init.normal_(model.embedding.weight)  # so that the scores are not all but zero
    return Model(
        model,
        (both_ways(pairs), scored),
        lambda scores: model.recommendation_loss(*scores.chunk(2), node_id=touched),
    )


def _with_edge_features(model: nn.Module, x: Tensor, edge_index: Tensor, width: int) -> Model:
    """Features as wide as the nodes' stand for an encoder's output, and so are trained."""
    features = torch.randn(edge_index.shape[1], width, requires_grad=width == x.shape[1])
    return _classifier(model, 40, x, edge_index, features)


def gine(scale: float) -> Model:
    model = Stack((pyg.GINEConv(two_layers(128)) for _ in range(4)), 128, 40)
    return _with_edge_features(model, *_graph(40_000, 1_000_000, 128, scale), 128)


def gen(scale: float) -> Model:
    layers = (pyg.GENConv(64, 64, aggr="softmax", learn_t=True, norm="layer") for _ in range(7))
    graph = _graph(13_000, 800_000, 64, scale, MILD_SKEW)
    return _with_edge_features(Stack(layers, 64, 40), *graph, 64)


def transformer(scale: float) -> Model:
    model = Stack((pyg.TransformerConv(128, 32, heads=4, edge_dim=16) for _ in range(3)), 128, 40)
    return _with_edge_features(model, *_graph(40_000, 1_000_000, 128, scale), 16)
