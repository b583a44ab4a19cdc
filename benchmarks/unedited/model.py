"""A model with its inputs, and the parts that several models share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy


@dataclass
class Model:
    forward: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    loss: Callable[[Tensor], Tensor] | None = None  # None for inference

    @cached_property
    def leaves(self) -> list[Tensor]:
        return [*self.forward.parameters(), *(x for x in self.inputs if x.requires_grad)]

    def step(self) -> list[Tensor]:
        """The loss and the gradients, or for inference the output."""
        output = self.forward(*self.inputs)
        if self.loss is None:
            return [output]
        loss = self.loss(output)
        gradients = torch.autograd.grad(loss, self.leaves, allow_unused=True)
        return [loss.detach(), *(x for x in gradients if x is not None)]


class Stack(nn.Module):
    """Layers of one width, each with BatchNorm and a residual, and then a linear map."""

    def __init__(self, layers: Iterable[nn.Module], width: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in self.layers)
        self.head = nn.Linear(width, outputs)

    def forward(self, x: Tensor, *edges: Tensor) -> Tensor:
        for layer, norm in zip(self.layers, self.norms):
            x = x + norm(layer(x, *edges)).relu()
        return self.head(x)


def two_layers(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))


def class_loss(rows: int, classes: int) -> Callable[[Tensor], Tensor]:
    return partial(cross_entropy, target=torch.randint(classes, (rows,)))


def both_ways(edge_index: Tensor) -> Tensor:
    return torch.cat([edge_index, edge_index.flip(0)], 1)
