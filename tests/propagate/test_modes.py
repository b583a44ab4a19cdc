"""`propagate` in PyTorch's modes, beyond what its record reaches, and what it keeps of a call."""

import gc
import io
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from support.messages import WidestEdgeRow, dense, derivatives, leaf, random_edges
from torch import nn
from torch._dynamo.testing import AotEagerAndRecordGraphs, CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.export import Dim
from torch.overrides import BaseTorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import baracuda_torch as bt
from baracuda_torch._messages import cache

# Saved under PyTorch 2.11 from `Layer().double()`, with every size of dim 0 open. Never rewritten.
PINNED = Path(__file__).parents[1] / "data" / "propagate.pt2"


def fused(message, edge_index, size, **options):
    return bt.propagate(message, bt.Graph.from_edges(edge_index, size), must_fuse=True, **options)


class Layer(nn.Module):
    """Its tables are views of one tensor, and its message reads a Linear and a float."""

    def __init__(self, call=fused):
        super().__init__()
        self.call, self.scale = call, 0.5
        self.linear, self.gate = nn.Linear(4, 4), nn.LeakyReLU(0.2)

    def message(self, k_i, q_j, v_j, w):
        gates = self.gate(k_i + self.linear(q_j)).view(k_i.size(0), 2, -1) * w.unsqueeze(-1)
        return gates.flatten(1).sigmoid() * v_j * self.scale

    def forward(self, x, w, edge_index):
        k, q, v = x.chunk(3, -1)
        return self.call(self.message, edge_index, x.size(0), reduce="mean", k=k, q=q, v=v, w=w)


def inputs_on(device, nodes=11, edges=67):
    return leaf(device, nodes, 12), leaf(device, edges, 2), random_edges(device, nodes, edges)


def check_layer(layer, run, inputs, order=1):
    """`run` must equal `layer` on real rows, and have its gradients."""
    plain = Layer(dense).to(inputs[0])
    plain.load_state_dict(layer.state_dict())
    plain.scale = getattr(layer, "scale", plain.scale)
    actual = derivatives(run(*inputs), [*inputs[:2], *layer.parameters()], order)
    assert_close(actual, derivatives(plain(*inputs), [*inputs[:2], *plain.parameters()], order))


@pytest.fixture
def layer(device):
    torch.compiler.reset()
    return Layer().to(device, torch.float64)


@pytest.fixture
def traces(monkeypatch):
    made, traced = [], cache._traced
    monkeypatch.setattr(cache, "_traced", lambda *args: made.append(1) or traced(*args))
    return made


def test_one_trace_serves_new_lambdas_sizes_and_floats(traces, device):
    for step in range(1, 8):
        (x, w, edge_index), scale = inputs_on(device, 20 + step, 70 + step), 1 / step

        def message(x_j, w, shift):
            return (x_j * w[:, :1] * scale).clamp(min=shift) / len(x)  # noqa: B023

        tensors = {"x": x, "w": w, "shift": -step / 4}
        expected = dense(message, edge_index, len(x), **tensors)
        assert_close(fused(message, edge_index, len(x), **tensors), expected)
    assert len(traces) == 1


def test_a_plan_follows_what_the_message_reads(layer, device):
    inputs = inputs_on(device)
    check_layer(layer, layer, inputs, order=2)
    before = layer(*inputs)
    layer.gate.negative_slope = 0.9
    assert not torch.allclose(layer(*inputs), before)
    layer.gate.negative_slope = 0.2
    assert torch.equal(layer(*inputs), before)


@pytest.mark.parametrize("is_global", [False, True])
def test_hooks_are_called(is_global, device):
    gate, (x, _, edge_index) = nn.Tanh(), inputs_on(device)
    graph = bt.Graph.from_edges(edge_index, 11)
    call = partial(bt.propagate, lambda x_j: gate(x_j), graph, x=x)
    before = call()
    modules = nn.modules.module
    register = modules.register_module_forward_hook if is_global else gate.register_forward_hook
    with register(lambda module, args, out: out * 2):
        assert_close(call(), before * 2)


