"""msort, bit for bit against the CPU's stable sort, and msort_backward."""

import itertools
import math

import pytest
import torch
from support.checks import check_sort, check_sort_backward
from support.compare import assert_same_bits, bits
from support.generators import (
    DTYPES,
    FLOATS,
    INDEX_DTYPES,
    KEY_KINDS,
    LAYOUTS,
    around_powers_of_two,
    around_thresholds,
    lay_out,
    make_keys,
    random_bits,
    special_values,
)

import baracuda_torch as bt

ONE_OF_EACH_SIZE = [torch.int8, torch.bfloat16, torch.float32, torch.float64]
INNER_SIZES = [2, 3, 8, 33]


def many_rows(length, device):
    """An odd count, large enough to fill several blocks or tasks."""
    return (1 << 19 if device == "cuda" else 1 << 13) // length | 1


def options():
    """Endless (descending, index_dtype) pairs; five to a cycle, to fall out of step with loops."""
    pairs = list(itertools.product([False, True], INDEX_DTYPES))
    return itertools.cycle([*pairs, pairs[0]])


def along_middle(rows, inner):
    """[outer * inner, length] rows as a contiguous [outer, length, inner]."""
    return rows.unflatten(0, (-1, inner)).transpose(1, 2).contiguous()


def permutations(shape, dim, device, dtype=torch.int64):
    return torch.rand(shape, device=device).argsort(dim).to(dtype)


def test_ties_zeros_and_nans_by_example(device):
    x = torch.tensor([1.0, math.nan, 0.0, -math.inf, -0.0, -math.nan, 1.0, math.inf], device=device)
    result = bt.msort(x)
    assert result.indices.tolist() == [3, 2, 4, 0, 6, 7, 1, 5]
    assert result.values.signbit().tolist()[:3] == [True, False, True]
    assert bt.msort(x, descending=True).indices.tolist() == [1, 5, 7, 0, 6, 2, 4, 3]


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_torch_sort_on_the_cpu(device, dtype, descending):
    for length in 50, 3000, 20000:
        x = make_keys("some specials", 3, length, dtype, "cpu")
        expected = torch.sort(x, descending=descending, stable=True)
        values, indices = torch.ops.baracuda.msort(x.to(device), -1, descending)
        assert_same_bits(indices, expected.indices, f"indices, length {length}")
        assert_same_bits(values, expected.values, f"values, length {length}")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_length(device, dtype):
    settings = options()
    for length in around_powers_of_two(15):
        for rows in 1, 3, many_rows(length, device):
            for kind in "normal", "some specials":
                x = make_keys(kind, rows, length, dtype, device)
                check_sort(x, -1, *next(settings), note=kind)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.bfloat16], ids=str)
def test_lengths_between_powers_of_two(device, dtype):
    settings = options()
    for eighths, log_unit, extra in itertools.product((5, 6, 7), range(5, 12), (0, 1)):
        length = (eighths << log_unit) + extra
        x = make_keys("some specials", 10, length, dtype, device)
        check_sort(x, -1, *next(settings), note="some specials")
        check_sort(along_middle(x, 5), 1, *next(settings))


def test_every_short_length(device):
    settings = options()
    for length, dtype in itertools.product(range(1, 140), ONE_OF_EACH_SIZE):
        x = make_keys("some specials", 37, length, dtype, device)
        check_sort(x, -1, *next(settings), note="some specials")


