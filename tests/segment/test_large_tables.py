"""The paths that only tables too large for a cache take, with enough rows to choose them."""

import re

import pytest
import torch
from support import checks, reference
from support.compare import assert_rounds_to
from support.generators import make_ids, random_bits, small_integers
from torch.profiler import ProfilerActivity, profile

import baracuda_torch as bt
from baracuda_torch import scatter

F32, F64, BF16 = torch.float32, torch.float64, torch.bfloat16


@pytest.mark.parametrize(
    ("dtype", "rows", "width", "segments", "kind", "id_dtype"),
    [
        (F32, 170_001, 32, 170_000, "some skipped", torch.int32),  # swept
        (BF16, 130_003, 80, 130_000, "sorted", torch.int64),
        (F32, 1600, 2056, 1500, "some skipped", torch.int64),  # in slabs of columns
    ],
    ids=str,
)
def test_gathers(device, dtype, rows, width, segments, kind, id_dtype):
    ids = make_ids(kind, rows, segments, id_dtype)
    checks.check_select(random_bits((segments, width), dtype).to(device), ids, 0, kind)
    checks.check_mean_backward(small_integers((segments, width), dtype).to(device), ids, 0, kind)


def test_a_sweep_in_several_waves(device):
    rows, segments = 4_500_001, 1000
    grad, ids = torch.randn(segments, 4), make_ids("some skipped", rows, segments)
    descriptor = bt.SegmentMeanBackwardDescriptor(
        num_inputs=rows, embedding_dim=4, num_segments=segments, dtype=F32
    )
    preference = bt.PlanPreference(variant="swept" if device == "cuda" else None)
    plan = bt.SegmentMeanBackwardPlan.select(descriptor, device, preference)
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=device)
    out = torch.empty(rows, 4, device=device)
    plan.run(grad.to(device), ids.to(device), out, workspace)
    assert_rounds_to(out, reference.segment_mean_backward(grad, ids), ulps=1)


COUNTED_IDS = {
    "spread": lambda rows, segments: make_ids("uniform", rows, segments),
    "runs": lambda rows, segments: make_ids("runs", rows, segments),
    # Neighbouring counters fill together, so one carry runs through several, and off the table.
    "neighbours": lambda rows, segments: segments - 1 - torch.arange(rows) % 19,
    # More overflowing counters than there are slots to collect their spills.
    "crowded": lambda rows, segments: torch.randint(5000, (rows,)),
}


@pytest.mark.parametrize("kind", COUNTED_IDS)
@pytest.mark.parametrize("segments", [210_001, 420_003, 830_005])
def test_counters_of_16_8_and_4_bits_are_exact(device, segments, kind):
    ids = COUNTED_IDS[kind](12 * segments, segments)
    counts = ids.bincount(minlength=segments).double()
    out = bt.segment_mean_backward(counts.to(device), ids.int().to(device))
    assert torch.equal(out.cpu(), torch.ones(len(ids), dtype=F64))


@pytest.mark.parametrize(("dtype", "segments"), [(F32, 9_000_001), (F64, 5_000_001)], ids=str)
def test_atomics_in_windows(device, dtype, segments):
    rows = 2**21 + 1
    data = small_integers((rows,), dtype)
    ids = torch.where(
        torch.rand(rows) < 0.7,
        make_ids("uniform", rows, segments),
        make_ids("some skipped", rows, segments),
    )
    arguments = data.to(device), ids.to(device), segments
    for name in "segment_sum", "segment_mean":
        out = getattr(bt, name)(*arguments, deterministic=False)
        assert_rounds_to(
            out, getattr(reference, name)(data, ids, segments), name, ulps=name == "segment_mean"
        )
    values, positions = bt.segment_max(*arguments)
    expected = reference.segment_extremum(data, ids, segments, 0, largest=True)
    assert_rounds_to(values, expected[0])
    assert torch.equal(positions.cpu(), expected[1])


@pytest.mark.parametrize(
    "call",
    [
        lambda x, ids: bt.segment_min(x, ids, 1000, return_indices=False),
        lambda x, ids: scatter.scatter(x, ids, 0, dim_size=1000, reduce="max"),
        lambda x, ids: scatter.segment_csr(x, ids, reduce="min"),
        lambda x, ids: scatter.scatter_logsumexp(x, ids, 0, dim_size=1000),
    ],
)
def test_positions_are_written_only_for_a_gradient(device, call):
    x, ids = torch.randn(9, 4, device=device, requires_grad=True), torch.arange(9, device=device)
    with profile(activities=[ProfilerActivity.CPU]) as run, torch.no_grad():
        values = call(x, ids)
    extrema = {e.name for e in run.events() if re.match("baracuda::_segment_(max|min)", e.name)}
    assert extrema and all(name.endswith("_values") for name in extrema)
    assert torch.equal(call(x, ids), values)