def test_nothing_of_a_call_is_kept_alive(device):
    def call():
        linear, (x, _, edge_index) = nn.Linear(12, 12).to(device).double(), inputs_on(device)
        graph, add = bt.Graph.from_edges(edge_index, 11), x[0].add
        bt.propagate(lambda x_j: linear(x_j).relu(), graph, x=x, must_fuse=True)
        bt.propagate(lambda x_j: add(x_j), graph, x=x)
        return [weakref.ref(x) for x in (linear, linear.weight, x, graph._sources, add.__self__)]

    call()
    gc.disable()
    try:
        with torch.no_grad():  # A new trace.
            assert [reference() for reference in call()] == [None] * 5
    finally:
        gc.enable()


def test_training_keeps_the_grouping_by_source(device):
    x, _, edge_index = inputs_on(device)
    graph = bt.Graph.from_edges(edge_index, 11)
    bt.propagate(lambda x_j: x_j.sin(), graph, x=x.detach())
    assert graph._kept is None
    bt.propagate(lambda x_j: x_j.sin(), graph, x=x)
    assert graph._kept is not None


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, BaseTorchFunctionMode])
def test_a_first_call_in_a_mode(mode, device):
    x, _, edge_index = inputs_on(device)

    def message(x_j, x_i):
        return x_j.cos() * x_i + torch.ones(12, dtype=x_j.dtype)

    with torch.device(device):
        expected = dense(message, edge_index, 11, x=x)
        with mode(), WidestEdgeRow(67) as widest:
            assert_close(fused(message, edge_index, 11, x=x), expected)
        assert widest.size == 0
        assert fused(message, edge_index, 11, x=x).requires_grad


def test_strict_ids_excuse_edges_that_were_already_skipped(layer, device):
    x, _, edge_index = inputs_on(device)
    graph = bt.Graph.from_edges(edge_index, 11)

    def message(x_j, x_i):
        return layer.linear(x_j[:, :4]) * (x_j.cumsum(-1) * x_i.cumsum(-1))[:, 4:8]

    expected = derivatives(dense(message, edge_index, 11, x=x), [x])
    with bt.strict_ids():
        assert_close(derivatives(bt.propagate(message, graph, x=x), [x]), expected)


def test_a_first_call_can_be_captured(cuda):
    x, w, edge_index = inputs_on(cuda)
    x, graph, scale = x.detach(), bt.Graph.from_edges(edge_index, 11), 0.5

    def message(x_j, w):
        return (x_j * w[:, :1]).tanh() * scale

    w, captured = w.detach(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        out = bt.propagate(message, graph, must_fuse=True, x=x, w=w)
    x.normal_()
    captured.replay()
    assert_close(out, dense(message, edge_index, 11, x=x, w=w))


def test_autocast(device):
    linear, (x, _, edge_index) = nn.Linear(12, 12, device=device), inputs_on(device)

    def message(x_j):
        return linear(x_j).relu()

    for casts in (False, True, False):
        with torch.autocast(device, torch.bfloat16, enabled=casts):
            out = fused(message, edge_index, 11, x=x.float(), reduce=None)
            assert_close(out, dense(message, edge_index, 11, x=x.float(), reduce=None))
        assert out.dtype == (torch.bfloat16 if casts else torch.float32)


@pytest.mark.parametrize("mode", [nullcontext, partial(WidestEdgeRow, 0)])
def test_checkpointing_when_a_float_and_a_mode_have_changed(mode, layer, device):
    def run(*inputs):
        with mode():
            out = checkpoint(layer, *inputs, use_reentrant=False)
        other = Layer().to(out)
        other.scale = 3.0
        other(*inputs)
        return out

    check_layer(layer, run, inputs_on(device))


def test_per_sample_gradients_of_parameters(layer, device):
    x, w, edge_index = inputs_on(device)
    x[-1].data.fill_(torch.nan)  # No edge reads it.

    def gradients(layer):
        def loss(parameters, x):
            return torch.func.functional_call(layer, parameters, (x, w, edge_index)).sin().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, torch.stack([x, -x]))

    parameters = dict(layer.named_parameters())
    assert_close(gradients(layer), gradients(Layer(dense)))


