"""Layers that users write: whatever they do with gathered rows, they get PyTorch's result."""

import contextlib
import copy
import dataclasses
import enum
import functools
import gc
import math
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from switch.both_ways import assert_alike, assert_unchanged, calls, largest_tensor, with_gradients
from torch import nn
from torch.nn import functional
from torch_geometric.nn import MLP, MessagePassing
from torch_geometric.utils import degree, scatter, softmax

import baracuda_torch as bt
from baracuda_torch._core.torch_private import jit_script
from baracuda_torch._messages import cache
from baracuda_torch._messages.planning import copies
from baracuda_torch._switch import thresholds

pytestmark = [
    pytest.mark.usefixtures("any_size", "fresh_plans"),
    pytest.mark.filterwarnings("ignore"),
]

N, E, H, F = 9, 40, 2, 10


Kind = enum.Enum("Kind", "ROWS SUM PRODUCT")


@dataclasses.dataclass
class Settings:
    kind: Kind = Kind.PRODUCT
    slope: float = 0.3
    dims: tuple = (-1,)


class Layer(MessagePassing):
    """Its message is `formula(layer, j, i, w, full, index)`."""

    def __init__(self, formula, device, aggr="sum", dtype=torch.float64, nodes=N, edges=E):
        super().__init__(aggr, node_dim=0)
        self.formula, self.settings, self.factors = formula, Settings(), {"half": [0.5]}
        self.att = nn.Parameter(torch.randn(1, H, F))
        self.mlp = nn.Sequential(nn.Linear(3 * F, F), nn.ReLU(inplace=True), nn.Linear(F, F))
        self.normed, self.lin = MLP([F, F, F], dropout=0.3), nn.Linear(F, 3 * F)
        self.to(device, dtype)
        self.resize(nodes, edges)

    def resize(self, nodes, edges):
        shapes = (nodes, H, F), (edges, H, 1), (edges, H, F)
        self.leaves = [self.att.new_empty(x).normal_().requires_grad_() for x in shapes]
        self.original_edges = torch.randint(nodes, (2, edges), device=self.att.device)

    def run(self):
        self.x, self.w, self.full = (leaf.clone() for leaf in self.leaves)
        self.edges, self.extra = self.original_edges.clone(), []
        return self.propagate(self.edges, x=self.x, w=self.w, full=self.full)

    def gradients(self, output):
        return with_gradients([output, self.extra], [*self.leaves, *self.parameters()])

    def forward(self):
        return self.gradients(self.run())

    def message(self, x_j, x_i, w, full, index):
        return self.formula(self, x_j, x_i, w, full, index)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.tensor(x.tolist(), dtype=x.dtype, device=x.device) * x * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def scripted(x: torch.Tensor) -> torch.Tensor:
    return x.sin() * x


def attend(j, scores, index):
    return j * softmax(scores, index, num_nodes=N).unsqueeze(-1)


def gated_thirds(s, j, i, w, full, index):
    a, b, c = (s.lin(j) * torch.cat([full, full, full], -1)).chunk(3, dim=-1)
    return a.sigmoid() * b + c * w


def accumulated(s, j, i, w, full, index):
    out = j * w
    out += full
    return out.relu_()


def scaled_without_grad(s, j, i, w, full, index):
    with torch.no_grad():
        scale = (j * i).sigmoid()
    return j * scale


def normalised(s, j, i, w, full, index):
    scale = degree(index, N, j.dtype).pow(-0.5)
    scale[scale == float("inf")] = 0
    scale.masked_fill_(scale < 0.25, 2)
    return j * scale[index].view(-1, 1, 1)


def fills_a_view(s, j, i, w, *_):
    scale = w * 2
    flat = scale.view(-1, H)
    scale[scale < 0] = 0
    return j * flat.unsqueeze(-1)


class Idioms(MessagePassing):
    """Its message uses what newer releases of Python compile in new ways."""

    def forward(self, x, edges):
        return self.propagate(edges, x=x)

    def message(self, x_j, x_i):
        if x_i is None or not all(x.dim() == 2 for x in (x_j, x_i)):
            raise ValueError
        with torch.no_grad():
            scale = x_i.sigmoid()
        return sum([super(Idioms, self).message(x_j) * k for k in range(3)]) * super().message(
            scale
        )


