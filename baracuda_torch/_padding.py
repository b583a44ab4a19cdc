"""Pads a batch of PyTorch Geometric's graphs to fixed sizes, so that a step can be replayed."""

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

from ._core.arguments import checked_size
from ._errors import invalid

_OP = "pad_batch"
_KINDS = "node", "edge", "graph"


def pad_batch(batch: Batch, num_nodes: int, num_edges: int, num_graphs: int) -> Batch:
    """A new ``Batch`` with exactly so many nodes, edges and graphs. It never waits for the GPU.

    The last graph is a dummy that takes all the added nodes and edges; any other added graph is
    empty. Added values are 0. ``node_mask``, ``edge_mask`` and ``graph_mask`` are True for what is
    real. Use them in whatever mixes graphs, such as a mean loss or BatchNorm's statistics.

    Args:
        batch: of ``Data``. Each of its tensors has a row for each node, edge or graph. Where the
            sizes leave that open, a tensor is the edges' only if "edge" is in its name.
        num_nodes: more than the batch has, since the dummy needs a node.
        num_edges: at least as many as the batch has.
        num_graphs: more than the batch has, since the dummy counts.

    Example:
        >>> pair = Data(x=torch.ones(2, 1), edge_index=torch.tensor([[0], [1]]))
        >>> padded = pad_batch(Batch.from_data_list([pair]), 4, 3, 2)
        >>> padded.batch.tolist(), padded.edge_index.tolist(), padded.graph_mask.tolist()
        ([0, 0, 1, 1], [[0, 2, 3], [1, 3, 2]], [True, False])
    """
    counts = _counts(batch)
    wanted = dict(zip(_KINDS, (num_nodes, num_edges, num_graphs)))
    for kind, count in counts.items():
        wanted[kind] = checked_size(_OP, f"num_{kind}s", wanted[kind])
        least = count + (kind != "edge")
        if wanted[kind] < least:
            rule = f"num_{kind}s must be at least {least} for a batch of {count} {kind}s"
            raise invalid(_OP, rule, wanted[kind])
        if f"{kind}_mask" in batch:
            raise invalid(_OP, "the batch must have no masks of these names", f"{kind}_mask")
    nodes, edges = counts["node"], counts["edge"]
    num_nodes, num_edges, num_graphs = wanted.values()

    values = batch.to_dict()
    for name, value in values.items():
        if name not in ("edge_index", "batch", "ptr") and isinstance(value, Tensor):
            dim = batch.__cat_dim__(name, value) or 0
            kind = _kind_of(name, value, dim, counts)
            values[name] = _extended(value, dim, wanted[kind], 0)
    values["batch"] = _extended(batch.batch, 0, num_nodes, num_graphs - 1)
    starts = _extended(batch.ptr, 0, num_graphs, nodes)
    values["ptr"] = _extended(starts, 0, num_graphs + 1, num_nodes)
    # The added edges go round the added nodes, so that no node gets a long list of them.
    ids = batch.edge_index
    steps = torch.arange(num_edges - edges + 1, dtype=ids.dtype, device=ids.device)
    ring = nodes + steps % (num_nodes - nodes)
    values["edge_index"] = torch.cat([ids, torch.stack([ring[:-1], ring[1:]])], 1)
    for kind, count in counts.items():
        values[f"{kind}_mask"] = torch.arange(wanted[kind], device=ids.device) < count
    if "num_nodes" in values:
        values["num_nodes"] = num_nodes
    return Batch(**values)


def _counts(batch: Batch) -> dict[str, int]:
    if not isinstance(batch, Batch) or not isinstance(batch, Data):
        raise invalid(_OP, "batch must be a Batch of Data", type(batch).__name__)
    for name in ("edge_index", "batch", "ptr"):
        if name not in batch or type(batch[name]) is not Tensor:
            found = type(batch[name]).__name__ if name in batch else "none"
            raise invalid(_OP, f"the batch must have a tensor {name}", found)
    return dict(zip(_KINDS, (len(batch.batch), batch.edge_index.shape[1], len(batch.ptr) - 1)))


def _kind_of(name: str, value: Tensor, dim: int, counts: dict[str, int]) -> str:
    size = value.shape[dim] if value.dim() and value.layout is torch.strided else None
    kinds = [kind for kind in _KINDS if counts[kind] == size]
    if not kinds:
        rule = f"{name} must be dense, with a row for each node, edge or graph"
        raise invalid(_OP, rule, f"shape {list(value.shape)} among {counts}")
    if len(kinds) == 1:
        return kinds[0]
    return "edge" if "edge" in kinds and "edge" in name else next(x for x in kinds if x != "edge")


def _extended(x: Tensor, dim: int, size: int, filler: int) -> Tensor:
    shape = list(x.shape)
    shape[dim] = size - shape[dim]
    return torch.cat([x, x.new_full(shape, filler)], dim)
