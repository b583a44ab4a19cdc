"""Compiled functions follow the switch, whenever it moves and however they were compiled."""

import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
import torch
from switch.both_ways import assert_alike, calls
from switch.compiling import PassOnly, check, inputs, summed
from torch._inductor import config

import baracuda_torch as bt

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def run(source, *arguments):
    paths = Path(bt.__file__).parents[1], Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr


def test_each_state_of_the_switch_compiles_once(device):
    bt.enable()  # What is compiled before a process first does this compiles once more.
    bt.disable()
    x, edges = inputs(device)
    x, backend = x.detach(), PassOnly()
    compiled = torch.compile(summed, backend=backend)
    for _ in range(2):
        expected = compiled(x, edges)
        for deterministic in (False, True):
            with bt.enable(deterministic=deterministic):
                assert_alike(compiled(x, edges), expected)
            assert calls("fused") == 1
    assert (backend.compilations, backend.count("switch.aggregate")) == (3, 2)
    assert config.joint_custom_pre_pass is None


@pytest.mark.parametrize("starts_on", [False, True])
def test_the_switch_moves_during_a_compilation(starts_on, device):
    def flip(graph):
        thread = threading.Thread(target=bt.disable if starts_on else bt.enable)
        thread.start()
        thread.join()

    x, edges = inputs(device)
    x, backend = x.detach(), PassOnly()
    compiled, expected = torch.compile(summed, backend=backend), summed(x, edges)
    bt.enable()
    if not starts_on:
        bt.disable()
    with config.patch(joint_custom_pre_pass=flip):
        assert_alike(compiled(x, edges), expected)
    assert backend.count("switch.aggregate") == starts_on
    assert_alike(compiled(x, edges), expected)
    assert (backend.compilations, backend.count("switch.aggregate")) == (2, 1)


@pytest.mark.inductor
@pytest.mark.every_pytorch
@pytest.mark.parametrize("where", ["config", "options"])
def test_inductor_with_a_pass_of_the_users(where, device):
    def program(x, edges):
        scores = (x[edges[0]] * x[edges[1]]).sum(-1, keepdim=True)
        return x.index_add(0, edges[1], x[edges[0]] * scores).index_add(
            0, edges[0], x[edges[1]].cos()
        )

    seen = []
    theirs = {"joint_custom_pre_pass": lambda graph: seen.append(graph)}
    compiled = torch.compile(
        program, fullgraph=True, options=theirs if where == "options" else None
    )
    with config.patch(theirs if where == "config" else {}):
        check(program, compiled, *inputs(device), deterministic=True)
    assert len(seen) == 1
    assert calls("fused", "aggregate") >= 2 and calls("fused", "edge_dot") == 2
    assert calls("fused", "a formula")


@pytest.mark.inductor
@pytest.mark.every_pytorch
@pytest.mark.torchscript
def test_a_layer_compiled_before_the_first_enable_and_running_beside_it(device):
    source = """
        import sys, threading, torch, baracuda_torch as bt
        from concurrent.futures import ThreadPoolExecutor
        from baracuda_torch._switch import thresholds
        from torch_geometric.nn import SAGEConv

        device = sys.argv[1]
        thresholds.THRESHOLDS["compiled"][device] = [thresholds.Least(0)]
        layer = SAGEConv(8, 8).to(device).requires_grad_(False)
        x, edges = torch.randn(20, 8, device=device), torch.randint(20, (2, 90), device=device)
        compiled, expected = torch.compile(layer, fullgraph=True), layer(x, edges)
        stop, called = threading.Event(), threading.Semaphore(0)

        def check():
            torch.testing.assert_close(compiled(x, edges), expected)

        def keep_checking():
            try:
                while not stop.is_set():
                    check()
                    called.release()
            finally:
                called.release(10**4)

        check()
        with ThreadPoolExecutor() as pool:
            busy = pool.submit(keep_checking)
            for _ in range(100):
                for flip in (bt.enable, bt.disable):
                    called.acquire()
                    flip()
            stop.set()
            busy.result()
        with bt.enable():
            check()
        assert bt.routing_report().fused == 1, bt.routing_report()
        with torch.compiler.set_stance("fail_on_recompile"), bt.enable():
            check()
        check()
        assert not torch._dynamo.utils.counters["graph_break"]
    """
    run(source, device)


def test_a_function_compiled_before_the_first_enable_compiles_again(device):
    source = """
        import sys, torch, torch._inductor.compile_fx, baracuda_torch as bt

        graphs, x = [], torch.ones(2, device=sys.argv[1])
        compiled = torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)
        compiled(x)
        bt.enable()
        assert compiled(x).tolist() == [2, 2] and len(graphs) == 2
        assert not bt.routing_report().notes, bt.routing_report()
    """
    run(source, device)


@pytest.mark.inductor
@pytest.mark.every_pytorch
@torch._dynamo.config.patch(enable_aot_compile=True)
def test_a_function_saved_by_aot_compile_loads_in_another_process(device, tmp_path):
    x, edges = inputs(device)
    x = x.detach()
    torch.save((x, edges, summed(x, edges)), tmp_path / "case")
    for name in ("off", "on", "deterministic"):
        if name != "off":
            bt.enable(deterministic=name == "deterministic")
        saved = torch.compile(summed, fullgraph=True).aot_compile(((x, edges), {}))
        saved.save_compiled_function(str(tmp_path / name))
    source = """
        import sys, torch

        x, edges, expected = torch.load(f"{sys.argv[1]}/case")

        def check(name):
            with open(f"{sys.argv[1]}/{name}", "rb") as file:
                loaded = torch.compiler.load_compiled_function(file)
            torch.testing.assert_close(loaded(x, edges), expected)

        check("on")
        assert "baracuda_torch" not in sys.modules
        import baracuda_torch as bt

        with bt.enable():
            for name in ("off", "on", "deterministic"):
                check(name)
        assert bt.routing_report().fused == 1
    """
    run(source, tmp_path)
