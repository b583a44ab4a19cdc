"""Values of the segment reductions and of the softmax."""

import itertools
import math
from functools import partial

import pytest
import torch
from support import checks, reference
from support.compare import assert_rounds_to
from support.generators import (
    FLOATS,
    HALVES,
    NUMBERS,
    make_ids,
    make_keys,
    random_bits,
    small_integers,
)
from support.registry import FAMILIES
from support.segment_problems import name_of, suites_and_dtypes

import baracuda_torch as bt

CASES = FAMILIES["segment"]

over_numbers = pytest.mark.parametrize(("suite", "dtype"), suites_and_dtypes(NUMBERS), ids=name_of)
both_modes = pytest.mark.parametrize("deterministic", [False, True])


def run_suite(check, suite, dtype, device, values=small_integers):
    for case in suite(device, dtype):
        check(
            case.rows(dtype, device, values), case.ids(device), case.segments, case.dim, case.note
        )


def spread_with_ties(shape, dtype):
    """Wide enough that any row may win, and narrow enough that long segments have ties."""
    return torch.randint(-120, 120, shape).to(dtype)


@pytest.mark.parametrize(
    ("record", "suite", "dtype"),
    [
        pytest.param(record, suite, dtype, id=f"{record.name}-{suite.__name__}-{dtype}")
        for record in CASES.RECORDS
        if record.name in CASES.DTYPES_OF.keys() - {"segment_max", "segment_min"}
        for suite, dtype in suites_and_dtypes(CASES.DTYPES_OF[record.name])
    ],
)
def test_reductions(device, record, suite, dtype):
    run_suite(partial(checks.check_record, record), suite, dtype, device)


@over_numbers
def test_prod(device, suite, dtype):
    run_suite(checks.check_prod, suite, dtype, device)


@over_numbers
def test_max_and_min(device, suite, dtype):
    run_suite(checks.check_extrema, suite, dtype, device, spread_with_ties)


def test_by_example(device):
    data = torch.tensor([1.0, 5.0, 2.0, 5.0, 9.0, 9.0], device=device)
    ids = torch.tensor([2, 0, 2, 0, -1, 2**32], device=device)
    assert bt.segment_sum(data, ids, 3).tolist() == [10, 0, 3]
    assert bt.segment_mean(data, ids, 3).tolist() == [5, 0, 1.5]
    assert bt.unsorted_segment_mean(data, ids, 3).tolist() == [5, 0, 1.5]
    assert [t.tolist() for t in bt.segment_max(data, ids, 3)] == [[5, 0, 2], [1, -1, 2]]
    assert [t.tolist() for t in bt.segment_min(data, ids, 3)] == [[5, 0, 1], [1, -1, 0]]
    assert bt.segment_softmax(data, ids, 2).tolist() == [0, 0.5, 0, 0.5, 0, 0]
    assert bt.segment_mean_backward(data[:3], ids).tolist() == [1, 0.5, 1, 0.5, 0, 0]


def test_num_segments_defaults_to_the_largest_id_plus_one(device):
    data, ids = torch.ones(4, 2, device=device), torch.tensor([3, -1, 0, 3], device=device)
    assert bt.segment_sum(data, ids, None)[:, 0].tolist() == [1, 0, 0, 2]
    assert bt.segment_max(data, ids, None)[0].shape == (4, 2)
    assert bt.segment_mean(data[:0], ids[:0], None).shape == (0, 2)
    assert bt.segment_sum(data, torch.full_like(ids, -5), None).shape == (0, 2)


@pytest.mark.parametrize("width", [1, 4, 40])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_real_values_are_summed_accurately(device, dtype, width):
    data = torch.randn(20000, width, dtype=dtype, device=device)
    for kind in "uniform", "zipf":
        ids = make_ids(kind, len(data), 300)
        checks.check_sum(data, ids, 300, note=kind, inexact=True)
        checks.check_mean(data, ids, 300, note=kind, inexact=True)
        checks.check_softmax(data * 3, ids, 300, note=kind)


