"""Each path through the sorting kernels, for `scripts/sanitize cuda`."""

import math

import pytest
import torch
from support import checks, reference
from support.compare import assert_same_bits
from support.generators import make_keys, random_bits
from support.plans import every_plan

import baracuda_torch as bt

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.mark.parametrize(
    ("dtype", "rows", "length", "kind"),
    [
        # In one thread, one warp, and one block; whole, padded and unaligned rows.
        (F32, 130, 8, "some specials"),
        (F32, 70, 13, "mixed"),
        (F32, 67, 32, "mixed"),
        (F32, 22, 100, "mixed"),
        (F32, 21, 1023, "mixed"),
        (F32, 2, 4096, "normal"),
        (torch.int32, 21, 256, "mixed"),
        (torch.int8, 9, 5, "normal"),
        (torch.bool, 3, 1000, "normal"),
        (F16, 40, 16, "specials"),
        (BF16, 3, 2048, "some specials"),
        (torch.int16, 5, 77, "normal"),
        (F64, 33, 3, "specials"),
        (F64, 21, 512, "mixed"),
        (torch.int64, 21, 60, "mixed"),
        # Threads that take 20, 24 and 28 keys.
        (F32, 131, 17, "mixed"),
        (F32, 23, 80, "mixed"),
        (torch.int32, 21, 161, "mixed"),
        (F32, 3, 1700, "close with outliers"),
        (F32, 2, 2049, "clusters"),
        (BF16, 23, 36, "mixed"),
        (torch.int16, 21, 192, "mixed"),
        (F16, 2, 3583, "some specials"),
        # Keys whose prefixes tie: a few are repaired, and many take the exact fallback.
        (F32, 4, 1024, "clusters"),
        (F32, 2, 1024, "close with outliers"),
        (F64, 2, 1000, "closer with specials"),
        (F64, 1, 4096, "clusters"),
        # Buckets: even ones, ties spread by position, and crowded ones, which go by digits.
        (F32, 2, 4097, "normal"),
        (F32, 21, 5000, "mixed"),
        (F32, 1, 32768, "some specials"),
        (F32, 1, 16384, "close with outliers"),
        (torch.int32, 3, 17000, "few bytes vary"),
        (BF16, 21, 4500, "mixed"),
        (torch.int16, 2, 16001, "mostly zero"),
        (BF16, 1, 16000, "sorted with ties"),  # needs no pass
        (BF16, 3, 9000, "reversed with ties"),
        (F64, 21, 4100, "mixed"),
        (torch.int64, 2, 9000, "tiny"),
        # Merged once, with few runs and with many; and twice, with a short last group.
        (F32, 2, 33001, "some specials"),
        (F32, 3, 34000, "few distinct"),
        (F64, 1, 17000, "sorted"),
        (F64, 1, 200001, "clusters"),
        (F64, 1, 1_060_003, "some specials"),
        # Several radix tiles, with all passes, some and none.
        (F32, 2, 140001, "some specials"),
        (torch.int32, 3, 33000, "few bytes vary"),
        (torch.int64, 2, 17000, "tiny"),
        (F16, 1, 17000, "sorted"),
        (BF16, 2, 17000, "mostly zero"),
        (torch.uint8, 1, 40000, "normal"),
    ],
    ids=str,
)
def test_sort(device, dtype, rows, length, kind):
    x = make_keys(kind, rows, length, dtype, "cpu").to(device)
    checks.check_sort(x, -1, rows % 2 == 0, torch.int32 if length % 3 == 2 else torch.int64, kind)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (F32, (3, 7, 33)),
        (F32, (1, 300, 9)),
        (BF16, (2, 64, 3)),
        (F64, (1, 1030, 8)),
        (BF16, (2, 70, 19)),
        (F32, (1, 5000, 211)),  # transposed for the buckets
        (F32, (1, 33000, 3)),
        (torch.int8, (1, 17000, 2)),
        (BF16, (2, 17001, 13)),
        (F64, (1, 17000, 17)),
    ],
    ids=str,
)
def test_sort_along_a_middle_dim(device, dtype, shape):
    index_dtype = torch.int64 if dtype == F32 else torch.int32
    checks.check_sort(random_bits(shape, dtype).to(device), 1, index_dtype=index_dtype)


def check_variants(x, descending, device, variants):
    expected_values, expected_indices = reference.sort(x, -1, descending)
    rows, length = x.shape
    descriptor = bt.MsortDescriptor(
        batch=rows, row_len=length, descending=descending, dtype=x.dtype
    )
    for plan, workspace in every_plan(bt.MsortPlan, descriptor, device, variants):
        values = torch.empty_like(x, device=device)
        indices = torch.empty_like(values, dtype=torch.int32 if descending else torch.int64)
        plan.run(x.to(device), values, indices, workspace)
        assert_same_bits(indices.cpu().long(), expected_indices, plan)
        assert_same_bits(values.cpu(), expected_values, plan)


@pytest.mark.parametrize("descending", [False, True])
def test_long_64_bit_rows_sorted_by_prefix(device, descending):
    x = torch.randn(64, 2**14 + 5, dtype=F64)
    noise = 1e-14 * torch.randn_like(x)
    x[0, :20] = 1 + noise[0, :20]  # a run short enough to repair
    x[1, :33] = 1 + noise[1, :33]  # one too long, so the row is sorted again
    x[2] = x[2].round() + noise[2]  # clusters, which the sample sees
    x[3] = x[3].round()  # long runs of ties, already in order
    x[4, -3:] = 9 + noise[4, -3:]  # runs at both ends of a row
    x[4, :3] = -9 + noise[4, :3]
    x[5] = x[5].sort(descending=descending).values
    x[6, :300] = torch.tensor([0.0, -0.0, 5e-324, -5e-324, math.nan, -math.nan], dtype=F64).repeat(
        50
    )
    check_variants(x, descending, device, ["radix"])


@pytest.mark.parametrize("runs", [16, 32])
def test_keys_that_fill_a_merged_tile_to_its_bound(device, runs):
    """Ties end at every 16th key in a run's lower half, and start there in its upper half."""
    run = 4096
    samples = torch.rand(runs, run // 16 + 1).sort().values
    samples[:, run // 32 :] += 1
    keys = samples.repeat_interleave(16, 1)
    x = torch.cat([keys[:, : run // 2 - 1], keys[:, run // 2 : run + 1]], 1)
    checks.check_sort(x.flatten().to(device))


@pytest.mark.parametrize(
    ("dtype", "length", "variants"),
    [
        (F32, 2000, ["network", "bucketed", "merge", "radix"]),
        (F32, 16384, ["network", "bucketed"]),
        (BF16, 3, ["bucketed"]),
        (F16, 32768, ["bucketed"]),
        (F64, 130, ["bucketed"]),
        (F64, 11000, ["bucketed", "merge", "radix"]),
        (torch.int32, 17000, ["merge"]),
        (torch.int64, 9000, ["merge"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("descending", [False, True])
def test_sort_variants_on_one_problem(device, dtype, length, variants, descending):
    check_variants(
        make_keys("some specials", 2, length, dtype, "cpu"), descending, device, variants
    )