# No tensor of edges x features is made.
FUSING = {
    "rows": lambda s, j, *_: j,
    "weighted": lambda s, j, i, w, *_: w.expand_as(j) * j,
    "weighted twice": lambda s, j, i, w, *_: s.factors["half"][0] * (w * j) * w.exp(),
    "by a number": lambda s, j, *_: torch.mul(j, 3),
    "by a narrower float": lambda s, j, i, w, *_: j * w.float(),
    "divided": lambda s, j, i, w, *_: j / (w.abs() + 1),
    "viewed": lambda s, j, i, w, *_: (j * w).view(j.size(0), -1),
    "viewed, then added": lambda s, j, i, w, *_: (j * w).view(-1, H * F) + i.flatten(1),
    "viewed across heads": lambda s, j, i, w, *_: (
        (j * w).view(-1, 4, 5) * i.view(-1, 4, 5)[..., :1]
    ),
    "viewed by the present size": lambda s, j, i, w, *_: (j * w).view(40, -1),
    "sliced": lambda s, j, i, w, *_: (j * w)[:, :, 2:7].tanh() - i[:, -1, None, :5],
    "product of both ends": lambda s, j, i, *_: i * j,
    "factor for each column": lambda s, j, *_: j * s.att,
    "sum with alpha": lambda s, j, i, *_: torch.add(i, j, alpha=2),
    "rounded": lambda s, j, i, *_: (j + i).half().double().detach() * j,
    "clamped": lambda s, j, i, *_: (j - i).clamp(-0.5, 0.5) ** 2 / math.sqrt(j.size(-1)),
    "chosen": lambda s, j, i, w, *_: torch.where(j > i, j, 0.0).masked_fill(w < 0, 2),
    "chosen by a method": lambda s, j, i, *_: j.where(j > 0, i),
    "activations": lambda s, j, i, *_: (
        functional.gelu(j, approximate="tanh") + functional.elu(i, 2)
    ),
    "through data": lambda s, j, i, *_: j * i.data,
    "by an Enum": lambda s, j, i, *_: j if s.settings.kind in (Kind.ROWS, Kind.SUM) else j * i,
    "random edges": lambda s, j, *_: j * (torch.rand(len(j), 1, 1, device=j.device) > 0.5),
    "detached": lambda s, j, i, *_: j * i.detach(),
    "without grad": scaled_without_grad,
    "degree": lambda s, j, i, w, full, index: j / degree(index, N, j.dtype)[index].view(-1, 1, 1),
    "degree, filled in place": normalised,
    "NumPy's numbers": lambda s, j, *_, h=np.int64(H): (  # noqa: B008
        j.view(-1, h, F) / np.sqrt(j.size(-1)) * np.log(len(j))
    ),
    "activation built in place": lambda s, j, i, *_: nn.LeakyReLU(0.2)(j + i),
    "finfo and Size": lambda s, j, *_: j.view(torch.Size([-1, H, F])) + torch.finfo(j.dtype).eps,
    "dot attention": lambda s, j, i, w, full, index: attend(j, (i * j).sum(s.settings.dims), index),
    "additive attention": lambda s, j, i, w, full, index: attend(
        j, (s.att * functional.leaky_relu(i + j, s.settings.slope)).sum(dim=-1), index
    ),
    "attention for each feature": lambda s, j, i, w, full, index: softmax(j - i, index) * j,
    "mean over heads": lambda s, j, i, *_: (j * i).mean(1)[:, :3],
    "Linear": lambda s, j, i, *_: s.lin(j).sigmoid() * s.lin(i),
    "partial": functools.partial(lambda scale, s, j, *_: j * scale, 0.25),
}
# Some of it runs on real rows, or an argument has that size.
PARTLY_FUSING = {
    "edge features": lambda s, j, i, w, full, *_: (j + full).relu(),
    "edited in place": accumulated,
    "split": gated_thirds,
    "MLP": lambda s, j, i, w, full, *_: s.mlp(torch.cat([i, j, full], -1)),
    "difference": lambda s, j, i, w, full, *_: s.mlp(torch.cat([i, j - i, j], -1)),
    "BatchNorm and dropout": lambda s, j, i, *_: s.normed((j + i)[:, 0]) * j[:, 1],
    "dropout of a slice": lambda s, j, i, *_: functional.dropout(j[..., ::2], 0.5) * i[..., :5],
    "any other call": lambda s, j, i, *_: (
        (j * i).cumsum(-1).max(1, True).values * torch.rand_like(j)
    ),
    "stored": lambda s, j, i, w, *_: stores(s, j + i) * j,
}


