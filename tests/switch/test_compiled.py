"""The pass for torch.compile. Most tests run it on the traced graph and skip Inductor's codegen."""

import pytest
import torch
from switch.both_ways import calls, with_gradients
from switch.compiling import E, F, N, PassOnly, check, inputs, spread, summed
from torch.nn.functional import embedding, leaky_relu
from torch.profiler import ProfilerActivity, profile
from torch_geometric import nn

import baracuda_torch as bt
from baracuda_torch._switch.inductor.matching import is_float_sum

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["GCN", "GraphSAGE", "GAT", "GATv2"])
def test_two_layers_are_fused_and_group_each_end_once(name, device):
    options = {"GAT": {"heads": 2}, "GATv2": {"heads": 2, "v2": True}}.get(name, {})
    options |= {} if name == "GraphSAGE" else {"add_self_loops": False}
    model, backend = (
        getattr(nn, name.removesuffix("v2"))(F, F, 2, **options).to(device, torch.float64),
        PassOnly(),
    )
    check(model, torch.compile(model, backend=backend, fullgraph=True), *inputs(device))
    assert calls("fused", "aggregate") >= 4
    assert calls("fused", "gatv2_score") == (2 if name == "GATv2" else 0)
    assert (backend.count("_valid_edges"), backend.count("_adjacency")) == (1, 2)
    assert not [x for x in backend.saved if x.is_floating_point() and x.numel() >= E * F]


def test_new_sizes_need_no_new_compilation(device):
    layer, backend = nn.TransformerConv(F, 3, 2).to(device, torch.float64), PassOnly()
    compiled = torch.compile(layer, backend=backend, dynamic=True)
    check(layer, compiled, *inputs(device))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(layer, compiled, *inputs(device, 17, 93))
    assert calls("fused", "edge_dot") == 2
    weights = [x.args[1] for x in backend.nodes if "switch.aggregate" in str(x.target)]
    assert [x.meta["val"].dim() for x in weights] == [2] * 4  # None is spread over the features.


