"""Trains PyTorch Geometric's own GAT with and without the switch, twice each, and compares.

The graph is a photograph: each pixel is a node, joined to its eight neighbours. The model sees
noisy colours and learns to give back the clean ones.

The photograph ships with scikit-learn, under CC BY 2.0 (https://creativecommons.org/licenses/by/2.0/):
china.jpg is from https://www.flickr.com/photos/danielbuechele/.
"""

import argparse
import time

import torch
from sklearn.datasets import load_sample_image
from torch import Tensor
from torch_geometric.nn import GAT
from torch_geometric.utils import grid

import baracuda_torch as bt

NOISE = 0.2


def train(noisy: Tensor, clean: Tensor, edges: Tensor, steps: int) -> tuple[Tensor, str]:
    """Nothing here knows of the switch. Returns the final weights, and a line of figures."""
    torch.manual_seed(0)
    model = GAT(3, 128, 3, 3, heads=4).to(noisy.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    if noisy.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    times, losses = [], []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = (model(noisy, edges) - clean).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())  # This also waits for the GPU.
        times.append(time.perf_counter() - start)
    figures = (
        f"loss {losses[0]:.4f} -> {losses[-1]:.4f}, {1e3 * sorted(times)[steps // 2]:.1f} ms a step"
    )
    if noisy.is_cuda:
        figures += f", peak {torch.cuda.max_memory_allocated() / 2**20:.0f} MiB"
    return torch.nn.utils.parameters_to_vector(model.parameters()), figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--stride", type=int, help="keep every so many pixels: 1, or 6 on the CPU")
    options = parser.parse_args()
    stride = options.stride or (6 if options.device == "cpu" else 1)

    photograph = torch.tensor(load_sample_image("china.jpg"))[::stride, ::stride]
    edges = grid(*photograph.shape[:2], device=options.device)[0]
    clean = photograph.reshape(-1, 3).to(options.device) / 255 - 0.5
    torch.manual_seed(0)
    noisy = clean + NOISE * torch.randn_like(clean)
    print(f"{len(clean)} nodes, {edges.shape[1]} edges, on {options.device}")

    def train_twice(label: str) -> None:
        (first, _), (second, figures) = (train(noisy, clean, edges, options.steps) for _ in "12")
        print(f"{label}: {figures}; two runs {'agree' if first.equal(second) else 'differ'}")

    if bt.is_enabled():  # Under `python -m baracuda_torch run`, which prints the report itself.
        train_twice("with the switch")
        return
    train_twice("PyTorch")
    bt.enable(deterministic=True)
    train_twice("enable(deterministic=True)")
    print(f"\n{bt.routing_report()}")


if __name__ == "__main__":
    main()
