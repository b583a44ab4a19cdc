"""Order and running sums in over 2^31 rows, whose results are known by construction."""

import pytest
import torch

import baracuda_torch as bt

pytestmark = pytest.mark.huge

LIMIT = 2**31
LAST_LENGTHS = [9000, 500, 20]


def test_segments_at_the_end_of_a_long_list(cuda):
    """One segment of 2^31 zeros, and then short ones of ones that end in a zero."""
    torch.cuda.empty_cache()
    offsets = torch.tensor([0, LIMIT, *LAST_LENGTHS], device=cuda).cumsum(0)
    starts, ends = offsets[:-1], offsets[1:]
    data = torch.zeros(int(ends[-1]), dtype=torch.float16, device=cuda)
    data[LIMIT:] = 1
    data[ends - 1] = 0
    segments = bt.Segments.from_offsets(offsets, len(data))

    lowest = bt.segment_topk(data, segments, k=2, largest=False).indices
    assert lowest.tolist() == [[0, 1], *torch.stack([ends - 1, starts], 1)[1:].tolist()]
    assert bt.segment_median(data, segments).tolist() == [0, 1, 1, 1]
    sums = bt.segment_cumsum(data, segments)
    assert torch.equal(sums[ends - 1], torch.tensor([1, *LAST_LENGTHS], device=cuda).sub(1).half())


def test_sorting_over_2_31_elements(cuda):
    torch.cuda.empty_cache()
    lengths = torch.tensor([2**20 - sum(LAST_LENGTHS), *LAST_LENGTHS], device=cuda)
    ids = torch.repeat_interleave(lengths)
    data = torch.randint(-100, 100, (2**11 + 1, len(ids)), dtype=torch.int8, device=cuda)
    indices = bt.segment_sort(data, ids, len(lengths), dim=1).indices
    for line in (0, -1):
        assert torch.equal(indices[line], (ids * 256 + data[line]).sort(stable=True).indices)