PROGRAMS = {
    "negative ids": (2, lambda x, e: x.index_put((e[1] - 3,), x[e[0] - 4] * 2, accumulate=True)),
    "two factors": (
        1,
        lambda x, e: x.index_add(
            0, e[1], x[e[0]] * e[0, :, None].double() * e[1, :, None].double()
        ),
    ),
    "scatter_reduce": (2, lambda x, e: x.scatter_reduce(0, spread(e[1], x), x[e[0]], "sum")),
    "without self": (
        0,
        lambda x, e: x.scatter_reduce(0, spread(e[1], x), x[e[0]], "sum", include_self=False),
    ),
    "overwrite": (0, lambda x, e: x.index_put((e[1, :1],), x[e[0, :1]])),
    "factor for each column": (0, lambda x, e: x.index_add(0, e[1], x[e[0]] * x[0])),
    "ids along the columns": (0, lambda x, e: x.scatter_add(0, e[1, :F].expand(F, F), x[e[0, :F]])),
    "embedding": (0, lambda x, e: embedding(e, x, padding_idx=1)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_is_unchanged_and_leaves_no_sum_to_atomics(name, device):
    (least_fused, program), backend = PROGRAMS[name], PassOnly()
    check(program, torch.compile(program, backend=backend), *inputs(device), deterministic=True)
    assert calls("fused") >= least_fused
    assert not any(map(is_float_sum, backend.nodes))


@pytest.mark.parametrize(("name", "fused"), [("GCNConv", 2), ("GATv2Conv", 6)])
def test_autocast_is_looked_through(name, fused, device):
    layer, backend = getattr(nn, name)(F, F, add_self_loops=False).to(device), PassOnly()
    x, edges = (x.to(device) for x in inputs("cpu"))
    x = x.float()
    exact = with_gradients(layer(x, edges), [x])
    with bt.enable(deterministic=name == "GATv2Conv"):  # Its gradients are formulas.
        with torch.autocast(device, torch.bfloat16):
            output = torch.compile(layer, backend=backend)(x, edges)
        rounded = with_gradients(output, [x])
    assert (calls("fused"), backend.count("_valid_edges")) == (fused, 1)
    for (ours,), (theirs,) in zip(rounded, exact):
        assert (ours - theirs).norm() < 4 * torch.finfo(torch.bfloat16).eps * theirs.norm()


@pytest.mark.parametrize(("end", "bad"), [(0, N), (1, N), (1, -1)])
def test_bad_id_raises(end, bad):
    x, edges = inputs("cpu")
    edges[end, 3] = bad
    with bt.enable(), pytest.raises(RuntimeError, match=f"got {bad}"):
        torch.compile(summed, backend=PassOnly())(x, edges)


def test_orderings_compile_and_export(device):
    # Older versions cannot compile their own quantile on the CPU.
    has_quantile = device != "cpu" or torch.__version__ >= "2.12"

    class Ordered(torch.nn.Module):
        def forward(self, x):
            results = x.sort(0).values, x.topk(2, 0).values, x.median(0).values
            return (x.quantile(0.3, 0), *results) if has_quantile else results

    x, _ = inputs(device, nodes=41)  # A GPU's shorter orderings are PyTorch's.
    check(Ordered(), torch.compile(Ordered(), backend=PassOnly(), fullgraph=True), x)
    assert calls("routed", "sort") and calls("routed", "topk")
    with bt.enable():
        program = torch.export.export(Ordered(), (x.detach(),))
    assert ("aten.quantile" in str(program.graph)) == has_quantile
    assert "aten.sort" in str(program.graph) and "baracuda" not in str(program.graph)


ROUNDED = {
    "rows": lambda x, e: x.index_add(0, e[1], x[e[0]].half().double()),
    "product": lambda x, e: x.index_add(0, e[1], (x[e[0]] * 3).bfloat16().double() * 2),
    "whole numbers": lambda x, e: x.index_add(0, e[1], x[e[0]].long().double()),
    "end of a dot": lambda x, e: (x[e[0]].float().double() * x[e[1]]).sum(-1),
    "terms of a dot": lambda x, e: (x[e[0]] * x[e[1]]).half().double().sum(-1),
    "score": lambda x, e: (leaky_relu((x[e[0]] + x[e[1]]).half().double()) * x[0]).sum(-1),
}


@pytest.mark.parametrize("name", ROUNDED)
def test_a_cast_that_rounds_is_kept(name, device):
    def beside_a_plain_sum(x, edges):
        return ROUNDED[name](x, edges), summed(x, edges)

    x, edges = inputs(device)
    with bt.enable():
        actual = torch.compile(beside_a_plain_sum, backend=PassOnly())(x.detach(), edges)
    torch.testing.assert_close(actual, beside_a_plain_sum(x.detach(), edges), rtol=0, atol=1e-12)
    assert calls("fused") == 1


@pytest.mark.parametrize(("deterministic", "fused"), [(False, 1), (True, 2)])
def test_a_factor_for_each_feature_is_not_stored_for_our_sake(deterministic, fused, device):
    def program(x, edges, factor):
        return [x.index_add(0, edges[1], x[edges[0]] * w) for w in (factor, factor.sigmoid())]

    x, edges = inputs(device)
    compiled, factor = torch.compile(program, backend=PassOnly()), x.new_empty(E, F).normal_()
    with bt.enable(deterministic=deterministic):
        actual = compiled(x.detach(), edges, factor)
    torch.testing.assert_close(actual, program(x.detach(), edges, factor))
    assert calls("fused") == fused


def largest_allocation(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        call()
    return max(abs(x.nbytes()) for x in recorded.profiler.kineto_results.events())


@pytest.mark.inductor
@pytest.mark.every_pytorch
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_table_is_added_to_in_place(deterministic, device):
    def update(banks, ids, rows):
        banks[0].index_add_(0, ids, rows)
        banks[0].index_add_(0, ids, rows)
        banks[1].index_put_((ids - 5,), rows, accumulate=True)
        bt.index_add_(banks[4], 0, ids, rows)
        if deterministic:  # Otherwise these are Inductor's.
            banks[2].index_add_(0, ids, rows, alpha=2)
            banks[3].index_put_((ids, ids % F), rows[:, 0], accumulate=True)
        return banks[0].T, banks[4][3]

    banks = [torch.ones(2**18, F, device=device, dtype=torch.float64) for _ in range(5)]
    banks[1] = banks[1][2:]
    expected = [bank.clone() for bank in banks]
    ids = torch.randint(N, (E,), device=device)
    rows, compiled = banks[0].new_empty(E, F).normal_(), torch.compile(update)
    with bt.enable(deterministic=deterministic):
        compiled(banks, ids, rows)
        assert largest_allocation(lambda: compiled(banks, ids, rows)) < banks[0].nbytes / 2
    assert calls("routed") >= 6
    for _ in range(2):
        update(expected, ids, rows)
    torch.testing.assert_close(banks, expected)


@pytest.mark.inductor
def test_a_table_that_is_read_again_keeps_its_values(device):
    def program(x, ids, rows):
        earlier, part = x.clone().index_add_(0, ids, rows), x[2:].index_add(0, ids, rows)
        x.zero_()
        return earlier, part

    x, rows = (torch.randn(count, F, device=device) for count in (N + 2, E))
    ids = torch.randint(N, (E,), device=device)
    with bt.enable(deterministic=True):
        actual = torch.compile(program)(x.clone(), ids, rows)
    assert calls("routed") == 2
    torch.testing.assert_close(actual, program(x, ids, rows))


@pytest.mark.inductor
@pytest.mark.every_pytorch
def test_the_backward_pass_leaves_an_updated_table_alone(device):
    def program(x, bank, ids, rows):
        return (bank.index_add_(0, ids, rows) * x.sin()).sum()

    def outcome(program):
        bank = torch.ones_like(x)
        return torch.autograd.grad(program(x, bank, edges[0], rows), x), bank

    x, edges = inputs(device)
    rows = x.new_empty(E, F).normal_()
    with bt.enable(deterministic=True):
        actual = outcome(torch.compile(program))
    assert calls("routed") == 1
    torch.testing.assert_close(actual, outcome(program))
