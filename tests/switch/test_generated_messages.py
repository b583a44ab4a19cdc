"""Messages written at random, with effects, edits, hooks and modes, with the switch and without."""

import contextlib
import random

import pytest
import torch
from switch.both_ways import assert_alike, calls, outcome, with_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import softmax

import baracuda_torch as bt

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore")]

H, F = 2, 10
# Each makes a new tensor of whole rows from `{a}` and `{b}`.
PURE = [
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * w", "{a} / ({b} ** 2 + 1)", "2 - {a}"),
    *("torch.maximum({a}, {b})", "{a}.tanh()", "torch.sigmoid({a})", "functional.silu({a})"),
    *("functional.softplus({a}, 2, 1.5)", "{a}.clamp(min=-0.5)", "-{a}.abs()", "self.act({a})"),
    *("{a} * self.scale + self.bias", "torch.where({a} > 0.1, {a}, {b} * self.heat)"),
    *("{a}.float().double()", "{a}.detach() * {b}", "{a}.view(-1, H * F).sin().view_as({b})"),
    *("{a} * {b}.sum(-1, keepdim=True).tanh()", "{a}[..., :1] * {b}", "{a}[:, 1:] + {b}"),
    *("torch.cat({a}.split([3, 7], -1)[::-1], -1)", "{a}.chunk(2, 1)[0] * {b}", "{a}.contiguous()"),
    *("self.square({a})", "self.joint(torch.cat([{a}, {b}], -1))", "{a}.softmax(-1)"),
    "{a} * softmax(({a} * {b}).mean(-1), index, ptr, size_i).unsqueeze(-1)",
    "softmax({a}, index, num_nodes=size_i) * {b}",
    "{a} * ({b}.flatten(1).view(-1, F, H) * {a}.view(-1, F, H)[..., :1]).view(-1, H, F)",
    "{a}.transpose(1, 2).contiguous().transpose(1, 2) + {b}",
    "functional.dropout({a}, 0.25, self.training)",
    "self.norm({a}.flatten(1)).view(-1, H, F)",
    *(
        "{a} * w.flatten(1).clone()[..., None]",
        "{a} * ({b} > 0.1)",
        "{a}.unbind(1)[1][:, None] + {b}",
    ),
    *("self.joint(torch.cat([x_j, e], -1)).add_({a})", "w.expand_as({a}) * {b}.mean(1, True)"),
]
EFFECTS = [
    *("{a} += {b}", "{a} *= 0.5", "{a}.relu_()", "{a}[:, 0] = 0", "{a}.data.mul_(2)"),
    *("self.kept = {a}", "self.kept = {a}.detach()", "self.kept = {a}[..., 0]"),
    *("self.log.append({a})", "self.count += 1", "{a} = {a} + torch.randn_like({a})"),
    "{a}.requires_grad and {a}.register_hook(lambda grad: 2 * grad)",
    "with torch.no_grad():\n        {a} = {a} * {b}",
    "{a} = {a} if self.kept is None else {a} + self.kept.sum().tanh()",
]
# After the forward pass, and before the backward pass.
EDITS = ["x", "w", "e", "output", "layer.kept", "layer.scale", "layer.bias"]
HOOKS = [
    lambda layer: layer.register_message_forward_hook(lambda *args: args[2] * 2),
    lambda layer: layer.register_propagate_forward_pre_hook(lambda m, _: m.log.append(m.count)),
    lambda layer: layer.aggr_module.register_forward_hook(lambda *args: args[2] + 1),
    lambda layer: layer.square.register_forward_pre_hook(lambda _, args: -args[0]),
]
MODES = [
    *(torch.no_grad, torch.inference_mode, torch.autograd.graph.save_on_cpu),
    *(lambda: FlopCounterMode(display=False), lambda: torch.device("cpu")),
]
AGGREGATIONS = ["sum", "sum", "mean", "max", "min", "softmax", "var"]


