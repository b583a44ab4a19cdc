"""Trains on batches of small graphs that vary in size, by replaying one CUDA graph.

Each batch is padded to the same sizes and copied into the tensors that the graph reads. The losses
are checked against an ordinary run, without padding or the switch. On the CPU nothing is captured,
and the padded step simply runs. The graphs are random trees, and the target is their share of
leaves.
"""

import argparse
import copy
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GATConv, GCNConv, global_mean_pool

import baracuda_torch as bt
from baracuda_torch.pyg import pad_batch

FEATURES, WIDTH, WARM_UP_STEPS, TOLERANCE = 4, 64, 3, 1e-3


def random_tree() -> Data:
    children = torch.arange(1, int(torch.randint(10, 41, ())))
    edges = torch.stack([children, (torch.rand(len(children)) * children).long()])
    edges = torch.cat([edges, edges.flip(0)], 1)
    leaves = (edges[0].bincount() == 1).float().mean()
    return Data(torch.rand(len(children) + 1, FEATURES), edges, y=leaves.view(1))


class MaskedBatchNorm(nn.BatchNorm1d):
    """BatchNorm whose statistics leave out the rows where `mask` is False."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None or not self.training:
            return super().forward(x)
        mask, count = mask[:, None], mask.sum()
        mean = x.where(mask, 0).sum(0) / count
        variance = (x - mean).where(mask, 0).square().sum(0) / count
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * count / (count - 1), self.momentum)
        return (x - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            [GCNConv(FEATURES, WIDTH), GATConv(WIDTH, WIDTH // 4, heads=4), GCNConv(WIDTH, WIDTH)]
        )
        self.norms = nn.ModuleList(MaskedBatchNorm(WIDTH) for _ in self.layers)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, batch: Batch) -> Tensor:
        """The mean squared error over the real graphs."""
        x, is_padded = batch.x, "node_mask" in batch
        for layer, norm in zip(self.layers, self.norms):
            x = norm(layer(x, batch.edge_index), batch.node_mask if is_padded else None).tanh()
        # Without its size, pooling would wait for the GPU to count the graphs.
        pooled = global_mean_pool(x, batch.batch, batch.num_graphs)
        errors = (self.head(pooled).squeeze(1) - batch.y).square()
        if not is_padded:
            return errors.mean()
        return errors.where(batch.graph_mask, 0).sum() / batch.graph_mask.sum()


def stepper(model: Model) -> Callable[[Batch], Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    def step(batch: Batch) -> Tensor:
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def replayer(model: Model, example: Batch) -> Callable[[Batch], Tensor]:
    """The step, captured for batches that have the sizes of `example`."""
    step, static, state = stepper(model), example.clone(), copy.deepcopy(model.state_dict())
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            step(static)
    with torch.cuda.graph(graph, stream=stream):
        loss = step(static)
    model.load_state_dict(state)  # The warm-up is no part of the training.

    def replay(batch: Batch) -> Tensor:
        for name, tensor in static:
            tensor.copy_(batch[name])
        graph.replay()
        return loss.clone()

    return replay


def train(label: str, step: Callable[[Batch], Tensor], batches: list[Batch]) -> Tensor:
    times, losses = [], []
    for batch in batches:
        start = time.perf_counter()
        losses.append(step(batch).item())  # This also waits for the GPU.
        times.append(time.perf_counter() - start)
    milliseconds = 1e3 * sorted(times)[len(times) // 2]
    print(f"{label}: loss {losses[0]:.4f} -> {losses[-1]:.4f}, {milliseconds:.2f} ms a step")
    return torch.tensor(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--graphs", type=int, default=128, help="in each batch")
    options = parser.parse_args()

    torch.manual_seed(0)
    trees = [random_tree() for _ in range(8 * options.graphs)]
    picks = (torch.randperm(len(trees))[: options.graphs] for _ in range(options.steps))
    batches = [Batch.from_data_list([trees[i] for i in pick]).to(options.device) for pick in picks]
    # One more node and one more graph, for the dummy.
    nodes, edges = max(x.num_nodes for x in batches) + 1, max(x.num_edges for x in batches)
    padded = [pad_batch(x, nodes, edges, options.graphs + 1) for x in batches]
    print(f"from {min(x.num_nodes for x in batches)} nodes in a batch, padded to {nodes}")

    model = Model().to(options.device)
    expected = train("PyTorch", stepper(copy.deepcopy(model)), batches)
    with bt.enable():
        if options.device == "cpu":
            losses = train("padded", stepper(model), padded)
        else:
            losses = train("padded and replayed", replayer(model, padded[0]), padded)
    error = float(((losses - expected) / expected).abs().max())
    if not error < TOLERANCE:
        raise SystemExit(f"the losses differ by {error:.1e}")
    print(f"the losses agree to {error:.1e}")


if __name__ == "__main__":
    main()
