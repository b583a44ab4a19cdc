"""Layers that users write: whatever they do with gathered rows, they get PyTorch's result."""

import copy
import pickle
import weakref

import pytest
import torch
from switch.both_ways import assert_unchanged, calls, with_gradients
from torch.nn.functional import leaky_relu
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import GATv2Conv, MessagePassing, SAGEConv
from torch_geometric.utils import softmax

import baracuda_torch as bt

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore")]

N, E, H, F = 9, 40, 2, 3


class Layer(MessagePassing):
    """Its message is `formula(layer)`, which finds what it needs as attributes."""

    def __init__(self, formula, device):
        super().__init__("sum", node_dim=0)
        self.formula = formula
        shapes = (N, H, F), (E, H, 1), (E, H, F), (1, H, F)
        self.leaves = [
            torch.randn(x, dtype=torch.float64, device=device).requires_grad_() for x in shapes
        ]
        self.original_edges = torch.randint(N, (2, E), device=device)

    def forward(self):
        self.x, self.w, self.full, self.att = (leaf.clone() for leaf in self.leaves)
        self.edges, self.extra = self.original_edges.clone(), []
        output = self.propagate(self.edges, x=self.x)
        return with_gradients([output, self.extra], self.leaves)

    def message(self, x_j, x_i, index):
        self.j, self.i, self.index = x_j, x_i, index
        return self.formula(self)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.tensor(x.tolist(), dtype=x.dtype, device=x.device) * x * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def scripted(x: torch.Tensor) -> torch.Tensor:
    return x.sin() * x


def attend(s, scores):
    return s.j * softmax(scores, s.index, num_nodes=N).unsqueeze(-1)


def without_grad(function):
    with torch.no_grad():
        return function()


FUSING = {
    "rows": lambda s: s.j,
    "weighted twice": lambda s: 0.5 * (s.w * s.j) * s.full,
    "by a number": lambda s: torch.mul(s.j, 3),
    "by a narrower float": lambda s: s.j * s.w.float(),
    "dot attention": lambda s: attend(s, (s.i * s.j).sum(-1)),
    "additive attention": lambda s: attend(s, (s.att * leaky_relu(s.i + s.j, 0.3)).sum(dim=-1)),
    "table edited": lambda s: (s.x.mul_(2), s.j)[1],
    "table edited through data": lambda s: (s.x.data.zero_(), s.j * s.w)[1],
    "sources edited": lambda s: (s.edges.data[0].zero_(), s.j.detach() * 0 + 1, s.i * 1)[2],
    "rows edited after their product": lambda s: (s.j * 2, s.j.add_(1))[0],
    "weight edited after its product": lambda s: (s.j * s.w, without_grad(lambda: s.w * 0))[0],
    "read under no_grad": lambda s: (without_grad(lambda: s.i.abs()), s.extra.append(s.i), s.j)[2],
}
OTHERS = {
    "edited in place": lambda s: s.j.mul_(s.w).relu_(),
    "edited by an operator": lambda s: (s.j.__iadd__(s.i), s.j)[1],
    "edited through a view": lambda s: (s.j[:, 0].zero_(), s.j * s.w)[1],
    "edited as out": lambda s: (without_grad(lambda: torch.neg(s.full, out=s.j)), s.j)[1],
    "product of both ends": lambda s: s.i * s.j,
    "square": lambda s: s.j * s.j,
    "concatenated": lambda s: torch.cat([s.i, s.j - s.i], -1),
    "permuted factor": lambda s: (s.extra.append(s.j * s.full.mT.contiguous().mT), s.j)[1],
    "factor for each column": lambda s: s.j * s.att,
    "sum with alpha": lambda s: torch.add(s.i, s.j, alpha=2),
    "custom Function": lambda s: Cube.apply(s.j * s.x[s.index]) + Cube.apply(s.i * s.w),
    "custom Function, then edited": lambda s: DoubleInPlace.apply(s.j).add_(s.i) * s.w,
    "TorchScript": lambda s: torch.jit.script(scripted)(s.j),
    "compiled": lambda s: torch.compile(scripted, backend="aot_eager")(s.j),
    "vmap": lambda s: torch.vmap(torch.sin)(s.j),
    "func.grad": lambda s: torch.func.grad(lambda w: (s.j * w).square().sum())(s.full) + s.j,
    "checkpoint": lambda s: checkpoint(
        lambda a, b: (a * b).sin(), s.j * s.w, s.i, use_reentrant=False
    ),
    "reentrant checkpoint": lambda s: without_grad(
        lambda: checkpoint(torch.sin, s.j, use_reentrant=True)
    ),
    "gradient hook": lambda s: (s.j.register_hook(lambda grad: 2 * grad), s.j)[1],
    "gradient of the rows": lambda s: torch.autograd.grad(s.j.sin().sum(), s.j, create_graph=True)[
        0
    ],
    "fused, then used as it is": lambda s: (s.j * s.w).cos() + s.j.view(E, -1).exp().view(E, H, F),
    "copied": lambda s: pickle.loads(pickle.dumps(copy.deepcopy(s.j.detach()))) * s.i,
    "weakly referenced": lambda s: (weakref.ref(s.j), s.j.cos() * s.j)[1],
    "printed": lambda s: (s.extra.append(repr(s.j)), s.j)[1],
}


