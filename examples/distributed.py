"""Train a graph network whose edges are sharded over the ranks, with DTensor.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

The graph joins each of scikit-learn's handwritten digits to its nearest neighbours. Every rank
holds all the nodes and a share of the edges. `index_select` reads one message for each local edge,
and `segment_mean` gives a partial result that one all-reduce completes. Each rank takes a GPU if
there are enough, and otherwise the CPU.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor

import baracuda_torch as bt

NEIGHBOURS = 8


class GraphNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.classify = nn.Linear(64, 64), nn.Linear(64, 10)

    def forward(self, pixels: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        def average_neighbours(x: Tensor) -> Tensor:
            partial = bt.segment_mean(bt.index_select(x, 0, sources), targets, len(x))
            return partial.redistribute(placements=[Replicate()])

        hidden = average_neighbours(self.embed(pixels)).relu()
        return average_neighbours(self.classify(hidden))


def train(mesh: DeviceMesh, steps: int) -> None:
    images, digits = load_digits(return_X_y=True)
    pixels = torch.tensor(images, dtype=torch.float32) / 16
    labels = torch.tensor(digits, device=mesh.device_type)
    labelled = torch.arange(len(labels), device=mesh.device_type) % 5 == 0
    # Every node's nearest neighbour, then every node's second: each node's edges span the ranks.
    sources = bt.msort(torch.cdist(pixels, pixels)).indices[:, :NEIGHBOURS].T.flatten()
    targets = torch.arange(len(pixels)).repeat(NEIGHBOURS)
    graph = (
        distribute_tensor(pixels, mesh, [Replicate()]),
        distribute_tensor(sources, mesh, [Shard(0)]),
        distribute_tensor(targets, mesh, [Shard(0)]),
    )

    torch.manual_seed(0)
    model = distribute_module(GraphNetwork(), mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(steps):
        loss = F.cross_entropy(model(*graph).to_local()[labelled], labels[labelled])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 and mesh.get_rank() == 0:
            print(f"step {step:3d}  loss {loss.item():.4f}")

    correct = model(*graph).to_local().argmax(1) == labels
    if mesh.get_rank() == 0:
        print(f"test accuracy: {correct[~labelled].float().mean():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with `torchrun --standalone --nproc-per-node 2`")

    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if use_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if use_gpus else "gloo")
    try:
        train(init_device_mesh("cuda" if use_gpus else "cpu", (dist.get_world_size(),)), steps)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
