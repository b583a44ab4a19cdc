"""What `propagate` computes, and what it fuses."""

import math
import random
from functools import partial

import numpy as np
import pytest
import torch
from support.messages import (
    REDUCES,
    WidestEdgeRow,
    check_message,
    dense,
    leaf,
    random_edges,
    used_by,
)
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import baracuda_torch as bt

N, E, WIDTH = 11, 67, 12
SLOPE, POWER, SCALE = 0.3, 3, np.sqrt(2.0)

SPELLINGS = {
    "operators": lambda x_j, x_i, w: (2 - x_j) * +x_i / (3 + w**2) - 1 / (abs(-x_j) + 1),
    "methods": lambda x_j, x_i: x_j.add(x_i, alpha=2).mul(x_i).sub(1).div(3).neg().square(),
    "synonyms": lambda x_j, x_i: torch.multiply(torch.subtract(x_j, x_i), torch.rsub(x_j, x_i)),
    "roots": lambda x_j: x_j.exp().sqrt() + torch.rsqrt(x_j**2 + 1) + (x_j.abs() + 1).log() ** 1.5,
    "waves": lambda x_j, x_i: torch.sin(x_j) * x_i.cos() + F.tanh(x_i) * torch.special.expit(x_j),
    "fractions": lambda x_j, x_i: torch.frac(x_j * 3) * x_i.frac(),
    "functional": lambda x_j, x_i: F.gelu(F.silu(x_j) + F.elu(x_i, 0.5), approximate="tanh"),
    "settings": lambda x_j: F.softplus(F.leaky_relu(x_j, SLOPE), beta=2) ** POWER,
    "in place": lambda x_j, x_i: F.relu((x_j + x_i).mul_(2), inplace=True),
    "numbers": lambda x_j: x_j * SLOPE / SCALE + math.pi / math.sqrt(x_j.size(-1)),
    "a number on the CPU": lambda x_j: x_j * torch.tensor(0.5),
    "clamps": lambda x_j, x_i: x_j.clamp(-SLOPE, 1) + torch.clip(x_i, max=x_j.sin()),
    "extremes": lambda x_j, x_i: torch.maximum(x_j, x_i.sin()) + torch.min(x_j, x_i.cos()),
    "where": lambda x_j, x_i: torch.where(x_j > SLOPE, x_i, 0.5) + x_j.where(x_i.less(0), x_i),
    "masks": lambda x_j, x_i, w: torch.where((x_j > 0) & ~(x_i > w) | (w < -1), x_j, x_i),
    "a mask as a factor": lambda x_j, x_i: x_j * (x_i > 0) + (x_j < 0).to(x_i.dtype) * x_i,
    "a given mask": lambda x_j, x_i, keep: x_j.masked_fill(keep.unsqueeze(-1) & (x_i > 0), 2.0),
    "casts": lambda x_j, x_i: (x_j.sign().half().type(torch.float64) * x_i).type_as(x_j).double(),
    "shared": lambda x_j, b, s: x_j * (1 + s) + b.exp() * b.view(1, -1),
    "weights": lambda x_j, w: w * x_j * w.sin() * 0.5,
    "one weight": lambda x_j, w: w.expand_as(x_j) * x_j,
    "weights of nodes": lambda x_j, d_j, d_i: (d_j * d_i)[:, None] * x_j,
    "a weight of nodes": lambda x_j, d_i: d_i.view(-1, 1) * x_j,
    "heads": lambda x_j, x_i, v: (x_j.view(-1, 3, 4) * v[..., None]).flatten(1) + x_i,
    "named sizes": lambda x_j, x_i: (x_j * x_i).reshape(x_j.size(0), 2, -1).unflatten(2, (2, 3)),
    "outer product": lambda x_j, v: x_j.unsqueeze(1).expand(-1, 3, -1) * v.unsqueeze(-1),
    "transposed": lambda x_j, v: (x_j.view(-1, 3, 4) * v[:, :, None]).transpose(1, 2) + v[:, None],
    "split": lambda x_j, x_i: torch.mul(*(x_j + x_i).tanh().split(6, -1)),
    "chunk": lambda x_j, x_i: torch.chunk(x_j, 3, dim=1)[2] * x_i.chunk(3, -1)[0],
    "whole heads": lambda x_j, v: (x_j.view(-1, 3, 4) * v[..., None]).flatten(1)[:, 4:],
    "across heads": lambda x_j, x_i, v: (
        (x_j.view(-1, 3, 4) * v.sin()[..., None]).flatten(1)[:, 2:7] * x_i[:, :5]
    ),
    "across heads of nodes": lambda x_j, x_i, b: (
        x_j.view(-1, 3, 4) * x_i[:, :3, None].exp() + b[:4]
    ).flatten(1)[:, 1::2],
    "viewed across heads": lambda x_j, x_i, v: (
        (x_j.view(-1, 3, 4) * v[..., None]).view(-1, 4, 3) * x_i[:, :4, None]
    ),
    "slices": lambda x_j, x_i: (x_j * x_i)[:, 2:8] * x_j[..., -6:] + x_i[:, :1],
    "slices with gaps": lambda x_j, x_i: x_j[:, ::2] * (x_i + x_j)[..., 1::2],
    "dot": lambda x_j, x_i: (x_j * x_i).sum(-1),
    "gate by a sum": lambda x_j, x_i: (x_j - x_i).square().sum(-1, keepdim=True).sigmoid() * x_j,
    "sum of a given tensor": lambda x_j, v: torch.sum(v * v, dim=-1)[:, None] * x_j,
    "sum of vectors": lambda x_j, x_i, v: (x_j[..., None] * v[:, None]).sin().sum(-1) * x_i,
    "keywords": lambda x_j, w: torch.where(condition=w > 0, input=x_j, other=-x_j).sum(
        axis=-1, keepdims=True, dtype=torch.float64
    ),
    "filled": lambda x_j: (
        torch.where(x_j > 0, torch.full_like(x_j, SLOPE), x_j.new_ones(x_j.shape))
        * torch.maximum(x_j, torch.zeros_like(x_j))
    ),
    "expanded": lambda x_j, d_i: x_j.unsqueeze(1).expand(-1, 2, -1) * d_i.view(-1, 1, 1),
    "only edges": lambda w, b: w * b,
    "identity": lambda x_i: x_i,
    "detach": lambda x_j, x_i: x_j * x_i.detach(),
}