def stores(layer, x):
    layer.kept = x
    return x


def sets_data(s, j, *_):
    s.last = torch.zeros(1, dtype=j.dtype, device=j.device)
    s.last.data = j
    return j * s.last.sum()


def rounds_through_data(s, j, i, *_):
    total = i + j
    j.data = j.data.round()
    return total * j


def catches(s, j, *_):
    try:
        return j.numpy()
    except BaseException:
        return j * 2


def counts_globally(s, j, *_):
    global CALLS
    CALLS += 1
    return j


CALLS = 0
DECLINED = {
    "table edited": lambda s, j, *_: (s.x.mul_(2), j)[1],
    "table edited through data": lambda s, j, i, w, *_: (s.x.data.zero_(), j * w)[1],
    "sources edited": lambda s, j, i, *_: (s.edges.data[0].zero_(), j.detach() + i.detach())[1],
    "rows edited after their product": lambda s, j, *_: (j * 2, j.add_(1))[0],
    "edited through a view": lambda s, j, i, w, *_: (j[:, 0].zero_(), j * w)[1],
    "filled under a view": fills_a_view,
    "detached in place": lambda s, j, i, *_: (i + j) * j.detach_(),
    "rounded through data": rounds_through_data,
    "given as data": sets_data,
    "kept in a list": lambda s, j, i, *_: (s.extra.append(i), j)[1],
    "identity": lambda s, j, i, w, *_: j * (2 if w is s.w else 3),
    "exact type": lambda s, j, *_: j * (2 if type(j) is torch.Tensor else 3),
    "caught": catches,
    "branch on a value": lambda s, j, *_: j if j.sum() > 0 else -j,
    "first rows": lambda s, j, *_: j * j[:50].size(0),
    "statistics updated": lambda s, j, *_: functional.batch_norm(
        j, s.w.detach()[0, :, 0], s.w.detach()[1, :, 0], training=True
    ),
    "strides": lambda s, j, *_: j * j.stride(0) * j.is_contiguous(),
    "custom Function": lambda s, j, i, w, *_: Cube.apply(j * w),
    "TorchScript": lambda s, j, *_: jit_script(scripted)(j),
    "compiled": lambda s, j, *_: torch.compile(scripted, backend="eager", fullgraph=True)(j),
    "vmap": lambda s, j, *_: torch.vmap(torch.sin)(j),
    "gradient hook": lambda s, j, *_: (j.register_hook(lambda grad: 2 * grad), j)[1],
    "gradient of the rows": torch.enable_grad()(
        lambda s, j, i, *_: torch.autograd.grad((i * j).sin().sum(), j, create_graph=True)[0]
    ),
    "copied": lambda s, j, i, *_: pickle.loads(pickle.dumps(copy.deepcopy(j.detach()))) * i,
    "printed": lambda s, j, *_: j * len(f"{j}"),
}


@pytest.mark.parametrize("name", FUSING)
def test_message_fuses(name, device):
    layer = Layer(FUSING[name], device, edges=40 if "present" in name else 200)
    assert_unchanged(layer)
    assert calls("fused", "Layer") and not calls("declined", "Layer")
    with bt.enable():
        layer.leaves[2] = layer.leaves[2][:, :1, :1].detach().requires_grad_()
        rows = layer.original_edges.shape[1] * H * F
        assert "heads" in name or largest_tensor(lambda: layer.run().sum().backward()) < rows * 8


@pytest.mark.parametrize("name", PARTLY_FUSING)
def test_message_fuses_in_part(name, device):
    layer = Layer(PARTLY_FUSING[name], device)

    def program():
        fresh = copy.deepcopy(layer)
        return fresh(), list(fresh.buffers()), torch.rand(3, device=device)

    assert_unchanged(program)
    assert calls("fused", "Layer") and not calls("declined", "Layer")


@pytest.mark.parametrize("name", DECLINED)
def test_message_is_declined(name, device):
    assert_unchanged(Layer(DECLINED[name], device))
    assert calls("declined", "Layer") == 1


def test_a_side_effect_happens_once_for_each_call(device):
    layer, before = Layer(counts_globally, device), CALLS
    with bt.enable():
        layer(), layer()
    assert before + 2 == CALLS and calls("declined", "a store to a global") == 2


