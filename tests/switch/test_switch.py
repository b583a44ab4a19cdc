"""Turning the switch on and off, its report, and strict_ids."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch_geometric.nn import MessagePassing, SAGEConv

import baracuda_torch as bt
from baracuda_torch._switch import settings


def python(*arguments, cwd=None):
    path = os.pathsep.join(
        filter(None, [str(Path(bt.__file__).parents[1]), os.getenv("PYTHONPATH")])
    )
    environment = {**os.environ, "PYTHONPATH": path}
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd)


def test_nothing_is_routed_or_fused_after_disable(device, any_size):
    layer, x = SAGEConv(4, 2).to(device), torch.randn(9, 4, device=device)
    edges = torch.randint(9, (2, 30), device=device)
    bt.enable()
    bt.enable()
    layer(x, edges), x.flatten().sort(stable=True)
    report = bt.routing_report()
    assert bt.is_enabled() and report.fused and report.routed and not report.notes
    bt.disable()
    bt.disable()
    layer(x, edges), x.flatten().sort(stable=True)
    assert not bt.is_enabled() and bt.routing_report() == report


def test_a_plain_enable_keeps_deterministic_only_while_the_switch_is_on():
    bt.enable(deterministic=True)
    bt.enable()
    assert settings.deterministic
    bt.disable()
    bt.enable()
    assert not settings.deterministic


def test_the_context_restores_the_earlier_state():
    with bt.enable(deterministic=True):
        with pytest.raises(KeyError), bt.enable(deterministic=False):
            assert not settings.deterministic
            raise KeyError
        assert bt.is_enabled() and settings.deterministic
    assert not bt.is_enabled()


def test_the_report_runs_from_the_last_time_that_the_switch_went_on(device, any_size):
    x = torch.randn(99, device=device)
    with bt.enable():
        x.sort()
        bt.enable()
        x.sort()
        x.bool().to(torch.complex64).index_select(0, x.long() * 0)
    x.sort()
    report = bt.routing_report()
    assert (report.routed, report.fused, report.declined) == (2, 0, 1)
    assert [line.split() for line in str(report).splitlines()] == [
        ["operator", "routed", "fused", "declined", "details"],
        ["index_select", "0", "0", "1", "dtype", "(1)"],
        ["sort", "2", "0", "0"],
        ["total", "2", "0", "1"],
    ]
    bt.enable()
    assert bt.routing_report().lines == ()


def test_a_hook_whose_private_name_is_missing_turns_itself_off(monkeypatch, any_size):
    monkeypatch.delattr(MessagePassing, "_set_jittable_templates")
    monkeypatch.setattr(bt._switch, "_followers", {})
    bt.enable()
    torch.randn(9).sort()
    assert bt.routing_report().routed == 1
    assert "The pyg hook is off" in str(bt.routing_report())
    assert "_set_jittable_templates" in str(bt.routing_report())


def test_layers_may_be_traced_in_threads_that_end(device):
    source = f"""
import threading, torch, baracuda_torch as bt
x, edges = torch.randn(9, 4, device="{device}"), torch.randint(9, (2, 30), device="{device}")
def trace(step):
    print(bt.propagate(lambda x_j: step(x_j), bt.Graph.from_edges(edges, 9), x=x).shape[0])
for step in (torch.sin, torch.cos):
    threads = [threading.Thread(target=trace, args=(step,)), *(threading.Thread() for _ in "1234")]
    for thread in threads:
        thread.start()
        thread.join()
trace(torch.exp)
"""
    done = python("-c", source)
    assert (done.returncode, done.stdout.split()) == (0, ["9"] * 3), done.stderr


def test_strict_ids_refuses_a_bad_id_until_it_is_restored():
    x, ids = torch.ones(2), torch.tensor([0, 5])
    with bt.strict_ids():
        with pytest.raises(RuntimeError, match="got 5 at position 1"):
            bt.segment_sum(x, ids, 2)
        with bt.strict_ids(False):
            assert bt.segment_sum(x, ids, 2).tolist() == [1, 0]
        with pytest.raises(RuntimeError, match="got 5"):
            bt.index_select(x, 0, ids)
    assert bt.segment_sum(x, ids, 2).tolist() == [1, 0]


@pytest.mark.parametrize(
    "call", ["x.index_add_(0, ids, x)", "SimpleConv()(x, torch.stack([ids * 0, ids]))"]
)
@pytest.mark.torchscript
def test_a_bad_id_asserts_on_the_device(call, cuda):
    done = python(
        "-c",
        "import torch, baracuda_torch as bt\n"
        + "from torch_geometric.nn import SimpleConv\n" * ("Conv" in call)
        + "x, ids = torch.ones(2**18, 128).cuda(), torch.arange(1, 2**18 + 1).cuda()\n"
        f"bt.enable(); {call.replace('ids, x)', 'ids, x + 1)')}; torch.cuda.synchronize()",
    )
    assert done.returncode and "device-side assert" in done.stderr
