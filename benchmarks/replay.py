"""Times a training step on batches of molecules: PyG's, against a replay under the switch.

The replayed step takes padded batches, and its time includes copying each into the tensors that the
CUDA graph reads. Collating and padding are the loader's work, and are timed on no side. BatchNorm
sees the padding here, as it would in an unedited model.
"""

import itertools
import re
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch_geometric import nn as pyg
from torch_geometric.data import Batch, Data

import baracuda_torch as bt
from baracuda_torch.pyg import pad_batch

from .harness import runner
from .harness.inputs import scaled
from .harness.race import Result
from .harness.tables import Table
from .harness.timing import Meter
from .harness.turns import ratio_of, take_turns
from .models import TF32_TOLERANCE
from .unedited.atoms import BOND_TYPES, ELEMENTS, Regressor
from .unedited.model import both_ways, two_layers

MOLECULES, BATCHES, DEPTH = 128, 8, 5
NAME_WIDTH = 14
LAYERS = {
    "GIN": (128, lambda: pyg.GINConv(two_layers(128))),
    "GINE": (300, lambda: pyg.GINEConv(two_layers(300))),
    "GCN": (128, lambda: pyg.GCNConv(128, 128)),
    "GAT": (128, lambda: pyg.GATConv(128, 32, heads=4)),
}
TABLE = Table("replay", {"replayed": "Padded and replayed"})
Step = Callable[[Batch], tuple[Tensor, ...]]


def _chain() -> Data:
    atoms = torch.arange(int(torch.randint(10, 41, ())))
    edges = both_ways(torch.stack([atoms[:-1], atoms[1:]]))
    elements, bonds = (
        torch.randint(ELEMENTS, atoms.shape),
        torch.randint(BOND_TYPES, edges[0].shape),
    )
    return Data(elements, edges, bonds, torch.randn(1, 1))


def _step(name: str, count: int) -> Step:
    width, make = LAYERS[name]
    bonds = nn.Embedding(BOND_TYPES, width) if name == "GINE" else None
    model = Regressor([make() for _ in range(DEPTH)], width, count, bonds).cuda()
    parameters = list(model.parameters())

    def step(batch: Batch) -> tuple[Tensor, ...]:
        model.count = len(batch.y)
        out = model(batch.x, batch.batch, batch.edge_index, batch.edge_attr)
        loss = nn.functional.mse_loss(out[:count], batch.y[:count])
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

    def replay(batch: Batch) -> tuple[Tensor, ...]:
        for name, tensor in static:
            tensor.copy_(batch[name])
        graph.replay()
        return gradients

    return replay


def _turn(step: Step, batches: list[Batch]) -> Callable[[int], float]:
    meter, loader = Meter(torch.device("cuda"), budget_ms=0), itertools.cycle(batches)
    return lambda calls: meter.time_in_a_loop(lambda: step(next(loader)), calls)


def _race(name: str, batches: list[Batch], padded: list[Batch], budget_ms: float) -> Result:
    step = _step(name, batches[0].num_graphs)
    replay = _replayed(step, padded[0])
    ours, theirs = (torch.cat([x.flatten() for x in side(padded[1])]) for side in (replay, step))
    result = Result("replayed", name, {}, f"`{name}Conv`, {LAYERS[name][0]} wide", peer="PyG")
    if not (ours - theirs).norm() <= TF32_TOLERANCE * theirs.norm():
        result.error = "the gradients differ from PyG's on the same padded batch"
    turns = {"ours": _turn(replay, padded), "PyG": _turn(step, batches)}
    times = take_turns(turns, [("ours", "PyG")], budget_ms).values()
    result.ours_ms, result.peer_ms = map(statistics.median, times)
    result.ratio = ratio_of(*times).value
    return result


def main() -> int:
    options = runner.make_parser("benchmarks.replay", __doc__, budget_ms=1000).parse_args()
    names = [name for name in LAYERS if re.search(options.select, f"replayed {name}")]
    runner.check_selection([("replayed", name) for name in names], options)
    if options.device != "cuda":
        sys.exit("a CUDA graph needs a GPU")
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True
    count = scaled(MOLECULES, options.scale)
    batches = [
        Batch.from_data_list([_chain() for _ in range(count)]).cuda() for _ in range(BATCHES)
    ]
    nodes, edges = max(x.num_nodes for x in batches) + 1, max(x.num_edges for x in batches)
    padded = [pad_batch(x, nodes, edges, count + 1) for x in batches]

    setting, results, began = runner.describe_setting(options), [], time.monotonic()
    print(f"{setting['device']}, PyTorch {setting['torch']}\n{runner.header(NAME_WIDTH)}")
    for name in names:
        results.append(_race(name, batches, padded, options.budget))
        print(runner.format_result(results[-1], NAME_WIDTH), flush=True)
        if options.json:
            runner.save(options.json, setting, results)
    return runner.conclude(results, began)


if __name__ == "__main__":
    sys.exit(main())
