"""Runs a program with and without the switch, and compares all that it can observe."""

import torch
from torch.utils._pytree import tree_leaves

import baracuda_torch as bt


def calls(outcome, name=""):
    """How many calls had this outcome, among those whose operator or detail holds `name`."""
    lines = bt.routing_report().lines
    return sum(x.calls for x in lines if x.outcome == outcome and name in x.operator + x.detail)


def largest_tensor(program):
    """The bytes of the largest tensor that `program` allocates, on either device."""
    with torch.profiler.profile(profile_memory=True) as profile:
        program()
    events = profile.profiler.kineto_results.events()
    return max(x.nbytes() for x in events if x.name() == "[memory]")


def is_scratch(x):
    """Whether `x` is a gradient that autograd left as a slice or a repeat of another tensor."""
    return getattr(x, "is_gradient", False) and torch.empty_like(x).stride() != x.stride()


def with_gradients(outputs, leaves, create_graph=False):
    outputs = tree_leaves(outputs)
    floats = [x for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]
    if not floats:
        return outputs, ()
    weights = [torch.arange(x.numel(), device=x.device).view(x.shape).cos() for x in floats]
    loss = sum((x * weight.to(x.dtype)).sum() for x, weight in zip(floats, weights))
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True, create_graph=create_graph)
    for gradient in gradients:
        if gradient is not None:
            gradient.is_gradient = True
    return outputs, gradients


def outcome(program):
    torch.manual_seed(0)
    try:
        return program()
    except Exception as error:
        return error


def assert_alike(actual, expected, case="", **tolerances):
    if isinstance(actual, Exception) or isinstance(expected, Exception):
        if not isinstance(expected, Exception):
            raise actual
        assert (type(actual), str(actual)) == (type(expected), str(expected)), case
        return
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, case
            continue
        assert ours.requires_grad == theirs.requires_grad, case
        torch.testing.assert_close(
            ours, theirs, equal_nan=True, msg=lambda text: f"{case}: {text}", **tolerances
        )
        if theirs.layout == torch.strided and theirs.numel() and not is_scratch(theirs):
            strides = zip(ours.stride(), theirs.stride(), theirs.shape)
            assert all(a == b or size == 1 for a, b, size in strides), case


def assert_unchanged(program, case="", deterministic=False, may_raise=False, **tolerances):
    bt.disable()
    expected = outcome(program)
    if isinstance(expected, Exception) and not may_raise:
        raise expected
    with bt.enable(deterministic=deterministic):
        actual = outcome(program)
    assert_alike(actual, expected, case, **tolerances)
    return actual
