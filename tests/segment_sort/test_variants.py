"""Each path through the kernels that order segments, for `scripts/sanitize cuda`."""

import pytest
import torch
from support.generators import make_keys
from support.selection import check, check_blend, ids_of_lengths

SHORT = [0, 1, 2, 32, 0, 31, 7] * 20
PIECES = [33, 64, 65, 0, 200, 3, 513, 1024, 2049, 4096, 40, 50]
LONG = [4097, 5, 8192, 0, 100, 13000]
SPLIT = [700, 40000, 4100, 33000]


@pytest.mark.parametrize(
    ("lengths", "dtype", "columns", "kind"),
    [
        (SHORT, torch.float32, 1, "some specials"),
        (SHORT, torch.int64, 3, "few distinct"),
        (PIECES, torch.float32, 3, "mixed"),
        (PIECES, torch.float64, 1, "close with outliers"),
        (PIECES, torch.bfloat16, 1, "some specials"),
        (PIECES, torch.int32, 1, "normal"),
        (LONG, torch.float32, 1, "some specials"),
        (LONG, torch.int64, 2, "few distinct"),
        (LONG, torch.int8, 1, "normal"),
        (SPLIT, torch.float16, 2, "normal"),
    ],
    ids=lambda value: f"up to {max(value)}" if isinstance(value, list) else str(value),
)
def test_every_length(device, lengths, dtype, columns, kind):
    ids = ids_of_lengths(lengths, shuffled=dtype.itemsize != 8, skipped=50).to(device)
    data = make_keys(kind, columns, len(ids), dtype, "cpu").T.contiguous().to(device)
    args = (data, ids, len(lengths))
    check("segment_sort", *args, descending=columns == 1)
    check("segment_topk", *args, k=5)
    check("segment_median", *args)
    check_blend("segment_quantile", *args, q=0.8)


@pytest.mark.parametrize("k", [2048, 2049, 5000])
def test_long_prefixes(device, k):
    ids = ids_of_lengths(LONG).to(device)
    check("segment_topk", torch.randn(len(ids), device=device), ids, len(LONG), k=k, largest=False)
