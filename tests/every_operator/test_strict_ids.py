"""`strict_ids` refuses the ids that a caller wrote, and never the -1 that marks a skipped row."""

import pytest
import torch
from support.modes import every_sample, loss_of, make_inputs, outputs_and_gradients
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import baracuda_torch as bt
from baracuda_torch import scatter


def assert_same_when_strict(call):
    expected = call()
    with bt.strict_ids():
        assert_close(call(), expected)


def good_inputs(device):
    x, table, ids = make_inputs(device)
    return x, table, ids % (len(table) - 1)  # The last segment is empty.


@every_sample
def test_good_ids_are_served_to_the_second_derivative(sample, device):
    x, table, ids = good_inputs(device)
    program = next(iter(sample.programs.values()))
    gradients = grad(lambda x, table: loss_of(program(x, table, ids)), (0, 1))
    assert_same_when_strict(lambda: jvp(gradients, (x, table), (x, table)))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, table, segments: bt.segment_mean(x, segments),
        lambda x, table, segments: bt.segment_softmax(x, segments),
        lambda x, table, segments: bt.segment_max(x, segments).values,
        lambda x, table, segments: bt.segment_sort(x, segments).values,
        lambda x, table, segments: bt.segment_cumsum(x, segments),
        lambda x, table, segments: bt.index_select(table, 0, segments),
        lambda x, table, segments: bt.index_add(table, 0, segments, x),
    ],
)
def test_a_batch_of_offsets_may_leave_rows_out(call, device):
    x, table, _ = make_inputs(device, segments=3)
    offsets = torch.tensor([[1, 3, 3, 7], [0, 2, 5, 6]], device=device)

    def program(x, table, offsets):
        return vmap(lambda own: call(x, table, bt.Segments.from_offsets(own, len(x))))(offsets)

    assert_same_when_strict(lambda: outputs_and_gradients(program, x, table, offsets))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize("offsets", [[[1, 2, 4]], [[1, 2, 4], [0, 0, 3]]], ids=["shared", "own"])
def test_torch_scatters_offsets_may_leave_rows_out(offsets, reduce, device):
    x = torch.randn(2, 5, 3, device=device, requires_grad=True)
    offsets = torch.tensor(offsets, device=device)

    def call():
        table = scatter.segment_csr(x, offsets, reduce=reduce)
        rows = scatter.gather_csr(table, offsets)
        return rows, torch.autograd.grad(rows.square().sum(), x)

    assert_same_when_strict(call)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, ids: bt.segment_sum(x, ids, 3),
        lambda x, ids: bt.segment_sum(x, bt.Segments.from_ids(ids, 3)),
        lambda x, ids: bt.segment_sort(x, ids, 3),
        lambda x, ids: bt.segment_topk(x, ids, 3, k=1),
        lambda x, ids: bt.segment_cumsum(x, ids, 3),
    ],
)
def test_a_bad_id_in_a_batch_is_refused(call):
    ids = torch.tensor([[0, 1, 2], [0, 3, 2]])
    with bt.strict_ids(), pytest.raises(RuntimeError, match="must be in"):
        vmap(call, (None, 0))(torch.ones(3), ids)
