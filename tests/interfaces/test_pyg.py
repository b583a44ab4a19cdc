"""Our aggregations in real PyTorch Geometric layers, against its own."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

torch_geometric = pytest.importorskip("torch_geometric")
nn = torch_geometric.nn

from torch_geometric.nn.aggr.fused import FusedAggregation  # noqa: E402

from baracuda_torch import InvalidProblemError, Segments, pyg  # noqa: E402

NODES, WIDTH = 30, 6
every_aggregation = pytest.mark.parametrize(
    "name", [x for x in pyg.__all__ if x.endswith("Aggregation")]
)

LAYERS = {
    "SAGEConv": lambda aggr: nn.SAGEConv(WIDTH, 4, aggr=aggr),
    "GraphConv": lambda aggr: nn.GraphConv(WIDTH, 4, aggr=aggr),
    "GCNConv": lambda aggr: nn.GCNConv(WIDTH, 4, aggr=aggr),
    "GATConv": lambda aggr: nn.GATConv(WIDTH, 4, heads=2, aggr=aggr),
    "EdgeConv": lambda aggr: nn.EdgeConv(torch.nn.Linear(2 * WIDTH, 4), aggr=aggr),
    "beside another aggregation": lambda aggr: nn.SAGEConv(WIDTH, 4, aggr=[aggr, "std"]),
}


def make(home, name):
    """PyTorch Geometric holds `q` in float32, which this one fits."""
    return getattr(home, name)(*[0.25] * (name == "QuantileAggregation"))


def graph(device):
    """Distinct edges, so that no maximum is tied. The last nodes receive none."""
    pairs = torch.randperm(NODES * (NODES - 3))[:100]
    edges = torch.stack([pairs % NODES, pairs // NODES])
    return torch.randn(NODES, WIDTH, dtype=torch.float64, device=device), edges.to(device)


def twins(layer, name, device):
    """The layer with our aggregation and with PyTorch Geometric's, holding the same weights."""
    ours, theirs = (LAYERS[layer](make(home, name)).double() for home in (pyg, nn))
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
@pytest.mark.parametrize("layer", ["SAGEConv", "beside another aggregation"])
def test_the_kernels_are_ours(layer, name):
    x, edges = graph("cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        twins(layer, name, "cpu")[0](x, edges)
    ran = {event.key for event in profile.key_averages()}
    reduce = name.removesuffix("Aggregation").lower()
    # The features need no gradient, so an extremum needs no positions.
    assert f"baracuda::_segment_{reduce}{'_values' * (reduce in ('max', 'min'))}" in ran
    assert layer != "SAGEConv" or not any("scatter" in each for each in ran)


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
    ours, theirs = make(pyg, name), make(nn, name).to(device)
    expected = output_and_gradients(theirs, x, index, dim=dim)
    assert_close(output_and_gradients(ours, x, index, dim=dim), expected)
    offsets = index.new_tensor([0, 3, 3, 5, 7])
    assert_close(output_and_gradients(ours, x, ptr=offsets, dim=dim), expected)
    assert_close(output_and_gradients(ours, x, Segments.from_ids(index), dim=dim), expected)
    assert_close(ours(x, dim=dim), theirs(x, dim=dim))


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "midpoint"])
def test_several_quantiles_and_a_fill_value(dim, interpolation, device):
    x = torch.randn(7, 7, 7, dtype=torch.float64, device=device)
    index = torch.tensor([2, 0, 0, 2, 2, 3, 2], device=device)
    pair = (home.QuantileAggregation([0.125, 0.5, 1], interpolation, -9) for home in (pyg, nn))
    assert_close(*(output_and_gradients(each.to(device), x, index, dim=dim) for each in pair))


def test_a_median_after_more_rows_than_float32_counts(device):
    index = (torch.arange(2**24 + 4, device=device) > 2**24).int()
    x = torch.zeros(len(index), device=device)
    x[-3:] = torch.tensor([3.0, 1.0, 2.0])
    assert pyg.MedianAggregation()(x, index, dim=0).tolist() == [0, 2]


def test_segments_of_another_size_are_refused(device):
    x, segments = torch.ones(3, 2, device=device), Segments.from_ids(torch.arange(3, device=device))
    with pytest.raises(InvalidProblemError, match="must be the Segments' 3, got 4"):
        pyg.SumAggregation()(x, segments, dim_size=4)


@pytest.mark.parametrize(
    "name", ["SumAggregation", "MeanAggregation", "MaxAggregation", "MedianAggregation"]
)
def test_integers_give_what_they_do_in_pytorch_geometric(name, device):
    x = torch.tensor([[1], [2], [-7]], device=device)
    index = torch.tensor([0, 0, 2], device=device)
    assert_close(make(pyg, name)(x, index), make(nn, name).to(device)(x, index))


def test_fused_aggregation_takes_ours_and_runs_our_kernels(device):
    x, (_, index) = graph(device)
    index = index[:NODES]
    ours = FusedAggregation([pyg.MeanAggregation(), "std", pyg.MaxAggregation()])
    theirs = FusedAggregation(["mean", "std", "max"])
    assert_close(pickle.loads(pickle.dumps(ours))(x, index), theirs(x, index))
    (skipping,) = FusedAggregation([pyg.SumAggregation()])(x, index * 0 - 1, dim_size=1)
    assert (skipping == 0).all()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
@every_aggregation
@pytest.mark.torchscript
def test_a_jit_trace_follows_the_nodes_and_the_groups(name, device):
    x, edges = graph(device)
    layer, pool = twins("SAGEConv", name, device)[0], make(pyg, name)
    assert_close(torch.jit.trace(layer, (x[:5], edges % 5))(x, edges), layer(x, edges))
    batch = torch.arange(NODES, device=device) // 4
    traced = torch.jit.trace(lambda x, batch: pool(x, batch), (x[:5], batch[:5]))
    assert_close(traced(x, batch), pool(x, batch))


@pytest.mark.parametrize("name", ["MeanAggregation", "MaxAggregation", "QuantileAggregation"])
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
