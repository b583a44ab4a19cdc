"""Models as their users write them, each with its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from .harness.inputs import scaled

NODES, EDGES, SKEW = 169_343, 2_315_598, 0.65  # The size of ogbn-arxiv, with both directions.


@dataclass
class Model:
    name: str
    forward: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    loss: Callable[[Tensor], Tensor] | None = None  # None for inference

    def step(self, forward: Callable[..., Tensor] | None = None) -> list[Tensor]:
        """The loss and the gradients, or for inference the output."""
        output = (self.forward if forward is None else forward)(*self.inputs)
        if self.loss is None:
            return [output]
        loss = self.loss(output)
        leaves = [*self.forward.parameters(), *(x for x in self.inputs if x.requires_grad)]
        gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
        return [loss.detach(), *(x for x in gradients if x is not None)]


def _node_classifier(name: str, kind: str, device: str, scale: float, **options: Any) -> Model:
    import torch_geometric.nn

    nodes, edges = scaled(NODES, scale), scaled(EDGES, scale)
    weights = torch.arange(1, nodes + 1, device=device) ** -SKEW
    ranks = torch.multinomial(weights, 2 * edges, replacement=True).view(2, edges)
    edge_index = torch.randperm(nodes, device=device)[ranks]
    x, labels = torch.randn(nodes, 128, device=device), torch.randint(40, (nodes,), device=device)
    model = getattr(torch_geometric.nn, kind)(128, 256, 3, 40, **options).to(device)
    return Model(name, model, (x, edge_index), partial(cross_entropy, target=labels))


gcn = partial(_node_classifier, "GCN", "GCN")
sage = partial(_node_classifier, "GraphSAGE", "GraphSAGE")


def gat(device: str, scale: float, v2: bool = False) -> Model:
    return _node_classifier("GATv2" if v2 else "GAT", "GAT", device, scale, heads=4, v2=v2)


def _molecules(count: int, atoms: int, device: str) -> Tensor:
    """Each atom's molecule."""
    return torch.arange(count, device=device).repeat_interleave(atoms)


def schnet(device: str, scale: float) -> Model:
    from torch_geometric.nn import SchNet

    count, atoms = scaled(512, scale), 18
    batch = _molecules(count, atoms, device)
    pairs = (1 - torch.eye(atoms, device=device)).nonzero().T
    edge_index = (pairs[:, None] + atoms * torch.arange(count, device=device)[:, None]).flatten(1)
    positions = (2 * torch.randn(len(batch), 3, device=device)).requires_grad_()
    elements = torch.randint(1, 10, batch.shape, device=device)
    true_forces = torch.randn_like(positions)

    def neighbours(positions: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return edge_index, (positions[edge_index[0]] - positions[edge_index[1]]).norm(dim=-1)

    def loss(energy: Tensor) -> Tensor:
        (slopes,) = torch.autograd.grad(energy.sum(), positions, create_graph=True)
        return energy.square().mean() + mse_loss(-slopes, true_forces)

    model = SchNet(interaction_graph=neighbours).to(device)
    return Model("SchNet with forces", model, (elements, positions, batch), loss)


def _mlp(inputs: int, width: int) -> nn.Module:
    layers = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, width), nn.LayerNorm(width))


class MeshGraphNet(nn.Module):
    def __init__(self, blocks: int, width: int) -> None:
        super().__init__()
        self.on_edges = nn.ModuleList(_mlp(3 * width, width) for _ in range(blocks))
        self.on_nodes = nn.ModuleList(_mlp(2 * width, width) for _ in range(blocks))

    def forward(self, x: Tensor, edges: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        for on_edges, on_nodes in zip(self.on_edges, self.on_nodes):
            edges = edges + on_edges(torch.cat([edges, x[sources], x[targets]], 1))
            sums = torch.zeros_like(x).index_add_(0, targets, edges)
            x = x + on_nodes(torch.cat([x, sums], 1))
        return x


def mesh(device: str, scale: float) -> Model:
    """A square of triangles."""
    side = max(scaled(200, scale**0.5), 2)
    grid = torch.arange(side * side, device=device).view(side, side)
    ends = (grid[:, :-1], grid[:, 1:]), (grid[:-1], grid[1:]), (grid[:-1, :-1], grid[1:, 1:])
    one_way = torch.cat([torch.stack(pair).flatten(1) for pair in ends], 1)
    sources, targets = torch.cat([one_way, one_way.flip(0)], 1)
    x, edges = (torch.randn(rows, 128, device=device) for rows in (side * side, len(sources)))
    loss = partial(mse_loss, target=torch.randn_like(x))
    return Model(
        "MeshGraphNet", MeshGraphNet(15, 128).to(device), (x, edges, sources, targets), loss
    )


def gin(device: str, scale: float) -> Model:
    """Each molecule is a ring."""
    from torch_geometric.nn import GIN, global_add_pool

    count, atoms = scaled(1024, scale), 26
    batch = _molecules(count, atoms, device)
    own = torch.arange(len(batch), device=device)
    bonds = torch.stack([own, batch * atoms + (own + 1) % atoms])
    inputs = torch.randn(len(batch), 32, device=device), torch.cat([bonds, bonds.flip(0)], 1)
    model = GIN(32, 256, 5, norm="batch_norm").to(device)
    return Model(
        "GIN, small molecules",
        model,
        inputs,
        lambda x: global_add_pool(x, batch, count).square().mean(),
    )


def sampler(device: str, scale: float) -> Model:
    from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

    warpers = LogitsProcessorList([TopKLogitsWarper(50), TopPLogitsWarper(0.9)])
    scores = 3 * torch.randn(64, scaled(151_936, scale), device=device)
    return Model("Top-k and top-p sampling", partial(warpers, None), (scores,))


def experts(device: str, scale: float) -> Model:
    """The one model that needs a setting: it takes the plug-in whenever the switch is on."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import (
        Qwen3MoeConfig,
        Qwen3MoeSparseMoeBlock,
    )

    import baracuda_torch.experts

    width, hidden = (16 * scaled(size // 16, scale) for size in (2048, 768))
    config = Qwen3MoeConfig(
        hidden_size=width,
        moe_intermediate_size=hidden,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
    )
    with torch.device(device):
        block = Qwen3MoeSparseMoeBlock(config).bfloat16()
    for weight in block.parameters():
        nn.init.normal_(weight, std=width**-0.5)

    def choose(*_: Any) -> None:
        config._experts_implementation = "baracuda" if baracuda_torch.is_enabled() else "grouped_mm"

    block.register_forward_pre_hook(choose)
    x = torch.randn(1, scaled(8192, scale), width, device=device, dtype=torch.bfloat16)
    loss = partial(mse_loss, target=torch.randn_like(x))
    return Model("Qwen3 expert block", block, (x.requires_grad_(),), loss)
