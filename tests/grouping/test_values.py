"""Grouping ids and offsets."""

import itertools

import pytest
import torch
from support import reference
from support.compare import assert_rounds_to, assert_same_bits
from support.generators import (
    ID_KINDS,
    INDEX_DTYPES,
    make_ids,
    small_integers,
)

import baracuda_torch as bt


@pytest.mark.parametrize("index_dtype", INDEX_DTYPES, ids=str)
@pytest.mark.parametrize("kind", ID_KINDS)
def test_grouping_is_a_stable_sort_with_skipped_ids_last(device, kind, index_dtype):
    sizes = itertools.product([0, 1, 20, 1000, 5000, 140_000], [0, 1, 256, 5000, 2**24 + 1])
    for (rows, segments), wide in zip(sizes, itertools.cycle([False, True])):
        ids = make_ids(kind, rows, segments, index_dtype)
        keys = ids.long().masked_fill((ids < 0) | (ids >= segments), segments)
        expected = torch.stack(keys.sort(stable=True)).to(torch.int64 if wide else torch.int32)
        grouping = torch.ops.baracuda._group(ids.to(device), segments, wide)
        assert_same_bits(grouping, expected, f"{rows=}, {segments=}")


def test_grouping_of_ids_beyond_32_bits(device):
    ids = (torch.randint(2**20, (5000,)) << 20) + torch.randint(3, (5000,))
    ids = ids[torch.randint(5000, (30000,))]
    grouping = torch.ops.baracuda._group(ids.to(device), 2**40, True)
    assert_same_bits(grouping, torch.stack(ids.sort(stable=True)))


@pytest.mark.parametrize("index_dtype", INDEX_DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "segments"), [(0, 0), (0, 3), (9, 0), (40, 90), (90_000, 700)])
def test_segments_from_offsets(device, rows, segments, index_dtype):
    offsets = torch.randint(rows + 1, (segments + 1,)).sort().values
    ids = torch.full((rows,), -1)
    ids[offsets[0] : offsets[-1]] = torch.repeat_interleave(torch.arange(segments), offsets.diff())
    grouped = bt.Segments.from_offsets(offsets.to(device, index_dtype), rows)
    data = small_integers((rows, 12), torch.float32).to(device)
    assert_rounds_to(bt.segment_sum(data, grouped), reference.segment_sum(data, ids, segments))
    expected = reference.segment_extremum(data, ids, segments, largest=True)[1]
    assert_same_bits(bt.segment_max(data, grouped)[1], expected)


def test_segments_do_not_see_later_changes_to_the_ids(device):
    ids = make_ids("uniform", 300, 10).to(device)
    data = small_integers((300, 2), torch.float32).to(device)
    expected = reference.segment_sum(data, ids, 10)
    grouped = bt.Segments.from_ids(ids, 10)
    ids.zero_()
    assert_rounds_to(bt.segment_sum(data, grouped), expected)


def test_members_by_example(device):
    by_ids = bt.Segments.from_ids(torch.tensor([2, -1, 0, 2, 2], device=device), 3)
    by_offsets = bt.Segments.from_offsets(torch.tensor([1, 3, 3, 4], device=device), 5)
    for segments, expected in [
        (by_ids, [[2, 0, 3, 4, 1], [0, 1, 1, 4], [1, 0, 3]]),
        (by_offsets, [[1, 2, 3, 0, 4], [0, 2, 2, 3], [2, 0, 1]]),
    ]:
        for _ in range(2):  # Editing a member leaves the segments alone.
            members = segments.order, segments.offsets, segments.counts
            assert [member.tolist() for member in members] == expected
            assert {member.zero_().dtype for member in members} == {torch.int64}


def test_the_operator_that_saved_programs_expand_offsets_with(device):
    op, offsets = torch.ops.baracuda._ids_from_offsets, torch.tensor([1, 3, 3, 4], device=device)
    assert op(offsets, 5).tolist() == [-1, 0, 0, 2, -1]
    assert set(torch.library.opcheck(op.default, (offsets, 5)).values()) == {"SUCCESS"}
