"""Each path through the grouping and counting kernels, for `scripts/sanitize cuda`."""

import pytest
import torch
from support import reference
from support.compare import assert_rounds_to, assert_same_bits
from support.generators import make_ids

import baracuda_torch as bt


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


def test_elements_of_a_table_beyond_int32(device):
    op, size = torch.ops.baracuda._element_ids, 2**31
    index = torch.tensor([[[size - 1, 0]], [[size, 1]]], device=device)
    assert op(index, size, True).tolist() == [2 * size - 2, 1, -1, 2 * size + 3]
    with pytest.raises(RuntimeError, match="int32 ids name fewer"):
        op(index, size, False)