@pytest.mark.parametrize("width", [1, 2, 8, 130])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_16_bit_sums_are_wide_inside(device, dtype, width):
    ids = torch.zeros(4096, dtype=torch.int64)
    checks.check_sum(torch.ones(4096, width, dtype=dtype, device=device), ids, 1)
    # The sum is beyond float16, but the mean is not.
    checks.check_mean(torch.full((4096, width), 1024.0, dtype=dtype, device=device), ids, 1)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_16_bit_value_converts_and_rounds_to_nearest_even(device, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    pairs = torch.stack([every, every.roll(1)])
    both = torch.zeros(2, dtype=torch.int64, device=device)
    ids = torch.arange(2**16, device=device).repeat(2)

    def check(pairs, deterministic):
        expected = pairs.float().sum(0, keepdim=True).double()
        wide = bt.segment_sum(pairs.to(device), both, 1, deterministic=deterministic)
        assert_rounds_to(wide, expected, "wide")
        narrow = bt.segment_sum(pairs.flatten().to(device), ids, 2**16, deterministic=deterministic)
        assert_rounds_to(narrow, expected[0], "narrow")

    check(pairs, deterministic=True)
    # The GPU's float32 atomics flush subnormal numbers, as the reference page says.
    subnormal = pairs.float().abs() < torch.finfo(torch.float32).tiny
    check(pairs.masked_fill(subnormal & (device == "cuda"), 0), deterministic=False)


@both_modes
def test_seventeen_million_rows_in_one_segment(device, deterministic):
    rows = 17_000_000
    ids = torch.zeros(rows, dtype=torch.int32, device=device)
    ones = torch.ones(rows, device=device)
    assert bt.segment_mean(ones, ids, 1, deterministic=deterministic).item() == 1
    assert bt.segment_sum(ones, ids, 1, deterministic=deterministic).item() == rows
    grad = torch.tensor([float(rows)], dtype=torch.float64, device=device)
    assert (bt.segment_mean_backward(grad, ids) == 1).all()
    ones[-1] = 2
    assert bt.segment_max(ones, ids, 1)[1].item() == rows - 1


@both_modes
@pytest.mark.parametrize("width", [1, 16])
def test_long_sums_of_one_sign_do_not_drift(device, width, deterministic):
    rows = 1 << 21
    data = torch.full((1, width), 0.1, device=device).expand(rows, width)
    ids = torch.zeros(rows, dtype=torch.int32, device=device)
    mean = bt.segment_mean(data, ids, 1, deterministic=deterministic)
    # One running float32 sum is 2% off by now.
    torch.testing.assert_close(mean, data[:1], rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("width", [1, 12])
def test_integer_sums_are_exact_and_wrap(device, dtype, width):
    data = random_bits((3000, width), dtype, device)
    checks.check_sum(data, make_ids("zipf", 3000, 50), 50)


@pytest.mark.parametrize("width", [1, 3, 32])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_nan_and_infinity_stay_in_their_segment(device, dtype, width):
    data = small_integers((3000, width), dtype)
    ids = make_ids("some skipped", 3000, 400)
    for value in math.nan, math.inf, -math.inf:
        data[torch.rand(data.shape) < 0.01] = value
    data[(ids < 0) | (ids >= 400)] = math.nan
    for check in checks.check_sum, checks.check_mean, checks.check_softmax:
        check(data.to(device), ids, 400)
    checks.check_mean_backward(data[:400].to(device), ids)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
@pytest.mark.parametrize("values", ["specials", "some specials", "random bits", "mostly zero"])
def test_extrema_of_special_values(device, dtype, values):
    for width, segments in itertools.product([1, 3, 16], [2, 300, 4000]):
        data = make_keys(values, 5000, width, dtype, device)
        checks.check_extrema(data, make_ids("uniform", 5000, segments), segments, note=values)


@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan, -0.0])
def test_the_first_row_wins_when_all_are_equal(device, value, width):
    data = torch.full((9000, width), value, device=device)
    ids = torch.arange(9000, device=device) % 2
    for function in bt.segment_max, bt.segment_min:
        values, indices = function(data, ids, 2)
        assert indices[:, -1].tolist() == [0, 1]
        assert_rounds_to(values, reference.widen(data[:2]))
        assert math.isnan(value) or torch.equal(values.signbit(), data[:2].signbit())


@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_softmax_of_large_and_masked_values(device, dtype, width):
    ids = make_ids("zipf", 6000, 100)
    largest = torch.finfo(dtype).max
    data = small_integers((6000, width), dtype)
    for scale in largest / 4, 1000:
        checks.check_softmax((data * scale).to(device), ids, 100, note=f"times {scale}")
    checks.check_softmax((data - 200).to(device), ids, 100, note="far below zero")
    data[torch.rand(data.shape) < 0.7] = -math.inf
    data[ids % 3 == 0] = -math.inf
    checks.check_softmax(data.to(device), ids, 100, note="masked")


def test_expanded_data_and_ids(device):
    ids = make_ids("zipf", 500, 20).to(device)
    one_id = ids[:1].expand(500)
    for shape in (1, 1, 1), (1, 500, 1), (3, 1, 8), (1, 500, 8), (3, 500, 1):
        data = small_integers(shape, torch.float32).to(device).expand(3, 500, 8)
        for check in checks.check_sum, checks.check_extrema, checks.check_softmax:
            check(data, ids, 20, 1)
            check(data, one_id, 20, 1)
        checks.check_mean_backward(data, ids, 1)


def test_zero_dim_data_and_ids_are_one_row(device):
    one = torch.tensor(1, device=device)
    assert bt.segment_sum(torch.tensor(5.0, device=device), one, 3).tolist() == [0, 5, 0]
    assert bt.segment_mean(torch.ones(1, 2, device=device), one, 2).tolist() == [[0, 0], [1, 1]]


def test_a_transposed_view_of_many_short_rows_sums_to_the_bits_of_its_copy(device):
    view = torch.randn(4, 5 * 2**20, device=device).t()
    ids = torch.randint(1000, (len(view),), device=device)
    sums = [bt.segment_sum(x, ids, 1000, deterministic=True) for x in (view, view.contiguous())]
    assert torch.equal(*sums)
