"""Sorting, top-k, medians and quantiles inside segments, against two stable sorts."""

from math import inf

import pytest
import torch
from support.compare import assert_same_bits
from support.generators import DTYPES, ID_KINDS, KEY_KINDS, LAYOUTS, lay_out, make_ids, make_keys
from support.selection import INTERPOLATIONS, check, check_blend, ids_of_lengths

import baracuda_torch as bt


def check_all(data, ids, size, dim=0, turn=0):
    check("segment_sort", data, ids, size, dim=dim, descending=turn % 2 == 1)
    check("segment_topk", data, ids, size, dim=dim, k=1 + 7 * turn % 40, largest=turn % 2 == 0)
    check("segment_median", data, ids, size, dim=dim)
    interpolation = INTERPOLATIONS[turn % 5]
    check_blend("segment_quantile", data, ids, size, dim=dim, q=0.3, interpolation=interpolation)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_and_kind_of_keys(device, dtype):
    lengths = [1, 0, 30, 33, 300, 4200, 2]
    ids = ids_of_lengths(lengths, skipped=9).to(device)
    data = make_keys("mixed", len(KEY_KINDS), len(ids), dtype, "cpu").to(device)
    check_all(data, ids, len(lengths), -1, DTYPES.index(dtype))


@pytest.mark.parametrize("kind", ID_KINDS)
def test_every_kind_of_ids(device, kind):
    for turn, (rows, size) in enumerate([(1, 1), (50, 200), (3000, 100), (20000, 7)]):
        ids = make_ids(kind, rows, size, [torch.int64, torch.int32][turn % 2]).to(device)
        check_all(torch.randn(rows, 2, device=device).round(decimals=2), ids, size, turn=turn)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_dims(device, layout):
    data = lay_out(torch.randn(3, 90, 4, 5, device=device), layout)
    for dim in (0, 1, -1):
        check_all(data, make_ids("some skipped", data.shape[dim], 3).to(device), 3, dim)


def test_a_segment_of_most_rows(device):
    lengths = [3, 400000, 0, 5000]
    ids = ids_of_lengths(lengths, shuffled=False).to(device)
    check_all(torch.randn(len(ids), device=device).relu(), ids, len(lengths), turn=1)


def test_nothing_to_order(device):
    for rows, columns, size in [(0, 2, 3), (5, 0, 3), (5, 2, 0)]:
        ids = torch.zeros(rows, dtype=torch.int64, device=device)
        check_all(torch.randn(rows, columns, device=device), ids, size)
    assert bt.segment_topk(torch.ones(5, device=device), ids, 2, k=0).values.shape == (2, 0)


def test_very_negative_scores_never_lose_to_padding(device):
    data = torch.tensor([-inf, -3e38, 5.0], device=device)
    values, indices = bt.segment_topk(data, torch.tensor([0, 0, 1], device=device), k=2)
    assert values.tolist() == [[data[1].item(), -inf], [5, 0]]
    assert indices.tolist() == [[1, 0], [2, -1]]


def test_segments_from_offsets(device):
    data = torch.randn(100, device=device)
    segments = bt.Segments.from_offsets(torch.tensor([5, 5, 50, 90], device=device), 100)
    ids = ids_of_lengths([5, 0, 45, 40, 10], shuffled=False).to(device) - 1
    assert_same_bits(bt.segment_sort(data, segments).indices, bt.segment_sort(data, ids, 3).indices)
