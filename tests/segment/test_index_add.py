"""Values of index_add and index_add_."""

import itertools
import math

import pytest
import torch
from support.checks import check_index_add, check_select
from support.compare import assert_same_bits
from support.generators import (
    FLOATS,
    HALVES,
    NUMBERS,
    guards_intact,
    make_ids,
    random_bits,
    small_integers,
)
from support.segment_problems import layouts, name_of, suites_and_dtypes, widths

import baracuda_torch as bt

over_numbers = pytest.mark.parametrize(("suite", "dtype"), suites_and_dtypes(NUMBERS), ids=name_of)
both_modes = pytest.mark.parametrize("deterministic", [False, True])


def run_suite(suite, device, src_dtype, dst_dtype):
    alphas = itertools.cycle([1, -2, 1, 0.5 if src_dtype.is_floating_point else 3, 1])
    for case in suite(device, src_dtype):
        dst, src = case.table(dst_dtype, device), case.rows(src_dtype, device)
        check_index_add(dst, case.ids(device), src, case.dim, case.note, next(alphas))
        assert guards_intact(dst), case


@over_numbers
def test_index_add(device, suite, dtype):
    run_suite(suite, device, dtype, dtype)


@pytest.mark.parametrize("suite", [widths, layouts], ids=name_of)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_float32_destination_takes_a_16_bit_source(device, suite, dtype):
    run_suite(suite, device, dtype, torch.float32)


def test_by_example(device):
    dst = torch.tensor([10.0, 20.0, 30.0], device=device)
    index = torch.tensor([2, 2, -1, 3, 2**32 + 1, 0], device=device)
    src = torch.arange(1.0, 7.0, device=device)
    assert bt.index_add(dst, 0, index, src, alpha=2).tolist() == [22, 20, 36]
    assert bt.index_select(dst, 0, index).tolist() == [30, 30, 0, 0, 0, 10]


def test_source_and_destination_in_different_layouts(device):
    index = make_ids("zipf", 400, 30)
    src = small_integers((400, 6, 8), torch.float32).to(device)
    dst = small_integers((30, 6, 8), torch.float32).to(device)
    turned = [x.permute(2, 1, 0).contiguous().permute(2, 1, 0) for x in (dst, src)]
    check_index_add(turned[0], index, src)
    check_index_add(dst, index, turned[1])
    for expanded in src[:1], src[:, :1], src[:, :, :1]:
        check_index_add(dst, index, expanded.expand_as(src))
        check_select(expanded.expand_as(src), index)


def test_expanded_destination_out_of_place(device):
    dst = torch.ones(1, 1, device=device).expand(3, 2)
    out = bt.index_add(dst, 0, torch.tensor([1], device=device), torch.ones(1, 2, device=device))
    assert out.tolist() == [[1, 1], [2, 2], [1, 1]]


@pytest.mark.parametrize(("dst_shape", "src_shape"), [((), ()), ((3,), ()), ((3, 2), (1, 2))])
@pytest.mark.parametrize("index_shape", [(), (1,)])
def test_zero_dim_arguments_are_as_in_pytorch(device, dst_shape, src_shape, index_shape):
    dst, src = torch.ones(dst_shape, device=device), torch.full(src_shape, 2.0, device=device)
    index = torch.zeros(index_shape, dtype=torch.int64, device=device)
    expected = dst.index_add(0, index, src.reshape(1) if dst.dim() > src.dim() else src)
    assert_same_bits(bt.index_add(dst, 0, index, src), expected)
    assert_same_bits(bt.index_select(dst, 0, index), dst.cpu().index_select(0, index.cpu()))


@both_modes
@pytest.mark.parametrize("width", [1, 2, 8, 130])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_16_bit_sums_are_rounded_once(device, dtype, width, deterministic):
    def add_ones(start, count):
        dst = torch.full((2, width), start, dtype=dtype, device=device)
        src = torch.ones(count, width, dtype=dtype, device=device)
        index = torch.ones(count, dtype=torch.int64, device=device)
        return bt.index_add_(dst, 0, index, src, deterministic=deterministic)[1].unique().tolist()

    assert add_ones(0, 4096) == [4096]
    # The sum alone is not representable: rounding it before adding would give 0.
    assert add_ones(-4096, 4097) == [1]


@both_modes
@pytest.mark.parametrize("width", [1, 4, 64])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rows_without_an_index_keep_their_bits(device, dtype, width, deterministic):
    dst = random_bits((200, width), dtype, device)
    dst[1::4] = -0.0
    before = dst.clone()
    index = 2 * torch.randint(100, (3000,), device=device)
    src = torch.ones(3000, width, dtype=dtype, device=device)
    for alpha in 1, -1, math.inf:
        bt.index_add_(dst, 0, index, src, alpha=alpha, deterministic=deterministic)
        assert_same_bits(dst[1::2], before[1::2], f"{alpha=}")


@pytest.mark.parametrize("width", [1, 12])
def test_int64_values_and_alpha_are_exact(device, width):
    index = make_ids("zipf", 500, 20)
    dst, src = (random_bits((rows, width), torch.int64, device) for rows in (20, 500))
    for alpha in 1, 2**53 + 1, -(2**63), 0:
        check_index_add(dst, index, src, alpha=alpha)


@both_modes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [1, 64])
def test_a_few_rows_into_a_large_table(device, dtype, width, deterministic):
    size = (1 << 27 if device == "cuda" else 1 << 22) // width
    dst = torch.zeros(size, width, dtype=dtype, device=device)
    index = torch.tensor([size - 1, 0, size // 2, size - 1, size], device=device)
    src = torch.ones(5, width, dtype=dtype, device=device)
    bt.index_add_(dst, 0, index, src, deterministic=deterministic)
    assert dst[index[:3], -1].tolist() == [2, 1, 1]
    assert dst.count_nonzero() == 3 * width


@both_modes
def test_workspace_follows_the_source_not_the_destination(device, deterministic):
    for dtype, width in itertools.product([torch.bfloat16, torch.float32], [1, 64]):
        descriptor = bt.IndexAddDescriptor(
            src_shape=(100, width), add_dim=0, dst_dim_size=10**9, dtype=dtype
        )
        preference = bt.PlanPreference(deterministic=deterministic)
        plan = bt.IndexAddPlan.select(descriptor, device=device, preference=preference)
        assert plan.workspace_size < 1 << 20, plan
