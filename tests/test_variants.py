"""A quick tour of every kernel and of each path through it, for `scripts/sanitize cuda`.

Inputs are made on the CPU and copied into allocations of their exact size, so that overruns show.
"""

import math

import checks
import pytest
import reference
import torch
from generators import lay_out, make_ids, make_keys, random_bits, small_integers
from reference import assert_rounds_to, assert_same_bits

import baracuda_torch as bt

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def every_plan(plan_type, descriptor, device, gpu_variants):
    """Yields each variant's plan with a workspace of exactly the size that it asks for."""
    for variant in gpu_variants if device == "cuda" else [None]:
        plan = plan_type.select(descriptor, device, bt.PlanPreference(variant=variant))
        yield plan, torch.empty(plan.workspace_size, dtype=torch.uint8, device=device)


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
        # Keys whose prefixes tie: a few are repaired, and many take the exact fallback.
        (F32, 4, 1024, "clusters"),
        (F32, 2, 1024, "close with outliers"),
        (F32, 1, 16384, "close with outliers"),
        (F64, 2, 1000, "closer with specials"),
        (F64, 1, 8192, "clusters"),
        # Merged once, with few runs and with many; and twice, with a short last group.
        (F32, 2, 20001, "some specials"),
        (F32, 3, 17000, "few distinct"),
        (F32, 1, 17000, "sorted"),
        (F64, 1, 200001, "clusters"),
        (F64, 2, 270003, "some specials"),
        # Several radix tiles, with all passes, some and none.
        (F32, 2, 140001, "some specials"),
        (torch.int32, 3, 17000, "few bytes vary"),
        (torch.int64, 2, 9000, "tiny"),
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
        (F32, (1, 17000, 3)),
        (torch.int8, (1, 17000, 2)),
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


