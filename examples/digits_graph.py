"""Trains a graph network on handwritten digits, of which only a fifth are labelled.

The 1797 images are the UCI optical digits (E. Alpaydin and C. Kaynak) that ship with scikit-learn.
Each is a node, joined to the images nearest to it. The layers pass messages with aggregate, and
the loss is Lovász-softmax, so the backward pass runs through msort too.
"""

import argparse
import hashlib
import os

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import baracuda_torch as bt

NEIGHBOURS = 6
HIDDEN = 64
CLASSES = 10


def nearest_neighbour_graph(images: Tensor) -> tuple[bt.Graph, Tensor]:
    """Joins each image to its nearest ones, in both directions, so that the degrees differ.

    Also gives each edge's closeness: a node's nearest neighbours share a weight of 1.
    """
    distances = torch.cdist(images, images).fill_diagonal_(torch.inf)
    distances, nearest = (t[:, :NEIGHBOURS] for t in bt.msort(distances))
    nodes = torch.arange(len(images), device=images.device).repeat_interleave(NEIGHBOURS)
    nearest, closeness = nearest.flatten(), (-distances).softmax(1).flatten()
    edges = torch.cat([nearest, nodes]), torch.cat([nodes, nearest])
    return bt.Graph.from_edges(edges, len(images)).for_training(), closeness.repeat(2)


class GraphNetwork(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.embed = nn.Linear(features, HIDDEN)
        self.classify = nn.Linear(HIDDEN, CLASSES)

    def forward(self, x: Tensor, graph: bt.Graph, closeness: Tensor) -> Tensor:
        h = self.embed(x)
        h = (h + bt.aggregate(h, graph, reduce="mean")).relu()
        for _ in range(2):
            h = (h + bt.aggregate(h, graph, closeness)) / 3
        return self.classify(h)


def lovasz_softmax(logits: Tensor, member: Tensor) -> Tensor:
    """A convex stand-in for 1 - intersection over union, averaged over the classes.

    member[c, n] is 1 if node n is of class c, and otherwise 0.
    """
    errors, order = bt.msort((member - logits.T.softmax(0)).abs(), descending=True)
    # An error weighs what it adds to the class's Jaccard loss, given that all larger ones are made.
    member = member.gather(1, order)
    other = 1 - member
    misses, false_alarms = member.cumsum(1), other.cumsum(1)

    def jaccard_loss(misses: Tensor, false_alarms: Tensor) -> Tensor:
        return (misses + false_alarms) / (member.sum(1, keepdim=True) + false_alarms).clamp(min=1)

    before = jaccard_loss(misses - member, false_alarms - other)
    return (errors * (jaccard_loss(misses, false_alarms) - before)).sum(1).mean()


def digest(model: nn.Module) -> str:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--compile", action="store_true", help="train through torch.compile")
    parser.add_argument("--deterministic", action="store_true", help="same weights on every run")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    if options.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read when cuBLAS starts
        torch.use_deterministic_algorithms(True)  # our operators follow this switch as well
    torch.manual_seed(options.seed)
    device = torch.device(options.device)

    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32, device=device)
    labels = torch.tensor(digits, device=device)
    labelled, held_out = torch.randperm(len(images)).to(device).tensor_split([len(images) // 5])
    member = nn.functional.one_hot(labels[labelled], CLASSES).T.contiguous().float()
    graph, closeness = nearest_neighbour_graph(images)
    images = images - images.mean(0)
    print(f"{len(images)} digits, {len(labelled)} labelled, {graph.num_edges} edges, on {device}")

    model = GraphNetwork(images.shape[1]).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=1e-4)

    def compute_loss() -> Tensor:
        logits = bt.index_select(model(images, graph, closeness), 0, labelled)
        return lovasz_softmax(logits, member)

    if options.compile:
        print("compiling", flush=True)
        compute_loss = torch.compile(compute_loss, fullgraph=True)
    for step in range(1, options.steps + 1):
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 10 == 0:
            print(f"step {step:4d}  loss {loss.item():.4f}", flush=True)

    with torch.no_grad():
        correct = model(images, graph, closeness).argmax(1) == labels
    print(f"weights digest: {digest(model)}")
    print(f"test accuracy: {correct[held_out].float().mean().item():.3f}")


if __name__ == "__main__":
    main()
