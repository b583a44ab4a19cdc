"""The GPU's exact variant: the true sum, rounded, whatever the order of the rows."""

import math

import pytest
import torch
from support import reference
from support.compare import assert_rounds_to, assert_same_bits
from support.generators import lay_out, make_ids, random_bits, special_values

import baracuda_torch as bt

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
EXACT = bt.PlanPreference(variant="exact")


def run(plan, *tensors):
    workspace = torch.full((plan.workspace_size,), 0x5A, dtype=torch.uint8, device=plan.device)
    tensors = [tensor.to(plan.device) for tensor in tensors]
    plan.run(*tensors, workspace=workspace)
    return tensors[-1].cpu()


def exact_sum(device, data, ids, segments, dim=0):
    descriptor = bt.IndexAddDescriptor(data.shape, dim, segments, data.dtype)
    table = data.new_zeros(*data.shape[:dim], segments, *data.shape[dim + 1 :])
    return run(bt.IndexAddPlan.select(descriptor, device, EXACT), data, ids, table)


def true_sum(data, ids, segments):
    sums = [math.fsum(data[ids == segment].tolist()) for segment in range(segments)]
    return torch.tensor(sums, dtype=torch.float64)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["uniform", "runs", "some skipped"])
def test_terms_of_every_magnitude_cancel(cuda, dtype, kind):
    large = random_bits((3000,), dtype).nan_to_num(0, 0, 0)
    small = torch.randn(3000).to(dtype)
    data, ids = torch.cat([large, small, -large]), make_ids(kind, 3000, 40).repeat(3)
    out = exact_sum(cuda, data, ids, 40)
    assert_rounds_to(out, true_sum(data, ids, 40))
    order = torch.randperm(len(ids))
    assert_same_bits(exact_sum(cuda, data[order], ids[order], 40), out)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_pair_of_special_values(cuda, dtype):
    data = torch.cartesian_prod(*[special_values(dtype)] * 2)
    ids = torch.arange(len(data)).repeat_interleave(2)
    assert_rounds_to(exact_sum(cuda, data.flatten(), ids, len(data)), data.double().sum(1))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("rows", [1, 2, 2**14, 2**14 + 1])
def test_a_full_bin_does_not_overflow(cuda, rows, sign):
    """The largest number below 16 has every bit set, at the top of its bin."""
    data = torch.full((rows,), sign * (16 - 2.0**-20))
    out = exact_sum(cuda, data, torch.zeros(rows, dtype=torch.int32), 1)
    assert_rounds_to(out, data.double().sum(0, keepdim=True))


@pytest.mark.parametrize(
    ("shape", "dim", "segments"),
    [((5000, 3), 0, 700), ((5000, 8), 0, 9), ((20, 300), 1, 7), ((4000, 4), 0, 500_000)],
    ids=str,
)
def test_columns_and_windows(cuda, shape, dim, segments):
    data, ids = torch.randn(shape), make_ids("some skipped", shape[dim], segments)
    expected = reference.segment_sum(data, ids, segments, dim)
    assert_rounds_to(exact_sum(cuda, data, ids, segments, dim), expected)


def test_the_mean_and_its_guarantee(cuda):
    data, ids = torch.randn(5000, 3), make_ids("some skipped", 5000, 700)
    descriptor = bt.UnsortedSegmentMeanDescriptor(5000, 3, 700, torch.float32)
    plan = bt.UnsortedSegmentMeanPlan.select(descriptor, cuda, EXACT)
    assert plan.precision_guarantee.exact and plan.precision_guarantee.deterministic
    out = run(plan, data, ids, torch.full((700, 3), math.nan))
    assert_rounds_to(out, reference.segment_mean(data, ids, 700), ulps=1)


def test_a_few_rows_do_not_pay_for_a_large_table(device):
    descriptor = bt.IndexAddDescriptor((10_000,), 0, 10**8, torch.float32)
    plan = bt.IndexAddPlan.select(descriptor, device, bt.PlanPreference(deterministic=True))
    assert not plan.precision_guarantee.exact
    assert plan.workspace_size < 2**20


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_narrow_rows_in_any_order_and_layout(cuda, dtype):
    data, ids = torch.randn(6000, 2).to(cuda, dtype), make_ids("zipf", 6000, 50).to(cuda)
    order = torch.randperm(6000, device=cuda)
    moved = lay_out(data[order], "transposed")
    for reduce in bt.segment_sum, bt.segment_mean:
        out = reduce(data, ids, 50, deterministic=True)
        assert_same_bits(reduce(moved, ids[order], 50, deterministic=True), out)
    assert_same_bits(
        bt.segment_softmax(moved, ids[order], 50), bt.segment_softmax(data, ids, 50)[order]
    )