@pytest.mark.parametrize("run", [1024, 2048, 4096])
def test_keys_that_fill_a_merged_tile_to_its_bound(device, run):
    """Ties end at every 16th key in a run's lower half, and start there in its upper half."""
    samples = torch.rand(2**16 // run, run // 16 + 1).sort().values
    samples[:, run // 32 :] += 1
    keys = samples.repeat_interleave(16, 1)
    x = torch.cat([keys[:, : run // 2 - 1], keys[:, run // 2 : run + 1]], 1)
    checks.check_sort(x.flatten().to(device))


@pytest.mark.parametrize(
    ("dtype", "length", "variants"),
    [
        (F32, 2000, ["network", "merge", "radix"]),
        (F64, 11000, ["merge", "radix"]),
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


@pytest.mark.parametrize(
    ("dtype", "rows", "length"), [(BF16, 70, 33), (F32, 3, 5000), (F64, 1, 9000)], ids=str
)
def test_sort_backward_variants(device, dtype, rows, length):
    x = random_bits((rows, length), dtype)
    values, indices = reference.sort(x)
    descriptor = bt.MsortBackwardDescriptor(batch=rows, row_len=length, dtype=dtype)
    variants = ["staged", "direct"]
    for plan, workspace in every_plan(bt.MsortBackwardPlan, descriptor, device, variants):
        out = torch.empty_like(x, device=device)
        plan.run(values.to(device), indices.to(device), out, workspace)
        assert_same_bits(out.cpu(), x, plan)


@pytest.mark.parametrize(
    ("dtype", "rows", "length"), [(BF16, 3, 450001), (F64, 1, 1400003)], ids=str
)
def test_long_permutations_are_undone_through_buckets(device, dtype, rows, length):
    indices = torch.stack([torch.randperm(length) for _ in range(rows)])
    x = torch.randn(rows, length).to(dtype).to(device)
    checks.check_sort_backward(x, indices.to(device), 1)


@pytest.mark.parametrize(
    ("rows", "width", "segments", "kind"),
    [
        (2**18, 17, 5000, "uniform"),  # a padded table, read an element at a time
        (2**18, 17, 5000, "zipf"),
        (2**20, 1, 5000, "uniform"),  # the whole table in a large cache
        (5 * 2**20 + 3, 4, 300, "some skipped"),  # deterministic sums go in rounds
    ],
    ids=str,
)
def test_sums_of_many_short_rows(device, rows, width, segments, kind):
    data, ids = small_integers((rows, width), F32), make_ids(kind, rows, segments)
    expected = reference.segment_sum(data, ids, segments)
    for deterministic in (False, True):
        out = bt.segment_sum(data.to(device), ids.to(device), segments, deterministic=deterministic)
        assert_rounds_to(out, expected)


@pytest.mark.parametrize(("columns", "rows", "segments"), [(280_001, 33, 3), (11, 3, 2)])
def test_many_short_columns(device, columns, rows, segments):
    data, ids = small_integers((columns, rows), F32), make_ids("some skipped", rows, segments)
    sums = bt.segment_sum(data.to(device), ids.to(device), segments, dim=1, deterministic=False)
    assert_rounds_to(sums, reference.segment_sum(data, ids, segments, 1))
    spread = bt.index_select(sums, 1, ids.to(device))
    assert_rounds_to(spread, reference.index_select(sums, 1, ids))


@pytest.mark.parametrize("shape", [(3, 50, 5), (1, 600, 70), (1, 70001, 1), (1, 50000, 4)], ids=str)
def test_moves_along_a_middle_dim(device, shape):
    indices = torch.rand(shape).argsort(1).int().to(device)
    x = torch.randn(shape).to(device)
    checks.check_sort_backward(x, indices, 1)
    put = torch.ops.baracuda._put_along(x, indices, 1, shape[1] + 3)
    assert not put.cpu()[:, -3:].any()
    assert_same_bits(torch.ops.baracuda._take_along(put, indices, 1), x)


SEGMENT_CASES = [
    # dtype, shape, dim, segments, ids
    (F32, (9001,), 0, 5, "runs"),  # several levels of carries; a cache with many copies
    (F32, (40001,), 0, 70000, "zipf"),  # radix grouping in two passes; a hashed cache
    (F32, (5000, 3), 0, 300, "some skipped"),
    (F32, (700, 32), 0, 40, "zipf"),  # ids ranked in one launch; vectors
    (BF16, (1500, 8), 0, 2000, "some skipped"),
    (F16, (300, 130), 0, 1, "all equal"),
    (F64, (4500, 2), 0, 60, "sorted"),
    (F32, (3, 2049), 1, 17, "uniform"),  # rows that are neighbours in memory
    (F32, (19, 33), 1, 7, "some skipped"),  # the same, in short columns
    (BF16, (3, 200, 8), 1, 9, "all skipped"),
    (torch.int32, (600, 4), 0, 7, "zipf"),
    (torch.int64, (600, 5), 0, 900, "some skipped"),
]


@pytest.mark.parametrize(("dtype", "shape", "dim", "segments", "kind"), SEGMENT_CASES, ids=str)
def test_segment_family(device, dtype, shape, dim, segments, kind):
    data = small_integers(shape, dtype).to(device)
    ids = make_ids(kind, shape[dim], segments, torch.int32 if segments % 2 else torch.int64)
    table = small_integers((*shape[:dim], segments, *shape[dim + 1 :]), dtype).to(device)
    checks.check_select(table, ids, dim, kind)
    checks.check_index_add(table, ids, data, dim, kind, alpha=2)
    checks.check_extrema(data, ids, segments, dim, kind)
    if dtype.is_floating_point:
        checks.check_mean(data, ids, segments, dim, kind)
        checks.check_softmax(data, ids, segments, dim, kind)
        checks.check_mean_backward(table, ids, dim, kind)
    else:
        checks.check_sum(data, ids, segments, dim, kind)
        checks.check_prod(data, ids, segments, dim, kind)


def test_strided_16_bit_source_into_float32(device):
    dst = lay_out(small_integers((20, 8), F32).to(device), "oddly padded")
    src = lay_out(small_integers((500, 8), BF16).to(device), "unaligned")
    checks.check_index_add(dst, make_ids("zipf", 500, 20), src)


def test_a_large_table_of_mostly_empty_segments(device):
    data, ids = small_integers((300, 1030), F32), make_ids("some skipped", 300, 4100)
    out = bt.segment_sum(data.to(device), ids.to(device), 4100, deterministic=True)
    assert_rounds_to(out, reference.segment_sum(data, ids, 4100))


@pytest.mark.parametrize(
    ("dtype", "rows", "width", "segments", "kind"),
    [
        (F32, 100, 32, 90, "some skipped"),
        (F32, 5000, 3, 90, "some skipped"),
        (BF16, 40001, 72, 3000, "sorted"),  # a sweep whose warps keep to one bucket
        (F64, 150001, 2, 1023, "some skipped"),  # and one with more rows than threads
        (F32, 1300, 1032, 1200, "uniform"),  # slabs of columns
    ],
    ids=str,
)
def test_mean_backward_variants(device, dtype, rows, width, segments, kind):
    grad, ids = torch.randn(segments, width).to(dtype), make_ids(kind, rows, segments)
    expected = reference.segment_mean_backward(grad, ids)
    descriptor = bt.SegmentMeanBackwardDescriptor(
        num_inputs=rows, embedding_dim=width, num_segments=segments, dtype=dtype
    )
    variants = ["direct", "swept", "grouped"]
    for plan, workspace in every_plan(bt.SegmentMeanBackwardPlan, descriptor, device, variants):
        out = torch.empty(rows, width, dtype=dtype, device=device)
        plan.run(grad.to(device), ids.to(device), out, workspace)
        assert_rounds_to(out, expected, plan, ulps=1)


@pytest.mark.parametrize(("rows", "segments"), [(600_001, 50), (4_700_001, 420_003)])
def test_rows_counted_in_shared_memory(device, rows, segments):
    ids = make_ids("some skipped", rows, segments)
    grad = torch.ones(segments)
    out = bt.segment_mean_backward(grad.to(device), ids.to(device))
    assert_rounds_to(out, reference.segment_mean_backward(grad, ids), ulps=1)


@pytest.mark.parametrize("rows", [50, 5000])
def test_wide_grouping(device, rows):
    ids = torch.randint(2**33, (rows,))
    grouping = torch.ops.baracuda._group(ids.to(device), 2**33, True)
    assert_same_bits(grouping.cpu(), torch.stack(ids.sort(stable=True)))


def test_offsets(device):
    segments = bt.Segments.from_offsets(torch.tensor([1, 1, 300, 700]).to(device), 701)
    assert bt.segment_sum(torch.ones(701).to(device), segments).tolist() == [0, 299, 400]


@pytest.mark.parametrize(
    ("dtype", "shape"), [(F32, (300, 3, 2)), (BF16, (2, 150, 150)), (torch.int32, (9, 9))], ids=str
)
def test_trace(device, dtype, shape):
    x = small_integers(shape, dtype).to(device)
    checks.check_trace(x)
    if dtype.is_floating_point:
        ones = torch.ones(shape[0], dtype=dtype).to(device)
        (grad,) = torch.autograd.grad(bt.trace(x.requires_grad_()), x, ones)
        assert_same_bits(grad.cpu(), torch.eye(*shape[1:], dtype=dtype).expand(shape))


@pytest.mark.parametrize("dtype", [torch.uint8, F16, F32, torch.int64], ids=str)
def test_fill(device, dtype):
    for count, start, step in (1, 0, 1), (1027, 0, 1), (1027, 1, 1), (1027, 0, 2):
        x = torch.zeros(count, dtype=dtype).to(device)
        bt.fill_(x[start::step], 1)
        assert x.cpu().sum() == math.ceil((count - start) / step)
