"""Reverse and forward mode, in-place rules, and the eager modes that wrap autograd."""

from functools import partial
from itertools import chain

import pytest
import torch
from support.modes import (
    APIS,
    Dense,
    check_mode,
    check_program,
    every_api,
    every_output,
    every_sample,
    every_way,
    loss_of,
    make_inputs,
    ops,
    outputs_and_gradients,
)
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils import checkpoint

import baracuda_torch as bt
from baracuda_torch._ops.segment_product import segment_prod


@every_sample
def test_gradients_up_to_third_order(sample, device):
    def derivatives(program, x, table, ids):
        leaves = x.clone().requires_grad_(), table.clone().requires_grad_()
        results = [[program(*leaves, ids)]]
        for _ in range(3):
            loss = loss_of(results[-1]) + sum(leaf.sin().sum() for leaf in leaves)
            results.append(list(torch.autograd.grad(loss, leaves, create_graph=True)))
        return results

    check_mode(derivatives, sample, *make_inputs(device))


@every_sample
@pytest.mark.parametrize("dual", ["x", "table", "x table"])
def test_forward_mode(sample, dual, device):
    def tangent(program, x, table, ids):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(x, x.cos()) if "x" in dual else x
            table = forward_ad.make_dual(table, table.cos()) if "table" in dual else table
            value, tangent = forward_ad.unpack_dual(program(x, table, ids))
            return value, torch.zeros_like(value) if tangent is None else tangent

    check_mode(tangent, sample, *make_inputs(device))


@every_sample
def test_batched_gradients_stay_differentiable(sample, device):
    def jacobian_and_its_gradient(program, x, table, ids):
        leaves = x.clone().requires_grad_(), table.clone().requires_grad_()
        jacobians = torch.autograd.functional.jacobian(
            lambda x, table: program(x, table, ids).sin() * (x.sum() + table.sum()),
            leaves,
            create_graph=True,
            vectorize=True,
        )
        return jacobians, torch.autograd.grad(loss_of(list(jacobians)), leaves)

    check_mode(jacobian_and_its_gradient, sample, *make_inputs(device))


@every_way
def test_gradcheck_against_finite_differences(way, device):
    x, table, ids = make_inputs(device, rows=7, width=3, segments=4)

    def program(x, table):
        return torch.cat([output.flatten() for output in every_output(way)(x, table, ids)])

    inputs = x.requires_grad_(), table.requires_grad_()
    options = {"fast_mode": True, "nondet_tol": 1e-10}
    assert torch.autograd.gradcheck(program, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(program, inputs, check_fwd_over_rev=True, **options)


@every_way
@pytest.mark.parametrize("style", ["reentrant", "recompute", "selective"])
def test_checkpointing(way, style, device):
    options = {"use_reentrant": style == "reentrant"}
    if style == "selective":
        saved = [ops.msort.default, ops._segment_max.default]
        options["context_fn"] = partial(checkpoint.create_selective_checkpoint_contexts, saved)

    def gradients(run, program, x, table, ids):
        leaves = x.clone().requires_grad_(), table.clone().requires_grad_()
        run(lambda *leaves: loss_of(program(*leaves, ids)), *leaves).backward()
        return [leaf.grad for leaf in leaves]

    inputs = make_inputs(device)
    expected = gradients(
        lambda program, *leaves: program(*leaves), every_output(way, dense=True), *inputs
    )
    assert_close(
        gradients(partial(checkpoint.checkpoint, **options), every_output(way), *inputs), expected
    )


@every_way
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_changes_nothing(way, dtype, device):
    inputs = make_inputs(device, dtype=dtype)
    expected = every_output(way)(*inputs)
    with torch.autocast(device, dtype=torch.bfloat16):
        assert_close(every_output(way)(*inputs), expected)


@every_way
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_modes_without_gradients(way, mode, device):
    x, table, ids = make_inputs(device)
    with mode():
        outputs = every_output(way)(x.requires_grad_(), table.clone(), ids.clone())
    assert not any(output.requires_grad for output in outputs)
    assert_close(outputs, every_output(way, dense=True)(x, table, ids))


@every_way
def test_a_dispatch_mode_sees_the_kernels_and_changes_nothing(way, device):
    seen = set()

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op)
            return op(*args, **(kwargs or {}))

    with Recorder():
        check_program(every_output(way), way, *make_inputs(device))
    assert any(op.namespace == "baracuda" for op in seen)
    with Recorder():
        x = torch.ones(3, device=device, requires_grad=True)
        add_ones(APIS[way], APIS[way].msort(x)[0])
        APIS[way].msort(x)[0].sum().backward()
    assert {ops.msort.default, ops.msort_backward.default, ops._index_add_.default} <= seen


