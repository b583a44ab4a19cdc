"""The graph operators on hard inputs, and their promises about bits, accuracy and memory."""

import math

import pytest
import torch
from support import graphs
from support.compare import assert_rounds_to, assert_same_bits
from support.generators import FLOATS, HALVES, LAYOUTS, lay_out, small_integers
from support.graphs import Problem, edges_of_degrees
from torch.profiler import ProfilerActivity, profile

import baracuda_torch as bt

REDUCTIONS = ["sum", "mean", "max", "min"]
NAN, INF = math.nan, math.inf

# Each takes a graph, rows for its sources and for its targets, and a row for each edge.
CALLS = {
    "sum": lambda graph, a, b, e: bt.aggregate(a, graph),
    "mean by edge": lambda graph, a, b, e: bt.aggregate(a, graph, e[:, 0, 0], reduce="mean"),
    "max by head": lambda graph, a, b, e: bt.aggregate(a, graph, e[..., 0], reduce="max"),
    "sum by column": lambda graph, a, b, e: bt.aggregate(a, graph, e),
    "dot": lambda graph, a, b, e: bt.edge_dot(a, b, graph),
    "gatv2": lambda graph, a, b, e: bt.gatv2_score(a, b, b[0], graph),
    "attention": lambda graph, a, b, e: bt.graph_attention(a, graph, e[..., 0]),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def graph_of(sources, targets, num_nodes, device):
    return bt.Graph.from_edges(torch.tensor([sources, targets], device=device), num_nodes)


def tables_for(graph, row, dtype=torch.float32):
    counts = graph.num_sources, graph.num_targets, graph.num_edges
    return [torch.randn(count, *row).to(graph.device, dtype) for count in counts]


def with_gradients(call, graph, *tables):
    tables = [x.detach().requires_grad_() for x in tables]
    out = call(graph, *tables)
    return [out.detach(), *torch.autograd.grad(out, tables, out.detach(), materialize_grads=True)]


@every_call
@pytest.mark.parametrize("row", [(2, 8), (3, 5), (1, 1)], ids=str)
def test_any_layout_gives_the_bits_of_a_copy(call, row, device):
    graph = bt.Graph.from_edges(edges_of_degrees([3, 0, 140, 9], 7).to(device), (7, 4))
    tables = tables_for(graph, row)
    expected = call(graph, *tables)
    for layout in LAYOUTS:
        assert_same_bits(call(graph, *(lay_out(x, layout) for x in tables)), expected, layout)
    for expanded in (
        [x[:1].expand_as(x) for x in tables],
        [x[..., :1].expand_as(x) for x in tables],
    ):
        assert_same_bits(call(graph, *expanded), call(graph, *(x.contiguous() for x in expanded)))


@pytest.mark.parametrize("sizes", [(0, 0), (0, 3), (3, 0), (3, 4)], ids=str)
@pytest.mark.parametrize("edges", [0, 200])
def test_nothing_to_add(sizes, edges, device):
    """No edges, or none that counts; no nodes; no columns."""
    problem = Problem(torch.full((2, edges), 5), *sizes, device)
    for row in (), (8,), (0,), (2, 0), (0, 4):
        for reduce in REDUCTIONS:
            for weight_dims in None, 0, len(row):
                problem.check_aggregate(row, torch.float32, weight_dims, reduce)
        problem.check_dot(row, torch.float32)
        problem.check_gatv2(row, torch.float32)


@every_call
def test_what_no_edge_reads_may_be_nan(call, device):
    graph = graph_of([1, 2, 0, -1, 9], [0, 0, 5, 1, 1], (3, 2), device)
    clean = tables_for(graph, (2, 8))
    a, b, e = (x.clone() for x in clean)
    a[0], b[1], e[2:] = NAN, NAN, NAN
    for actual, expected in zip(
        with_gradients(call, graph, a, b, e), with_gradients(call, graph, *clean)
    ):
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("degree", [3, 300])
def test_special_values(dtype, degree, device):
    """Each target has one run of the sources. The odd ones out lie late, in its last item."""
    runs = torch.ones(6, degree, 4, dtype=dtype)
    runs[0, -2:], runs[1], runs[2], runs[3, -1], runs[4, -1], runs[4, 0] = (
        NAN,
        -INF,
        INF,
        INF,
        -INF,
        INF,
    )
    x = runs.flatten(0, 1)
    sources = torch.arange(len(x))
    ends = sources, sources // degree
    graph = bt.Graph.from_edges([end.to(device) for end in ends], (len(x), 7))
    for reduce in REDUCTIONS:
        expected = graphs.aggregate(x.double(), *ends, 7, reduce=reduce)
        assert_rounds_to(bt.aggregate(x.to(device), graph, reduce=reduce), expected, reduce)
    for reduce in "max", "min":
        graphs.check_with_gradients(
            lambda x, reduce=reduce: bt.aggregate(x, graph, reduce=reduce),
            lambda x, reduce=reduce: graphs.aggregate(x, *ends, 7, reduce=reduce),
            [x],
            device,
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("row", [(), (3,), (128,), (2, 32)], ids=str)
def test_a_molecule_has_the_same_bits_in_any_batch(row, dtype, device):
    alone = edges_of_degrees([5, 130, 700, 1], 4, skipped=False)
    x, weight = torch.randn(4, *row).to(dtype), torch.randn(alone.shape[1], *row[:-1]).to(dtype)
    graph = bt.Graph.from_edges(alone.to(device), 4)
    expected = bt.aggregate(x.to(device), graph, weight.to(device), reduce="mean")
    for others, count in (1, 37), (3000, 50_000):
        # Its edges keep their order, among those of other nodes.
        mine = torch.randperm(count + alone.shape[1]) >= count
        edges = torch.randint(others, (2, len(mine)))
        edges[:, mine] = alone + others
        weights = torch.randn(len(mine), *row[:-1]).to(dtype).index_put_((mine,), weight)
        table = torch.cat([torch.randn(others, *row).to(dtype), x])
        graph = bt.Graph.from_edges(edges.to(device), others + 4)
        batched = bt.aggregate(table.to(device), graph, weights.to(device), reduce="mean")
        assert_same_bits(batched[others:], expected)


@every_call
def test_bits_repeat_with_any_number_of_threads(call, device):
    edges = edges_of_degrees([3000, *[7] * 1000], 500)
    graph = bt.Graph.from_edges(edges.to(device), (500, 1001))
    tables, threads = tables_for(graph, (2, 20)), torch.get_num_threads()
    try:
        runs = []
        for count in 1, 3:
            torch.set_num_threads(count)
            runs.append(with_gradients(call, graph, *tables))
    finally:
        torch.set_num_threads(threads)
    for first, second in zip(*runs):
        assert_same_bits(first, second)


@pytest.mark.parametrize("width", [1, 4])
def test_a_hub_is_summed_to_within_1e_5(width, device):
    count = 2**26 if device == "cuda" else 2**22
    sources = torch.zeros(count, dtype=torch.int32, device=device)
    graph = bt.Graph.from_edges((sources, sources), 1)
    x = torch.full((1, width), 0.1, device=device)
    # A large term, then ones that float32 cannot add to it, is the worst case for a running sum.
    lopsided = torch.full((count,), 2.0**-24, device=device)
    lopsided[::4096] = 1
    for weight in torch.ones_like(lopsided), torch.rand_like(lopsided), lopsided:
        exact = x.double() * weight.double().sum()
        assert ((bt.aggregate(x, graph, weight) - exact).abs() <= 1e-5 * exact).all()
    assert ((bt.aggregate(x, graph, reduce="mean") - x).abs() <= 1e-5 * x).all()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_16_bits_are_rounded_once(dtype, device):
    """The sum overflows float16 on its way to the mean, and a share of the gradient underflows."""
    count = 2**17
    graph = graph_of([0] * count, [0] * count, 1, device)
    x = torch.full((1, 8), 3.0, dtype=dtype, device=device, requires_grad=True)
    mean = bt.aggregate(x, graph, reduce="mean")
    (grad,) = torch.autograd.grad(mean, x, torch.full_like(mean, 2**-10))
    assert (mean.unique().item(), grad.unique().item()) == (3, 2**-10)


def test_attention_is_the_softmax_and_the_sum(device):
    graph = bt.Graph.from_edges(edges_of_degrees([3, 0, 140, 9], 7).to(device), (7, 4))
    x, _, scores = tables_for(graph, (2, 8), torch.bfloat16)
    scores = 1000 * scores[..., 0].float()
    expected = bt.aggregate(x, graph, bt.segment_softmax(scores, graph.by_target))
    assert_same_bits(bt.graph_attention(x, graph, scores), expected)
    assert not bt.graph_attention(x, graph, torch.full_like(scores, -INF)).any()


def test_the_second_derivative_of_gatv2_where_the_gradient_is_zero(device):
    """As in `torch.autograd.functional.jvp`, which differentiates the backward pass at zero."""
    ends = tuple(edges_of_degrees([3, 0, 9], 4).to(device))
    inputs = tuple(
        torch.randn(*rows, 5, dtype=torch.float64, device=device) for rows in ([4], [3], [])
    )
    actual, expected = (
        torch.autograd.functional.jvp(lambda *xs, f=f: f(*xs, *ends), inputs, inputs)
        for f in (torch.ops.baracuda.gatv2_score, graphs.gatv2_score)
    )
    torch.testing.assert_close(actual, expected)


def test_the_gated_dot_of_earlier_exports(device):
    sources, targets = ends = torch.randint(3, (2, 12), device=device)
    a, b, factors = (torch.randn(n, 2, 5, dtype=torch.float64, device=device) for n in (4, 3, 3))
    edges = bt.Graph.from_edges(ends, (4, 3))._edges(False)
    gates = torch.where(a[sources] + b[targets] > 0, 1, 0.25)
    actual = torch.ops.baracuda._gated_dot(a, b, factors, *edges, 0.25)
    torch.testing.assert_close(actual, (gates * factors[targets]).sum(-1))


def peak_bytes(run, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        run()
    return sum(max(event.self_cpu_memory_usage, 0) for event in recorded.events())  # No less.


@pytest.mark.parametrize("name", [name for name in CALLS if name != "sum by column"])
def test_memory_follows_nodes_times_features_plus_edges_times_heads(name, device):
    nodes, edges, row = 50, 40_000, (2, 512)
    graph = bt.Graph.from_edges(torch.randint(nodes, (2, edges), device=device), nodes)
    a, b = (torch.randn(nodes, *row, device=device) for _ in range(2))
    e = torch.randn(edges, row[0], 1, device=device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.numel()) or x, lambda x: x
    ):
        peak = peak_bytes(lambda: with_gradients(CALLS[name], graph, a, b, e), device)
    assert max(saved) <= 4 * edges
    assert peak <= edges * a[0].nbytes / 10


def test_only_what_backward_needs_is_saved(device):
    graph = graph_of([0, 1, 1], [1, 1, 0], 2, device)
    for wants_x, wants_weight in (True, False), (False, True):
        x = small_integers((2, 4), torch.float32).to(device).requires_grad_(wants_x)
        weight = x.new_ones(3).requires_grad_(wants_weight)
        out = bt.aggregate(x, graph, weight)
        saved = out.grad_fn.saved_tensors
        floats = [t.shape for t in saved if t is not None and t.is_floating_point()]
        assert floats == [weight.shape if wants_x else x.shape]


@every_call
def test_rows_that_are_not_the_graphs_are_refused(call, device):
    graph = graph_of([0, 1, 1], [1, 1, 0], 2, device)
    a, b, e = tables_for(graph, (2, 4))
    with pytest.raises(RuntimeError, match=r"baracuda\.\w+: .*graph's 2 sources, got shape \[1,"):
        call(graph, a[:1], b, e)
    with pytest.raises(RuntimeError, match="graph must be a Graph, got Tensor"):
        call(a, a, b, e)
    with pytest.raises(RuntimeError, match=r"same device, got .*meta"):
        call(graph.to("meta"), a, b, e)