def tensors_on(device, nodes=N, edges=E, dtype=torch.float64):
    shapes = {"x": (nodes, WIDTH), "d": (nodes,), "w": (edges, 1), "v": (edges, 3), "b": (WIDTH,)}
    tensors = {name: leaf(device, *shape, dtype=dtype) for name, shape in shapes.items()}
    return {**tensors, "s": leaf(device, 1, dtype=dtype), "keep": tensors["w"][:, 0] > 0}


def widest_edge_row(message, edge_index, tensors, **options):
    graph = bt.Graph.from_edges(edge_index, N)
    with WidestEdgeRow(E) as widest:
        out = bt.propagate(message, graph, **used_by(message, tensors), **options)
        out.backward(torch.ones_like(out))
    return widest.size


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_fuses(name, device):
    message, edge_index, tensors = SPELLINGS[name], random_edges(device), tensors_on(device)
    for reduce in ("sum", None):
        check_message(message, edge_index, N, tensors, order=1, reduce=reduce, must_fuse=True)
    assert widest_edge_row(message, edge_index, tensors) <= 3


def test_modules_fuse(device):
    steps = nn.ReLU(), nn.LeakyReLU(0.1, inplace=True), nn.ELU(), nn.SiLU(), nn.GELU(), nn.Tanh()
    steps += nn.Softplus(), nn.Sigmoid(), nn.Identity(), nn.Unflatten(1, (3, 4)), nn.Flatten()

    class Message(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.dropout = nn.Linear(2 * WIDTH, WIDTH), nn.Dropout(0.5)
            self.steps, self.eps = nn.ModuleList(steps), nn.Parameter(torch.ones(1))

        def forward(self, x_i, x_j, scale=0.5):
            rows = self.dropout(self.linear(torch.cat([x_i, x_j], -1)))
            return sum(step(rows + self.eps).view(-1, WIDTH) for step in self.steps) * scale

    message, edge_index = Message().to(device, torch.float64).eval(), random_edges(device)
    tensors = tensors_on(device)
    check_message(message, edge_index, N, tensors, [*message.parameters()], must_fuse=True)
    assert widest_edge_row(message, edge_index, tensors) == 0


def random_message(generator):
    unary = [torch.sin, torch.tanh, torch.sigmoid, F.relu, F.elu, F.silu, F.gelu, F.softplus]
    unary += [torch.neg, torch.abs, lambda x: (x * x + 1).rsqrt(), lambda x: x.clamp(-0.7, 0.9)]
    unary += [lambda x: x.sum(-1, keepdim=True).cos(), lambda x: x[..., :1]]
    binary = [torch.add, torch.sub, torch.mul, lambda a, b: a / (b.square() + 1)]
    binary += [lambda a, b: torch.where(a > 0.1, b, a * 0.5)]

    def tree(depth):
        if depth == 0:
            position = generator.randrange(6)
            return lambda leaves: leaves[position]
        step = generator.choice(generator.choice([unary, binary, binary]))
        parts = [tree(generator.randrange(depth)) for _ in range(1 + (step in binary))]
        return lambda leaves: step(*[part(leaves) for part in parts])

    first, second = tree(4), tree(3)

    def message(x_j, x_i, e, w, b, d_j):
        leaves = x_j, x_i, e, w, b, d_j[:, None]
        return first(leaves) * (x_j + e) + second(leaves) + w * 1e-3

    return message


@pytest.mark.parametrize("seed", range(25))
def test_random_messages_to_the_second_derivative(seed, device):
    message, tensors = random_message(random.Random(seed)), tensors_on(device)
    tensors["e"], reduce = leaf(device, E, WIDTH), REDUCES[seed % len(REDUCES)]
    check_message(message, random_edges(device), N, tensors, reduce=reduce, must_fuse=True)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_painn(reduce, device):
    def scalars(x_j, w):
        return (x_j * w).split(4, -1)[0]

    def vectors(x_j, v_j, w, direction):
        _, a, b = (x_j * w).unsqueeze(1).split(4, -1)
        return v_j * a + b * direction.unsqueeze(-1)

    edge_index = random_edges(device)
    shapes = {"x": (N, 12), "v": (N, 3, 4), "w": (E, 12), "direction": (E, 3)}
    tensors = {name: leaf(device, *shape) for name, shape in shapes.items()}
    for message in (scalars, vectors):
        check_message(message, edge_index, N, tensors, reduce=reduce, must_fuse=True)
    tensors["w"].requires_grad_(False)
    assert widest_edge_row(vectors, edge_index, tensors, reduce=reduce) == 3


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * 3 * ctx.saved_tensors[0] ** 2


def without_gradient(x_j, x_i):
    with torch.no_grad():
        factor = x_i.sin()
    return x_j * factor


UNFUSED = {
    "softmax": lambda x_j, x_i: (x_j * x_i).softmax(-1) * x_j,
    "cat": lambda x_j, x_i: torch.cat([x_j, x_i], -1),
    "matmul": lambda x_j, x_i, b: (x_j - x_i) @ b,
    "apply": lambda x_j, x_i: Cube.apply(x_j) * x_i,
    "no_grad": without_gradient,
}


@pytest.mark.parametrize("step", UNFUSED)
def test_another_step_runs_on_real_rows_or_is_named(step, device):
    message, edge_index, tensors = UNFUSED[step], random_edges(device), tensors_on(device)
    for reduce in ("mean", "max", None):
        check_message(message, edge_index, N, tensors, reduce=reduce)
    with pytest.raises(bt.UnsupportedError, match=f"propagate.*must_fuse.*got .*{step}"):
        check_message(message, edge_index, N, tensors, must_fuse=True)


def test_steps_around_another_one_still_fuse(device):
    graph, x = bt.Graph.from_edges(random_edges(device), N), leaf(device, N, WIDTH)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        bt.propagate(UNFUSED["softmax"], graph, x=x.detach())
    names = [event.name for event in profile.events()]
    ours = [name for name in names if name.startswith("baracuda::")]
    assert ours == ["baracuda::_formula", "baracuda::_aggregate"]


def test_a_difference_is_not_split_by_a_linear(device):
    linear, edge_index = nn.Linear(3, 4, device=device), random_edges(device)
    x = torch.randint(8, (N, 3), device=device).float()
    graph = bt.Graph.from_edges(edge_index, N)
    near, far = (bt.propagate(lambda x_j, x_i: linear(x_j - x_i), graph, x=y) for y in (x, x + 1e6))
    assert torch.equal(near, far)


@pytest.mark.parametrize(
    ("nodes", "edges"), [(1, 1), (1, 9), (9, 1), (9, 0), (9, 9), (WIDTH, 3), (3, WIDTH), (3, 3)]
)
def test_counts_that_equal_each_other_or_a_width(nodes, edges, device):
    heads, width = 3, WIDTH

    def message(x_j, x_i, w, v, b):
        rows = (x_j * b + x_i * w).split(width, -1)[0] ** heads
        return rows.view(-1, heads, 4) * v.unsqueeze(-1)

    edge_index = torch.randint(nodes, (2, edges), device=device)
    for reduce in ("sum", None):
        tensors = tensors_on(device, nodes, edges)
        check_message(message, edge_index, nodes, tensors, reduce=reduce, must_fuse=True)


def test_rows_of_no_elements_and_graphs_of_no_nodes(device):
    for nodes, width in (N, 0), (0, 4):
        graph, x = bt.Graph.from_edges(random_edges(device), nodes), leaf(device, nodes, width)
        assert bt.propagate(lambda x_j: x_j * 2, graph, x=x, must_fuse=True).shape == x.shape
        rows = bt.propagate(lambda x_j: x_j + 2, graph, x=x, reduce=None)
        assert torch.equal(rows, x.new_zeros(E, width))


def test_pairs_integers_and_other_values(device):
    def message(x_j, x_i, kind_j, kind_i, y_i, mode, *, shift=0):
        rows = x_j * x_i if mode == "product" else x_j - x_i
        return rows * (kind_j == kind_i).unsqueeze(-1) + (shift if y_i is None else y_i)

    sources, targets = torch.randint(5, (E,), device=device), torch.randint(8, (E,), device=device)
    graph = bt.Graph.from_edges((sources, targets), (5, 8))
    x, kind = (leaf(device, 5, 2), leaf(device, 8, 1)), (sources[:5] % 2, targets[:8] % 2)
    ends = x[0][sources], x[1][targets], kind[0][sources], kind[1][targets], None
    for mode, function in ("product", message), ("difference", partial(message, shift=2)):
        tensors = {"x": x, "kind": kind, "y": (x[0], None), "mode": mode}
        out = bt.propagate(function, graph, reduce=None, must_fuse=True, **tensors)
        assert_close(out, function(*ends, mode))


def test_strided_tensors_fuse_on_a_sparse_graph(device):
    tensors = {"x": leaf(device, 2 * WIDTH, 90).T[:, ::2], "e": leaf(device, WIDTH, E).T}
    edge_index = random_edges(device, 90)
    check_message(lambda x_j, e: (x_j + e).sin(), edge_index, 90, tensors, must_fuse=True)


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("step", [lambda x: x, lambda x: x.flip(0)], ids=["fused", "real rows"])
def test_ties_share_equally_and_nan_wins(step, reduce, device):
    graph = bt.Graph.from_edges(torch.tensor([[0, 1, 2, 3], [0, 0, 1, 1]], device=device), 4)
    x = torch.tensor([0, 0, math.nan, 1], device=device, requires_grad=True)
    out = bt.propagate(lambda x_j: step(step(x_j)), graph, reduce=reduce, x=x)
    assert_close(out, x.new_tensor([0, math.nan, 0, 0]), equal_nan=True)
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [0.5, 0.5, 1, 0]


@pytest.mark.parametrize("fill", [0, math.nan])
@pytest.mark.parametrize("reduce", REDUCES)
@pytest.mark.parametrize(
    "message",
    [
        lambda x_j, w: x_j * w,
        lambda x_j, w, v: x_j * w * v[:, :1],
        lambda x_j, v, s: x_j * (s * v[:, :1] / v.square().sum(-1, keepdim=True).sqrt()),
        lambda x_j, x_i, w, b: (b / w) * (x_j * x_i).sum(-1, keepdim=True).abs().log(),
    ],
)
def test_padding_poisons_nothing(message, reduce, fill, device):
    edge_index, tensors = random_edges(device, skipped=False), tensors_on(device)
    tensors = used_by(message, tensors)
    padded = {
        name: F.pad(x, (0, 0, 0, 5), value=fill) if len(x) == E else x
        for name, x in tensors.items()
    }
    graph = bt.Graph.from_edges(F.pad(edge_index, (0, 5), value=-1), N)
    out = bt.propagate(message, graph, reduce=reduce, must_fuse=True, **padded)
    expected = dense(message, edge_index, N, reduce=reduce, **tensors)
    expected = expected if reduce else F.pad(expected, (0, 0, 0, 5))
    assert_close(out, expected)
    gradients = torch.autograd.grad(out.sin().sum(), [*padded.values()])
    wanted = torch.autograd.grad(expected.sin().sum(), [*tensors.values()])
    for gradient, unpadded in zip(gradients, wanted):
        assert_close(gradient[: len(unpadded)], unpadded)
        assert not gradient[len(unpadded) :].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "name", ["operators", "shared", "weights", "weights of nodes", "gate by a sum", "dot", "heads"]
)
def test_16_bit_floats_are_rounded_once(name, dtype, device):
    message, graph = SPELLINGS[name], bt.Graph.from_edges(random_edges(device), N)
    tensors = used_by(message, tensors_on(device, dtype=dtype))
    out = bt.propagate(message, graph, must_fuse=True, **tensors)
    exact = bt.propagate(message, graph, **{name: x.double() for name, x in tensors.items()})
    assert out.dtype == dtype
    assert_close(out.double(), exact, rtol=0.51 * torch.finfo(dtype).eps, atol=2e-5)


