"""A recomputation repeats the forward pass, whatever has changed since."""

import contextlib
from functools import partial

import pytest
import torch
from switch.both_ways import assert_alike, assert_unchanged, calls, with_gradients
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric import nn

import baracuda_torch as bt

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore")]

N, E, F = 9, 40, 8
LAYERS = {
    "GATv2": lambda: nn.GATv2Conv(F, F // 2, 2),
    "SAGE": lambda: nn.SAGEConv(F, F),
    "gated": lambda: nn.ResGatedGraphConv(F, F),
}


@contextlib.contextmanager
def switched_off(_):
    was_on = bt.is_enabled()
    bt.disable()
    yield
    if was_on:
        bt.enable()


CHANGES = {
    "nothing": contextlib.nullcontext,
    "a mode": lambda _: FlopCounterMode(display=False),
    "a hook": lambda layer: layer.register_message_forward_hook(lambda *_: None),
    "the switch": switched_off,
}


@pytest.fixture(params=LAYERS)
def problem(request, device):
    layer = LAYERS[request.param]().to(device, torch.float64)
    x = torch.randn(N, F, device=device, dtype=torch.float64, requires_grad=True)
    edges = torch.randint(N, (2, E), device=device)
    return layer, x, lambda x: layer(layer(x, edges).tanh(), edges)


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_around_one_pass(problem, change, when):
    layer, x, model = problem
    fused = []

    def around(step):
        return CHANGES[change](layer) if step == when else contextlib.nullcontext()

    def program():
        with around("forward"):
            output = checkpoint(model, x, use_reentrant=False)
        fused.append(calls("fused"))
        with around("backward"):
            return with_gradients(output, [*layer.parameters()])

    assert_unchanged(program)
    assert bool(fused[1]) == (when == "backward" or change == "nothing")


def test_nested_and_repeated_recomputation(problem):
    _, x, model = problem

    def program():
        inner = partial(checkpoint, model, use_reentrant=False)
        output = checkpoint(lambda x: model(inner(x)), x, use_reentrant=False).sum()
        return [torch.autograd.grad(output, x, retain_graph=True) for _ in range(2)]

    assert_unchanged(program)
    assert calls("fused") and not calls("declined", "Conv")


def test_backward_after_the_switch_has_gone_off_for_good(problem):
    _, x, model = problem
    with bt.enable():
        output = checkpoint(model, x, use_reentrant=False)
    assert calls("fused")
    assert_alike(with_gradients(output, [x]), with_gradients(model(x), [x]))


def test_a_selective_policy(problem):
    _, x, model = problem

    def policy(context, op, *args, **kwargs):
        keeps = op in (torch.ops.aten.index_select.default, torch.ops.aten.addmm.default)
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    assert_unchanged(
        lambda: with_gradients(checkpoint(model, x, use_reentrant=False, context_fn=contexts), [x])
    )
    assert calls("routed")


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_batched_gradients(problem, reentrant):
    _, x, model = problem

    def program():
        output = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
        if reentrant:
            output.sum().backward()
            return x.grad.clone(), x.grad.zero_()
        directions = torch.randn(3, *output.shape).to(output)
        return torch.autograd.grad(output, x, directions, is_grads_batched=True)

    assert_unchanged(program)
    assert calls("fused")
