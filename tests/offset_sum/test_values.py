"""Sums and means between offsets, through `segment_csr`."""

import math

import pytest
import torch
from support.compare import assert_rounds_to, assert_same_bits
from support.generators import make_ids, small_integers
from support.reference import segment_mean, segment_sum

from baracuda_torch.scatter import segment_csr


def offsets_of(ids, segments):
    return torch.searchsorted(ids, torch.arange(segments + 1))


@pytest.mark.parametrize("kind", ["uniform", "zipf", "runs", "all equal"])
@pytest.mark.parametrize(
    ("rows", "width", "segments"),
    [
        (2**21, 1, 2**17),
        (300_000, 3, 10**6),
        (200_000, 24, 5000),
        (40_000, 33, 70),
        (3000, 1028, 40),
    ],
)
def test_every_shape_of_tile(device, rows, width, segments, kind):
    ids = make_ids(kind, rows, segments).sort().values
    x, offsets = small_integers((rows, width), torch.float32), offsets_of(ids, segments)
    for reduce, expected in ("sum", segment_sum), ("mean", segment_mean):
        result = segment_csr(x.to(device), offsets.to(device), reduce=reduce)
        assert_rounds_to(result, expected(x, ids, segments), reduce)


@pytest.mark.parametrize("shape", [(1,), (5,), (6,), (8,), (47,), (3, 1), (3, 132)], ids=str)
def test_segments_either_side_of_long(device, shape):
    """A GPU cuts segments of over a power of two of rows into pieces, wherever they start."""
    lengths = [2**power + extra for power in range(4, 12) for extra in (-1, 0, 1)]
    lengths = torch.tensor([*lengths, 20_000, *[1] * 3000, *[0] * 50])[torch.randperm(3075)]
    ids, dim = torch.arange(len(lengths)).repeat_interleave(lengths), len(shape) - 1
    x = small_integers((*shape[:-1], len(ids), shape[-1]), torch.float32)
    offsets = offsets_of(ids, len(lengths)).view(*[1] * dim, -1)
    result = segment_csr(x.to(device), offsets.to(device), reduce="mean")
    assert_rounds_to(result, segment_mean(x, ids, len(lengths), dim))


def test_a_long_sum_is_accurate(device):
    x = torch.rand(2**23) + 1
    total = segment_csr(x.to(device), torch.tensor([0, len(x)], device=device))
    assert total.item() == pytest.approx(x.double().sum().item(), rel=2e-7)


def test_special_values_stay_in_their_segments(device):
    x = torch.ones(20_000)
    x[0], x[4095], x[9000], x[9001], x[-1] = math.nan, math.inf, math.inf, -math.inf, math.nan
    offsets = torch.tensor([1, 4095, 4096, 8000, 16000, 19_999])
    expected = torch.tensor([4094, math.inf, 3904, math.nan, 3999])
    result = segment_csr(x.to(device), offsets.to(device)).cpu()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_a_view_gives_the_bits_of_its_copy(device):
    x = torch.randn(50_000 * 8 + 1, device=device)[1:].view(-1, 8)
    offsets = offsets_of(make_ids("zipf", len(x), 300).sort().values, 300).to(device)
    expected = segment_csr(x.clone(), offsets).cpu()
    for view in x, x.T.contiguous().T:
        assert_same_bits(segment_csr(view, offsets).cpu(), expected)
