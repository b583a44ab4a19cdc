"""Models of meshes, point clouds and images."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch_geometric import nn as pyg

from ..harness.inputs import scaled
from .model import Model, both_ways, class_loss


def _mlp(inputs: int, width: int) -> nn.Module:
    layers = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, width), nn.LayerNorm(width))


class PlainBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.on_edges, self.on_nodes = _mlp(3 * width, width), _mlp(2 * width, width)

    def forward(self, x: Tensor, edge_index: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
        sources, targets = edge_index
        edges = edges + self.on_edges(torch.cat([edges, x[sources], x[targets]], 1))
        sums = torch.zeros_like(x).index_add_(0, targets, edges)
        return x + self.on_nodes(torch.cat([x, sums], 1)), edges


class PassingBlock(pyg.MessagePassing):
    def __init__(self, width: int) -> None:
        super().__init__(aggr="sum")
        self.on_edges, self.on_nodes = _mlp(3 * width, width), _mlp(2 * width, width)

    def forward(self, x: Tensor, edge_index: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
        edges = self.edge_updater(edge_index, x=x, edges=edges)
        sums = self.propagate(edge_index, edges=edges, size=(len(x), len(x)))
        return x + self.on_nodes(torch.cat([x, sums], 1)), edges

    def edge_update(self, x_i: Tensor, x_j: Tensor, edges: Tensor) -> Tensor:
        return edges + self.on_edges(torch.cat([edges, x_j, x_i], 1))

    def message(self, edges: Tensor) -> Tensor:
        return edges


class MeshGraphNet(nn.ModuleList):
    def forward(self, x: Tensor, edge_index: Tensor, edges: Tensor) -> Tensor:
        for block in self:
            x, edges = block(x, edge_index, edges)
        return x


def _mesh(block: type[nn.Module], scale: float) -> Model:
    """A square of triangles."""
    side = max(scaled(200, scale**0.5), 2)
    grid = torch.arange(side * side).view(side, side)
    ends = (grid[:, :-1], grid[:, 1:]), (grid[:-1], grid[1:]), (grid[:-1, :-1], grid[1:, 1:])
    edge_index = both_ways(torch.cat([torch.stack(pair).flatten(1) for pair in ends], 1))
    x, edges = (torch.randn(rows, 128) for rows in (side * side, edge_index.shape[1]))
    model = MeshGraphNet(block(128) for _ in range(15))
    return Model(model, (x, edge_index, edges), partial(mse_loss, target=torch.randn_like(x)))


plain_mesh = partial(_mesh, PlainBlock)
mesh = partial(_mesh, PassingBlock)


class CloudSegmenter(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            pyg.EdgeConv(pyg.MLP([2 * inputs, width, width])) for inputs in (3, width, width)
        )
        self.head = nn.Linear(width, classes)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, edge_index)
        return self.head(x)


def edgeconv(scale: float) -> Model:
    """The 20 nearest neighbours of each point are found beforehand."""
    clouds, size, k = scaled(32, scale**0.5), max(scaled(1024, scale**0.5), 20), 20
    points = torch.randn(clouds, size, 3)
    nearest = torch.cdist(points, points).topk(k, largest=False).indices
    sources = (nearest + size * torch.arange(clouds)[:, None, None]).flatten()
    edge_index = torch.stack([sources, torch.arange(clouds * size).repeat_interleave(k)])
    inputs = points.flatten(0, 1), edge_index
    return Model(CloudSegmenter(64, 40), inputs, class_loss(clouds * size, 40))


class LovaszSoftmax(nn.Module):
    """The loss of Berman, Triki and Blaschko (2018) for each class: one sort of all the pixels."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        probabilities, losses = logits.softmax(1), []
        for label in range(logits.shape[1]):
            truth = (labels == label).float()
            errors, order = (truth - probabilities[:, label]).abs().sort(descending=True)
            truth, total = truth[order], truth.sum()
            jaccard = 1 - (total - truth.cumsum(0)) / (total + (1 - truth).cumsum(0))
            losses.append(errors.dot(torch.cat([jaccard[:1], jaccard.diff()])))
        return torch.stack(losses)


def lovasz(scale: float) -> Model:
    pixels = scaled(2**21, scale)
    inputs = torch.randn(pixels, 19, requires_grad=True), torch.randint(19, (pixels,))
    return Model(LovaszSoftmax(), inputs, torch.mean)