def write_message(rng):
    names, lines = ["x_j", "x_i", "e"], []
    for step in range(rng.randint(1, 6)):
        operands = {"a": rng.choice(names[-2:] + names[:1]), "b": rng.choice(names)}
        if rng.random() < 0.15:
            lines.append(rng.choice(EFFECTS).format(**operands))
        else:
            names.append(f"v{step}")
            lines.append(f"{names[-1]} = {rng.choice(PURE).format(**operands)}")
    head = "def message(self, x_j, x_i, e, w, index, ptr, size_i):"
    return "\n    ".join([head, *lines, f"return {names[-1]} + {rng.choice(['x_j', 0, 0])}"])


class Layer(MessagePassing):
    def __init__(self, aggr):
        super().__init__(aggr, node_dim=0)
        self.scale, self.bias = nn.Parameter(torch.randn(H, 1)), nn.Parameter(torch.randn(F))
        self.square, self.joint = nn.Linear(F, F), nn.Linear(2 * F, F)
        self.act, self.norm = nn.LeakyReLU(0.1), nn.BatchNorm1d(H * F)
        self.heat, self.count, self.log, self.kept = 0.5, 0, [], None

    def forward(self, x, edges, e, w):
        return self.propagate(edges, x=x, e=e, w=w)

    def message(self, x_j, x_i, e, w, index, ptr, size_i):
        raise NotImplementedError


def write_program(seed, device):
    rng = random.Random(seed)
    source, names = (
        write_message(rng),
        {**globals(), "functional": nn.functional, "softmax": softmax},
    )
    exec(source, names)
    aggr, edits = rng.choice(AGGREGATIONS), rng.sample(EDITS, rng.choice([0, 0, 1, 2]))
    hook = rng.choice(HOOKS) if rng.random() < 0.1 else lambda layer: None
    mode = rng.choice(MODES) if rng.random() < 0.2 else contextlib.nullcontext
    checkpoints = rng.random() < 0.15 and "self.kept" not in source and not edits
    nodes, count = rng.choice([(7, 30), (7, 30), (30, 7), (F, F)])
    frozen = rng.choice([None, None, 0, 1, 2])

    def program():
        layer = Layer(aggr).to(device, torch.float64)
        layer.message = names["message"].__get__(layer)
        hook(layer)
        shapes = (nodes, H, F), (count, H, F), (count, H, 1)
        leaves = [layer.bias.new_empty(shape).normal_().requires_grad_() for shape in shapes]
        x, e, w = (leaf.detach() if i == frozen else leaf * 1 for i, leaf in enumerate(leaves))
        edges = torch.randint(nodes, (2, count), device=device)
        with mode():
            if checkpoints:
                output = checkpoint(layer, x, edges, e, w, use_reentrant=False)
            else:
                output = layer(x, edges, e, w)
        for edited in [
            eval(name, None, {"x": x, "w": w, "e": e, "output": output, "layer": layer})
            for name in edits
        ]:
            if edited is not None and not edited.is_inference():
                edited.detach().mul_(2)
        seen = [output, layer.kept, layer.log, e, *layer.buffers()]
        state = layer.count, torch.rand(2, device=device)
        return state, with_gradients(seen, [*leaves, *layer.parameters()])

    return f"{source}\n{aggr=} {edits=} {checkpoints=} {nodes=} {frozen=}", program


@pytest.mark.parametrize("batch", range(4))
def test_generated_messages_are_unchanged(batch, device, fresh_plans):
    compared = fused = 0
    for seed in range(60 * batch, 60 * (batch + 1)):
        case, program = write_program(seed, device)
        expected = outcome(program)
        if isinstance(expected, Exception):  # Such as an edit of what PyTorch has saved.
            continue
        fresh_plans()
        with bt.enable():
            actual = outcome(program)
        assert_alike(actual, expected, f"seed {seed}\n{case}", rtol=1e-6, atol=1e-6)
        assert not calls("declined", "the planner failed"), f"{case}\n{bt.routing_report()}"
        compared, fused = compared + 1, fused + bool(calls("fused", "Layer"))
    assert compared >= 40 and fused >= 20