def test_a_cast_in_the_message_rounds(device):
    graph = bt.Graph.from_edges(random_edges(device, skipped=False), N)
    x = leaf(device, N, WIDTH, dtype=torch.float32)
    out = bt.propagate(lambda x_j: x_j.bfloat16().float(), graph, x=x, must_fuse=True)
    assert_close(out, bt.aggregate(x.bfloat16().float(), graph))


@pytest.mark.parametrize("name", ["waves", "weights", "gate by a sum", "numbers"])
def test_a_targets_bits_depend_only_on_its_own_edges(name, device):
    message, edge_index = SPELLINGS[name], random_edges(device, edges=900, skipped=False)
    edge_index[1, 5] = N - 1
    tensors = used_by(message, tensors_on(device, edges=900, dtype=torch.float32))
    whole = bt.propagate(message, bt.Graph.from_edges(edge_index, N), **tensors)
    for target in (0, N - 1):
        own = edge_index[1] == target
        part = {name: x[own] if len(x) == 900 else x for name, x in tensors.items()}
        alone = bt.propagate(message, bt.Graph.from_edges(edge_index[:, own], N), **part)
        assert torch.equal(alone[target], whole[target])


@pytest.mark.parametrize(
    ("message", "changes", "words"),
    [
        (lambda x_j, e: x_j, {}, r"parameter e of message needs the keyword e, got \['x'\]"),
        (lambda x_j: x_j, {"e": 1}, "every keyword must be used.*got e"),
        (lambda x_j, /: x_j, {}, "by name, got x_j"),
        (torch.relu, {}, "written in Python, got builtin"),
        (lambda x_j: x_j, {"reduce": "prod"}, "reduce must be.*got 'prod'"),
        (lambda x_j: x_j, {"graph": torch.ones(2, 3)}, "graph must be a Graph, got Tensor"),
        (lambda x_j: x_j, {"x": 2.0}, "x must be a tensor or a pair.*got float"),
        (lambda x_j: x_j, {"x": torch.ones(N, device="meta")}, "graph's device.*got meta"),
        (lambda x_i: x_i, {"rows": 4}, "x must have a row for each of the 11 targets, got 4"),
        (lambda x_j: (x_j, x_j), {}, "must return a tensor, got tuple"),
        (lambda x_j: x_j > 0, {}, "dtype of the result of message.*got bool"),
        (lambda x_j: x_j.sum(0), {}, "row for each of the graph's 67 edges, got 2"),
        (lambda x_j: x_j.sum(), {"must_fuse": True}, r"row for each edge, got shape \[\]"),
    ],
)
def test_errors_name_the_rule(message, changes, words, device):
    call = {"graph": bt.Graph.from_edges(random_edges(device), N), **changes}
    call.setdefault("x", leaf(device, call.pop("rows", N), 2))
    with pytest.raises(bt.BaracudaError, match=f"baracuda.propagate: .*{words}"):
        bt.propagate(message, **call)


def test_a_table_that_cannot_be_gathered_names_propagate(device):
    graph = bt.Graph.from_edges(random_edges(device), N)
    with pytest.raises(RuntimeError, match=r"baracuda\.propagate: .*[cC]omplex"):
        bt.propagate(lambda x_j: x_j.abs(), graph, x=torch.ones(N, device=device) * 1j)


def test_the_messages_own_error_is_raised(device):
    graph, x = bt.Graph.from_edges(random_edges(device), N), leaf(device, N, 2)
    with pytest.raises(RuntimeError, match=r"tensor a \(67\) must match .* \(66\)"):
        bt.propagate(lambda x_j, e: x_j + e, graph, x=x, e=leaf(device, 66, 2), must_fuse=True)