@pytest.mark.parametrize("name", FUSING | OTHERS)
def test_message(name, device):
    assert_unchanged(Layer((FUSING | OTHERS)[name], device))
    assert name not in FUSING or calls("fused", "aggregate") == 1


def test_a_layer_that_differentiates_by_its_rows_is_declined(device):
    class Forces(Layer):
        def message(self, x_j, x_i):
            return torch.autograd.grad((x_i * x_j).sum(-1).sin().sum(), x_j, create_graph=True)[0]

    assert_unchanged(Forces(None, device))
    assert calls("declined", "own gradients") == 2


def test_a_layer_with_a_compiled_part_is_declined(device):
    layer = Layer(lambda s: s.part(s.j), device)
    layer.part = torch.compile(torch.nn.Tanh(), backend="eager", fullgraph=True)
    assert_unchanged(layer)
    assert calls("declined", "compiled code") == 2


def test_asking_from_outside_for_a_fused_gradient_raises(device):
    layer = Layer(lambda s: s.j * s.w, device)
    with bt.enable():
        layer()
        for ask in (layer.j.retain_grad, lambda: torch.autograd.grad(layer.j.sum(), layer.j)):
            with pytest.raises(bt.UnsupportedError, match="register any message hook"):
                ask()


@pytest.mark.parametrize(
    "second", [300.0, torch.full((E, 1, 1), 300.0).half()], ids=["number", "tensor"]
)
def test_float16_factors_are_not_multiplied_together(second, device):
    second = second.to(device) if isinstance(second, torch.Tensor) else second
    layer = Layer(lambda s: s.j * s.w.new_full((E, 1, 1), 300) * second, device)
    layer.leaves = [(leaf.detach() / 1000).half() for leaf in layer.leaves]
    with bt.enable():
        assert layer()[0][0].isfinite().all()


def test_rows_that_outlive_their_table_keep_their_values(device):
    layer = Layer(lambda s: s.j * s.w, device)

    def program():
        with torch.inference_mode():
            layer()
            layer.x.zero_()
        return layer.j + 0, layer.i.is_inference()

    assert_unchanged(program)


@pytest.mark.parametrize("spelling", ["index_add_", "scatter_add"])
def test_own_aggregate_is_fused(spelling, device):
    class Own(Layer):
        def aggregate(self, inputs, index):
            start = inputs.new_ones(N, *inputs.shape[1:])
            if spelling == "scatter_add":
                index = index.view(-1, 1, 1).expand_as(inputs)
            return getattr(start, spelling)(0, index, inputs)

    assert_unchanged(Own(lambda s: s.j * s.w, device))
    assert calls("fused", "aggregate") == 1


def test_hooks_see_ordinary_tensors_with_their_gradients(device):
    layer, seen = SAGEConv(F, F).to(device), []
    layer.register_message_forward_hook(lambda _, inputs, output: seen.append(output))
    x, edges = torch.randn(N, F, device=device), torch.randint(N, (2, E), device=device)

    def program():
        output = layer(x.requires_grad_(), edges)
        assert type(seen[-1]) is torch.Tensor
        return with_gradients(output, [seen[-1]])

    assert_unchanged(program)
    assert calls("declined", "hooks on the layer") == 1


def test_a_whole_layer_under_checkpoint(device):
    layer = GATv2Conv(F, F, H).to(device, torch.float64)
    x = torch.randn(N, F, device=device, dtype=torch.float64, requires_grad=True)
    edges = torch.randint(N, (2, E), device=device)
    assert_unchanged(lambda: with_gradients(checkpoint(layer, x, edges, use_reentrant=False), [x]))
    assert calls("fused", "gatv2_score") == 2
