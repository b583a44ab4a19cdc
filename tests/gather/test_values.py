"""Values of index_select and of the mean's backward."""

import pytest
import torch
from support import checks
from support.compare import assert_same_bits
from support.generators import (
    DTYPES,
    FLOATS,
    around_thresholds,
    random_bits,
)
from support.segment_problems import name_of, suites_and_dtypes

import baracuda_torch as bt

FLOAT8S = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


@pytest.mark.parametrize(("suite", "dtype"), suites_and_dtypes([*DTYPES, FLOAT8S[0]]), ids=name_of)
def test_index_select(device, suite, dtype):
    for case in suite(device, dtype):
        checks.check_select(
            case.table(dtype, device, random_bits), case.ids(device), case.dim, case.note
        )


@pytest.mark.parametrize("dtype", [*DTYPES, *FLOAT8S], ids=str)
def test_index_select_takes_every_dtype_on_meta_tensors_too(device, dtype):
    table, ids = random_bits((5, 3), dtype, device), torch.tensor([4, -1, 0], device=device)
    checks.check_select(table, ids)
    assert bt.index_select(table.to("meta"), 0, ids.to("meta")).dtype == dtype


@pytest.mark.parametrize(("suite", "dtype"), suites_and_dtypes(FLOATS), ids=name_of)
def test_mean_backward(device, suite, dtype):
    for case in suite(device, dtype):
        grad = case.table(
            dtype, device, lambda shape, dtype: torch.randint(-120, 120, shape).to(dtype)
        )
        checks.check_mean_backward(grad, case.ids(device), case.dim, case.note)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_mean_backward_on_both_sides_of_each_planner_threshold(device, dtype):
    def plan_for(segments):
        descriptor = bt.SegmentMeanBackwardDescriptor(
            num_inputs=2 * segments, embedding_dim=128, num_segments=segments, dtype=dtype
        )
        return bt.SegmentMeanBackwardPlan.select(descriptor, device=device)

    for segments in [50, *around_thresholds(plan_for, 1 << 19)]:
        grad = torch.randn(segments, 128, dtype=dtype, device=device)
        ids = torch.randperm(2 * segments, device=device) // 2
        assert_same_bits(bt.segment_mean_backward(grad, ids), grad[ids] / 2, f"{segments=}")


@pytest.mark.parametrize("width", [8, 33, 128, 4096])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_gathers_from_a_table_beyond_the_cache(cuda, dtype, width):
    segments = (80 << 20) // (width * dtype.itemsize)
    table = torch.randn(segments, width, dtype=dtype, device=cuda)
    # Every count is a power of two, so that the mean's gradient is exact.
    counts = torch.tensor([0, 1, 2, 4, 8], device=cuda)[torch.randint(5, (segments,), device=cuda)]
    counts[7] = 4096
    index = torch.repeat_interleave(counts)
    index = index[torch.randperm(len(index), device=cuda)]
    rows, shares = table[index], table[index] / counts[index, None].to(dtype)
    skipped = torch.tensor([-1, segments, 2**32], device=cuda)
    index = torch.cat([skipped, index])
    for ids in index, bt.Segments.from_ids(index, segments):
        for name, out, expected in [
            ("index_select", bt.index_select(table, 0, ids), rows),
            ("segment_mean_backward", bt.segment_mean_backward(table, ids), shares),
        ]:
            assert_same_bits(out[3:], expected, f"{name} with {type(ids).__name__}")
            assert not out[:3].any(), name
