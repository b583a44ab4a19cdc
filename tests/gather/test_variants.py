"""Each path through the gathering kernels, for `scripts/sanitize cuda`."""

import pytest
import torch
from support import reference
from support.compare import assert_rounds_to
from support.generators import make_ids
from support.plans import every_plan

import baracuda_torch as bt

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.mark.parametrize(
    ("dtype", "rows", "width", "segments", "kind"),
    [
        (F32, 100, 32, 90, "some skipped"),
        (F32, 5000, 3, 90, "some skipped"),
        (BF16, 40001, 72, 3000, "sorted"),  # a sweep whose warps keep to one bucket
        (F64, 150001, 2, 1023, "some skipped"),  # and one with more rows than threads
        (F32, 1300, 1032, 1200, "uniform"),  # slabs of columns
    ],
    ids=str,
)
def test_mean_backward_variants(device, dtype, rows, width, segments, kind):
    grad, ids = torch.randn(segments, width).to(dtype), make_ids(kind, rows, segments)
    expected = reference.segment_mean_backward(grad, ids)
    descriptor = bt.SegmentMeanBackwardDescriptor(
        num_inputs=rows, embedding_dim=width, num_segments=segments, dtype=dtype
    )
    variants = ["direct", "swept", "grouped"]
    for plan, workspace in every_plan(bt.SegmentMeanBackwardPlan, descriptor, device, variants):
        out = torch.empty(rows, width, dtype=dtype, device=device)
        plan.run(grad.to(device), ids.to(device), out, workspace)
        assert_rounds_to(out, expected, plan, ulps=1)
