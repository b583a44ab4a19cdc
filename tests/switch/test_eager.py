"""Each spelling of a gather, a scatter-add or a selection is routed, and means what it meant."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from switch.both_ways import assert_unchanged, calls, with_gradients
from torch.nn.functional import embedding

import baracuda_torch as bt

ROWS, SIZE, WIDTH = 200, 30, 6


def wide(ids, like):
    return ids[:, None].expand(-1, like.shape[1])


def reduced(reduce, include_self):
    def call(table, ids, x):
        x = x.round()  # Ties, which share the gradient of a maximum.
        x = x + (x - x.detach())
        return table.scatter_reduce(0, wide(ids, x), x, reduce, include_self=include_self)

    return call


SUMS = {
    "index_add": lambda table, ids, x: table.index_add(0, ids, x, alpha=-2),
    "index_add_": lambda table, ids, x: table.clone().index_add_(0, ids.int(), x),
    "index_add_ of columns": lambda table, ids, x: table.clone().T.index_add_(-1, ids, x.T),
    "scatter_add": lambda table, ids, x: table.T.scatter_add(1, wide(ids, x).T, x.T),
    "scatter_add_": lambda table, ids, x: table.clone().scatter_add_(0, wide(ids, x), x),
    "scatter reduce=add": lambda table, ids, x: table.detach().scatter(
        0, wide(ids, x), x.detach(), reduce="add"
    ),
    "index_put": lambda table, ids, x: table.index_put((ids - 5,), x, accumulate=True),
    "index_put of one row": lambda table, ids, x: table.index_put((ids,), x[0], accumulate=True),
    "put": lambda table, ids, x: table.put(ids - 5, x[:, 0], accumulate=True),
    "scatter_add of a narrow index": lambda table, ids, x: table.scatter_add(
        0, wide(ids, x)[:, :3], x.detach()
    ),
    "index_reduce": lambda table, ids, x: table.index_reduce(0, ids, x, "mean"),
    **{
        f"scatter_reduce {reduce} {include_self}": reduced(reduce, include_self)
        for reduce in ("sum", "mean", "amax", "amin")
        for include_self in (True, False)
    },
}
GATHERS = {
    "index_select": lambda table, ids, x: table.index_select(0, ids),
    "gather": lambda table, ids, x: table.gather(0, wide(ids, x)),
    "x[ids]": lambda table, ids, x: table[ids - 5],
    "x[matrix]": lambda table, ids, x: table[ids.view(-1, 4)],
    "x[:, ids]": lambda table, ids, x: table.T.contiguous()[:, ids],
    "embedding": lambda table, ids, x: embedding(ids.view(-1, 4), table, padding_idx=3),
}
ORDERS = {
    "sort": lambda table, ids, x: x.T.sort(dim=0, descending=True, stable=True),
    "sort of a column": lambda table, ids, x: x[:, 0].sort(),
    "sort of every other column": lambda table, ids, x: x.T[::2].sort(1),
    "topk": lambda table, ids, x: x.topk(7, 0, largest=False),
    "kthvalue": lambda table, ids, x: x.kthvalue(7, 0, keepdim=True),
    "median": lambda table, ids, x: (x.median(), x.median(0), x.nanmedian(1)),
    "quantile": lambda table, ids, x: (
        x.quantile(0.3, 0),
        x.quantile(0.5, interpolation="nearest"),
        x.quantile(x.new_tensor([0.1, 0.5]), 0),
    ),
    "quantile beside inf": lambda table, ids, x: (
        torch.where(x > 0, torch.inf, x).detach().quantile(0.75, 1, keepdim=True)
    ),
}
COLUMNS = {
    "sum of rows": lambda table, ids, x: x.sum(0),
    "sum over the first dims": lambda table, ids, x: x.view(4, -1, 2, 3).sum((-3, 0), keepdim=True),
}
CALLS = SUMS | GATHERS | ORDERS | COLUMNS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def inputs(device, dtype=torch.float64, rows=ROWS):
    table, x = (torch.randn(n, WIDTH, dtype=dtype, device=device) for n in (SIZE, rows))
    return (
        table.requires_grad_(),
        torch.randint(SIZE - 2, (rows,), device=device),
        x.requires_grad_(),
    )


def trained(name, table, ids, x):
    return with_gradients(CALLS[name](table, ids, x), (table, x))


@pytest.mark.parametrize("name", CALLS)
def test_call_is_routed_and_unchanged(name, device, any_size):
    given = inputs(device)
    assert_unchanged(lambda: trained(name, *given))
    with bt.enable():
        CALLS[name](*given)
    assert calls("routed") > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_column_sums_of_special_values(dtype, device, any_size):
    inf, nan = torch.inf, torch.nan
    rows = [[-0.0, inf, inf, nan, 6e4, 1], [-0.0, 1, -inf, 1, 6e4, -1]]
    x = torch.tensor(rows, device=device).to(dtype)
    assert_unchanged(lambda: (x.sum(0), x.sum(0)[0].signbit()), rtol=0, atol=0)
    assert calls("routed", "sum") == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda x: (x.sum(), x.sum(1), x.sum((0, 2)), x.sum((0, 1, 2)), x.sum(()), x[:0].sum(0)),
        lambda x: (x.sum(0, dtype=torch.float32), x.long().sum(0), x.mT.sum(0)),
        lambda x: x[..., 0].contiguous().sum(0),
        lambda x: torch.sum(x, 0, out=x.new_empty(0)),
        lambda x: x.sum((0, 0)),
        lambda x: x.sum(3),
    ],
)
def test_other_sums_are_left_to_pytorch(call, device, any_size):
    x = torch.randn(20, 3, 4, dtype=torch.float64, device=device)
    assert_unchanged(partial(call, x), may_raise=True)
    assert not calls("routed")


@pytest.mark.parametrize("name", ["index_add_", "scatter_add_", "x[ids]", "sort", "quantile"])
def test_transforms_and_inference_mode(name, device, any_size):
    table, ids, x = inputs(device)

    def total(table, x):
        result = CALLS[name](table, ids, x)
        return (result[0] if isinstance(result, tuple) else result).square().sum()

    def program():
        with torch.inference_mode():
            inferred = total(table, x)
        batched = torch.vmap(torch.func.grad(total, (0, 1)))(
            table.expand(2, -1, -1), x.expand(2, -1, -1)
        )
        return inferred, batched, torch.func.jvp(total, (table, x), (table, x))

    assert_unchanged(program)


@pytest.mark.parametrize("bad", [SIZE, -1, -SIZE - 6, 2**32 + 1])
@pytest.mark.parametrize("name", SUMS | GATHERS)
def test_bad_id_raises_pytorchs_error(name, bad, any_size):
    table, ids, x = inputs("cpu")
    ids[17] = bad
    assert_unchanged(lambda: trained(name, table, ids, x), may_raise=True)


def test_overlap_and_mismatches_raise_pytorchs_error(device, any_size):
    table, ids, x = (x.detach() for x in inputs(device))
    for program in (
        lambda: table.index_add_(0, ids[:SIZE], table),
        lambda: table[:1].expand(SIZE, -1).index_add_(0, ids, x),
        lambda: table.index_add(0, ids, x.float()),
        lambda: table.index_add(0, ids[1:], x),
        lambda: table.index_add(2, ids, x),
        lambda: table.index_select(0, ids.double()),
        lambda: x.topk(ROWS + 1, 0),
        lambda: x.quantile(1.5),
        lambda: x.quantile(0.5, interpolation="cubic"),
        lambda: x.kthvalue(0, 0),
        lambda: x.sort(2),
        lambda: table.half().index_add(0, ids, x.half(), alpha=1e6),
        lambda: table.index_reduce(0, ids, x, "sum"),
        lambda: table.scatter_add(0, wide(ids, x), x[1:]),
        lambda: table[:, 1:].scatter_add(0, wide(ids, x), x),
        lambda: table.index_put((ids,), x[1:], accumulate=True),
        lambda: table.put(ids, x[1:, 0], accumulate=True),
    ):
        assert isinstance(assert_unchanged(program, may_raise=True), Exception)


def test_a_quantile_has_pytorchs_rank_where_rounding_decides(device, any_size):
    x = torch.zeros(20001, device=device)
    x[14000:] = 1e6
    for interpolation in ("lower", "higher", "nearest", "midpoint", "linear"):
        assert_unchanged(partial(x.quantile, 0.7, interpolation=interpolation), interpolation)
        assert calls("routed", "quantile") == 1
    ranks = torch.arange(1001.0, device=device)
    assert_unchanged(lambda: [ranks.quantile(q / 100, interpolation="lower") for q in range(101)])
    assert calls("routed", "quantile") == 101


def test_a_quantile_lets_its_input_be_overwritten(device, any_size):
    x = inputs(device)[2]
    expected = with_gradients((x * 2).quantile(0.3), (x,))
    with bt.enable():
        rows = x * 2
        result = rows.quantile(0.3)
        rows.zero_()
        torch.testing.assert_close(with_gradients(result, (x,)), expected)
    assert calls("routed", "quantile") == 1


def test_routed_quantiles_are_no_view(device, any_size):
    x = inputs(device)[2]
    assert_unchanged(lambda: x.quantile(x.new_tensor([0.1, 0.5]), 0)._is_view())


def test_small_calls_are_declined_with_the_reason(device):
    table, ids, x = inputs(device)
    with bt.enable():
        table.index_add(0, ids, x)
    assert ("index_add", "declined", "too small", 1) in bt.routing_report().lines


@pytest.mark.parametrize("name", [name for name in SUMS if " am" not in name])
def test_deterministic_routes_every_sum_whatever_its_size(name, device):
    given = inputs(device, torch.float32, rows=20_000)
    with bt.enable(deterministic=True):
        first, second = (SUMS[name](*given) for _ in range(2))
    assert torch.equal(first, second)
    assert calls("routed") == 2


@pytest.mark.parametrize("name", ["x[ids]", "embedding"])
def test_a_backward_that_repeats_in_pytorch_still_does(name, device, any_size):
    given = inputs(device, torch.float32, rows=20_000)
    with bt.enable():
        first, second = (trained(name, *given)[1][0] for _ in range(2))
    assert torch.equal(first, second) and not calls("declined")


def test_pytorchs_flag_also_routes_small_sums(device):
    torch.use_deterministic_algorithms(True)
    try:
        with bt.enable():
            SUMS["index_add"](*inputs(device))
    finally:
        torch.use_deterministic_algorithms(False)
    assert calls("routed") == 1


def test_a_subclass_sees_only_the_calls_that_it_saw(device, any_size):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    table, ids, _ = inputs(device)
    with bt.enable():
        assert type(table.as_subclass(Watched).index_select(0, ids)) is Watched
    assert (seen, calls("routed")) == (["index_select"], 1)


def test_threads_are_routed_and_counted(device, any_size):
    given = inputs(device)
    expected = trained("scatter_add_", *given)
    together = threading.Barrier(4)

    def work(_):
        together.wait()
        return [trained("scatter_add_", *given) for _ in range(10)][-1]

    with bt.enable(deterministic=True), ThreadPoolExecutor(4) as pool:
        for result in pool.map(work, range(4)):
            torch.testing.assert_close(result, expected)
    assert calls("routed", "scatter_add_") == calls("routed", "gather") == 40
