"""A layer that is always declined is examined less often, and loses nothing that matters by it."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from switch.both_ways import assert_unchanged, calls, with_gradients
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn

import baracuda_torch as bt
from baracuda_torch._switch import thresholds

N, F, FEW, MANY, LEAST = 12, 32, 70, 400, 200


class UserLayer(nn.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)


@pytest.fixture(params=[UserLayer, lambda: nn.SAGEConv(F, F)], ids=["traced", "known"])
def layer(request, device, any_size, monkeypatch):
    for kind in "layer", "small hop":
        monkeypatch.setitem(thresholds.THRESHOLDS, kind, {device: [thresholds.Least(LEAST * F)]})
    return request.param().to(device, torch.float64)


def graph(edges, device):
    x = torch.randn(N, F, dtype=torch.float64, device=device, requires_grad=True)
    return x, torch.randint(N, (2, edges), device=device)


def watch_for_a_while(layer, inputs):
    with layer.register_message_forward_hook(lambda *_: None):
        for _ in range(300):
            layer(*inputs)


def test_each_call_is_reported_and_few_are_examined(layer, device):
    graphs = [graph(FEW + i, device) for i in range(3)]
    with (
        bt.enable(),
        mock.patch.object(thresholds, "too_small", wraps=thresholds.too_small) as test,
    ):
        for i in range(300):
            layer(*graphs[i % 3])
    assert calls("declined", f"{type(layer).__name__}too small") == 300
    assert 0 < test.call_count < 60


def test_a_larger_graph_fuses_at_once(layer, device):
    with bt.enable():
        for edges in [FEW] * 100 + [MANY]:
            layer(*graph(edges, device))
    assert calls("fused") == 1


def test_a_layer_fuses_again_soon_after_the_reason_is_gone(layer, device):
    inputs = graph(MANY, device)
    with bt.enable():
        watch_for_a_while(layer, inputs)
        for _ in range(100):
            layer(*inputs)
    assert 100 - 64 <= calls("fused") < 100


@pytest.mark.parametrize("change", [lambda x: x.eval(), lambda _: bt.enable(deterministic=True)])
def test_another_mode_is_examined_at_once(layer, change, device):
    inputs = graph(MANY, device)
    with bt.enable():
        watch_for_a_while(layer, inputs)
        change(layer)
        layer(*inputs)
    assert calls("fused") == 1


def test_a_checkpoint_is_recomputed_as_it_ran_whatever_comes_between(layer, device):
    inputs = graph(MANY, device)

    def program():
        watch_for_a_while(layer, inputs)
        out = checkpoint(lambda *x: layer(*x).sin(), *inputs, use_reentrant=False)
        watch_for_a_while(layer, inputs)
        return with_gradients(out, inputs[:1])

    assert_unchanged(program)
    assert calls("fused") == 2


def test_a_layer_that_only_our_form_can_capture_is_captured(cuda):
    layer, captured = nn.GCNConv(F, F).to(cuda, torch.float64), torch.cuda.CUDAGraph()
    inputs = graph(FEW, cuda)
    with bt.enable(), torch.no_grad():
        layer(*inputs)
        watch_for_a_while(layer, inputs)
        with torch.cuda.graph(captured):
            out = layer(*inputs)
    captured.replay()
    torch.testing.assert_close(out, layer(*inputs))


def test_a_declined_layer_is_not_kept_alive(device):
    layer = nn.GINEConv(torch.nn.Identity(), aggr="max").to(device)
    with bt.enable():
        for _ in range(10):
            layer(*graph(FEW, device), torch.ones(FEW, F, device=device))
    assert calls("declined", "GINEConv as a whole") == 10
    reference = weakref.ref(layer)
    del layer
    gc.collect()
    assert reference() is None
