"""topk, kthvalue, the medians and the quantiles, against a stable sort."""

from math import inf, nan

import pytest
import torch
from support.compare import assert_rounds_to, assert_same_bits
from support.generators import DTYPES, LAYOUTS, lay_out, make_keys
from support.selection import INTERPOLATIONS, check, check_blend

import baracuda_torch as bt

LENGTHS = [1, 2, 16, 17, 33, 128, 257, 513, 1024, 1025, 4097]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_kind_of_keys_at_every_length(device, dtype):
    for turn, length in enumerate(LENGTHS):
        x = make_keys("mixed", 21, length, dtype, "cpu").to(device)
        for k in {1, min(5, length), min(32, length), length // 8 + 1, length}:
            check("topk", x, k, largest=(turn + k) % 2 == 0)
        check("kthvalue", x, length // 3 + 1)
        check("median", x, 1)
        check("nanmedian", x, -1, True)
        check_blend("nanquantile", x, 0.37, 1, interpolation=INTERPOLATIONS[turn % 5])


def hard_rows(length):
    """Rows on which a filter keeps too much, or a sample says little."""
    x, steps = torch.randn(length), torch.arange(length)
    return torch.stack(
        [
            x.sort().values,
            x.sort(descending=True).values,
            torch.ones(length),
            x.relu(),
            x.masked_fill(torch.rand(length) > 5 / length, -inf),
            x.masked_fill(torch.rand(length) > 0.01, nan),
            torch.full((length,), nan),
            x.cumsum(0),
            x + 100 * (steps % 128 < 4),
            (steps // 1000).float(),
        ]
    )


@pytest.mark.parametrize("length", [64, 1024, 5000, 32768, 32769, 140000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_hard_rows(device, length, dtype):
    x = hard_rows(length).to(device, dtype)
    for k in (8, length // 16):
        check("topk", x, k, largest=True)
        check("topk", x, k, largest=False)
    check("median", x, 1)
    check("nanmedian", x, 1)


@pytest.mark.parametrize("length", [40000, 131072])
def test_enough_long_rows_for_a_block_each(cuda, length):
    x = torch.cat([hard_rows(length) for _ in range(30)]).to(cuda)
    for k in (1, 50, 2048):
        check("topk", x, k)
    check("nanmedian", x, 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_dims(device, layout):
    x = lay_out(torch.randn(3, 40, 5, 300, device=device), layout)
    for dim in (0, 1, -2, 3):
        check("topk", x, 2, dim)
        check("kthvalue", x, 3, dim, dim % 2 == 0)
        check("median", x, dim)
        check_blend("quantile", x, 0.25, dim, dim % 2 == 1)


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("name", ["quantile", "nanquantile"])
def test_quantiles_agree_with_pytorch(device, name, interpolation):
    x = torch.randn(4, 7, 6, dtype=torch.float64, device=device)
    x[1, 2, 3] = x[2] = nan
    lists = ([0.0, 0.25, 0.5, 0.5, 0.75, 1.0], [0.1], 0.7)
    for q in (0.3, 1, *(torch.tensor(q, dtype=x.dtype, device=device) for q in lists)):
        for dim, keepdim in ((None, False), (None, True), (1, False), (-1, True)):
            ours = getattr(bt, name)(x, q, dim, keepdim, interpolation=interpolation)
            theirs = getattr(torch, name)(x, q, dim, keepdim, interpolation=interpolation)
            assert_rounds_to(ours, theirs.cpu(), f"q={q}, dim={dim}", slack=1e-15)


def test_ties_keep_their_order(device):
    assert bt.topk(torch.ones(4, device=device), 2).indices.tolist() == [0, 1]
    assert bt.median(torch.full((4,), 7, device=device), 0).indices == 1
    assert bt.topk(torch.full((5000,), nan, device=device), 3).indices.tolist() == [0, 1, 2]


def test_rows_beyond_the_integers_of_float32(device):
    x = torch.arange(2**24 + 1, dtype=torch.int32, device=device)
    assert bt.median(x) == 8388608
    assert bt.quantile(x, 1 - 2**-25) == 2**24 - 0.5


@pytest.mark.parametrize(
    ("row", "q", "expected"),
    [
        ([1, inf], 0.75, inf),
        ([1, inf], 0.0, 1),
        ([-inf, 1], 0.75, -inf),
        ([-inf, 1], 1.0, 1),
        ([inf, inf], 0.5, inf),
        ([-inf, inf], 0.5, nan),
        ([-1.5e308, 1.5e308], 0.5, 0),
    ],
)
def test_quantiles_next_to_an_infinity(device, row, q, expected):
    x = torch.tensor(row, dtype=torch.float64, device=device)
    assert_rounds_to(bt.quantile(x, q), torch.tensor(expected, dtype=torch.float64))


@pytest.mark.parametrize("length", [5, 100, 5000, 40000])
def test_a_listed_q_out_of_range_gives_nan_and_no_gradient(device, length):
    x = torch.arange(length, dtype=torch.float32, device=device).requires_grad_()
    result = bt.quantile(x, torch.tensor([-0.1, 1.0, nan, 2.0], device=device))
    assert result.isnan().tolist() == [True, False, True, True]
    result.backward(torch.ones_like(result))
    assert x.grad.tolist() == [0] * (length - 1) + [1]


def test_q_gets_no_derivative(device):
    x, q = torch.randn(5, device=device), torch.tensor([0.5], device=device)
    with pytest.raises(RuntimeError, match="q has no gradient"):
        bt.quantile(x, q.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="q has no derivative"):
        torch.func.jvp(lambda q: bt.quantile(x, q), (q,), (q,))


def test_vmap_over_q(device):
    x, q = torch.randn(3, 4, 9, device=device), torch.rand(3, 2, device=device)
    shared = torch.vmap(lambda q: bt.quantile(x, q, 1))(q)
    assert_same_bits(shared, torch.stack([bt.quantile(x, own, 1) for own in q]))
    paired = torch.vmap(lambda x, q: bt.quantile(x, q, 1))(x, q)
    assert_same_bits(paired, torch.stack([bt.quantile(*pair, 1) for pair in zip(x, q)]))


def test_empty_and_scalar_inputs(device):
    scalar, empty = torch.tensor(3.0, device=device), torch.empty(0, 4, device=device)
    for pair in (bt.topk(scalar, 1), bt.kthvalue(scalar, 1), bt.median(scalar, 0, True)):
        assert [part.tolist() for part in pair] == [3, 0]
    assert bt.quantile(scalar, 0.5).tolist() == bt.quantile(scalar, 0.5, 0, True).tolist() == 3
    assert bt.topk(empty, 2).indices.shape == (0, 2)
    assert bt.topk(empty, 0, 0).values.shape == (0, 4)
    assert bt.median(empty, 1).values.shape == bt.quantile(empty, 0.5, 1).shape == (0,)
    assert bt.quantile(scalar, empty[:, 0]).shape == (0,)
    assert bt.median(empty).isnan() and bt.nanmedian(empty).isnan()
    assert torch.vmap(bt.median)(empty.view(0, 2, 2)).shape == (0,)
    assert bt.median(torch.ones(2, 3, device=device), keepdim=True).shape == (1, 1)


def test_backward_keeps_only_positions(device):
    x, saved = torch.randn(4, 100, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        bt.topk(x, 3), bt.kthvalue(x, 3), bt.median(x, 1), bt.quantile(x, 0.3, 1)
    assert saved and all(tensor.numel() <= 12 for tensor in saved)
