"""Each path through the selection kernels, for `scripts/sanitize cuda`."""

import math

import pytest
import torch
from support.compare import assert_same_bits
from support.generators import lay_out, make_keys
from support.selection import check, check_blend, variant

import baracuda_torch as bt

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
I8, I16, I32, I64 = torch.int8, torch.int16, torch.int32, torch.int64

# The variant on a GPU, dtype, [outer, length, inner], k, and the kind of keys.
PREFIXES = [
    ("direct", F32, (300, 9, 1), 2, "mixed"),
    ("direct", F64, (2, 16, 33), 4, "mixed"),
    ("direct", torch.bool, (5, 3, 1), 2, "normal"),
    ("warp", F32, (67, 64, 1), 4, "mixed"),
    ("warp", F32, (23, 1024, 1), 32, "mixed"),
    ("warp", F32, (23, 333, 1), 1, "mixed"),
    ("warp", BF16, (23, 256, 1), 7, "mixed"),
    ("warp", I8, (23, 21, 1), 2, "mixed"),
    ("warp", F64, (23, 512, 1), 16, "mixed"),
    ("warp", F32, (21, 4096, 1), 33, "mixed"),
    ("warp", F16, (21, 1001, 1), 64, "mixed"),
    ("warp", I64, (21, 1500, 1), 1, "mixed"),
    ("network", F32, (23, 100, 1), 60, "mixed"),
    ("network", F16, (2, 200, 11), 5, "mixed"),
    ("network", I64, (3, 2000, 1), 700, "few distinct"),
    # A row that is loaded whole, one that is filtered, and a strided one.
    ("sampled", F32, (21, 1100, 1), 100, "mixed"),
    ("sampled", F32, (21, 5001, 1), 50, "mixed"),
    ("sampled", BF16, (21, 4099, 1), 3, "mixed"),
    ("sampled", torch.uint8, (2, 9000, 1), 300, "normal"),
    ("sampled", F64, (2, 30000, 1), 1536, "some specials"),
    ("sampled", I32, (1, 3000, 3), 20, "normal"),
    # Split between blocks.
    ("sampled", F32, (2, 70001, 1), 2048, "some specials"),
    ("sampled", I16, (1, 50000, 1), 10, "all equal"),
    ("sampled", I64, (1, 40000, 1), 100, "sorted"),
    ("compacted", F32, (2, 40001, 1), 5000, "some specials"),
    ("compacted", I8, (1, 20000, 2), 3000, "normal"),
    ("sorted", F32, (1, 20000, 2), 15000, "some specials"),
    ("sorted", F32, (3, 20001, 1), 10007, "some specials"),
    ("sorted", F64, (2, 270003, 1), 200001, "some specials"),
    ("sorted", BF16, (3, 20001, 1), 19000, "some specials"),
    ("sorted", I32, (2, 20001, 1), 10001, "sorted"),
    ("sorted", I64, (2, 20001, 1), 15000, "normal"),
    ("sorted", F32, (3, 100, 1), 100, "normal"),
]

MEDIANS = [
    ("direct", F32, (300, 9, 1), "mixed"),
    ("direct", I16, (2, 4, 33), "normal"),
    ("network", F32, (40, 25, 1), "mixed"),
    ("network", BF16, (1, 100, 21), "mixed"),
    ("radix", F32, (21, 1024, 1), "mixed"),
    ("radix", BF16, (21, 1500, 1), "mixed"),
    ("radix", I64, (1, 300, 21), "mixed"),
    ("sampled", F32, (21, 2100, 1), "mixed"),
    ("sampled", F64, (21, 5000, 1), "mixed"),
    ("sampled", F16, (3, 20001, 1), "some specials"),
    ("sampled", F32, (2, 50001, 1), "some specials"),
    ("sampled", F32, (1, 500000, 1), "mostly zero"),  # split twice
    ("sampled", F64, (1, 40000, 2), "normal"),
]


def keys(kind, shape, dtype, device):
    outer, length, inner = shape
    rows = make_keys(kind, outer * inner, length, dtype, "cpu")
    return rows.reshape(outer, inner, length).transpose(1, 2).contiguous().to(device)


@pytest.mark.parametrize(("name", "dtype", "shape", "k", "kind"), PREFIXES, ids=str)
def test_topk(device, name, dtype, shape, k, kind):
    assert device == "cpu" or variant(shape, dtype, device, count=k) == name
    x = keys(kind, shape, dtype, device)
    check("topk", x, k, 1)
    check("topk", lay_out(x, "unaligned"), k, 1, False, index_dtype=I32)
    check("kthvalue", x, k, 1)


@pytest.mark.parametrize(("name", "dtype", "shape", "kind"), MEDIANS, ids=str)
def test_median_and_quantile(device, name, dtype, shape, kind):
    assert device == "cpu" or variant(shape, dtype, device) == name
    x = keys(kind, shape, dtype, device)
    check("median", x, 1)
    check("nanmedian", x, 1)
    check_blend("quantile", x, 0.99, 1)
    check_blend("nanquantile", x, torch.tensor([0.3, 0.0], device=device), 1)


@pytest.mark.parametrize("length", [1024, 4096])
def test_large_keys_that_lie_in_few_lanes(device, length):
    x = torch.randn(3, length) + 100 * (torch.arange(length) % (length // 8) < 48)
    check("topk", x.to(device), 32)


def test_many_quantiles_of_a_long_row(device):
    x = keys("some specials", (1, 20000, 2), F32, device)
    check_blend("nanquantile", x, torch.linspace(0, 1, 9, device=device), 1)


def test_an_unsorted_prefix_is_the_same_set(device):
    x = keys("few distinct", (2, 30000, 1), F32, device)
    values, indices = bt.topk(x, 20000, 1, sorted=False)
    assert_same_bits(indices.sort(1).values, bt.topk(x, 20000, 1).indices.sort(1).values)
    assert_same_bits(values, x.gather(1, indices))


def sampled_places(length):
    """Every place that a block may sample; see `BlockSelect::load`."""
    places = []
    for size, clump in [(4096, 1), *((2**n, 16) for n in range(7, 13))]:
        which = torch.arange(size // clump)
        part = (length // clump << 16) // len(which)
        scrambled = (which + 1) * 0x9E3779B9 % 2**32
        scrambled = (scrambled ^ scrambled >> 15) * 0x85EBCA6B % 2**32
        starts = (which * part >> 16) + (scrambled * (part >> 16) >> 32)
        places.append((starts[:, None] * clump + torch.arange(clump)).flatten())
    return torch.cat(places)


@pytest.mark.parametrize("length", [30000, 60000])
def test_a_sample_that_misleads(device, length):
    x = torch.randn(3, length)
    x[:, sampled_places(length)] += torch.tensor([[100], [-100], [math.nan]])
    x = x.to(device)
    check("topk", x, 300)
    check("topk", x, 300, largest=False)
    check("nanmedian", x, 1)
