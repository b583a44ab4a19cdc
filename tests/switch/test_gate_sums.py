"""With deterministic=True every sum repeats, on our kernels and with no process-wide flag."""

import pytest
import torch
from switch.both_ways import assert_unchanged, calls
from torch.nn.functional import embedding

import baracuda_torch as bt

ROWS, SIZE, WIDTH = 20_000, 7, 16

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def reduced(reduce, include_self):
    return lambda table, index, x: table.scatter_reduce(
        0, index[:, :3], x, reduce, include_self=include_self
    )


def between_columns(table, index, x):
    both = torch.cat([x, x], 1)
    return both[:, :WIDTH].index_add_(0, index[:, 0], both[:, WIDTH:])


def by_frequency(table, index, x):
    table = table.clone().requires_grad_()
    return torch.autograd.grad(embedding(index[:, 0], table, scale_grad_by_freq=True), table, x)[0]


UNUSUAL_SUMS = {
    "an id for each element": lambda table, index, x: table.scatter_add(0, index, x),
    "a narrow index": lambda table, index, x: table.clone().scatter_add_(0, index[:, :3], x),
    "a short index": lambda table, index, x: table.clone().T.scatter_add_(1, index[9:].T, x.T),
    "a narrow list of ids": lambda table, index, x: table.scatter_add(
        0, index[:, :1].expand(-1, 3), x
    ),
    "into one number": lambda table, index, x: table[0, 0].scatter_add(0, index[:, 0] * 0, x[:, 0]),
    **{
        f"{reduce} {include_self}": reduced(reduce, include_self)
        for reduce in ("sum", "mean")
        for include_self in (True, False)
    },
    "out=": lambda table, index, x: torch.scatter_add(table, 0, index, x, out=x.new_empty(0)),
    "complex": lambda table, index, x: (table * 1j).index_add(0, index[:, 0], x * 2j, alpha=1j),
    "put into columns": lambda table, index, x: table.clone().T.put_(index, x, accumulate=True),
    "between columns": between_columns,
    "scale_grad_by_freq": by_frequency,
}


def inputs(device, dtype):
    table, x = (torch.randn(n, WIDTH, dtype=dtype, device=device) for n in (SIZE, ROWS))
    return table, torch.randint(SIZE - 1, (ROWS, WIDTH), device=device), x


@pytest.mark.parametrize("name", UNUSUAL_SUMS)
def test_an_unusual_sum_is_routed_and_unchanged(name, device, any_size):
    given = inputs(device, torch.float64)
    assert_unchanged(lambda: UNUSUAL_SUMS[name](*given), deterministic=True)
    assert calls("routed") > calls("routed", "index_select") and not calls("declined")


@pytest.mark.parametrize("name", UNUSUAL_SUMS)
def test_an_unusual_sum_repeats(name, device):
    given = inputs(device, torch.float32)
    with bt.enable(deterministic=True):
        first, *others = (UNUSUAL_SUMS[name](*given) for _ in range(3))
        assert not torch.are_deterministic_algorithms_enabled()
    assert all(torch.equal(first, other) for other in others)
    assert calls("routed") >= 3 or not first.is_cuda


@pytest.mark.parametrize("indexing", ["two lists", "a list and a mask"])
def test_index_put_by_several_indices_repeats(indexing, device):
    table, index, x = inputs(device, torch.float32)
    if indexing == "two lists":
        indices = index - 2, index * 2
    else:
        indices = index, torch.arange(WIDTH, device=device) >= 0
    expected = table.double().index_put(indices, x.double(), accumulate=True)
    with bt.enable(deterministic=True):
        first, second = (table.index_put(indices, x, accumulate=True) for _ in range(2))
    assert torch.equal(first, second)
    torch.testing.assert_close(first.double(), expected, rtol=1e-5, atol=1e-3)
    assert calls("declined" if x.is_cuda else "routed", "index_put") == 2


def test_a_bad_id_for_one_element_raises_pytorchs_error(any_size):
    table, index, x = inputs("cpu", torch.float32)
    index[5, 2] = SIZE
    for program in (
        lambda: table.scatter_add(0, index, x),
        lambda: table.index_put((index, index), x, accumulate=True),
    ):
        assert isinstance(assert_unchanged(program, deterministic=True, may_raise=True), Exception)


@pytest.mark.parametrize("include_self", [True, False])
def test_wide_extrema_go_in_slabs(include_self, device, any_size):
    table, x = torch.randn(2**13, 200, device=device), torch.randn(2**12, 200, device=device)
    ids = torch.randint(len(table), (len(x),), device=device)
    assert_unchanged(lambda: table.index_reduce(0, ids, x, "amax", include_self=include_self))
    assert calls("routed") == 1


def peak_bytes(program, device):
    """The most that the program allocates at once."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        program()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        program()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return int(torch.tensor([0, *changes]).cumsum(0).max())


FEW_ROWS = {
    "index_add_": lambda table, ids, x: table.index_add_(0, ids, x),
    "index_put_": lambda table, ids, x: table.index_put_((ids,), x, accumulate=True),
    "x[ids]": lambda table, ids, x: table[ids],
    "mean": lambda table, ids, x: table.index_reduce_(0, ids, x, "mean", include_self=False),
    "amax": lambda table, ids, x: table.index_reduce_(0, ids, x, "amax"),
    "sum": lambda table, ids, x: table.scatter_reduce_(
        0, ids[:, None].expand_as(x), x, "sum", include_self=False
    ),
}


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", FEW_ROWS)
def test_a_large_table_with_few_rows_takes_no_more_memory(name, deterministic, device, any_size):
    table, x = torch.zeros(2**16, 128, device=device), torch.randn(300, 128, device=device)
    ids = torch.randint(len(table), (len(x),), device=device)
    theirs = peak_bytes(lambda: FEW_ROWS[name](table, ids, x), device)
    with bt.enable(deterministic=deterministic):
        ours = peak_bytes(lambda: FEW_ROWS[name](table, ids, x), device)
    assert table.nbytes + ours <= 1.05 * (table.nbytes + theirs)
    assert calls("declined", "more memory") if name == "amax" else calls("routed")


NARROW_SUMS = {
    "index_add_": FEW_ROWS["index_add_"],
    "index_put_": FEW_ROWS["index_put_"],
    "along columns": lambda table, ids, x: table.T.index_add_(1, ids, x.T).T,
    "scatter_add_": lambda table, ids, x: table.scatter_add_(0, ids[:, None].expand_as(x), x),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NARROW_SUMS)
def test_many_narrow_rows_take_no_more_memory(name, dtype, device, any_size):
    x = torch.randint(-2, 3, (2**20 + 1, 16), dtype=dtype, device=device)
    ids = torch.randint(2**16, (len(x),), device=device)
    expected, actual = x.new_zeros(2, 2**16, 16)
    theirs = peak_bytes(lambda: NARROW_SUMS[name](expected, ids, x), device)
    with bt.enable():
        ours = peak_bytes(lambda: NARROW_SUMS[name](actual, ids, x), device)
    assert torch.equal(actual, expected)
    assert ours <= theirs + max((x.nbytes + ids.nbytes + actual.nbytes) / 20, 4 << 20) + 512
    may_decline = x.is_cuda or dtype == torch.bfloat16
    assert calls("routed") or (may_decline and calls("declined", "more memory"))
