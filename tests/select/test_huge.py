"""Selection in over 2^31 elements, whose results are known by construction."""

import pytest
import torch

import baracuda_torch as bt

pytestmark = [pytest.mark.huge, pytest.mark.usefixtures("empty_cache")]

LIMIT = 2**31


@pytest.fixture
def empty_cache(cuda):
    torch.cuda.empty_cache()


def test_one_row(cuda):
    """Zeros, but for 5000 ones at the end: the ranks of both are their positions."""
    length = LIMIT + 10001
    x = torch.zeros(length, dtype=torch.bfloat16, device=cuda)
    x[-5000:] = 1
    for k in (10, 5000):
        assert torch.equal(bt.topk(x, k).indices, length - 5000 + torch.arange(k, device=cuda))
    assert bt.median(x, 0).indices == length // 2
    assert bt.kthvalue(x, length - 7).indices == length - 8
    assert bt.quantile(x, (length - 5000.5) / (length - 1)) == 0.5


@pytest.mark.parametrize(("length", "k"), [(9, 2), (256, 8), (100, 50), (5000, 40), (50000, 3000)])
def test_many_rows(cuda, length, k):
    x = torch.randn(LIMIT // length + 3, length, dtype=torch.bfloat16, device=cuda)
    top, middle = bt.topk(x, k), bt.median(x, 1)
    for rows in (slice(None, 5), slice(-5, None)):
        assert torch.equal(top.indices[rows], bt.msort(x[rows], 1, True).indices[:, :k])
        assert torch.equal(middle.indices[rows], bt.msort(x[rows]).indices[:, (length - 1) // 2])
