"""``torch.func`` transforms and their compositions, by value against dense formulas."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from support.modes import (
    Dense,
    check_each_way,
    every_api,
    every_output,
    every_sample,
    every_way,
    loss_of,
    make_inputs,
)
from torch import func
from torch.testing import assert_close

import baracuda_torch as bt

BOTH = (0, 1)


@pytest.fixture(autouse=True)
def _no_looping_fallback():
    """Make vmap raise where it would loop over the batch for want of a rule."""
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


def scalar(program):
    return lambda *inputs: loss_of(program(*inputs))


def jvp(program, x, table, ids):
    return func.jvp(lambda x, table: program(x, table, ids), (x, table), (x.cos(), table.cos()))


def vjp_then_backward(program, x, table, ids):
    """The pull-back runs after its transform has ended, and is differentiated from outside."""
    x = x.clone().requires_grad_()
    output, pull_back = func.vjp(lambda x, table: program(x, table, ids), x, table)
    gradients = list(pull_back(output.cos()))
    return gradients, torch.autograd.grad(loss_of([x, *gradients]), x)


TRANSFORMS = {
    "grad": lambda f, *inputs: func.grad(scalar(f), BOTH)(*inputs),
    "jvp": jvp,
    "vjp": vjp_then_backward,
    "jacrev": lambda f, *inputs: func.jacrev(f, BOTH)(*inputs),
    "hessian": lambda f, *inputs: func.hessian(scalar(f), BOTH)(*inputs),
    "jacfwd_jacfwd": lambda f, *inputs: func.jacfwd(func.jacfwd(scalar(f), BOTH), BOTH)(*inputs),
    "jacrev_jacfwd": lambda f, *inputs: func.jacrev(func.jacfwd(scalar(f), BOTH), BOTH)(*inputs),
}


def by_loop(program, in_dims):
    """What ``vmap(program, in_dims)`` means."""

    def looped(*inputs):
        size = next(x.shape[dim] for x, dim in zip(inputs, in_dims) if dim is not None)
        samples = [
            program(*(x if dim is None else x.select(dim, i) for x, dim in zip(inputs, in_dims)))
            for i in range(size)
        ]
        return torch.utils._pytree.tree_map(lambda *parts: torch.stack(parts), *samples)

    return looped


def make_batch(device, in_dims, size=3):
    x, table, ids = zip(*(make_inputs(device) for _ in range(size)))
    ids = [sample.roll(shift) for shift, sample in enumerate(ids)]
    columns = zip((x, table, ids), in_dims)
    return [column[0] if dim is None else torch.stack(column, dim) for column, dim in columns]


@every_sample
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_derivative_transforms(sample, transform, device):
    inputs = make_inputs(device)
    torch._C._functorch._set_vmap_fallback_enabled(True)  # The dense formula may loop.
    expected = transform(sample.dense, *inputs)
    torch._C._functorch._set_vmap_fallback_enabled(False)
    check_each_way(transform, sample, expected, *inputs)


@every_sample
@pytest.mark.parametrize(
    "in_dims", [(0, 0, 0), (2, 1, None), (None, None, 1), (1, None, None), (None, 2, 0)], ids=str
)
def test_vmap_and_vmap_of_grad(sample, in_dims, device):
    def with_gradients(program):
        return lambda *inputs: (program(*inputs), func.grad(scalar(program), BOTH)(*inputs))

    inputs = make_batch(device, in_dims)
    expected = by_loop(with_gradients(sample.dense), in_dims)(*inputs)
    check_each_way(lambda f: func.vmap(with_gradients(f), in_dims)(*inputs), sample, expected)


@every_sample
def test_backward_through_nested_vmaps(sample, device):
    def run(vmap, program, x, table, ids):
        x, table = x.clone().requires_grad_(), table.clone().requires_grad_()
        output = vmap(vmap(program, (None, None, 0)), (0, 0, None))(x, table, ids)
        return output, torch.autograd.grad(loss_of(output), (x, table), materialize_grads=True)

    inputs = make_batch(device, (0, 0, 0), size=2)
    expected = run(by_loop, sample.dense, *inputs)
    check_each_way(partial(run, func.vmap), sample, expected, *inputs)


@every_api
@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr Node")
def test_linearize(api, device):
    x, table, ids = make_inputs(device)

    def program(api, x, table):
        outputs = [api.msort(x)[0], api.segment_softmax(x, ids, 5), api.trace(x)]
        for dst, src in [(table * 2, x), (table * 3, x.detach()), (table.detach().clone(), x)]:
            api.index_add_(dst, 0, ids, src, alpha=2)
            outputs.append(dst.sin())
        filled = x * 2
        api.fill_(filled, 3)
        return [*outputs, filled * x]

    _, push_forward = func.linearize(lambda *args: program(api, *args), x, table)
    for tangents in [(x.cos(), table.cos()), (x.sin(), table.sin())]:
        _, expected = func.jvp(lambda *args: program(Dense, *args), (x, table), tangents)
        assert_close(push_forward(*tangents), expected)


@every_api
def test_linearize_refuses_a_write_through_a_view(api, device):
    x, table, ids = make_inputs(device)
    with pytest.raises(RuntimeError, match="linearize.*view"):
        func.linearize(lambda x: api.index_add_((table * 2)[:, :2], 0, ids, x[:, :2]), x)


@every_way
def test_functionalize(way, device):
    inputs = make_inputs(device)
    outputs = func.functionalize(lambda *args: every_output(way)(*args))(*inputs)
    assert_close(outputs, every_output(way, dense=True)(*inputs))


@every_api
def test_functionalize_and_vmap_write_through_to_an_input(api, device):
    x, table, ids = make_batch(device, (0, 0, 0))
    expected = by_loop(lambda x, t, i: Dense.index_add(t, 0, i, x, alpha=2), (0, 0, 0))(
        x, table, ids
    )

    def add(x, table, ids):
        api.index_add_(table, 0, ids, x)
        return x

    func.vmap(add)(x, table, ids)
    for sample in zip(x, table, ids):
        func.functionalize(add)(*sample)
    assert_close(table, expected)


@every_api
@pytest.mark.parametrize("transform", [func.vmap, func.jacrev])
def test_a_write_that_a_transform_cannot_follow_is_refused(api, transform, device):
    x, table, ids = make_batch(device, (0, None, None))
    before = table.clone()

    def add_into_captured(x):
        api.index_add_(table, 0, ids, x)
        return x

    with pytest.raises(RuntimeError, match="vmap: inplace|mutate a captured Tensor"):
        transform(add_into_captured)(x if transform is func.vmap else x[0])
    assert torch.equal(table, before)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_batched_ids_out_of_range_stay_out_of_other_samples(dtype, device):
    limits = torch.iinfo(dtype)
    ids = torch.tensor([[2, 3, limits.max, 0], [-1, -2, limits.min, 1]], dtype=dtype, device=device)
    sums = func.vmap(lambda ids: bt.segment_sum(torch.ones(4, device=device), ids, 2))(ids)
    assert sums.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("ids_dim", [None, 0])
def test_vmap_keeps_the_position_given_for_empty_segments(ids_dim, device):
    def positions(x, ids):
        return torch.ops.baracuda._segment_max(x, ids, 5, 0, None, 9)[1]

    in_dims = (0, None, ids_dim)
    x, _, ids = make_batch(device, in_dims)
    actual = func.vmap(positions, in_dims[::2])(x, ids)
    assert torch.equal(actual, by_loop(positions, in_dims[::2])(x, ids))
    assert (actual[:, 4] == 9).all()


def test_vmap_over_offsets(device):
    x = torch.randn(6, 2, device=device)
    offsets = torch.tensor([[0, 2, 2, 6], [1, 3, 4, 5], [6, 6, 6, 6], [0, 0, 1, 9]], device=device)
    sums = func.vmap(lambda offsets: bt.segment_sum(x, bt.Segments.from_offsets(offsets, 6)))
    expected = [[x[a:b].sum(0) for a, b in pairwise(row)] for row in offsets.tolist()]
    assert_close(sums(offsets), torch.stack([torch.stack(row) for row in expected]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, ids: bt.msort(x, 2), "dim must be in"),
        (lambda x, ids: bt.msort(x, -3), "dim must be in"),
        (lambda x, ids: bt.trace(x[0]), "at least 2 dims"),
        (lambda x, ids: bt.segment_sum(x, ids[1:], 5), "one id for each"),
        (lambda x, ids: bt.segment_sum(x, ids.reshape(3, 3), 5), "1-D"),
        (lambda x, ids: bt.segment_sum(x, ids.short(), 5), "int32 or int64"),
        (lambda x, ids: bt.segment_sum(x, ids, -1), "negative.*got -1"),
    ],
)
def test_the_batch_dim_does_not_hide_bad_input(call, message):
    x, _, ids = make_batch("cpu", (0, 0, 0))
    with pytest.raises(RuntimeError, match=message):
        func.vmap(call)(x, ids)
