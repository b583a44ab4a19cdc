"""What the record's problems leave out, for `scripts/sanitize cuda`."""

import pytest
import torch
from support.generators import hostile_ids

from baracuda_torch.scatter import segment_csr


@pytest.mark.parametrize("shape", [(9000,), (2000, 16), (700, 67)], ids=str)
def test_offsets_out_of_order_leave_no_segment_unwritten(device, shape):
    x, rows = torch.ones(shape, device=device), shape[0]
    padded = torch.cat([torch.arange(0, rows, 100), torch.zeros(5000, dtype=torch.int64)])
    for offsets in torch.randint(-9, rows + 9, (5001,)), hostile_ids(5001, rows), padded:
        offsets = offsets.to(device)
        first = segment_csr(x, offsets)
        torch.full_like(first, -1)  # The next result is likely to get this memory.
        assert torch.equal(segment_csr(x, offsets), first)
        assert first.min() >= 0 and first.max() <= rows + len(offsets)
