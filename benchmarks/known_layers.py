"""Prints the switch's speed-up on each layer that it runs whole, with those thresholds dropped.

Their rows of baracuda_torch/_switch/thresholds.py are read off this. A call is one layer's forward
and backward pass, timed by the wall clock. On a GPU, our share of the peak memory follows.
"""

import argparse
from collections.abc import Callable

import torch
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.nn.models.schnet import CFConv

import baracuda_torch as bt
from baracuda_torch._switch import thresholds

from .harness.timing import Meter
from .thresholds import seconds

RELATIONS, EDGE_FEATURES, TOWERS = 16, 4, 4
# Words in the names of those rows.
KINDS = "hop", "rectified", "normalised", "attention", "relations", "filtered", "towers"
# name: the layer for a width
LAYERS = {
    "GIN": lambda width: pyg.GINConv(nn.Identity()),
    "SAGE": lambda width: pyg.SAGEConv(width, width),
    "LGConv": lambda width: pyg.LGConv(),
    "GINE": lambda width: pyg.GINEConv(nn.Identity()),
    "GCN": lambda width: pyg.GCNConv(width, width),
    "GAT": lambda width: pyg.GATConv(width, width // 2, 2),
    "GAT, features": lambda width: pyg.GATConv(width, width // 2, 2, edge_dim=EDGE_FEATURES),
    "GATv2": lambda width: pyg.GATv2Conv(width, width // 2, 2),
    "Transformer": lambda width: pyg.TransformerConv(width, width // 2, 2),
    "Transformer, features": lambda width: pyg.TransformerConv(
        width, width // 2, 2, edge_dim=EDGE_FEATURES
    ),
    "RGCN": lambda width: pyg.RGCNConv(width, width, RELATIONS),
    "CFConv, features": lambda width: CFConv(
        width, width, width, nn.Linear(EDGE_FEATURES, width), cutoff=1.0
    ),
    "PNA": lambda width: pyg.PNAConv(
        width, width, ["mean", "max"], ["identity"], torch.ones(2), towers=TOWERS
    ),
}


def _step(name: str, width: int, edges: int, degree: int, device: str) -> Callable[[], object]:
    nodes, layer = max(edges // degree, 2), LAYERS[name](width).to(device)
    with torch.device(device):
        inputs = [torch.randn(nodes, width, requires_grad=True), torch.randint(nodes, (2, edges))]
        if name.startswith("CFConv"):
            inputs.append(torch.rand(edges))
        if name == "RGCN":
            inputs.append(torch.randint(RELATIONS, (edges,)))
        elif name == "GINE":
            inputs.append(torch.randn(edges, width, requires_grad=True))
        elif name.endswith("features"):
            inputs.append(torch.randn(edges, EDGE_FEATURES))
        grad = torch.randn(nodes, width)
    leaves = [x for x in (*inputs, *layer.parameters()) if x.requires_grad]
    return lambda: torch.autograd.grad(layer(*inputs), leaves, grad)


def _cell(step: Callable[[], object], device: str) -> str:
    def cost() -> tuple[float, int]:
        peak = Meter(torch.device(device), 0).peak_bytes(step) if device == "cuda" else 0
        return seconds(step, device), peak

    step()
    time, memory = cost()
    with bt.enable():
        our_time, our_memory = cost()
    if not any(line.detail == "whole layer" for line in bt.routing_report().lines):
        return "declined"
    return f"{time / our_time:.2f}" + (f" {our_memory / memory:4.0%}" if memory else "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.known_layers", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--powers", type=int, nargs="+", default=[8, 11, 14, 17, 19, 21])
    parser.add_argument("--widths", type=int, nargs="+", default=[8, 32, 128])
    parser.add_argument("--degree", type=int, default=12)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=LAYERS)
    options = parser.parse_args()
    for name, by_device in thresholds.THRESHOLDS.items():
        if any(kind in name for kind in KINDS):
            by_device[options.device] = [thresholds.Least(0)]
    print(f"{'edges, as powers of 2':<36}" + "".join(f"{p:>11}" for p in options.powers))
    for name in options.layers:
        for width in options.widths:
            steps = (
                _step(name, width, 2**p, options.degree, options.device) for p in options.powers
            )
            cells = (f"{_cell(step, options.device):>11}" for step in steps)
            print(f"{f'{name}, rows of {width}':<36}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
