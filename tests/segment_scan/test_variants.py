"""Each path through the kernel of running sums, for `scripts/sanitize cuda`."""

import pytest
import torch
from support.generators import small_integers
from support.selection import check_cumsum, ids_of_lengths


@pytest.mark.parametrize(
    ("lengths", "shape", "dtype"),
    [
        ([3, 0, 1, 40] * 5, (1, 1), torch.float16),
        ([4096, 1, 9000, 30], (2, 1), torch.float32),
        ([5, 1500, 2], (1, 3), torch.int32),
        ([100, 300, 7], (2, 40), torch.bfloat16),
        # Two levels of the tree, for one column and for a warp of them.
        ([10, 150000, 9000], (1, 1), torch.float64),
        ([50, 9000, 200], (1, 32), torch.int64),
    ],
    ids=str,
)
@pytest.mark.parametrize("shuffled", [False, True])
def test_cumsum(device, lengths, shape, dtype, shuffled):
    ids = ids_of_lengths(lengths, shuffled, skipped=20).to(device)
    data = small_integers((shape[0], len(ids), shape[1]), dtype).to(device)
    check_cumsum(data, ids, len(lengths), dim=1)
    check_cumsum(data, ids, len(lengths), dim=1, exclusive=True, reverse=True)