def test_no_grad_keeps_tangents_and_detach_drops_them(device):
    def message(x_j, x_i):
        with torch.no_grad():
            factor = x_i.sin()
        return x_j * factor

    x, _, edge_index = inputs_on(device)
    graph = bt.Graph.from_edges(edge_index, 11)
    for function in (message, lambda x_j, x_i: x_j * x_i.detach()):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.cos())
            results = bt.propagate(function, graph, x=dual), dense(function, edge_index, 11, x=dual)
            assert_close(*(forward_ad.unpack_dual(result).tangent for result in results))


def rows_by_edge(graph, edges):
    """The widths of the floats with a row for each edge that an FX graph computes."""
    calls = (node for node in graph.nodes if node.op == "call_function")
    fakes = (node.meta.get("val") for node in calls)
    floats = (x for x in fakes if torch.is_tensor(x) and x.is_floating_point() and x.dim())
    return {int(x.shape[1:].numel()) for x in floats if int(x.shape[0]) == edges}


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_is_fused(dynamic, layer, device):
    backend = AotEagerAndRecordGraphs()
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=dynamic)
    inputs = inputs_on(device)
    out = compiled(*inputs)
    assert_close(*(torch.autograd.grad(y.sum(), inputs[:2]) for y in (out, layer(*inputs))))
    for module in (*backend.fw_graphs, *backend.bw_graphs):
        assert rows_by_edge(module.graph, 67) <= {1, 2}
        assert "baracuda._formula" in module.code


def check_compiled(layer, compiled, inputs):
    leaves = [*inputs[:2], *layer.parameters()]
    results = compiled(*inputs), layer(*inputs)
    assert_close(*[(y, torch.autograd.grad(y.sin().sum(), leaves)) for y in results])


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)]
)
def test_new_sizes_and_floats_do_not_recompile(backend, layer, device):
    counter, counts = CompileCounterWithBackend(backend), []
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for nodes, edges, layer.scale in (11, 67, 0.5), (30, 90, 0.25), (17, 17, 2.0), (50, 9, 3.0):
        if backend != "eager" or edges >= nodes:  # Otherwise the Linear stays on the edges.
            inputs = inputs_on(device, nodes, edges)
            plain = partial(
                torch.func.functional_call, Layer(dense), dict(layer.named_parameters())
            )
            out, expected = compiled(*inputs), plain(inputs) * layer.scale * 2
            assert_close(*[(y, torch.autograd.grad(y.sum(), inputs[:2])) for y in (out, expected)])
            counts.append(counter.frame_count)
    assert len(set(counts)) == 1


@pytest.mark.inductor
def test_compiled_with_the_switch_on(layer, device):
    bt.enable()
    try:
        check_compiled(layer, torch.compile(layer, fullgraph=True), inputs_on(device))
    finally:
        bt.disable()


def scaled_dot(x_j, x_i):
    return (x_j * x_i).sum(-1, keepdim=True).tanh() * x_j / x_j.size(-1) ** 0.5