@every_way
def test_meta_tensors_give_shapes(way):
    inputs = make_inputs("cpu")
    outputs = every_output(way)(*(tensor.to("meta") for tensor in inputs))
    assert [out.shape for out in outputs] == [
        out.shape for out in every_output(way, dense=True)(*inputs)
    ]


@every_api
def test_a_meta_tensor_among_real_ones_is_refused(api):
    x, table, ids = make_inputs("cpu")
    with pytest.raises(RuntimeError, match="index_add_.*same device.*meta"):
        api.index_add_(table, 0, ids, x.to("meta"))


def add_ones(api, dst):
    ids = torch.zeros(2, dtype=torch.int64, device=dst.device)
    src = torch.ones(2, *dst.shape[1:], device=dst.device, requires_grad=dst.requires_grad)
    api.index_add_(dst, 0, ids, src)


every_write = pytest.mark.parametrize("write", [add_ones, lambda api, dst: api.fill_(dst, 7)])


@every_api
@every_write
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_write_invalidates_what_backward_saved(api, write, mode, device):
    weight, saved = torch.ones(3, device=device, requires_grad=True), torch.ones(3, device=device)
    loss = (weight * saved).sum()
    with mode():
        write(api, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_api
@every_write
@pytest.mark.parametrize("target", ["leaf", "view of a leaf", "one of many views", "no_grad view"])
def test_a_write_that_autograd_cannot_record_is_refused_first(api, write, target, device):
    leaf = torch.ones(2, 3, device=device, requires_grad=True)
    base = leaf if "leaf" in target else leaf * 1
    with torch.set_grad_enabled(target != "no_grad view"):
        dst = base if target == "leaf" else base.unbind()[0] if "many" in target else base[0]
    with pytest.raises(RuntimeError, match="baracuda.*in-place write"):
        write(api, dst)
    assert (base == 1).all()
    assert base._version == 0


@every_api
@every_write
def test_a_parameter_can_be_written_under_no_grad(api, write, device):
    parameter = torch.nn.Parameter(torch.ones(3, device=device))
    with torch.no_grad():
        write(api, parameter)
    assert parameter[0] > 1
    assert parameter.is_leaf


@every_api
@every_write
def test_an_inference_tensor_is_written_only_in_inference_mode(api, write, device):
    with torch.inference_mode():
        dst = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="inference"):
        write(api, dst)
    assert (dst == 1).all()
    with torch.inference_mode():
        write(api, dst)
    assert dst[0] > 1


def test_in_place_functions_return_their_argument(device):
    x, table, ids = make_inputs(device)
    assert bt.index_add_(table, 0, ids, x.requires_grad_()) is table
    assert bt.fill_(table, 0) is table