@pytest.mark.parametrize("kind", KEY_KINDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_kind_of_key(device, dtype, kind):
    lengths = [7, 32, 100, 500, 1024, 3000, 20000]
    if device == "cuda":
        lengths += [16, 64, 128, 256, 1000, 2048, 4096, 8192, 16384, 70000]
    for length in lengths:
        x = make_keys(kind, many_rows(length, device), length, dtype, device)
        check_sort(x, -1, False, note=kind)
        check_sort(x, -1, True, torch.int32, note=kind)


@pytest.mark.parametrize("dtype", [*ONE_OF_EACH_SIZE, torch.int32, torch.int64], ids=str)
def test_rows_of_different_kinds_in_one_batch(device, dtype):
    settings = options()
    for length in 5, 32, 60, 128, 250, 1000, 2048, 4096, 8000, 16384, 40000:
        x = make_keys("mixed", max(many_rows(length, device), 21), length, dtype, device)
        check_sort(x, -1, *next(settings), note="mixed")


@pytest.mark.parametrize("kind", KEY_KINDS)
def test_long_rows(device, kind):
    settings = options()
    shapes = [(1, 2**17 + 1)]
    if device == "cuda":
        shapes += [(1, 2**20 - 1), (3, 2**20), (40, 2**17), (1, 5_000_001)]
    for (rows, length), dtype in itertools.product(shapes, [*ONE_OF_EACH_SIZE, torch.int64]):
        check_sort(make_keys(kind, rows, length, dtype, device), -1, *next(settings), note=kind)


@pytest.mark.parametrize("kind", ["some specials", "closer with specials"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rows_of_a_million(device, dtype, kind):
    x = make_keys(kind, 2, 2**20 + 1, dtype, device)
    check_sort(x[0])
    check_sort(along_middle(x, 2), 1, descending=True)


@pytest.mark.parametrize(
    ("dtype", "index_dtype"), [(torch.float32, torch.int64), (torch.float64, torch.int32)], ids=str
)
def test_rows_that_borrow_the_indices_of_later_ones_as_scratch(device, dtype, index_dtype):
    check_sort(make_keys("mixed", 11, 1_000_003, dtype, device), -1, False, index_dtype)


@pytest.mark.parametrize("index_dtype", INDEX_DTYPES, ids=str)
def test_columns_that_borrow_the_indices_as_scratch(cuda, index_dtype):
    x = make_keys("mixed", 9, 1_000_003, torch.float32, cuda)
    check_sort(x.T.contiguous(), 0, True, index_dtype)


def test_backward_of_rows_that_are_dealt_twice(device):
    length = 2**25 + 2**20 + 3
    indices = torch.stack(
        [torch.randperm(length, device=device), torch.arange(length, device=device)]
    )
    check_sort_backward(random_bits(indices.shape, torch.float16, device), indices, 1)


@pytest.mark.parametrize("inner", INNER_SIZES)
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE, ids=str)
def test_dims_other_than_the_last(device, dtype, inner):
    settings = options()
    lengths = around_powers_of_two(15) if device == "cuda" else around_powers_of_two(11)
    for length, outer in itertools.product([*lengths, 20000], [1, 3]):
        x = along_middle(make_keys("mixed", outer * inner, length, dtype, device), inner)
        check_sort(x, 1, *next(settings), note="mixed")


@pytest.mark.parametrize("shape", [(1024, 300), (100, 4096), (3, 70001), (70001, 5), (4096, 64)])
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE, ids=str)
def test_dim_zero_of_a_large_matrix(device, dtype, shape):
    check_sort(make_keys("normal", *shape, dtype, device), 0)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE, ids=str)
def test_both_sides_of_each_planner_threshold(device, dtype):
    for rows in 1, 4, 300:

        def plan_for(length, rows=rows):
            descriptor = bt.MsortDescriptor(
                batch=rows, row_len=length, descending=False, dtype=dtype
            )
            return bt.MsortPlan.select(descriptor, device=device)

        lengths = around_thresholds(plan_for, 1 << 17)
        assert lengths, "short and long rows take different variants on both devices"
        for length in [100, *lengths]:
            check_sort(make_keys("mixed", rows, length, dtype, device), note="mixed")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    for dtype, shape in itertools.product(ONE_OF_EACH_SIZE, [(4, 6, 64), (2, 1024), (2, 17000)]):
        x = lay_out(random_bits(shape, dtype, device), layout)
        before = x.clone()
        for dim in range(-1, x.dim() - 1):
            check_sort(x, dim, note=layout)
        assert_same_bits(x, before, "the input")


def test_expanded_and_high_rank_inputs(device):
    expanded = torch.randn(5, 1, 9, device=device).expand(5, 40, 9)
    unmergeable = lay_out(torch.randn((2, 3) * 4 + (2,), device=device), "transposed with gaps")
    for x in expanded, unmergeable:
        for dim in range(x.dim()):
            check_sort(x, dim)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (0, 5), (5, 0), (2, 0, 3), (1, 1, 1)], ids=str)
def test_degenerate_shapes(device, shape):
    x = torch.randn(shape, device=device)
    for dim in 0, -1:
        expected = torch.sort(x.cpu(), dim=dim, stable=True)
        values, indices = bt.msort(x, dim)
        assert_same_bits(values, expected.values)
        assert_same_bits(indices, expected.indices)
        assert_same_bits(bt.msort_backward(values, indices, dim), x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_of_one_special_value_is_not_confused_with_padding(device, dtype):
    for length, descending in itertools.product([3, 33, 1000, 5000, 17000], [False, True]):
        x = special_values(dtype).to(device)[:, None].expand(-1, length)
        check_sort(x, -1, descending, note="one special value to a row")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int16], ids=str)
