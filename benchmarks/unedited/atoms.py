"""Models of batches of molecules and crystals."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch_geometric import nn as pyg

from ..harness.inputs import scaled
from .model import Model, Stack, both_ways, two_layers

ELEMENTS, BOND_TYPES = 28, 4


def _batch(count: int, fewest: int, most: int) -> Tensor:
    """Each atom's molecule."""
    return torch.repeat_interleave(torch.randint(fewest, most + 1, (count,)))


def _chains(scale: float) -> tuple[Tensor, Tensor]:
    batch = _batch(scaled(128, scale), 10, 40)
    (bonded,) = (batch[:-1] == batch[1:]).nonzero(as_tuple=True)
    return batch, both_ways(torch.stack([bonded, bonded + 1]))


class Regressor(nn.Module):
    """Predicts one number for each of `count` molecules."""

    def __init__(
        self, layers: list[nn.Module], width: int, count: int, bonds: nn.Module | None
    ) -> None:
        super().__init__()
        self.atoms, self.bonds = nn.Embedding(ELEMENTS, width), bonds
        self.stack, self.count = Stack(layers, width, 1), count

    def forward(self, atoms: Tensor, batch: Tensor, edge_index: Tensor, bonds: Tensor) -> Tensor:
        edges = (edge_index,) if self.bonds is None else (edge_index, self.bonds(bonds))
        return pyg.global_mean_pool(self.stack(self.atoms(atoms), *edges), batch, self.count)


def _regression(
    layers: list[nn.Module],
    width: int,
    batch: Tensor,
    edge_index: Tensor,
    bond_encoder: nn.Module | None = None,
    bonds: Tensor | None = None,
) -> Model:
    count = int(batch[-1]) + 1
    if bonds is None:
        bonds = torch.randint(BOND_TYPES, edge_index.shape[1:])
    inputs = torch.randint(ELEMENTS, batch.shape), batch, edge_index, bonds
    loss = partial(mse_loss, target=torch.randn(count, 1))
    return Model(Regressor(layers, width, count, bond_encoder), inputs, loss)


def gin(scale: float) -> Model:
    return _regression([pyg.GINConv(two_layers(128)) for _ in range(5)], 128, *_chains(scale))


def gcn(scale: float) -> Model:
    return _regression([pyg.GCNConv(128, 128) for _ in range(5)], 128, *_chains(scale))


def gine(scale: float) -> Model:
    layers = [pyg.GINEConv(two_layers(300)) for _ in range(5)]
    return _regression(layers, 300, *_chains(scale), nn.Embedding(BOND_TYPES, 300))


def pna(scale: float) -> Model:
    batch, edge_index = _chains(scale)
    options = {
        "aggregators": ["mean", "min", "max", "std"],
        "scalers": ["identity", "amplification", "attenuation"],
        "deg": edge_index[1].bincount().bincount(),
    }
    layers = [pyg.PNAConv(75, 75, edge_dim=50, towers=5, **options) for _ in range(4)]
    return _regression(layers, 75, batch, edge_index, nn.Embedding(BOND_TYPES, 50))


def cgconv(scale: float) -> Model:
    """Each atom has 12 neighbours among the 30 of its crystal."""
    batch = _batch(scaled(1000, scale), 30, 30)
    targets = torch.arange(len(batch)).repeat_interleave(12)
    edge_index = torch.stack([30 * batch[targets] + torch.randint(30, targets.shape), targets])
    layers = [pyg.CGConv(64, 41) for _ in range(3)]
    return _regression(layers, 64, batch, edge_index, nn.Identity(), torch.rand(len(targets), 41))


def gin_on_rings(scale: float) -> Model:
    count, atoms = scaled(1024, scale), 26
    batch = _batch(count, atoms, atoms)
    own = torch.arange(len(batch))
    bonds = torch.stack([own, batch * atoms + (own + 1) % atoms])
    return Model(
        pyg.GIN(32, 256, 5, norm="batch_norm"),
        (torch.randn(len(batch), 32), both_ways(bonds)),
        lambda x: pyg.global_add_pool(x, batch, count).square().mean(),
    )


def _schnet(batch: Tensor) -> Model:
    """All atoms of a molecule are neighbours, and the loss is on energies and forces."""
    edge_index = (batch[:, None] == batch).fill_diagonal_(False).nonzero().T.contiguous()
    positions = (2 * torch.randn(len(batch), 3)).requires_grad_()
    elements, true_forces = torch.randint(1, 10, batch.shape), torch.randn_like(positions)

    def neighbours(positions: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return edge_index, (positions[edge_index[0]] - positions[edge_index[1]]).norm(dim=-1)

    def loss(energy: Tensor) -> Tensor:
        (slopes,) = torch.autograd.grad(energy.sum(), positions, create_graph=True)
        return energy.square().mean() + mse_loss(-slopes, true_forces)

    return Model(pyg.SchNet(interaction_graph=neighbours), (elements, positions, batch), loss)


def schnet(scale: float) -> Model:
    return _schnet(_batch(scaled(512, scale), 18, 18))


def small_schnet(scale: float) -> Model:
    return _schnet(_batch(scaled(128, scale), 10, 40))
