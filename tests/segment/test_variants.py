"""Each path through the reductions' kernels, for `scripts/sanitize cuda`.

Inputs are made on the CPU and copied into allocations of their exact size, so that overruns show.
"""

import pytest
import torch
from support import checks, reference
from support.compare import assert_rounds_to
from support.generators import lay_out, make_ids, small_integers
from support.segment_problems import PATHS

import baracuda_torch as bt

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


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


@pytest.mark.parametrize(("dtype", "shape", "dim", "segments", "kind"), PATHS, ids=str)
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


@pytest.mark.parametrize("dtype", [F32, BF16, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(900, 64), (900, 3, 8), (900, 6)], ids=str)
def test_expanded_and_column_major_sources(device, dtype, shape):
    ids = make_ids("some skipped", shape[0], 70)
    expanded = small_integers((*shape[:-1], 1), dtype).to(device).expand(shape)
    for data in expanded, lay_out(small_integers(shape, dtype).to(device), "transposed"):
        checks.check_sum(data, ids, 70)
        checks.check_extrema(data, ids, 70)
        checks.check_index_add(small_integers((70, *shape[1:]), dtype).to(device), ids, data)
        if dtype.is_floating_point:
            checks.check_mean(data, ids, 70)