@pytest.mark.parametrize(
    ("message", "compiles"),
    [
        (scaled_dot, 1),
        (lambda x_j: abs(x_j[:, None].expand(-1, 2, -1)), 1),
        (lambda x_j, x_i: torch.mul(*(x_j + x_i).chunk(2, -1)), 2),
        (lambda x_j, x_i: x_j * (x_j * x_i).mean(-1, keepdim=True), 2),
    ],
)
def test_a_symbolic_width_stays_open_or_is_guarded(message, compiles, device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(fused, backend=counter, fullgraph=True, dynamic=True)
    for nodes, edges, width in (11, 67, 6), (13, 70, 6), (15, 80, 8):
        x, edge_index = leaf(device, nodes, width), random_edges(device, nodes, edges)
        expected = dense(message, edge_index, nodes, x=x)
        assert_close(compiled(message, edge_index, nodes, x=x), expected)
    assert counter.frame_count == compiles


def test_a_compiled_module_with_a_prepared_graph_under_checkpointing(device):
    class Message(nn.Linear):
        def forward(self, x_j, w):
            return abs(super().forward(x_j)) * w[:, :1]

    def program(graph, x, w):
        call = partial(bt.propagate, message, graph, must_fuse=True)
        return checkpoint(lambda x, w: call(x=x, w=w), x, w, use_reentrant=False)

    torch.compiler.reset()
    message, counter = Message(12, 5).to(device).double(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(program, backend=counter, fullgraph=True)
    for nodes, edges in (11, 67), (11, 80), (14, 90), (15, 95):  # Each count turns dynamic once.
        x, w, edge_index = inputs_on(device, nodes, edges)
        out = compiled(bt.Graph.from_edges(edge_index, nodes).for_training(), x, w)
        results = out, dense(message, edge_index, nodes, x=x, w=w)
        assert_close(*[(y, torch.autograd.grad(y.sum(), (x, w, message.weight))) for y in results])
    assert counter.frame_count == 3


def test_a_transform_inside_compiled_code(layer, device):
    def gradient(layer, x, w, edge_index):
        return torch.func.grad(lambda x: layer(x, w, edge_index).sin().sum())(x)

    inputs = [x.detach() for x in inputs_on(device)]
    compiled = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    assert_close(compiled(layer, *inputs), gradient(layer, *inputs))


def test_meta_tensors():
    x, _, edge_index = inputs_on("meta")
    out = fused(lambda x_j: x_j.sin() * torch.tensor(0.5), edge_index, 11, x=x, reduce=None)
    assert (out.shape, out.device) == ((67, 12), x.device)


def test_compiled_steps_that_do_not_fuse(device):
    def breaks(x_j, x_i):
        torch._dynamo.graph_break()
        return x_j * x_i

    def normalised(x_j, x_i):
        return norm(x_j * x_i) * x_j

    torch.compiler.reset()
    x, _, edge_index = inputs_on(device)
    graph, norm = bt.Graph.from_edges(edge_index, 11), nn.LayerNorm(12).to(x)
    for message in (breaks, normalised):
        compiled = torch.compile(bt.propagate, backend="aot_eager", fullgraph=message is not breaks)
        assert_close(compiled(message, graph, x=x), dense(message, edge_index, 11, x=x))
    with pytest.raises(RuntimeError, match="must_fuse.*layer_norm"):
        compiled(normalised, graph, x=x, must_fuse=True)


def test_a_graph_whose_size_comes_from_the_data(device):
    def program(call, x, edge_index):
        return call(scaled_dot, edge_index[:, edge_index[0] < 7], len(x), x=x)

    torch.compiler.reset()
    x, _, edge_index = inputs_on(device)
    compiled = torch.compile(program, backend="aot_eager", fullgraph=True)
    assert_close(compiled(fused, x, edge_index), program(dense, x, edge_index))


def exported(layer, inputs, strict=False):
    sizes = {0: Dim("nodes")}, {0: (edges := Dim("edges"))}, {1: edges}
    return torch.export.export(layer, inputs, dynamic_shapes=sizes, strict=strict)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_is_fused_and_loads(strict, layer, device):
    program, file = exported(layer, inputs_on(device), strict), io.BytesIO()
    torch.export.save(program, file)
    assert rows_by_edge(program.graph, 67) <= {1, 2}
    assert program.graph_module.code.count("_adjacency.default") <= 2  # Once for each end.
    file.seek(0)
    loaded = torch.export.load(file).module()
    check_layer(loaded, loaded, inputs_on(device, 30, 19), order=2)


def test_the_pinned_export_loads_and_differentiates():
    loaded = torch.export.load(PINNED).module()
    check_layer(loaded, loaded, inputs_on("cpu", 14, 40), order=2)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [("1 float", "2 float", "format version 1, got 2"), ("sigmoid", "unknown", "malformed")],
)
def test_a_malformed_formula_in_an_export_is_refused(old, new, words):
    loaded = torch.export.load(PINNED).module()
    for node in loaded.graph.nodes:
        if "_formula" in str(node.target):
            node.update_arg(len(node.args) - 1, node.args[-1].replace(old, new, 1))
    loaded.recompile()
    with pytest.raises(RuntimeError, match=f"baracuda.propagate: .*{words}"):
        loaded(*inputs_on("cpu"))
