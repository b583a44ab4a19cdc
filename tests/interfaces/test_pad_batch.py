"""``pad_batch``, and steps that are replayed on its batches."""

import pytest
import torch
from torch_geometric import nn
from torch_geometric.data import Batch, Data, HeteroData

import baracuda_torch as bt
from baracuda_torch.pyg import pad_batch

F = 16


def graph(nodes, edges):
    x, features = (torch.randn(count, F, dtype=torch.float64) for count in (nodes, edges))
    return Data(x, torch.randint(nodes, (2, edges)), features, torch.randn(1, 2), name="a graph")


def batch_of(device, *sizes):
    return Batch.from_data_list([graph(*size) for size in sizes]).to(device)


@pytest.mark.parametrize("sizes", [[(3, 5), (4, 0), (2, 7)], [(3, 3), (2, 2)], [(3, 1), (2, 1)]])
@pytest.mark.parametrize("room", [(1, 0, 1), (4, 9, 3)])
def test_the_real_part_is_kept_and_the_rest_is_the_dummys(sizes, room, device):
    batch = batch_of(device, *sizes)
    before, real = batch.clone(), (batch.num_nodes, batch.num_edges, batch.num_graphs)
    wanted = tuple(count + more for count, more in zip(real, room))
    padded = pad_batch(batch, *wanted)
    assert (padded.num_nodes, padded.num_edges, padded.num_graphs) == wanted
    for name, mask in [("x", "node_mask"), ("edge_attr", "edge_mask"), ("y", "graph_mask")]:
        assert padded[name][padded[mask]].equal(before[name]) and batch[name].equal(before[name])
        assert not padded[name][~padded[mask]].any()
    assert padded.edge_index[:, padded.edge_mask].equal(before.edge_index)
    assert padded.batch[padded.node_mask].equal(before.batch)
    assert (padded.batch[padded.edge_index[:, ~padded.edge_mask]] == wanted[2] - 1).all()
    assert padded.ptr.diff().equal(padded.batch.bincount()) and padded.name == batch.name
    assert padded.validate()


def test_a_count_of_nodes_follows():
    batch = Batch.from_data_list([Data(edge_index=torch.tensor([[0], [1]]), num_nodes=3)] * 2)
    assert pad_batch(batch, 9, 2, 3).num_nodes == 9


def test_what_does_not_fit_is_refused():
    batch = batch_of("cpu", (3, 5), (4, 1))
    odd = Batch.from_data_list([graph(3, 5).update(Data(table=torch.ones(4)))])
    hetero = Batch.from_data_list([HeteroData(a={"x": torch.ones(1)})])
    for arguments, words in [
        ((batch, 7, 6, 3), "num_nodes must be at least 8 .* got 7"),
        ((batch, 8, 5, 3), "num_edges must be at least 6 .* got 5"),
        ((batch, 8, 6, 2), "num_graphs must be at least 3 .* got 2"),
        ((batch, 8.0, 6, 3), "num_nodes must be an integer, got 8.0"),
        ((pad_batch(batch, 8, 6, 3), 9, 9, 9), "no masks .* got node_mask"),
        ((odd, 9, 9, 9), r"table must .* got shape \[4\]"),
        ((graph(3, 5), 9, 9, 9), "Batch of Data, got Data"),
        ((hetero, 9, 9, 9), "Batch of Data, got HeteroDataBatch"),
        ((Batch.from_data_list([Data(torch.ones(1))]), 9, 9, 9), "edge_index, got none"),
    ]:
        with pytest.raises(bt.InvalidProblemError, match=f"baracuda.pad_batch: .*{words}"):
            pad_batch(*arguments)


LAYERS = {
    "GCN": lambda: nn.GCNConv(F, 3),
    "GAT": lambda: nn.GATConv(F, 3),
    "GAT with features": lambda: nn.GATConv(F, 3, edge_dim=F),
    "GATv2": lambda: nn.GATv2Conv(F, 4, 2),
    "Transformer": lambda: nn.TransformerConv(F, 8, 2, edge_dim=F),
    "GIN": lambda: nn.GINConv(torch.nn.Linear(F, 3)),
    "GINE": lambda: nn.GINEConv(torch.nn.Linear(F, 3)),
    "SAGE": lambda: nn.SAGEConv(F, 3),
    "APPNP": lambda: nn.APPNP(3, 0.1),
    "SG": lambda: nn.SGConv(F, 3, 2),
    "TAG": lambda: nn.TAGConv(F, 3),
}


@pytest.mark.filterwarnings("ignore:The usage of `scatter")
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_replayed_step_equals_the_unpadded_one(name, deterministic, cuda):
    layer = LAYERS[name]().to(cuda, torch.float64)
    first, second = batch_of(cuda, (5, 30), (9, 40)), batch_of(cuda, (7, 50), (3, 9), (6, 20))

    def step(batch):
        features = [batch.edge_attr] if name in ("GINE", "Transformer", "GAT with features") else []
        x = batch.x.detach().requires_grad_()
        out = layer(x, batch.edge_index, *features)
        pools = nn.global_add_pool, nn.global_mean_pool, nn.global_max_pool
        pooled = sum(pool(out, batch.batch, batch.num_graphs) for pool in pools)[:3]
        slopes, *others = torch.autograd.grad(pooled.sin().sum(), [x, *layer.parameters()])
        return pooled.detach(), slopes[:16], others

    static, replayed, side = (
        pad_batch(first, 20, 90, 4),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    side.wait_stream(torch.cuda.current_stream())
    with bt.enable(deterministic=deterministic):
        with torch.cuda.stream(side):
            step(static)
        with torch.cuda.graph(replayed, stream=side):
            results = step(static)
    for key, value in pad_batch(second, 20, 90, 4):
        if torch.is_tensor(value):
            static[key].copy_(value)
    replayed.replay()
    torch.testing.assert_close(results, step(second))
