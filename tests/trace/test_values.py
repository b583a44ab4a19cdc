"""Values of trace and of its gradient."""

import math

import pytest
import torch
from support.checks import check_trace
from support.compare import assert_same_bits
from support.generators import (
    FLOATS,
    HALVES,
    LAYOUTS,
    NUMBERS,
    around_powers_of_two,
    lay_out,
    random_bits,
    small_integers,
)

import baracuda_torch as bt

SHAPES = [(1, 1), (5, 5), (3, 70), (70, 3), (4, 33, 33), (2, 3, 9, 4), (300, 2, 2), (2, 600, 600)]
EMPTY_SHAPES = [(0, 0), (0, 4), (4, 0), (3, 0, 0), (0, 3, 3), (2, 0, 4, 4)]


def long_diagonal(values):
    """Square matrices, too large to store, whose diagonals are the rows of `values`."""
    return values[..., None].expand(*values.shape, values.shape[-1])


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_shapes(device, dtype):
    for shape in [*SHAPES, *EMPTY_SHAPES, (70000, 3, 3)]:
        check_trace(small_integers(shape, dtype).to(device))


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_every_length(device, dtype):
    for length in [*around_powers_of_two(16), 1_000_003]:
        for batch in (), (3,):
            check_trace(long_diagonal(small_integers((*batch, length), dtype).to(device)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    for shape in (40, 50), (3, 4, 9, 8), (2,) * 8 + (3, 3):
        check_trace(lay_out(small_integers(shape, torch.float32).to(device), layout))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_16_bit_sums_are_wide_inside(device, dtype):
    assert bt.trace(long_diagonal(torch.ones(4096, dtype=dtype, device=device))).item() == 4096


def test_a_long_float32_sum_does_not_drift(device):
    # Past 2^24, one running sum would add 4 each time.
    assert bt.trace(long_diagonal(torch.full((2**22,), 5.0, device=device))).item() == 5 * 2**22


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integers_are_summed_in_int64(device, dtype):
    check_trace(random_bits((3, 100, 100), dtype, device))


def test_only_the_diagonal_is_read(device):
    x = torch.full((40, 50), math.nan, device=device).fill_diagonal_(1)
    assert bt.trace(x).item() == 40


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gradient_is_the_scaled_identity(device, dtype):
    for shape in [*SHAPES, *EMPTY_SHAPES, (70000, 2, 3)]:
        x = torch.zeros(shape, dtype=dtype, device=device, requires_grad=True)
        grad = torch.randn(shape[:-2], dtype=dtype, device=device)
        expected = torch.zeros_like(x)
        expected.diagonal(dim1=-2, dim2=-1).copy_(grad[..., None])
        assert_same_bits(torch.autograd.grad(bt.trace(x), x, grad)[0], expected, shape)