@pytest.mark.parametrize(
    ("call", "keeps_output"),
    [
        (lambda x, table, ids: bt.index_add(table, 0, ids, x), False),
        (lambda x, table, ids: bt.index_select(table, 0, ids), False),
        (lambda x, table, ids: bt.segment_mean(x, ids, 5), False),
        (lambda x, table, ids: bt.segment_softmax(x, ids, 5), True),
    ],
)
def test_backward_keeps_only_what_it_needs(call, keeps_output, device):
    x, table, ids = make_inputs(device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
        output = call(x.requires_grad_(), table.requires_grad_(), ids)
    assert saved == [ids.data_ptr(), output.data_ptr()][: 1 + keeps_output]


@every_api
def test_a_16_bit_source_gets_a_16_bit_gradient(api, device):
    x, table, ids = make_inputs(device, dtype=torch.float32)

    def run(api, dtype):
        return outputs_and_gradients(
            lambda x, table, ids: api.index_add(table, 0, ids, x.to(dtype), alpha=0.3),
            x.bfloat16(),
            table,
            ids,
        )

    assert_close(run(api, torch.bfloat16), run(Dense, torch.float32))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_softmax_backward_rounds_once(dtype, device):
    x = torch.randn(600, 2, device=device).to(dtype).requires_grad_()
    ids, grad = torch.arange(600, device=device) % 2, torch.randn_like(x) + 20
    y = bt.segment_softmax(x, ids, 2)
    terms = y.double() * grad.double()
    expected = terms - y.double() * Dense.segment_sum(terms, ids, 2)[ids]
    assert_close(torch.autograd.grad(y, x, grad)[0], expected.to(dtype))


def test_softmax_gives_skipped_rows_zero_gradient_even_from_an_infinite_one(device):
    x = torch.tensor([1.0, 2.0, 3.0], device=device, requires_grad=True)
    bt.segment_softmax(x, torch.tensor([0, -1, 0], device=device), 1).log().sum().backward()
    assert x.grad[1] == 0
    assert x.grad.isfinite().all()


def test_product_has_two_exact_derivatives_at_zeros(device):
    x = torch.tensor([0, 2, 3, 0, 0, 5, 0, 0, 0, 7, 0, 0], dtype=torch.float64, device=device)
    ids = torch.tensor([0, 0, 0, 1, 1, 1, 2, 2, 2, 2, 3, -1], device=device)

    def derivatives(product):
        def loss(x):
            return loss_of(product(x, ids, 5, 0))

        return torch.func.grad(loss)(x), torch.func.hessian(loss)(x)

    assert_close(derivatives(segment_prod), derivatives(Dense.segment_prod))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_product_has_the_right_gradient_where_it_overflows(dtype, device):
    big = torch.finfo(dtype).max ** 0.75
    factors = [
        [0, 1, big, big],
        [big, -big],
        [1 / big, 1 / big],
        [0, 0, big, big],
        [big, torch.nan],
    ]
    expected = [[torch.inf, 0, 0, 0], [-big, big], [1 / big, 1 / big], [0, 0, 0, 0], [0, 0]]
    x = torch.tensor([*chain(*factors)], dtype=dtype, device=device, requires_grad=True)
    ids = torch.tensor([k for k, row in enumerate(factors) for _ in row], device=device)
    segment_prod(x, ids, 4, 0).sum().backward()
    assert_close(x.grad, x.new_tensor([*chain(*expected)]), rtol=1e-6, atol=0)


@pytest.mark.parametrize("asked", [None, False, True])
@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("api", [bt, ops], ids=["function", "op"])
def test_determinism_is_settled_at_the_call_and_carries_into_backward(api, asked, flag):
    choices = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is ops._segment_sum.default:
                choices.append(args[-1])
            return op(*args, **(kwargs or {}))

    _, table, ids = make_inputs("cpu")
    torch.use_deterministic_algorithms(flag)
    try:
        rows = api.index_select(table.requires_grad_(), 0, ids, deterministic=asked)
    finally:
        torch.use_deterministic_algorithms(False)
    with Recorder():
        rows.sum().backward()
    assert choices == [flag if asked is None else asked]


@every_api
def test_writes_reach_a_lazily_negated_view(api, device):
    z = torch.zeros(2, dtype=torch.complex64, device=device)
    api.fill_(z.conj().imag, 3)
    add_ones(api, z.conj().imag)
    assert z.imag.tolist() == [-5, -3]
