"""Which sizes the pass for torch.compile fuses, and that the choice follows sizes that vary."""

import pytest
import torch
from switch.both_ways import calls
from switch.compiling import F, PassOnly, check, inputs, summed
from torch._dynamo.utils import counters

import baracuda_torch as bt
from baracuda_torch._switch import thresholds

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL, LARGE = 399, 400  # Edges. One sum and its grouping count as four calls.


@pytest.fixture(autouse=True)
def _a_hundred_edges_for_each_call(monkeypatch):
    torch.compiler.reset()
    least = dict.fromkeys(("cpu", "cuda"), (thresholds.Least(100 * F, F),))
    monkeypatch.setitem(thresholds.THRESHOLDS, "compiled", least)


def is_fused(compiled, device, edges, prepare=lambda edges: None, program=summed):
    x, edges = inputs(device, edges=edges)
    prepare(edges)
    with bt.enable():
        actual = compiled(x.detach(), edges)
    torch.testing.assert_close(actual, program(x.detach(), edges))
    return calls("fused") > 0


@pytest.mark.parametrize(("layers", "fused"), [(2, 0), (3, 6)])
def test_calls_along_one_list_of_edges_share_the_cost_of_grouping(layers, fused, device):
    def program(x, edges):
        for _ in range(layers):
            x = summed(x, edges)
        return x

    check(program, torch.compile(program, backend=PassOnly()), *inputs(device, edges=200))
    assert (calls("fused"), calls("declined", "compiled graphtoo small")) == (
        fused,
        4 * (not fused),
    )


@pytest.mark.parametrize("sizes", [(SMALL, LARGE, 50, 900), (900, SMALL, LARGE, 50)])
def test_the_first_batch_decides_nothing_for_later_ones(sizes, device):
    backend = PassOnly()
    compiled = torch.compile(summed, backend=backend, dynamic=True)
    assert [is_fused(compiled, device, size) for size in sizes] == [x >= LARGE for x in sizes]
    assert backend.compilations == 2


@pytest.mark.inductor
@pytest.mark.every_pytorch
def test_the_disk_cache_keeps_small_and_large_batches_apart(device):
    counters.clear()
    for size in (SMALL, LARGE, 50, 900):
        torch.compiler.reset()
        assert is_fused(torch.compile(summed, dynamic=True), device, size) == (size >= LARGE)
    assert counters["inductor"]["fxgraph_cache_hit"] == 2


@pytest.mark.parametrize(("largest", "fused"), [(SMALL, False), (1000, True)])
def test_a_promised_range_compiles_once(largest, fused, device):
    def promise(edges):
        torch._dynamo.mark_dynamic(edges, 1, min=2, max=largest)

    backend = PassOnly()
    compiled = torch.compile(summed, backend=backend)
    assert [is_fused(compiled, device, size, promise) for size in (50, largest)] == [fused] * 2
    assert backend.compilations == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_edges_left_by_a_mask_count_as_all_of_them(dynamic, device):
    def program(x, edges):
        return summed(x, edges[:, edges[0] != edges[1]])

    compiled = torch.compile(program, backend=PassOnly(), fullgraph=True, dynamic=dynamic)
    assert [is_fused(compiled, device, x, program=program) for x in (SMALL, LARGE)] == [False, True]
