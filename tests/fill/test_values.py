"""fill_ and full, bit for bit against torch.full."""

import math

import pytest
import torch
from support.compare import assert_same_bits
from support.generators import (
    DTYPES,
    FLOATS,
    LAYOUTS,
    around_powers_of_two,
    guards_intact,
    lay_out,
    random_bits,
)

import baracuda_torch as bt


def values_for(dtype):
    if dtype == torch.bool:
        return [False, True, 0, 2, -1, 256, 2**32, 0.0, -0.0, 0.25, 1e-300, math.nan, math.inf]
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        signed = [-1, -2.9, -0.5] if info.min else []
        exact = [2**53 + 1, 1 - 2**63, 2.0**62] if dtype == torch.int64 else []
        return [0, 1, True, 2.9, 100.0, info.min, info.max, *signed, *exact]
    info = torch.finfo(dtype)
    # Halfway between two values, and just above: rounding twice tells these apart from once.
    ties = [1 + info.eps / 2, 1 + 1.5 * info.eps, 1 + info.eps / 2 + 2**-40]
    tiny = [info.tiny, info.tiny * info.eps, info.tiny * info.eps / 2, -1e-320]
    large = [2**24 + 1, 2**53 + 1, 2**62 + 2**38 + 1, 2**63 - 1] if info.max > 2**63 else [2049]
    ordinary = [0, -0.0, True, -7, 0.1, math.pi, info.max, info.min]
    return [*ordinary, math.inf, -math.inf, math.nan, *ties, *tiny, *large]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values(device, dtype):
    for value in values_for(dtype):
        expected = torch.full((37,), value, dtype=dtype)
        assert_same_bits(bt.full((37,), value, dtype=dtype, device=device), expected, repr(value))
        x = random_bits((37,), dtype, device)
        assert bt.fill_(x, value) is x
        assert_same_bits(x, expected, repr(value))


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.bfloat16, torch.int32, torch.float64], ids=str
)
def test_every_size_and_alignment(device, dtype):
    memory = torch.empty(2**20 + 64, dtype=dtype, device=device)
    for count in [0, *around_powers_of_two(12), 70001, 2**20 + 1]:
        for start in range(17) if count < 100 else (0, 1, 7):
            window = memory[: count + 48].zero_()
            expected = window.clone()
            expected[start : start + count] = 77
            bt.fill_(window[start : start + count], 77)
            assert_same_bits(window, expected, f"{count} elements from {start}")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    shapes = [(), (9,), (33, 16), (300, 301), (2, 3, 4, 5), (0, 3), (2,) * 7, (2, 3) * 5]
    for shape in shapes:
        for dtype in torch.int8, torch.float16, torch.float32, torch.int64:
            x = lay_out(torch.zeros(shape, dtype=dtype, device=device), layout)
            bt.fill_(x, 3)
            assert (x == 3).all(), (shape, dtype)
            assert guards_intact(x), (shape, dtype)


def test_a_diagonal_and_a_column(device):
    x = torch.zeros(3, 3, device=device)
    bt.fill_(x.diagonal(), 1)
    bt.fill_(x[:, 2], 2)
    assert x.tolist() == [[1, 0, 2], [0, 1, 2], [0, 0, 2]]


@pytest.mark.parametrize("value", [True, 3, 2.5])
@pytest.mark.parametrize("size", [(), (0,), (2, 0, 3), [2, 3], torch.Size([4])], ids=str)
def test_full_infers_the_dtype_as_torch_does(device, size, value):
    out = bt.full(size, value, device=device)
    assert out.device.type == device
    assert_same_bits(out, torch.full(size, value))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gradient_through_fill_is_zero(device, dtype):
    x = torch.ones(2, 3, dtype=dtype, device=device, requires_grad=True)
    y = x * 2
    bt.fill_(y[0], 5)
    y.sum().backward()
    assert x.grad.tolist() == [[0, 0, 0], [2, 2, 2]]
