"""``bind``, on small operators written in Python, against the same formulas in plain PyTorch."""

from unittest import mock

import pytest
import torch
from torch.autograd import Function, forward_ad
from torch.testing import assert_close

import baracuda_torch as bt
from baracuda_torch._core import autograd
from baracuda_torch._core.autograd import primal

library = torch.library.Library("bind_test", "DEF")
bind = mock.patch.object(autograd, "library", library)(autograd.bind)


def operator(schema, kernel):
    name = library.define(schema)
    library.impl(name, kernel, "CompositeExplicitAutograd")
    return getattr(torch.ops.bind_test, name).default


def total(*terms):
    return sum(term for term in terms if term is not None)


def times(factor, x):
    return None if x is None else factor * x


def multiples(x):
    return x.argsort(), x * 2, x * 3


class Multiples(Function):
    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, _, of_double, of_triple):
        return (total(times(2, of_double), times(3, of_triple)),)

    @staticmethod
    def jvp(ctx, tangent):
        return None, tangent * 2, tangent * 3


def weighted(x, scale=2.0, weight=None):
    return x * scale if weight is None else x * scale * weight


class Weighted(Function):
    @staticmethod
    def setup_context(ctx, inputs, output):
        x, ctx.scale, weight = inputs
        ctx.save_for_backward(x, weight)
        ctx.save_for_forward(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        of_weight = None if weight is None else call_weighted(grad, ctx.scale, x)
        return call_weighted(grad, ctx.scale, weight), None, of_weight

    @staticmethod
    def jvp(ctx, of_x, _, of_weight):
        x, weight = (None if saved is None else primal(saved) for saved in ctx.saved_tensors)
        return total(
            None if of_x is None else call_weighted(of_x, ctx.scale, weight),
            None if of_weight is None else call_weighted(of_weight, ctx.scale, x),
        )


class Forgetful(Weighted):
    @staticmethod
    def backward(ctx, grad):
        return Weighted.backward(ctx, grad)[:1]


WEIGHTED = "(Tensor x, float scale=2.0, Tensor? weight=None) -> Tensor"
multiples_op = operator("multiples(Tensor x) -> (Tensor, Tensor, Tensor)", multiples)
weighted_op = operator(f"weighted{WEIGHTED}", weighted)
forgetful_op = operator(f"forgetful{WEIGHTED}", weighted)
call_weighted = bind(weighted_op, Weighted)


def both_ways(op, call):
    return pytest.mark.parametrize("call", [op, call], ids=["op", "bound"])


def derivatives(program, *inputs):
    """In reverse mode, in forward mode, and of second order."""
    leaves = [x.clone().requires_grad_() for x in inputs]
    gradients = torch.autograd.grad(program(*leaves).sin().sum(), leaves)
    with forward_ad.dual_level():
        output = program(*(forward_ad.make_dual(x, x.cos()) for x in inputs))
        tangent = forward_ad.unpack_dual(output).tangent
    second = torch.autograd.functional.hessian(lambda *x: program(*x).sin().sum(), inputs)
    return gradients, tangent, second, torch.func.jvp(program, inputs, inputs)


@both_ways(multiples_op, bind(multiples_op, Multiples))
@pytest.mark.parametrize("used", [[1], [2], [1, 2]], ids=str)
def test_every_float_output_has_a_gradient(call, used, device):
    def program(function):
        return lambda x: total(*(function(x)[position] for position in used))

    x = torch.randn(4, device=device)
    assert_close(derivatives(program(call), x), derivatives(program(multiples), x))


@both_ways(weighted_op, call_weighted)
@pytest.mark.parametrize("rest", [(), (3.0,), (2.0, None)], ids=str)
def test_an_optional_tensor_may_be_none_or_left_out(call, rest, device):
    x = torch.randn(4, device=device)
    assert_close(call(x, *rest), weighted(x, *rest))
    expected = derivatives(lambda x: weighted(x, *rest), x)
    assert_close(derivatives(lambda x: call(x, *rest), x), expected)


@both_ways(weighted_op, call_weighted)
def test_any_tensor_argument_alone_gets_its_gradient(call, device):
    x, weight = torch.randn(2, 4, device=device)
    expected = derivatives(lambda weight: weighted(x, 3.0, weight), weight)
    assert_close(derivatives(lambda weight: call(x, 3.0, weight), weight), expected)
    assert_close(derivatives(lambda weight: call(x, 3.0, weight=weight), weight), expected)


@both_ways(forgetful_op, bind(forgetful_op, Forgetful))
def test_a_gradient_that_backward_leaves_out_is_an_error(call, device):
    x, weight = (torch.ones(2, device=device, requires_grad=True) for _ in range(2))
    assert torch.autograd.grad(call(x, 2.0, weight.detach()).sum(), x)[0].tolist() == [2, 2]
    with pytest.raises(bt.InvalidProblemError, match="weight has no gradient"):
        call(x, 2.0, weight).sum().backward()


@pytest.mark.parametrize("schema", ["listed(Tensor[] y)", "keyword(Tensor x, *, Tensor y)"])
def test_a_tensor_that_autograd_would_not_see_is_refused(schema):
    with pytest.raises(TypeError, match="positional tensors, got y"):
        bind(operator(f"{schema} -> Tensor", multiples), Multiples)


def fail(x, on_gpu):
    raise RuntimeError(f"baracuda.fail: {'CUDA ' * on_gpu}out of memory. Could not allocate")


fail_op = operator("fail(Tensor x, bool on_gpu) -> Tensor", fail)


@both_ways(fail_op, bind(fail_op, Multiples))
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_only_a_lack_of_gpu_memory_is_an_out_of_memory_error(call, requires_grad, on_gpu):
    with pytest.raises(RuntimeError, match="baracuda.fail") as raised:
        call(torch.ones(1, requires_grad=requires_grad), on_gpu)
    assert raised.type is (torch.OutOfMemoryError if on_gpu else RuntimeError)


@both_ways(weighted_op, call_weighted)
def test_a_torch_function_mode_sees_the_operator(call):
    seen = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    x = torch.ones(1, requires_grad=True)
    with Recorder():
        call(x, 2.0, None)
    assert seen == [weighted_op]