@pytest.mark.parametrize("aggr", ["mean", "max", "min", "std", "softmax", ["mean", "max", "var"]])
@pytest.mark.parametrize("name", ["rows", "weighted", "product of both ends"])
def test_aggregation(aggr, name, device):
    layer = Layer(lambda *args: FUSING[name](*args).flatten(1), device, aggr)
    layer.leaves[0].data.round_()  # Ties, also with the zeros that PyTorch starts from.
    assert_unchanged(layer)
    assert calls("fused", "Layer") and not calls("declined", "Layer")


@pytest.mark.parametrize(
    ("aggr", "launches"), [("softmax", 2), ("std", 1), (["sum", "max", "min", "std"], 1)]
)
def test_aggregations_of_one_message_share_their_passes(aggr, launches, device):
    layer = Layer(lambda s, j, i, *_: (j + i).relu().flatten(1), device, aggr)
    layer.original_edges.clamp_(min=1)  # One node has no edges.
    assert_unchanged(layer)
    with bt.enable(), torch.profiler.profile() as profile:
        layer.run()
    assert sum(x.name.startswith("baracuda::_formula") for x in profile.events()) == launches


@pytest.mark.parametrize("edit", [None, "in place", "through data"])
def test_layers_share_a_copy_of_edge_features_only_while_it_is_equal(edit, device, monkeypatch):
    if device == "cuda":
        monkeypatch.setattr(copies, "_LEAST_SHARED_BYTES", 0)
    layer = Layer(PARTLY_FUSING["edge features"], device)
    saved = []

    def note(x):
        saved.extend([x.data_ptr()] * (x.shape == (E, H, F)))
        return x

    def program():
        x, w, full = (leaf * 1 for leaf in layer.leaves)
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            for _ in range(3):
                x = layer.propagate(layer.original_edges, x=x, w=w, full=full).tanh()
                if edit:
                    (full if edit == "in place" else full.data).neg_()
        full.detach().zero_()
        return with_gradients(x, layer.leaves)

    assert_unchanged(program)
    assert len(set(saved)) == (3 if edit else 1)


@pytest.mark.parametrize("spelling", ["index_add_", "scatter_add", "scatter"])
def test_own_aggregate_is_fused(spelling, device):
    class Own(Layer):
        def aggregate(self, inputs, index, dim_size):
            if spelling == "scatter":
                return 2 * super().aggregate(inputs, index, dim_size=dim_size)
            start = inputs.new_ones(dim_size, *inputs.shape[1:])
            if spelling == "index_add_":
                return start.index_add_(0, index, inputs)
            return start.scatter_add(0, index.view(-1, 1, 1).expand_as(inputs), inputs)

        def update(self, inputs, x):
            self.extra.append(x)
            return inputs + x

    assert_unchanged(Own(FUSING["weighted"], device))
    assert calls("fused", "aggregate") == 1


def test_messages_into_both_ends(device):
    class BothWays(Layer):
        def aggregate(self, inputs, edge_index, size_i, size_j):
            sources, targets = edge_index
            return scatter(inputs, targets, 0, size_i) - scatter(inputs, sources, 0, size_j, "mean")

    assert_unchanged(BothWays(FUSING["weighted"], device))
    assert calls("fused") == 2


def test_ids_in_update_and_a_softmax_at_the_sources(device):
    class Outgoing(Layer):
        def message(self, x_j, w, edge_index_j):
            return x_j * softmax(w, edge_index_j)

        def update(self, inputs, index, edge_index_j):
            self.extra += index, edge_index_j
            return inputs

    layer = Outgoing(None, device)
    for layer.flow in ("source_to_target", "target_to_source"):
        assert_unchanged(lambda: (layer.run(), layer.extra))
        assert calls("fused", "aggregate") == 1


def test_a_method_that_takes_adj_t_is_left_to_pytorch_geometric(device):
    class Sparse(Layer):
        def update(self, inputs, adj_t):
            return inputs

    assert_unchanged(Sparse(FUSING["rows"], device), may_raise=True)
    assert calls("declined", "adj_t") == 1


class Pair(MessagePassing):
    def forward(self, x, edges):
        return self.propagate(edges, x=x)

    def message(self, x_j, x_i):
        return x_j * x_i.sin()


