"""segment_cumsum, against float64."""

from itertools import product
from math import inf, nan

import pytest
import torch
from support.compare import assert_rounds_to, assert_same_bits
from support.generators import ID_KINDS, LAYOUTS, NUMBERS, lay_out, make_ids, small_integers
from support.selection import check_cumsum, ids_of_lengths

import baracuda_torch as bt


@pytest.mark.parametrize("kind", ID_KINDS)
def test_every_kind_of_ids(device, kind):
    sizes = [(0, 2, 3), (1, 1, 1), (7, 0, 2), (700, 5, 40), (9000, 1, 300), (300, 70, 2)]
    for (rows, columns, size), dtype in zip(sizes * 2, NUMBERS + NUMBERS[::-1]):
        ids = make_ids(kind, rows, size).to(device)
        data = small_integers((rows, columns), dtype).to(device)
        for exclusive, reverse in product((False, True), repeat=2):
            check_cumsum(data, ids, size, exclusive=exclusive, reverse=reverse)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_dims(device, layout):
    data = lay_out(small_integers((3, 90, 4, 5), torch.float32).to(device), layout)
    for dim in (0, 1, -1):
        check_cumsum(data, make_ids("some skipped", data.shape[dim], 3).to(device), 3, dim=dim)


def test_ids_that_are_sorted_but_for_one_pair(device):
    for place in (1, 300, 1031, 2047):
        ids = ids_of_lengths([2500, 2500], shuffled=False)
        ids[place], ids[-place] = 1, 0
        check_cumsum(small_integers((len(ids),), torch.float32).to(device), ids.to(device), 2)


def test_three_levels_of_tiles(cuda):
    lengths = [70, 140000, 3000]
    ids = ids_of_lengths(lengths, shuffled=False).to(cuda)
    check_cumsum(small_integers((len(ids), 17), torch.float32).to(cuda), ids, len(lengths))


@pytest.mark.parametrize("first", [1e8, inf, nan])
@pytest.mark.parametrize("exclusive", [False, True])
def test_one_segment_costs_another_nothing(device, first, exclusive):
    data, ids = torch.tensor([first, 1, 1], device=device), torch.tensor([0, 1, 1], device=device)
    expected = torch.tensor([0, 0, 1] if exclusive else [first, 1, 2], dtype=torch.float64)
    assert_rounds_to(bt.segment_cumsum(data, ids, exclusive=exclusive), expected)


def test_a_long_sum_is_accurate_and_repeats(device):
    data = 1 + torch.rand(2**22, device=device) / 8
    segments = bt.Segments.from_offsets(torch.tensor([0, len(data)], device=device), len(data))
    sums = bt.segment_cumsum(data, segments)
    assert (sums / data.double().cumsum(0) - 1).abs().max() < 1e-6
    assert_same_bits(bt.segment_cumsum(data, segments), sums)


def assert_follows_each_sign(data, ids, size):
    """From one row of a segment to the next, the sum moves only as the added value says."""
    grouped, order = ids.sort(stable=True)
    is_inside = grouped[1:] == grouped[:-1]
    values = data[order]
    for reverse in (False, True):
        sums = bt.segment_cumsum(data, ids, size, reverse=reverse)[order]
        shifted = bt.segment_cumsum(data, ids, size, reverse=reverse, exclusive=True)[order]
        earlier, later = (slice(1, None), slice(-1)) if reverse else (slice(-1), slice(1, None))
        before, after, added = (x[is_inside] for x in (sums[earlier], sums[later], values[later]))
        assert (after >= before)[added >= 0].all()
        assert (after <= before)[added <= 0].all()
        assert torch.equal(shifted[later][is_inside], before)


def weights_with_zeros(shape, signs):
    weights = (-14 * torch.rand(shape, dtype=torch.float64)).exp() * (torch.rand(shape) < 0.6)
    return weights * torch.tensor(signs)[torch.randint(len(signs), shape)]


@pytest.mark.parametrize("dtype", [dtype for dtype in NUMBERS if dtype.is_floating_point], ids=str)
@pytest.mark.parametrize("signs", [[1], [-1], [1, -1]], ids=str)
def test_a_sum_never_moves_against_the_value_added(device, dtype, signs):
    for columns, longest, shuffled in [(1, 70000, False), (3, 17000, True), (40, 2200, False)]:
        lengths = [5, 300, longest, 1, 40, longest // 9]
        ids = ids_of_lengths(lengths, shuffled).to(device)
        data = weights_with_zeros((len(ids), columns), signs).to(device, dtype)
        assert_follows_each_sign(data, ids, len(lengths))


@pytest.mark.parametrize(("rows", "columns"), [(2**22, 1), (140000, 17)])
def test_a_sum_never_falls_across_three_levels_of_tiles(cuda, rows, columns):
    ids = ids_of_lengths([70, rows, 3000], shuffled=False).to(cuda)
    data = weights_with_zeros((len(ids), columns), [1]).to(cuda, torch.float32)
    assert_follows_each_sign(data, ids, 3)


def test_integers_wrap_round(device):
    data = torch.tensor([2**31 - 1, 1], dtype=torch.int32, device=device)
    assert bt.segment_cumsum(data, torch.zeros_like(data)).tolist() == [2**31 - 1, -(2**31)]
