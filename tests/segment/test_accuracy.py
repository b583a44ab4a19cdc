"""Long sums stay accurate however large the table is, and parts of a result do not overflow."""

import math

import pytest
import torch
from support import reference
from support.compare import assert_rounds_to
from support.generators import FLOATS, make_ids

import baracuda_torch as bt
from baracuda_torch import scatter

BOUND = 1e-5
ROWS = 2**20
# On the CPU: many parts, one table, a sum in the output, and a table larger than the rows.
TABLES = [1, 3000, 100_000, 3 * ROWS]


def accurate_ways(ids, segments):
    """Arguments and options of every call that is not excused by float atomics."""
    yield (ids, segments), {"deterministic": True}
    yield (bt.Segments.from_ids(ids, segments),), {}
    if not ids.is_cuda:
        yield (ids, segments), {"deterministic": False}


def assert_within_bound(actual, expected):
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=BOUND, atol=0)


@pytest.mark.parametrize("segments", TABLES)
@pytest.mark.parametrize("kind", ["all equal", "zipf"])
def test_a_long_sum_of_equal_values(device, kind, segments):
    data, ids = torch.full((ROWS,), 0.1), make_ids(kind, ROWS, segments)
    counts = torch.bincount(ids, minlength=segments)
    sums, means = counts * data[0].double(), (counts > 0) * data[0].double()
    data, ids = data.to(device), ids.to(device)
    for grouping, options in accurate_ways(ids, segments):
        assert_within_bound(bt.segment_sum(data, *grouping, **options), sums)
        assert_within_bound(bt.segment_mean(data, *grouping, **options), means)
        ones = torch.ones(segments, device=device)
        assert_within_bound(bt.index_add(ones, 0, grouping[0], data, **options), sums + 1)


@pytest.mark.parametrize("segments", [1, 40_000])
@pytest.mark.parametrize(("shape", "dim"), [((2**15, 5), 0), ((3, 2**15), 1), ((2**15, 40), 0)])
def test_a_long_sum_of_rows(device, shape, dim, segments):
    data, ids = torch.full(shape, 0.1), make_ids("some skipped", shape[dim], segments)
    expected = reference.segment_sum(data, ids, segments, dim)
    for grouping, options in accurate_ways(ids.to(device), segments):
        out = bt.segment_sum(data.to(device), *grouping, dim=dim, **options)
        assert_within_bound(out, expected)


@pytest.mark.parametrize("segments", [1, 10_000])
@pytest.mark.parametrize("rows", [128, 129, 256, 4000])
@pytest.mark.parametrize("width", [1, 300])
def test_values_that_each_round_away(device, rows, width, segments):
    """Added one at a time to the first or the last value, none of the others would count."""
    ids = torch.zeros(rows, dtype=torch.int64)
    for large in 0, -1:
        data = torch.full((rows, width), 2.0**-24)
        data[large] = 1
        expected = reference.segment_sum(data, ids, segments)
        for grouping, options in accurate_ways(ids.to(device), segments):
            assert_within_bound(bt.segment_sum(data.to(device), *grouping, **options), expected)


@pytest.mark.parametrize("segments", TABLES)
def test_a_long_bfloat16_sum_is_rounded_once(device, segments):
    data, ids = (
        torch.full((ROWS,), 0.1, dtype=torch.bfloat16),
        make_ids("all equal", ROWS, segments),
    )
    expected = reference.segment_sum(data, ids, segments)
    for grouping, options in accurate_ways(ids.to(device), segments):
        assert_rounds_to(bt.segment_sum(data.to(device), *grouping, **options), expected)
        wide = torch.zeros(segments, device=device)
        assert_within_bound(
            bt.index_add(wide, 0, grouping[0], data.to(device), **options), expected
        )


@pytest.mark.parametrize("segments", TABLES)
@pytest.mark.parametrize("slope", [0, 1, -1])
def test_a_long_softmax(device, slope, segments):
    """On a slope, every row raises the running maximum and so rescales the sum."""
    data = slope * torch.linspace(0, 1, ROWS) + (slope == 0) * (torch.arange(ROWS) % 2)
    ids = torch.zeros(ROWS, dtype=torch.int64, device=device)
    assert_within_bound(
        bt.segment_softmax(data.to(device), ids, segments), data.double().softmax(0)
    )


def test_the_mean_of_2_to_the_24_rows_among_many_segments(device):
    data = torch.full((2**24,), 3.0, device=device)
    ids = torch.zeros(2**24, dtype=torch.int32, device=device)
    assert bt.segment_mean(data, ids, 2**20, deterministic=True)[0] == 3


def test_a_deviation_beside_many_empty_segments():
    data = torch.tensor([1000.0, 1002.0]).repeat(50_000)
    ids = torch.zeros(len(data), dtype=torch.int64)
    assert scatter.scatter_std(data, ids, dim_size=10_000)[0].item() == pytest.approx(1, rel=BOUND)


@pytest.mark.parametrize("rows", [2**24, 2**24 + 1, 40_000_000])
def test_a_narrow_cpu_sum_needs_little_memory_at_any_length(rows):
    descriptor = bt.IndexAddDescriptor((rows,), 0, 10**6, torch.float32)
    plan = bt.IndexAddPlan.select(descriptor, "cpu")
    assert plan.sku.variant == "direct"
    assert plan.workspace_size < 1.01 * rows


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("width", "segments"), [(1, 1), (1, 9000), (64, 1), (64, 9000)])
def test_a_small_alpha_keeps_a_sum_finite(device, dtype, width, segments):
    src = torch.full((5000, width), torch.finfo(dtype).max / 32, dtype=dtype, device=device)
    ids = torch.zeros(5000, dtype=torch.int64, device=device)
    dst = src.new_zeros(segments, width)
    for deterministic in False, True:
        out = bt.index_add(dst, 0, ids, src, alpha=1e-6, deterministic=deterministic)
        assert out[0, 0].item() == pytest.approx(src[0, 0].item() * 5e-3, rel=2**-8)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("segments", [1, 100])
def test_no_part_of_a_product_overflows(device, dtype, segments):
    info = torch.finfo(dtype)
    large, least = 2.0 ** (math.frexp(info.max)[1] - 1), info.tiny * info.eps
    cases = [
        ([0, 1, large, large], 0),
        ([large] * 600 + [-0.0], -0.0),
        ([large] * 300 + [1 / large] * 300 + [-3], -3),
        ([least, large, 3], least * large * 3),
        ([info.tiny, info.eps], least),
        ([large, -large], -math.inf),
        ([math.inf, 1 / large, 1 / large, 1 / large], math.inf),
        ([math.inf, 0], math.nan),
    ]
    for factors, product in cases:
        for ordered in factors, factors[::-1]:
            data = torch.tensor(ordered, dtype=dtype, device=device)
            ids = torch.zeros(len(data), dtype=torch.int64, device=device)
            out = scatter.scatter_mul(data, ids, dim_size=segments)[0]
            assert_rounds_to(out, torch.tensor(product, dtype=torch.float64), str(ordered[:4]))
