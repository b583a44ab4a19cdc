"""Each PyTorch Geometric convolution that needs no compiled extra, with and without the switch."""

import copy
import functools
import gc
import io
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_geometric
from switch.both_ways import assert_alike, assert_unchanged, calls, largest_tensor, with_gradients
from torch.nn import Linear
from torch_geometric import EdgeIndex, nn
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn.models.schnet import CFConv
from torch_geometric.utils import softmax, to_torch_coo_tensor, to_torch_csr_tensor

import baracuda_torch as bt
from baracuda_torch._switch import thresholds

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore")]

N, E, F = 12, 60, 8
TYPES = ["a"], [("a", "to", "a")]
PLAIN, WEIGHTED, FEATURED, TYPED = "x edges", "x edges weight", "x edges features", "x edges kinds"
# name: the constructor's arguments, and those of the call
LAYERS = {
    **dict.fromkeys(
        [
            "ClusterGCNConv",
            "FeaStConv",
            "FiLMConv",
            "GATConv",
            "GATv2Conv",
            "LEConv",
            "MFConv",
            "SAGEConv",
            "ResGatedGraphConv",
            "SuperGATConv",
            "TransformerConv",
            "EGConv",
            "GeneralConv",
            "GENConv",
        ],
        ((F, F), PLAIN),
    ),
    **dict.fromkeys(
        ["ARMAConv", "GCNConv", "GraphConv", "MixHopConv", "SGConv", "TAGConv"], ((F, F), WEIGHTED)
    ),
    **dict.fromkeys(["LGConv", "SimpleConv", "WLConvContinuous"], ((), WEIGHTED)),
    **dict.fromkeys(["RGCNConv", "FastRGCNConv", "RGATConv"], ((F, F, 2), TYPED)),
    "AGNNConv": ((), PLAIN),
    "APPNP": ((2, 0.1), WEIGHTED),
    "AntiSymmetricConv": ((F,), PLAIN),
    "CGConv": ((F, F), FEATURED),
    "ChebConv": ((F, F, 3), WEIGHTED),
    "DNAConv": ((F, 2), "stack edges"),
    "DirGNNConv": ((nn.SAGEConv(F, F),), PLAIN),
    "EdgeConv": ((Linear(2 * F, F),), PLAIN),
    "FAConv": ((F,), "x x edges"),
    "GCN2Conv": ((F, 0.1), "x x edges"),
    "GINConv": ((Linear(F, F),), PLAIN),
    "GINEConv": ((Linear(F, F),), FEATURED),
    "GMMConv": ((F, F, F, 2), FEATURED),
    "GPSConv": ((F, nn.GCNConv(F, F)), PLAIN),
    "GatedGraphConv": ((F, 2), WEIGHTED),
    "HANConv": ((F, F, TYPES), "x_dict edges_dict"),
    "HEATConv": ((F, F, 2, 2, 2, F, 2), "x edges node_kinds kinds features"),
    "HGTConv": ((F, F, TYPES), "x_dict edges_dict"),
    "HeteroConv": (({TYPES[1][0]: nn.SAGEConv(F, F)},), "x_dict edges_dict"),
    "HypergraphConv": ((F, F), PLAIN),
    "MeshCNNConv": ((F, F), "x mesh"),
    "NNConv": ((F, 2, Linear(F, 2 * F)), FEATURED),
    "PDNConv": ((F, F, F, 4), FEATURED),
    "PNAConv": ((F, F, ["mean", "max", "std"], ["identity"], torch.tensor([1, 5, 6])), PLAIN),
    "PPFConv": ((), "x places places edges"),
    "PointGNNConv": ((Linear(F, 3), Linear(F + 3, F), Linear(F, F)), "x places edges"),
    "PointNetConv": ((), "x places edges"),
    "PointTransformerConv": ((F, F), "x places edges"),
    "SSGConv": ((F, F, 0.1), WEIGHTED),
    "SignedConv": ((F, F, True), "x edges edges"),
    "WLConv": ((), "node_kinds edges"),
}
UNFUSED = {"ARMAConv", "FastRGCNConv", "MeshCNNConv", "NNConv", "WLConv"}
NEED_AN_EXTRA = {"DynamicEdgeConv", "FusedGATConv", "GravNetConv", "PANConv", "SplineConv", "XConv"}


