"""Our aggregations in real PyTorch Geometric layers, against its own."""

import copy
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

torch_geometric = pytest.importorskip("torch_geometric")
nn = torch_geometric.nn

from baracuda_torch import pyg  # noqa: E402

NODES, WIDTH = 30, 6
every_aggregation = pytest.mark.parametrize("name", pyg.__all__)

LAYERS = {
    "SAGEConv": lambda aggr: nn.SAGEConv(WIDTH, 4, aggr=aggr),
    "GraphConv": lambda aggr: nn.GraphConv(WIDTH, 4, aggr=aggr),
    "GCNConv": lambda aggr: nn.GCNConv(WIDTH, 4, aggr=aggr),
    "GATConv": lambda aggr: nn.GATConv(WIDTH, 4, heads=2, aggr=aggr),
    "EdgeConv": lambda aggr: nn.EdgeConv(torch.nn.Linear(2 * WIDTH, 4), aggr=aggr),
    "beside another aggregation": lambda aggr: nn.SAGEConv(WIDTH, 4, aggr=[aggr, "std"]),
}


def graph(device):
    """Distinct edges, so that no maximum is tied. The last nodes receive none."""
    pairs = torch.randperm(NODES * (NODES - 3))[:100]
    edges = torch.stack([pairs % NODES, pairs // NODES])
    return torch.randn(NODES, WIDTH, dtype=torch.float64, device=device), edges.to(device)


def twins(layer, name, device):
    """The layer with our aggregation and with PyTorch Geometric's, holding the same weights."""
    ours, theirs = (LAYERS[layer](getattr(home, name)()).double() for home in (pyg, nn))
    ours.load_state_dict(theirs.state_dict())
    return ours.to(device), theirs.to(device)


def output_and_gradients(module, x, *arguments, **options):
    x = x.clone().requires_grad_()
    output = module(x, *arguments, **options)
    return output, torch.autograd.grad(output.sin().sum(), [x, *module.parameters()])


@every_aggregation
@pytest.mark.parametrize("layer", LAYERS)
def test_layers_agree(layer, name, device):
    x, edges = graph(device)
    assert_close(*(output_and_gradients(each, x, edges) for each in twins(layer, name, device)))


@every_aggregation
def test_the_kernels_are_ours(name):
    x, edges = graph("cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        twins("SAGEConv", name, "cpu")[0](x, edges)
    ran = {event.key for event in profile.key_averages()}
    assert f"baracuda::_segment_{name.removesuffix('Aggregation').lower()}" in ran
    assert not any("scatter" in each for each in ran)


@every_aggregation
@pytest.mark.parametrize("form", ["EdgeIndex", "sparse", "batch of features"])
def test_other_forms_of_graph(form, name, device):
    x, edges = graph(device)
    ours, theirs = twins("GraphConv", name, device)
    if form == "batch of features":
        x = torch.stack([x, x.cos()])
    expected = output_and_gradients(theirs, x, edges)
    if form == "EdgeIndex":
        edges = torch_geometric.EdgeIndex(edges, sparse_size=(NODES, NODES)).sort_by("col")[0]
        edges.fill_cache_()
    elif form == "sparse":
        adjacency = x.new_zeros(NODES, NODES)
        adjacency[edges[1], edges[0]] = 1
        edges = adjacency.to_sparse_csr()
    assert_close(output_and_gradients(ours, x, edges), expected)


@every_aggregation
@pytest.mark.parametrize("dim", [0, -2, -1])
def test_pooling_by_index_by_offsets_and_whole(dim, name, device):
    x = torch.randn(7, 7, 7, dtype=torch.float64, device=device)
    index = torch.tensor([0, 0, 0, 2, 2, 3, 3], device=device)
    ours, theirs = getattr(pyg, name)(), getattr(nn, name)()
    expected = output_and_gradients(theirs, x, index, dim=dim)
    assert_close(output_and_gradients(ours, x, index, dim=dim), expected)
    offsets = index.new_tensor([0, 3, 3, 5, 7])
    assert_close(output_and_gradients(ours, x, ptr=offsets, dim=dim), expected)
    assert_close(ours(x, dim=dim), theirs(x, dim=dim))


@pytest.mark.parametrize("name", ["MeanAggregation", "MaxAggregation"])
def test_a_layer_compiles_whole(name, device):
    x, edges = graph(device)
    ours, theirs = twins("SAGEConv", name, device)
    compiled = torch.compile(copy.deepcopy(ours), fullgraph=True, backend="aot_eager")
    assert_close(output_and_gradients(compiled, x, edges), output_and_gradients(theirs, x, edges))


def test_the_dependency_is_optional():
    program = (
        "import sys; sys.modules['torch_geometric'] = None\n"
        "import baracuda_torch, baracuda_torch.scatter; print('imported')\n"
        "import baracuda_torch.pyg"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout == "imported\n"
    assert "pip install torch-geometric" in run.stderr
