"""What the record's problems leave out, for `scripts/sanitize cuda`."""

import pytest
import torch
from support.generators import hostile_ids

from baracuda_torch.scatter import segment_csr


@pytest.mark.parametrize("shape", [(9000,), (2000, 16), (700, 67)], ids=str)
def test_offsets_out_of_order_reach_nothing_outside(device, shape):
    """The segments are unspecified, so the values of the result are not read."""
    x = torch.ones(shape, device=device)
    for offsets in torch.randint(-9, shape[0] + 9, (5001,)), hostile_ids(5001, shape[0]):
        result = segment_csr(x, offsets.to(device), reduce="mean")
        assert result.shape == (5000, *shape[1:]) and x.eq(1).all()
