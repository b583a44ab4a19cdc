"""``Graph`` as an object: building, reversing, saving, and its grouping by source."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from torch.utils._python_dispatch import TorchDispatchMode

import baracuda_torch as bt

SOURCES, TARGETS = [1, 0, -1, 2, 1, 0], [3, 0, 0, 3, 3, 7]


def make(device):
    return bt.Graph.from_edges(torch.tensor([SOURCES, TARGETS], device=device), (3, 4))


def train(graph, device):
    x = torch.tensor([1.0, 2.0, 4.0], device=device, requires_grad=True)
    sums = bt.aggregate(x, graph, torch.arange(1.0, 7.0, device=device))
    return sums, torch.autograd.grad(sums, x, torch.ones_like(sums))[0]


def assert_works(graph, device):
    assert (graph.num_sources, graph.num_targets, graph.num_edges) == (3, 4, 6)
    assert graph.device.type == device
    assert [x.tolist() for x in train(graph, device)] == [[2, 0, 0, 28], [2, 6, 4]]


def reloaded(graph, location=None, **options):
    file = io.BytesIO()
    torch.save(graph, file, **options)
    file.seek(0)
    return torch.load(file, map_location=location, weights_only=True)


def test_any_form_of_the_edges(device):
    edges = torch.tensor([SOURCES, TARGETS], device=device)
    for form in edges.int(), edges.T.contiguous().T, (edges[0].int(), edges[1]), list(edges):
        assert_works(bt.Graph.from_edges(form, (3, 4)), device)
    graph = bt.Graph.from_edges(edges, (3, 4))
    edges.zero_()
    assert_works(graph, device)


def test_from_csr_skips_edges_outside_the_offsets(device):
    offsets, sources = (torch.tensor(x, device=device) for x in ([1, 3, 3, 5], [0, 1, 2, 9, 0, 1]))
    x = torch.tensor([1.0, 2.0, 4.0], device=device)
    assert bt.aggregate(x, bt.Graph.from_csr(offsets, sources, 3), reduce="mean").tolist() == [
        3,
        0,
        1,
    ]


def test_strict_ids_refuse_only_what_the_caller_wrote():
    lenient, before = make("cpu"), torch.ops.baracuda._set_strict_ids(True)
    try:
        with pytest.raises(RuntimeError, match=r"sources must be in \[0, 3\), got -1"):
            make("cpu")
        assert bt.Graph.from_csr(torch.tensor([1, 2]), torch.tensor([0, 0, 0]), 1).num_edges == 3
        x, weight = torch.ones(3, 2, requires_grad=True), torch.ones(6, requires_grad=True)
        for reduce in "mean", "max":
            bt.aggregate(x, reloaded(lenient), weight, reduce=reduce).sum().backward()
    finally:
        torch.ops.baracuda._set_strict_ids(before)


def test_segments_and_the_reverse_skip_an_edge_with_either_end_bad(device):
    graph, ones = make(device), torch.ones(6, device=device)
    assert bt.segment_sum(ones, graph.by_target).tolist() == [1, 0, 0, 3]
    assert bt.segment_sum(ones, graph.by_source).tolist() == [1, 2, 1]
    assert graph.by_target.order[:4].tolist() == [1, 0, 3, 4]
    assert bt.aggregate(ones[:4], graph.reverse(), ones.cumsum(0)).tolist() == [2, 6, 4]
    assert_works(graph.reverse().reverse(), device)


@pytest.mark.parametrize(
    ("rule", "build"),
    [
        (r"\[2, E\], got \[6, 2\]", lambda e: bt.Graph.from_edges(e.T, 3)),
        ("pair of tensors, got tuple", lambda e: bt.Graph.from_edges((*e, e[0]), 3)),
        ("must be a tensor, got list", lambda e: bt.Graph.from_edges(e.tolist(), 3)),
        ("number or a pair", lambda e: bt.Graph.from_edges(e, (3, 3, 3))),
        ("integer, got 2.5", lambda e: bt.Graph.from_edges(e, 2.5)),
        (f"at most .*got {2**40}", lambda e: bt.Graph.from_edges(e, 2**40)),
        ("one more than the targets", lambda e: bt.Graph.from_csr(e[0, :0], e[0], 3)),
        ("1-D", lambda e: bt.Graph.from_csr(e[0], e, 3)),
    ],
)
def test_bad_input_is_refused(rule, build, device):
    with pytest.raises(RuntimeError, match=rf"baracuda\.Graph.*{rule}"):
        build(torch.tensor([SOURCES, TARGETS], device=device))


def test_moves_copies_and_loads(device):
    for graph in make(device), make(device).for_training():
        assert_works(graph, device)
        assert_works(graph.to("cpu"), "cpu")
        assert_works(graph.to("cpu").to(device), device)
        assert_works(copy.deepcopy(graph), device)
        assert_works(pickle.loads(pickle.dumps(graph)), device)
        assert_works(reloaded(graph, "cpu"), "cpu")
        assert_works(reloaded(graph, _use_new_zipfile_serialization=False), device)
    assert repr(graph.to("cpu")) == "Graph(num_sources=3, num_targets=4, num_edges=6, device='cpu')"


def test_the_pinned_file_loads(device):
    """It holds ``make("cpu").for_training()``, saved under PyTorch 2.11, and is never rewritten."""
    path = Path(__file__).parents[1] / "data" / "graph.pt"
    assert_works(torch.load(path, map_location=device, weights_only=True), device)


DAMAGE = {
    "a later version": lambda s: {"version": 2},
    "other edges": lambda s: {"sources": s["sources"].flip(0)},
    "fewer sources": lambda s: {"num_sources": 2, "by_source": None},
    "a target visited twice": lambda s: {"by_target": s["by_target"][[*range(26), 25, 27, 28]]},
    "the other grouping": lambda s: {"by_source": s["by_source"].flip(0)},
    "cut short": lambda s: {"by_target": s["by_target"][1:]},
    "missing": lambda s: {"targets": None},
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_refused(damage, device, monkeypatch):
    state = make("cpu").for_training().__getstate__()
    monkeypatch.setattr(bt.Graph, "__getstate__", lambda _: state | damage(state))
    with pytest.raises(bt.InvalidProblemError, match=r"baracuda\.Graph"):
        reloaded(make("cpu"), device)


def test_a_damaged_file_in_the_old_format_is_refused_at_its_first_use(device):
    damaged = make(device)
    damaged._sources = damaged._sources.flip(0)
    graph = reloaded(damaged, _use_new_zipfile_serialization=False)
    with pytest.raises(bt.InvalidProblemError, match="a damaged one"):
        bt.aggregate(torch.ones(3, device=device), graph)


class Groupings(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.baracuda._adjacency.default
        return op(*args, **(kwargs or {}))


def test_only_training_groups_by_source_and_only_once(device):
    with Groupings() as groupings:
        graph, x = make(device), torch.ones(3, device=device, requires_grad=True)
        with torch.no_grad():
            bt.aggregate(x, graph)
        bt.aggregate(x.detach(), graph, x.repeat(2)).sum().backward()
        assert groupings.count == 1
        for _ in range(2):
            assert_works(graph, device)
        assert groupings.count == 2


def test_a_grouping_made_in_a_mode_does_not_outlive_it(device):
    with torch.inference_mode():
        graph = make(device)
        graph.reverse()
    assert_works(graph, device)
    graph = make(device)
    torch.func.grad(lambda x: bt.aggregate(x, graph).sum())(torch.ones(3, device=device))
    assert_works(graph, device)


def test_a_grouping_made_in_a_capture_or_on_another_stream(cuda):
    graph, replay = make(cuda), torch.cuda.CUDAGraph()
    x = torch.ones(3, device=cuda, requires_grad=True)
    with torch.cuda.graph(replay):
        bt.aggregate(x, graph)
    assert_works(graph, cuda)

    graph, busy = make(cuda), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(50_000_000)
        bt.aggregate(x, graph)
    assert_works(graph, cuda)


class Layers(torch.nn.Module):
    def forward(self, x, graph):
        scores = bt.edge_dot(x, x, graph) + bt.gatv2_score(x, x, x[0], graph)
        return bt.aggregate(bt.graph_attention(x, graph, scores), graph, reduce="mean")


def random_inputs(nodes, edges, device):
    graph = bt.Graph.from_edges(torch.randint(nodes, (2, edges), device=device), nodes)
    return torch.randn(nodes, 3, device=device, requires_grad=True), graph


def assert_same_as_eager(program, x, graph):
    outputs = [f(x, graph) for f in (program, Layers(), program)]
    results = [(out, *torch.autograd.grad(out.square().sum(), x)) for out in outputs]
    torch.testing.assert_close(results[::2], [results[1]] * 2)


def test_passes_into_compiled_code_which_compiles_once(device):
    torch.compiler.reset()
    compiled = torch.compile(Layers(), backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(*random_inputs(7, 20, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(compiled, *random_inputs(12, 300, device))
    x, graph = random_inputs(9, 30, device)
    assert_same_as_eager(compiled, x, graph.for_training())


@pytest.mark.parametrize("strict", [False, True])
def test_passes_into_exported_code(strict, device):
    shapes = [{0: Dim.DYNAMIC}, [{0: Dim.DYNAMIC}] * 3 + [Dim.DYNAMIC] * 2]
    inputs, file = random_inputs(7, 20, device), io.BytesIO()
    torch.export.save(
        torch.export.export(Layers(), inputs, dynamic_shapes=shapes, strict=strict), file
    )
    program = torch.export.load(file).module()
    x, graph = random_inputs(12, 300, device)
    assert_same_as_eager(program, x, graph)
    assert_same_as_eager(program, x, graph.for_training())
