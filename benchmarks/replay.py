"""Times a training step on batches of molecules: stock, under the switch, and replayed.

The replayed step takes padded batches, and its time includes copying each into the tensors that the
CUDA graph reads. Collating and padding are the loader's work, and are timed on no side. BatchNorm
sees the padding here, as it would in an unedited model.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data

import baracuda_torch as bt
from baracuda_torch.pyg import pad_batch

from .harness.timing import Meter
from .harness.turns import ratio_of, take_turns
from .unedited.atoms import BOND_TYPES, ELEMENTS, Regressor
from .unedited.model import both_ways, two_layers

MOLECULES, BATCHES, DEPTH = 128, 8, 5
LAYERS = {
    "GIN": (128, lambda: pyg.GINConv(two_layers(128))),
    "GINE": (300, lambda: pyg.GINEConv(two_layers(300))),
    "GCN": (128, lambda: pyg.GCNConv(128, 128)),
    "GAT": (128, lambda: pyg.GATConv(128, 32, heads=4)),
}
Step = Callable[[Batch], object]


def _chain() -> Data:
    atoms = torch.arange(int(torch.randint(10, 41, ())))
    edges = both_ways(torch.stack([atoms[:-1], atoms[1:]]))
    elements, bonds = (
        torch.randint(ELEMENTS, atoms.shape),
        torch.randint(BOND_TYPES, edges[0].shape),
    )
    return Data(elements, edges, bonds, torch.randn(1, 1))


def _step(name: str) -> Step:
    width, make = LAYERS[name]
    bonds = nn.Embedding(BOND_TYPES, width) if name == "GINE" else None
    model = Regressor([make() for _ in range(DEPTH)], width, MOLECULES, bonds).cuda()
    parameters = list(model.parameters())

    def step(batch: Batch) -> tuple[Tensor, ...]:
        model.count = len(batch.y)
        out = model(batch.x, batch.batch, batch.edge_index, batch.edge_attr)
        loss = nn.functional.mse_loss(out[:MOLECULES], batch.y[:MOLECULES])
        return torch.autograd.grad(loss, parameters)

    return step


def _replayed(step: Step, example: Batch) -> Step:
    static, graph, stream = example.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with bt.enable():
        with torch.cuda.stream(stream):
            step(static)
        with torch.cuda.graph(graph, stream=stream):
            gradients = step(static)

    def replay(batch: Batch) -> object:
        for name, tensor in static:
            tensor.copy_(batch[name])
        graph.replay()
        return gradients

    return replay


def _turn(step: Step, batches: list[Batch], switched: bool) -> Callable[[int], float]:
    meter, loader = Meter(torch.device("cuda"), budget_ms=0), itertools.cycle(batches)

    def turn(calls: int) -> float:
        (bt.enable if switched else bt.disable)()
        return meter.time_in_a_loop(lambda: step(next(loader)), calls)

    return turn


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("--budget", type=float, default=1000, help="milliseconds for each model")
    budget = parser.parse_args().budget
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True
    batches = [
        Batch.from_data_list([_chain() for _ in range(MOLECULES)]).cuda() for _ in range(BATCHES)
    ]
    nodes, edges = max(x.num_nodes for x in batches) + 1, max(x.num_edges for x in batches)
    padded = [pad_batch(x, nodes, edges, MOLECULES + 1) for x in batches]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; ms, and speed-up")
    print(f"{'':<6}{'stock':>8}{'switch':>16}{'replayed':>16}")
    for name in LAYERS:
        step = _step(name)
        turns = {
            "stock": _turn(step, batches, False),
            "switch": _turn(step, batches, True),
            "replayed": _turn(_replayed(step, padded[0]), padded, True),
        }
        times = take_turns(turns, [("switch", "stock"), ("replayed", "stock")], budget)
        stock = times.pop("stock")
        cells = (
            f"{statistics.median(x):9.2f}{ratio_of(x, stock).value:6.2f}x" for x in times.values()
        )
        print(f"{name:<6}{statistics.median(stock):8.2f}", *cells, sep="")


if __name__ == "__main__":
    main()
