"""Each path through the permuting kernels, for `scripts/sanitize cuda`."""

import pytest
import torch
from support import checks, reference
from support.compare import assert_same_bits
from support.generators import random_bits
from support.plans import every_plan

import baracuda_torch as bt

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.mark.parametrize(
    ("dtype", "rows", "length"), [(BF16, 70, 33), (F32, 3, 5000), (F64, 1, 9000)], ids=str
)
def test_sort_backward_variants(device, dtype, rows, length):
    x = random_bits((rows, length), dtype)
    values, indices = reference.sort(x)
    descriptor = bt.MsortBackwardDescriptor(batch=rows, row_len=length, dtype=dtype)
    variants = ["staged", "direct"]
    for plan, workspace in every_plan(bt.MsortBackwardPlan, descriptor, device, variants):
        out = torch.empty_like(x, device=device)
        plan.run(values.to(device), indices.to(device), out, workspace)
        assert_same_bits(out.cpu(), x, plan)


@pytest.mark.parametrize(
    ("dtype", "rows", "length"), [(BF16, 3, 450001), (F64, 1, 1400003)], ids=str
)
def test_long_permutations_are_undone_through_buckets(device, dtype, rows, length):
    indices = torch.stack([torch.randperm(length) for _ in range(rows)])
    x = torch.randn(rows, length).to(dtype).to(device)
    checks.check_sort_backward(x, indices.to(device), 1)


@pytest.mark.parametrize("shape", [(3, 50, 5), (1, 600, 70), (1, 70001, 1), (1, 50000, 4)], ids=str)
def test_moves_along_a_middle_dim(device, shape):
    indices = torch.rand(shape).argsort(1).int().to(device)
    x = torch.randn(shape).to(device)
    checks.check_sort_backward(x, indices, 1)
    put = torch.ops.baracuda._put_along(x, indices, 1, shape[1] + 3)
    assert not put.cpu()[:, -3:].any()
    assert_same_bits(torch.ops.baracuda._take_along(put, indices, 1), x)