@pytest.mark.parametrize("kind", [tuple, list])
@pytest.mark.parametrize("method", ["_jinja_propagate", "_orig_propagate"])
def test_a_pair_under_target_to_source(method, kind, device):
    """PyTorch Geometric's two versions of `propagate` pick different halves."""
    layer, edges = Pair(flow="target_to_source"), torch.randint(N, (2, E), device=device)
    x = kind(torch.randn(N, F, device=device, requires_grad=True) for _ in range(2))
    assert_unchanged(lambda: with_gradients(getattr(layer, method)(edges, x=x), x))
    assert calls("fused", "Pair") == 1


def test_a_sum_into_a_transposed_table_has_pytorchs_strides(device):
    class Transposed(Layer):
        def aggregate(self, inputs, index):
            return self.x.mT.contiguous().mT.index_add(0, index, inputs)

    assert_unchanged(Transposed(FUSING["weighted"], device))
    assert calls("fused", "aggregate") == 1


def test_a_reshaped_result_is_no_view(device):
    layer = Layer(FUSING["viewed"], device)

    def program():
        with torch.no_grad():
            output = layer.run()
        output += layer.att.flatten()
        return layer.gradients(output), layer.run().detach_()

    assert_unchanged(program)
    assert calls("fused", "aggregate") == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "formula",
    [
        lambda s, j, i, *_: torch.where(j == 0.1, i, 0),
        lambda s, j, i, *_: i.double() * (j > 0.1),
        lambda s, j, i, *_: i * (j <= torch.tensor(0.1, dtype=torch.float64, device=j.device)),
        lambda s, j, i, *_: j.clamp(0.1, 0.1).double(),
    ],
)
def test_a_number_is_compared_in_the_tensors_dtype(formula, dtype, device):
    layer = Layer(formula, device, dtype=dtype, edges=N)
    layer.original_edges[:] = torch.arange(N)  # With one edge for each node, no sum rounds.
    layer.leaves[0].data.fill_(0.1)
    assert_unchanged(layer)
    assert calls("fused", "a formula") == 1


@pytest.mark.parametrize("edited", ["x", "w", "full", "att", "output", "kept"])
@pytest.mark.parametrize(
    "formula",
    [
        lambda s, j, i, w, full, _: (stores(s, w * 1) + j + full + s.att).sin(),
        lambda s, j, i, w, full, _: j * stores(s, w + 1).exp(),
        lambda s, j, i, w, full, index: attend(j, stores(s, (i * j).sum(-1)), index),
        lambda s, j, i, w, full, index: j * (2 * stores(s, softmax(w, index))),
        lambda s, j, i, w, full, _: s.mlp(torch.cat([i, j, stores(s, full)], -1)),
        lambda s, j, i, w, full, _: j * stores(s, w).squeeze(-1).clone().view(-1, H, 1),
        lambda s, j, i, w, full, _: j * (i * stores(s, full) > 0) + j * (j * w).detach(),
        lambda s, j, i, w, full, _: j * stores(s, full).mT.flatten(1).view(-1, H, F),
    ],
)
def test_what_pytorch_does_not_save_may_be_overwritten(formula, edited, device):
    layer = Layer(formula, device)

    def program():
        fresh = copy.deepcopy(layer)
        output = fresh.run()
        with torch.no_grad():
            (output if edited == "output" else getattr(fresh, edited)).mul_(3)
        return fresh.gradients(output)

    assert_unchanged(program)
    assert calls("fused", "Layer")


def test_stored_rows_have_their_whole_gradient(device):
    layer = Layer(lambda s, j, i, w, *_: stores(s, j) * w + j.sin(), device)
    assert_unchanged(lambda: with_gradients(layer.run(), [layer.kept]))
    assert calls("fused", "Layer")


def test_a_nan_in_an_unread_row_does_not_reach_a_linear(device):
    layer = Layer(FUSING["Linear"], device)
    layer.original_edges.clamp_(min=1)
    layer.leaves[0].data[0] = torch.nan
    _, gradients = assert_unchanged(layer)
    assert calls("fused") and all(x is None or x.isfinite().all() for x in gradients)