class Given:
    def __init__(self, device, dtype=torch.float64):
        def leaf(*shape):
            return torch.rand(shape, dtype=dtype, device=device, requires_grad=True)

        self.leaves = [leaf(N, F), leaf(E), leaf(E, F), leaf(N, 3)]
        self.x, self.weight, self.features, self.places = self.leaves
        self.edges = torch.randint(N - 1, (2, E), device=device)
        self.kinds, self.node_kinds = (torch.arange(n, device=device) * 2 // n for n in (E, N))
        self.x_dict, self.edges_dict = {"a": self.x}, {TYPES[1][0]: self.edges}
        self.mesh = torch.stack([torch.randint(N, (4 * N,)), torch.arange(4 * N) // 4]).to(device)

    @property
    def stack(self):
        return torch.stack([self.x, self.x.cos()], 1)

    def program(self, layer, names=PLAIN):
        layer = layer.to(self.x)

        def program():
            fresh = copy.deepcopy(layer)  # Some layers keep state.
            output = fresh(*(getattr(self, name) for name in names.split()))
            trained = [x for x in fresh.parameters() if x.requires_grad]
            return with_gradients(output, [*self.leaves, *trained])

        return program


def test_every_convolution_is_listed():
    aliases = {"ECConv", "MessagePassing"}
    known = LAYERS.keys() | NEED_AN_EXTRA | aliases
    assert [x for x in nn.conv.__all__ if x not in known and not x.startswith("CuGraph")] == []


@pytest.mark.parametrize("name", LAYERS)
def test_convolution_is_unchanged(name, device):
    arguments, names = LAYERS[name]
    if (name, device) == ("MeshCNNConv", "cuda"):
        pytest.skip("PyTorch Geometric makes this layer's messages on the CPU")
    dtype = torch.float32 if name == "MeshCNNConv" else torch.float64  # It computes in float32.
    layer = getattr(nn, name)(*copy.deepcopy(arguments))
    assert_unchanged(Given(device, dtype).program(layer, names))
    assert bool(calls("fused")) == (name not in UNFUSED)


# name: the layer, the arguments of its call, and what it has to run on
FUSED = {
    "GCN": (lambda: nn.GCNConv(F, 4), WEIGHTED, []),
    "GCN backwards": (lambda: nn.GCNConv(F, 4, flow="target_to_source"), PLAIN, []),
    "SAGE": (lambda: nn.SAGEConv(F, 4), PLAIN, []),
    "GIN": (lambda: nn.GINConv(Linear(F, 4)), PLAIN, []),
    "GraphConv": (lambda: nn.GraphConv(F, 4, "mean"), WEIGHTED, []),
    "GAT": (lambda: nn.GATConv(F, 4, 2, dropout=0.2), PLAIN, ["segment_softmax"]),
    "GATv2": (lambda: nn.GATv2Conv(F, 4, 2), PLAIN, ["segment_softmax", "gatv2_score"]),
    "Transformer": (lambda: nn.TransformerConv(F, 4, 2), PLAIN, ["segment_softmax", "edge_dot"]),
    "SchNet": (lambda: CFConv(F, 4, 5, Linear(F, 5), 3.0), "x edges weight features", []),
}


@pytest.fixture
def traced_only(any_size, monkeypatch):
    """No size suits a known layer, so its ``propagate`` is traced as any other."""
    for kind in (
        "hop",
        "rectified",
        "small hop",
        "normalised",
        "attention",
        "attention with loops",
        "attention with features",
    ):
        monkeypatch.setitem(thresholds.THRESHOLDS, kind, {})


@pytest.mark.parametrize("name", FUSED)
def test_layer_runs_on_its_own_kernels(name, device, traced_only):
    make, names, operators = FUSED[name]
    assert_unchanged(Given(device).program(make(), names))
    assert [calls("fused", x) for x in ["aggregate", *operators]] == [1] * (1 + len(operators))


@pytest.mark.parametrize("name", FUSED)
def test_second_derivatives(name, device, traced_only):
    make, names, _ = FUSED[name]
    given = Given(device)
    layer = make().to(given.x)

    def program():
        output = layer(*(getattr(given, name) for name in names.split()))
        _, slopes = with_gradients(output.sin(), [given.x], create_graph=True)
        return with_gradients(slopes, [*given.leaves, *layer.parameters()])

    assert_unchanged(program)


@pytest.mark.parametrize("name", FUSED)
def test_autocast_keeps_the_dtypes(name, device, traced_only):
    make, names, _ = FUSED[name]
    given = Given(device, torch.float32)
    layer = make().to(device).eval()
    arguments = [getattr(given, name) for name in names.split()]
    exact = layer(*arguments)
    with torch.autocast(device, torch.bfloat16):
        dtype = layer(*arguments).dtype
        with bt.enable():
            output = layer(*arguments)
    assert output.dtype == dtype and calls("fused", "aggregate") == 1
    assert (output - exact).norm() < 4 * torch.finfo(torch.bfloat16).eps * exact.norm()
    output.sum().backward()


@pytest.mark.parametrize("form", ["coo", "csr", "EdgeIndex", "sorted EdgeIndex"])
@pytest.mark.parametrize("name", ["GCN", "SAGE", "GraphConv", "GAT"])
def test_other_forms_of_a_graph_keep_their_weights(name, form, device):
    given = Given(device)
    edges = given.edges.unique(dim=1).contiguous()
    if "EdgeIndex" in form:
        given.edges = EdgeIndex(edges, sparse_size=(N, N))
        given.edges = given.edges.sort_by("col")[0] if "sorted" in form else given.edges
    else:
        convert = to_torch_coo_tensor if form == "coo" else to_torch_csr_tensor
        given.edges = convert(edges, given.weight.detach()[: edges.shape[1]], size=N)
    assert_unchanged(given.program(FUSED[name][0]()), may_raise=True)
    assert calls("fused") or form != "EdgeIndex"


def test_tied_maxima_share_their_gradient(device):
    given = Given(device)
    given.x.data.round_()
    layer = nn.SimpleConv("max")
    assert_unchanged(given.program(layer))
    assert calls("fused", "a formula") == 1
    assert_unchanged(lambda: layer(given.x.detach(), given.edges))
    assert calls("fused", "aggregate") == 1


@pytest.mark.parametrize("way", ["in place", "data", "numpy"])
@pytest.mark.parametrize(
    "layer", [nn.SAGEConv(F, 4), nn.GATv2Conv(F, 4, add_self_loops=False)], ids=str
)
def test_changed_ids_are_never_served_a_stale_grouping(layer, way, device, traced_only):
    if way == "numpy" and device == "cuda":
        pytest.skip("NumPy cannot share a GPU's memory")
    given = Given(device)
    layer, original = copy.deepcopy(layer).to(given.x), given.edges.clone()

    def program():
        edges = given.edges.copy_(original)
        first = layer(given.x, edges)
        alias = edges.numpy() if way == "numpy" else edges.data if way == "data" else edges
        alias[:, ::2] = 3
        return first, with_gradients(layer(given.x, edges), [given.x])

    assert_unchanged(program)
    assert calls("fused", "aggregate") == 2


@pytest.mark.parametrize("bad", [N, -1])
@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("name", ["GCN", "SAGE", "GAT", "Transformer"])
def test_bad_edge_raises_the_same_error(name, end, bad):
    given = Given("cpu")
    given.edges[end, 5] = bad
    assert isinstance(assert_unchanged(given.program(FUSED[name][0]()), may_raise=True), Exception)


@pytest.mark.parametrize("width", [1, 20])
def test_softmax_of_special_values(width, device):
    inf, nan = torch.inf, torch.nan
    scores = torch.tensor([-inf, -inf, 1, -inf, inf, 2, nan, 3, 900, 901], device=device)
    edges = torch.stack([torch.arange(10), torch.arange(10) // 2]).to(device)

    class Shares(nn.MessagePassing):
        def forward(self, x):
            return self.edge_updater(edges, x=x)

        def edge_update(self, x_j, x_i, index, size_i):
            return softmax(x_j, index, None, size_i)

    x = scores.view(-1, 1).repeat(1, width)
    assert_unchanged(lambda: Shares()(x).mul_(2))
    assert calls("fused")


def test_returned_attention_may_be_edited_in_place(device):
    given = Given(device)
    layer = nn.TransformerConv(F, 4, 2, dropout=0.3).to(given.x)

    def program():
        output, (_, attention) = layer(given.x, given.edges, return_attention_weights=True)
        attention /= attention.detach().max()
        return with_gradients(output, [given.x, *layer.parameters()])

    assert_unchanged(program)
    assert calls("fused", "segment_softmax") == 1


@pytest.mark.parametrize("name", FUSED)
def test_features_may_be_updated_in_place(name, device):
    make, names, _ = FUSED[name]
    given = Given(device)
    layer = make().to(given.x).requires_grad_(False)  # Or its Linear would save them.

    def program():
        h = given.x * 1
        h[:, :4] += layer(h, *(getattr(given, name) for name in names.split()[1:]))[:, :4]
        return with_gradients(h, given.leaves)

    assert_unchanged(program)
    assert calls("fused")


@pytest.mark.parametrize("trains_weights", [False, True])
def test_a_table_with_few_edges_is_never_copied(trains_weights, device):
    items, users = torch.randn(50_000, F, device=device), torch.randn(16, F, device=device)
    edges = torch.stack([torch.randint(50_000, (E,)), torch.randint(16, (E,))]).to(device)
    weight = torch.rand(E, device=device, requires_grad=trains_weights)
    layer = nn.GraphConv(F, F).to(device)

    def program():
        return with_gradients(layer((items, users), edges, weight), [*layer.parameters()])

    assert_unchanged(program)
    with bt.enable():
        assert largest_tensor(program) < items.nbytes // 4


def bytes_held_for_backward(program):
    held = {}

    def note(x):
        held[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        program()
    return sum(storage.nbytes() for storage in held.values())


@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_many_hops_hold_no_more_than_pytorchs(aggr, device):
    class Hops(nn.MessagePassing):
        def forward(self, x, edges):
            for _ in range(10):
                x = self.propagate(edges, x=x)
            return x

    x = torch.randn(200, 16, device=device, requires_grad=True)
    edges = torch.randint(200, (2, 5000), device=device)
    for layer in (nn.APPNP(10, 0.1), Hops(aggr)):
        stock = bytes_held_for_backward(lambda: layer(x, edges))  # noqa: B023
        with bt.enable():
            assert bytes_held_for_backward(lambda: layer(x, edges)) <= 1.05 * stock  # noqa: B023
        assert calls("fused")


@pytest.mark.parametrize("name", ["SuperGATConv", "GATConv", "GCNConv", "ResGatedGraphConv"])
def test_a_running_loss_keeps_no_tensor_after_backward(name, device):
    given, total = Given(device), 0
    layer = getattr(nn, name)(F, F).to(given.x)

    def live_tensors():
        gc.collect()
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    counts = []
    with bt.enable():
        for _ in range(3):
            loss = layer(given.x * 1, given.edges).sum()
            loss.backward()
            total += loss
            counts.append(live_tensors())
    assert calls("fused") and counts[1] == counts[2]


@pytest.mark.parametrize("when", ["before", "after"])
def test_another_library_may_wrap_what_a_layer_calls(when, device, monkeypatch):
    seen, given = [], Given(device)
    program = given.program(nn.GATConv(F, 4))

    def wrap(owner, name):
        stock = getattr(owner, name)
        wrapper = functools.wraps(stock)(lambda *a, **k: seen.append(name) or stock(*a, **k))
        monkeypatch.setattr(owner, name, wrapper)

    expected = program()
    if when == "after":
        bt.enable()
        program()
    wrap(sys.modules[nn.GATConv.__module__], "softmax")
    wrap(nn.GATConv, "propagate")
    wrap(torch_geometric.utils, "softmax")
    with bt.enable():
        assert_alike(program(), expected)
    bt.disable()
    assert_alike(program(), expected)
    assert seen == ["softmax", "propagate"] * 2 and not bt.routing_report().notes


def test_a_function_of_the_edge_updaters_result_compiles(device):
    class Scores(nn.MessagePassing):
        def forward(self, x, edges):
            return self.edge_updater(edges, x=x)

        def edge_update(self, x_i, x_j):
            return x_i * x_j

    given = Given(device)
    finish = torch.compile(lambda rows: rows.sum(-1).sin(), backend="aot_eager", fullgraph=True)
    assert_unchanged(lambda: with_gradients(finish(Scores()(given.x, given.edges)), [given.x]))
    assert calls("fused") == 1


def test_toggling_beside_threads_that_run_layers(device):
    given = Given(device)
    layer = nn.ResGatedGraphConv(F, F).to(given.x)
    expected = layer(given.x, given.edges)
    with ThreadPoolExecutor(2) as pool:
        results = [pool.submit(layer, given.x, given.edges) for _ in range(100)]
        while not results[-1].done():
            bt.disable()
            bt.enable()
            time.sleep(1e-3)
    for result in results:
        torch.testing.assert_close(result.result(), expected)


def test_a_layer_fuses_again_once_it_is_no_longer_explained(device):
    given = Given(device)
    layer = nn.ResGatedGraphConv(F, F).to(given.x)
    with bt.enable():
        set_masks(layer, given.weight.detach(), given.edges)
        layer(given.x, given.edges)
        clear_masks(layer)
        layer(given.x, given.edges)
    assert calls("declined", "explained") == 1 and calls("fused") == 1


@pytest.mark.parametrize("ratio", [0.4, 3])
def test_top_k_pooling(ratio, device):
    given = Given(device)
    given.none, given.node_kinds = None, torch.randint(3, (N,), device=device)
    assert_unchanged(given.program(nn.TopKPooling(F, ratio), "x edges none node_kinds"))
    assert calls("fused", "segment_sort") == 1


@pytest.mark.parametrize("name", ["SAGE", "AGNN"])
@pytest.mark.torchscript
def test_script_trace_export_pickle_and_func(name, device):
    given = Given(device)
    layer = (nn.SAGEConv(F, 4) if name == "SAGE" else nn.AGNNConv(add_self_loops=False)).to(given.x)
    arguments = given.x.detach(), given.edges

    def program():
        saved = io.BytesIO()
        torch.jit.save(torch.jit.script(layer), saved)
        saved.seek(0)
        traced, exported = torch.jit.trace(layer, arguments), torch.export.export(layer, arguments)
        assert "baracuda" not in f"{traced.inlined_graph}{exported.graph}"
        forms = torch.jit.load(saved), traced, exported.module(), pickle.loads(pickle.dumps(layer))
        slopes = torch.func.jacfwd(lambda x: layer(x, given.edges).sum())(arguments[0])
        return [form(*arguments) for form in forms], slopes

    with bt.enable():
        program()  # First, since TorchScript caches what it compiles.
    assert_unchanged(program)


def test_a_cuda_graph_follows_new_edges(cuda, traced_only):
    given = Given(cuda)
    layer = nn.GATv2Conv(F, 4, 2, add_self_loops=False).to(given.x)

    def step():
        return with_gradients(layer(given.x, given.edges), [given.x])

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with bt.enable(deterministic=True):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        with torch.cuda.graph(graph, stream=side):
            results = step()
    assert calls("fused", "aggregate") == 2
    given.edges.random_(N)
    graph.replay()
    torch.testing.assert_close(results, step())


def test_distributed_data_parallel(device, tmp_path):
    given = Given(device)
    model = nn.GAT(F, 4, 2, heads=2).to(given.x)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model)

        def program():
            wrapped.zero_grad()
            wrapped(given.x, given.edges).square().sum().backward()
            return [x.grad.clone() for x in model.parameters()]

        assert_unchanged(program)
    finally:
        torch.distributed.destroy_process_group()
    assert calls("fused", "whole layer") == 2


def test_torchscript_may_index_by_a_subclass(device):
    given = Given(device)
    edges = EdgeIndex(given.edges, sparse_size=(N, N))
    rows = torch.jit.CompilationUnit("def rows(x, edges):\n  return x[edges[0]]\n").rows
    assert_unchanged(lambda: rows(given.x, edges))
    assert calls("declined", "index")
