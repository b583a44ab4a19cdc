"""Which of tied elements a row gets is PyTorch's pick, or ours whatever the rest of the batch."""

import pytest
import torch
from switch.both_ways import assert_unchanged, calls, with_gradients

import baracuda_torch as bt

EXACT = {"rtol": 0, "atol": 0}

PYTORCHS_PICKS = {
    "stable sort": lambda x, dim: x.sort(dim=dim, stable=True),
    "sort": lambda x, dim: x.sort(dim),
    "descending sort": lambda x, dim: x.sort(dim, descending=True),
    "top 1": lambda x, dim: x.topk(1, dim),
    "top 8": lambda x, dim: x.topk(8, dim),
    "bottom 40": lambda x, dim: x.topk(40, dim, largest=False),
    "unsorted top 8": lambda x, dim: x.topk(8, dim, sorted=False),
}
RANKS = {
    "kthvalue": lambda x, dim: x.kthvalue(9, dim),
    "median": lambda x, dim: x.median(dim),
    "nanmedian": lambda x, dim: x.nanmedian(dim),
}


def partly_tied(device, rows=96, length=600):
    """Every seventh row is full of ties, and two hold NaN."""
    x = torch.rand(rows, length).argsort(1).float() + 1
    x[6::7] = (x[6::7] / 50).ceil()
    x[5, ::9] = x[9] = torch.nan
    return x.to(device)


@pytest.mark.parametrize("layout", ["rows", "columns", "transposed"])
@pytest.mark.parametrize("name", PYTORCHS_PICKS | RANKS)
def test_routed_calls_keep_pytorchs_picks(name, layout, device, any_size):
    x = partly_tied(device)
    if name in RANKS and x.is_cuda:
        pytest.skip("these are ours at every size")
    given = {"rows": (x, 1), "columns": (x.T.contiguous(), 0), "transposed": (x.T, 0)}[layout]
    assert_unchanged(lambda: (PYTORCHS_PICKS | RANKS)[name](*given), **EXACT)
    assert (calls("routed"), calls("declined")) == (1, 0)


@pytest.mark.parametrize("length", [12, 32, 33, 64, 600])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_rows_that_all_tie_keep_pytorchs_picks(dtype, length, device, any_size):
    x = torch.randint(1, 6, (40, length), device=device).to(dtype)
    for name, call in PYTORCHS_PICKS.items():
        for rows in (x, x[:1]):
            assert_unchanged(lambda: call(rows, 1), name, may_raise=length < 40, **EXACT)  # noqa: B023


def zeros_at_the_cut(length, k, dtype, device):
    """Rows with many or few zeros, of either sign or both, after some number of better values."""
    rows = []
    for better in (0, k // 2, k - 1, k):
        for zeros in (length - better, min(2 * k, length - k), k - better, 1):
            for negative_share in (0, 0.02, 0.5, 0.98, 1):
                row = -1 - torch.rand(length)
                row[:better] *= -1
                row[better : better + zeros] = (torch.rand(zeros) - negative_share) * 0
                rows.append(row[torch.randperm(length)])
    return torch.stack(rows).to(device, dtype)


@pytest.mark.parametrize(("length", "k"), [(24, 1), (300, 8), (300, 40), (5000, 200), (20_000, 32)])
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_zeros_of_both_signs_keep_pytorchs_picks(dtype, length, k, device, any_size):
    check_zeros(zeros_at_the_cut(length, k, dtype, device), k)


@pytest.mark.parametrize(("length", "k"), [(151_936, 50), (100_000, 5000), (6000, 3000)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_zeros_of_long_rows_keep_pytorchs_picks(dtype, length, k, cuda, any_size):
    check_zeros(zeros_at_the_cut(length, k, dtype, cuda), k)


def check_zeros(rows, k):
    in_columns = rows.view(2, len(rows) // 2, -1).transpose(1, 2).contiguous()
    for x, largest, is_sorted in (
        (rows, True, True),
        (-rows, False, True),
        (in_columns, True, True),
        (-rows, False, k * 16 > rows.size(1)),
    ):
        expected = x.topk(k, 1, largest, is_sorted)
        with bt.enable():
            actual = x.topk(k, 1, largest, is_sorted)
        assert calls("routed", "topk") or (x.is_cpu and calls("declined", "order of ties"))
        assert torch.equal(actual.indices, expected.indices)
        assert torch.equal(actual.values.view(torch.uint8), expected.values.view(torch.uint8))


@pytest.mark.parametrize("tied_rows", [1, 512])
def test_a_sample_decides_whether_narrow_keys_are_worth_trying(tied_rows, any_size):
    x = torch.rand(512, 100).argsort(1).bfloat16()
    x[-tied_rows:] //= 9
    assert_unchanged(lambda: x.topk(8), **EXACT)
    assert calls("routed" if tied_rows == 1 else "declined", "topk") == 1


def test_a_router_sends_each_token_to_pytorchs_experts(device):
    scores = torch.randn(8192, 128, device=device).bfloat16()
    for tokens in (1, 16, 512, 8192):
        assert_unchanged(lambda: scores[:tokens].topk(8), **EXACT)  # noqa: B023


@pytest.mark.parametrize("length", [20, 600, 2**14])
@pytest.mark.parametrize("name", ["sort", *RANKS])
def test_picks_do_not_depend_on_the_batch(name, length, device):
    call = (PYTORCHS_PICKS | RANKS)[name]
    x = torch.randn(2**21 // length, length, device=device)
    x[-1] = (x[-1] * 3).round() + 20
    with bt.enable():
        alone, in_batch = (call(rows, 1).indices[-1] for rows in (x[-1:], x))
    assert torch.equal(alone, in_batch)
    assert calls("routed") or calls("declined", "order of ties")


@pytest.mark.parametrize("length", [20, 600])
def test_a_tied_quantile_sends_its_gradient_where_pytorchs_does(length, device, any_size):
    x = torch.randint(1, 6, (9, length), device=device).float().requires_grad_()
    assert_unchanged(lambda: with_gradients(x.quantile(0.4, 1), (x,)))
    assert calls("routed", "quantile") + calls("declined", "quantile") == 1


@pytest.mark.parametrize("name", ["top 8", "median", "kthvalue"])
def test_large_strided_rows_take_turns(name, device):
    x = torch.rand(2**11 + 3, 2**10, 3, dtype=torch.float64, device=device)[..., 0:2]
    for given in ((x, 0), (x[..., 0].contiguous().repeat(1, 2), 0), (x.flatten(1).T, 1)):
        with bt.enable():
            actual = (PYTORCHS_PICKS | RANKS)[name](*given)
        assert calls("routed") == 1 or x.is_cuda
        assert all(map(torch.equal, actual, (PYTORCHS_PICKS | RANKS)[name](*given)))