@pytest.mark.parametrize(
    "second", [300.0, torch.full((E, 1, 1), 300.0).half()], ids=["number", "tensor"]
)
def test_float16_factors_are_not_multiplied_together(second, device):
    second = second.to(device) if isinstance(second, torch.Tensor) else second
    layer = Layer(lambda s, j, i, w, *_: j * (w * 0 + 300) * second, device, dtype=torch.float16)
    layer.leaves[0].data /= 1000
    with bt.enable():
        assert layer.run().isfinite().all() and calls("fused")


CHANGES = {
    "a float": lambda s: setattr(s.settings, "slope", 0.7),
    "a list": lambda s: s.factors["half"].insert(0, 3.0),
    "the function": lambda s: setattr(s, "formula", FUSING["rows"]),
    "a method": lambda s: setattr(s, "message", lambda x_j, **_: x_j.cos()),
    "a submodule": lambda s: s.mlp.__setitem__(1, nn.Tanh()),
    "a submodule's forward": lambda s: setattr(s.mlp[1], "forward", torch.sin),
    "a submodule's hook": lambda s: s.mlp[0].register_forward_hook(lambda *args: -args[2]),
    "a layer's hook": lambda s: s.register_message_forward_hook(lambda *args: -args[2]),
    "the aggregation": lambda s: setattr(s, "aggr_module", type(s)(None, "cpu", "max").aggr_module),
    "evaluation": lambda s: s.eval(),
    "the flow": lambda s: setattr(s, "flow", "target_to_source"),
    "a frozen weight": lambda s: s.leaves.__setitem__(0, s.leaves[0] * 0 + 1),
    "the sizes": lambda s: s.resize(23, 17),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_plan_follows_the_program(change, device):
    def formula(s, j, i, w, full, index):
        rows = s.mlp(torch.cat([i, j, full], -1)) * s.factors["half"][0]
        return functional.dropout(
            functional.leaky_relu(rows + j, s.settings.slope), 0.5, s.training
        )

    layer = Layer(formula, device)

    def program():
        fresh = copy.deepcopy(layer)
        first = fresh()
        CHANGES[change](fresh)
        return first, fresh()

    assert_unchanged(program)
    assert calls("fused", "Layer")


def test_a_plan_of_many_calls_needs_more_edges(device, monkeypatch):
    least = {device: [thresholds.Least(100 * H * F)]}
    monkeypatch.setitem(thresholds.THRESHOLDS, "planned call", least)
    messages = lambda s, j, i, *_: (i + j).tanh() * j, PARTLY_FUSING["MLP"]
    short, long = (Layer(x, device, edges=120) for x in messages)
    assert_unchanged(lambda: (short(), long(), long()))
    assert (calls("fused"), calls("declined", "so many calls")) == (1, 2)
    long.resize(N, 400)
    assert_unchanged(long)
    assert calls("fused", "a formula") == 1


def test_a_formula_needs_more_edges_than_a_sum_that_spares_as_much(device, monkeypatch):
    least = {device: [thresholds.Least(70 * H * F)]}
    monkeypatch.setitem(thresholds.THRESHOLDS, "planned call", least)
    messages = lambda s, j, i, w, *_: j * w, lambda s, j, *_: j.tanh()
    weighted, formula = (Layer(x, device, edges=120) for x in messages)
    assert_unchanged(lambda: (weighted(), formula()))
    assert (calls("fused", "aggregate"), calls("declined", "so many calls")) == (1, 1)
    formula.resize(N, 200)
    assert_unchanged(formula)
    assert calls("fused", "a formula") == 1


def test_a_sum_keeps_the_dtype_that_it_names_under_autocast(device):
    layer = Layer(lambda s, j, i, *_: (j * i).sum(-1, dtype=j.dtype), device, dtype=torch.bfloat16)
    with bt.enable(), torch.autocast(device, torch.bfloat16):
        assert layer.run().dtype == torch.bfloat16 and calls("fused")


def test_int32_ids(device):
    layer = Layer(FUSING["dot attention"], device)
    expected = layer()
    layer.original_edges = layer.original_edges.int()
    with bt.enable():
        assert_alike(layer(), expected)
    assert calls("fused", "aggregate") == 1


def test_new_sizes_floats_and_lambdas_need_no_new_trace(device, monkeypatch):
    class Annealed(Layer):
        pass

    traces, traced = [], cache._traced
    monkeypatch.setattr(cache, "_traced", lambda *args: traces.append(1) or traced(*args))
    layer = Annealed(None, device)

    def program():
        results = []
        for step in range(20):
            layer.formula = lambda s, j, i, *_, heat=1 / (step + 1): (j * i / heat).tanh() / len(j)
            layer.resize(30 + step, 100 + step)
            results.append(layer())
        return results

    assert_unchanged(program)
    assert calls("fused", "Annealed") == 20 and len(traces) <= 5


def test_a_plan_keeps_no_layer_or_tensor_alive(device):
    layer = Layer(PARTLY_FUSING["MLP"], device)
    with bt.enable():
        layer()
    references = [weakref.ref(x) for x in (layer, layer.x, layer.edges, layer.mlp[0].weight)]
    del layer
    gc.collect()
    assert calls("fused") and [reference() for reference in references] == [None] * 4


@pytest.mark.parametrize("owner", ["layer", "part"])
def test_a_plan_keeps_no_parametrized_module_alive(owner, device):
    layer = Layer(lambda s, j, *_: s.lin(j * s.att), device)
    module, name = (layer, "att") if owner == "layer" else (layer.lin, "weight")
    nn.utils.parametrize.register_parametrization(module, name, nn.Tanh())
    assert_unchanged(layer)
    reference = weakref.ref(module)
    del layer, module
    gc.collect()
    assert calls("fused") + calls("declined", "Layer") and reference() is None


def test_threads_trace_one_at_a_time(device, monkeypatch):
    """A fake mode restores a flag that all threads share, so two at once could leave it set."""
    together, met, plan = threading.Barrier(2), [], cache.planner.plan

    def waiting(*args):
        with contextlib.suppress(threading.BrokenBarrierError):
            met.append(together.wait(0.3))
        return plan(*args)

    monkeypatch.setattr(cache.planner, "plan", waiting)
    layers = [Layer(FUSING[name], device) for name in ("rows", "weighted")]
    with bt.enable(), ThreadPoolExecutor(2) as pool:
        list(pool.map(Layer.run, layers))
    assert calls("fused") == 2 and not met


def test_comprehensions_super_and_with(device):
    layer, edges = Idioms(), torch.randint(N, (2, E), device=device)
    x = torch.randn(N, F, device=device, requires_grad=True)
    assert_unchanged(lambda: with_gradients(layer(x, edges), [x]))
    assert calls("fused", "Idioms") == 1


@pytest.mark.parametrize(
    ("formula", "nodes", "fuses"),
    [
        (lambda s, j, i, *_: (j + i.cos()).sigmoid() * j.sin(), 100, True),
        (lambda s, j, i, *_: (j + i).relu(), 100, True),
        (lambda s, j, i, *_: (j + i).relu(), 4000, False),
        (
            lambda s, j, i, w, full, _: (j + s.mlp[2](full) + s.lin(full)[..., :F]).relu(),
            100,
            False,
        ),
        (lambda s, j, *_: j * s.mask, 100, False),
        (lambda s, j, i, w, _, index: softmax((j + i)[:, 0, 0].relu(), index), 100, True),
    ],
)
def test_a_plan_that_would_hold_more_memory_is_declined(formula, nodes, fuses, device):
    layer = Layer(formula, device, nodes=nodes, edges=2000)
    layer.mask = layer.leaves[2] > 0
    assert_unchanged(layer)
    assert (calls("fused") > 0, calls("declined", "more memory")) == (fuses, not fuses)


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "device", "save_on_cpu"])
def test_modes_that_stay_fused(mode, device):
    layer = Layer(lambda s, j, i, w, *_: j * w + torch.ones(F, device=j.device), device)

    def program():
        owner = torch.autograd.graph if mode == "save_on_cpu" else torch
        with getattr(owner, mode)(*[device] * (mode == "device")):
            output = layer.run()
        return output.is_inference(), layer.gradients(output)

    assert_unchanged(program)
    assert calls("fused", "Layer") == 1


def test_a_torch_function_mode_sees_every_call(device):
    class Names(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **kwargs or {})

    layer, seen = Layer(FUSING["clamped"], device), []
    with bt.enable(), Names():
        layer.run()
    assert {"index_select", "clamp", "scatter_add_"} <= set(seen)


def test_an_error_in_the_message_is_pytorchs(device):
    layer = Layer(lambda s, j, i, w, *_: j * w[:, 0, 0], device)
    assert isinstance(assert_unchanged(layer, may_raise=True), RuntimeError)
