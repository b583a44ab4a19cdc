"""Tensors, rows and id lists of over 2^31 elements. Run alone: `pytest --huge tests/test_huge.py`.

No reference fits beside these inputs, so results are known by construction or checked in chunks.
"""

import pytest
import torch
from support.compare import bits

import baracuda_torch as bt
from baracuda_torch.scatter import segment_csr

pytestmark = pytest.mark.huge

LIMIT = 2**31
CHUNK = 2**27
DTYPE = torch.bfloat16


@pytest.fixture(autouse=True)
def _empty_cache(cuda):
    torch.cuda.empty_cache()


def assert_stably_sorted(x, values, indices, dim):
    """Each value is the one that its index names, and (value, index) pairs strictly ascend."""
    length = x.shape[dim]
    step = max(CHUNK * length // x.numel(), 1)
    for start in range(0, length - 1, step):
        count = min(step, length - 1 - start)
        v, i = values.narrow(dim, start, count + 1), indices.narrow(dim, start, count + 1)
        assert ((i >= 0) & (i < length)).all(), f"indices out of range from {start}"
        assert torch.equal(bits(x).gather(dim, i), bits(v)), f"wrong values from {start}"
        v0, v1, i0, i1 = (t.narrow(dim, shift, count) for t in (v, i) for shift in (0, 1))
        assert ((v0 < v1) | ((v0 == v1) & (i0 < i1))).all(), f"out of order from {start}"


@pytest.mark.parametrize(
    ("shape", "dim", "dtype"),
    [
        ((2**21 + 3, 1024), 1, DTYPE),
        ((1024, 2**21 + 3), 0, DTYPE),
        ((2**15 + 1, 2**16), 1, DTYPE),
        ((2**16, 2**15 + 1), 0, DTYPE),
        ((LIMIT + 1025,), 0, DTYPE),
        ((2**14 + 1, 2**17), 1, torch.float32),  # merged once
        ((2**30 + 5,), 0, torch.float64),  # and four times
    ],
    ids=str,
)
def test_sort_and_its_backward(cuda, shape, dim, dtype):
    x = torch.randn(shape, dtype=dtype, device=cuda)
    values, indices = bt.msort(x, dim)
    assert_stably_sorted(x, values, indices, dim)
    assert torch.equal(bits(bt.msort_backward(values, indices, dim)), bits(x))


class RoundRobin:
    """Row r is in segment 1 + r % period, so segment 0 is empty. The last round is largest."""

    PEAK = 200

    def __init__(self, rounds, period, width, device):
        self.rounds, self.period, self.segments = rounds, period, period + 1
        self.by_round = torch.empty(rounds, period, width, dtype=DTYPE, device=device)
        self.by_round.random_(-3, 4)
        self.by_round[-1] = self.PEAK
        self.data = self.by_round.flatten(0, 1)
        ids = torch.arange(1, self.segments, dtype=torch.int32, device=device)
        self.ids = ids.expand(rounds, period).reshape(-1)

    def assert_table(self, table, expected):
        assert not table[0].any()
        assert torch.equal(table[1:], expected.to(table.dtype))

    def assert_gathered(self, rows, table):
        assert torch.equal(rows.view_as(self.by_round), table[1:].expand_as(self.by_round))


# A power of two of rounds makes the means exact.
@pytest.fixture(
    params=[(2**10, 2**14 + 1, 128), (2**23, 257, 1), (1, 2**24 + 5, 128)],
    ids=["many elements", "many ids", "large table"],
)
def case(request, cuda):
    return RoundRobin(*request.param, cuda)


@pytest.mark.parametrize("deterministic", [False, True])
def test_sums(case, deterministic):
    sums = case.by_round.sum(0, dtype=torch.float32)
    arguments = case.data, case.ids, case.segments
    case.assert_table(bt.segment_sum(*arguments, deterministic=deterministic), sums)
    case.assert_table(bt.segment_mean(*arguments, deterministic=deterministic), sums / case.rounds)
    dst = sums.new_zeros(case.segments, sums.shape[1])
    bt.index_add_(dst, 0, case.ids, case.data, deterministic=deterministic)
    case.assert_table(dst, sums)


def test_max_min_and_softmax(case):
    segments = bt.Segments.from_ids(case.ids, case.segments)
    last_rows = torch.arange(len(case.ids) - case.period, len(case.ids), device=case.ids.device)
    for function, sign in (bt.segment_max, 1), (bt.segment_min, -1):
        values, indices = function(case.data * sign, segments)
        assert (values[1:] == sign * case.PEAK).all()
        assert (indices[1:] == last_rows[:, None]).all()
        assert (indices[0] == -1).all()
        del values, indices
    weights = bt.segment_softmax(case.data, segments).view_as(case.by_round)
    assert (weights[-1] == 1).all()
    assert not weights[:-1].any()


def test_gathers(case):
    table = torch.randn(case.segments, case.data.shape[1], dtype=DTYPE, device=case.data.device)
    case.assert_gathered(bt.index_select(table, 0, case.ids), table)
    case.assert_gathered(bt.segment_mean_backward(table, case.ids), table / case.rounds)


@pytest.mark.parametrize("deterministic", [False, True])
def test_ids_beyond_int32(cuda, deterministic):
    size = LIMIT + 9
    ids = torch.tensor([size - 1, 3, LIMIT, size - 1, size, 2**32 + 3], device=cuda)
    data = torch.tensor([1, 2, 3, 4, 5, 6], dtype=DTYPE, device=cuda)
    table = bt.segment_sum(data, ids, size, deterministic=deterministic)
    assert bt.index_select(table, 0, ids).tolist() == [5, 2, 3, 5, 0, 0]
    assert bt.segment_mean_backward(table, ids).tolist() == [2.5, 2, 3, 2.5, 0, 0]
    bt.index_add_(table, 0, ids, data, alpha=-1, deterministic=deterministic)
    assert not table.any()
    positions = bt.segment_max(data, ids, size)[1]
    assert [positions[i].item() for i in (3, LIMIT, size - 2, size - 1)] == [1, 2, -1, 3]


def test_offsets_beyond_int32(cuda):
    rows = LIMIT + 9
    offsets = torch.tensor([1, LIMIT + 1, rows - 1], device=cuda)
    ids = torch.ops.baracuda._ids_from_offsets(offsets, rows)
    assert [ids[i].item() for i in (0, 1, LIMIT, LIMIT + 1, -2, -1)] == [-1, 0, 0, 1, 1, -1]
    data = torch.ones(rows, dtype=torch.int32, device=cuda)
    data[2:LIMIT] = 0
    assert segment_csr(data, offsets).tolist() == [2, 7]


@pytest.mark.parametrize("shape", [(46341, 46341), (2**21 + 1, 32, 32), (LIMIT + 1, 1, 1)], ids=str)
def test_trace_and_its_gradient(cuda, shape):
    x = torch.empty(shape, dtype=DTYPE, device=cuda).random_(-3, 4)
    expected = x.diagonal(0, -2, -1).sum(-1, dtype=torch.float32).to(DTYPE)
    out = bt.trace(x.requires_grad_())
    assert torch.equal(out, expected)
    (grad,) = torch.autograd.grad(out, x, expected)
    diagonal = grad.diagonal(0, -2, -1)
    assert (diagonal == expected[..., None]).all()
    diagonal.zero_()
    assert not grad.any()


def test_fill(cuda):
    x = bt.full((2 * LIMIT + 7,), 3, dtype=torch.uint8, device=cuda)
    assert (x == 3).all()
    bt.fill_(x[1::2], 5)
    assert (x[::2] == 3).all()
    assert (x[1::2] == 5).all()