def test_every_16_bit_pattern(device, dtype):
    x = (torch.randperm(1 << 16, device=device) - (1 << 15)).to(torch.int16).view(dtype)
    for length, descending in itertools.product([64, 2048, 1 << 16], [False, True]):
        check_sort(x.view(-1, length), -1, descending)


@pytest.mark.parametrize("shape", [(70000, 5), (66000, 33), (66000, 3, 2)], ids=str)
def test_more_rows_than_a_grid_dimension_holds(device, shape):
    x = torch.randn(shape, device=device)
    check_sort(x, 1)
    check_sort_backward(x, permutations(shape, 1, device), 1)


@pytest.mark.parametrize("index_dtype", INDEX_DTYPES, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_backward_every_length(device, dtype, index_dtype):
    for length in [*around_powers_of_two(17 if device == "cuda" else 15), 1000, 50000]:
        for rows in 1, many_rows(length, device) + 2:
            indices = permutations((rows, length), -1, device, index_dtype)
            check_sort_backward(random_bits((rows, length), dtype, device), indices)


@pytest.mark.parametrize("inner", [*INNER_SIZES, 300])
def test_backward_along_other_dims(device, inner):
    dtypes = itertools.cycle(FLOATS[1:])
    for length, outer in itertools.product([1, 2, 31, 128, 1000, 1024, 4097], [1, 3]):
        shape = (outer, length, inner)
        grad = random_bits(shape, next(dtypes), device)
        check_sort_backward(grad, permutations(shape, 1, device), 1)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_backward_on_both_sides_of_each_planner_threshold(device, dtype):
    for rows in 1, 150:

        def plan_for(length, rows=rows):
            descriptor = bt.MsortBackwardDescriptor(batch=rows, row_len=length, dtype=dtype)
            return bt.MsortBackwardPlan.select(descriptor, device=device)

        for length in [100, *around_thresholds(plan_for, 1 << 19)]:
            shape = (rows, length)
            check_sort_backward(random_bits(shape, dtype, device), permutations(shape, 1, device))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_backward_layouts(device, layout):
    shape = (3, 8, 64)
    for dim, dtype in itertools.product(range(3), FLOATS[1:]):
        grad, indices = random_bits(shape, dtype, device), permutations(shape, dim, device)
        check_sort_backward(lay_out(grad, layout), indices, dim)
        check_sort_backward(grad, lay_out(indices.int(), layout), dim)
        check_sort_backward(grad[:1, :1, :1].expand(shape), lay_out(indices, layout), dim)


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("descending", [False, True])
def test_gradient_follows_the_stable_order(device, dim, descending):
    x = torch.randint(4, (9, 50, 7), device=device).float().requires_grad_()
    weights = torch.randn_like(x)
    (actual,) = torch.autograd.grad(bt.msort(x, dim, descending).values, x, weights)
    ordered = torch.sort(x, dim=dim, descending=descending, stable=True).values
    assert_same_bits(actual, torch.autograd.grad(ordered, x, weights)[0])


@pytest.mark.parametrize("sizes", [(5, 9), (9, 5), (1, 3000), (40000, 70000), (0, 4), (4, 0)])
@pytest.mark.parametrize("inner", [1, 3])
def test_take_and_put_along_are_adjoint_moves(device, sizes, inner):
    count, size = sizes
    # Distinct indices, some of them beyond each end of the table.
    indices = permutations((2, count + size + 2, inner), 1, device)[:, :count] - 1
    valid = (indices >= 0) & (indices < size)
    spare = indices.masked_fill(~valid, size)
    table = random_bits((2, size, inner), torch.float32, device)
    padded = torch.cat([bits(table), bits(table).new_zeros(2, 1, inner)], 1)
    taken = torch.ops.baracuda._take_along(table, indices, 1)
    assert_same_bits(bits(taken), padded.gather(1, spare), "_take_along")
    put = torch.ops.baracuda._put_along(taken, indices, 1, size)
    expected = torch.zeros_like(padded).scatter_(1, spare, bits(taken))[:, :size]
    assert_same_bits(bits(put), expected, "_put_along")
