"""Turning the switch on and off, its report, strict_ids, and the run command."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import scatter, softmax

import baracuda_torch as bt
from baracuda_torch._switch import settings


def python(*arguments, cwd=None):
    path = os.pathsep.join(
        filter(None, [str(Path(bt.__file__).parents[1]), os.getenv("PYTHONPATH")])
    )
    environment = {**os.environ, "PYTHONPATH": path}
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd)


def patched_things():
    functions = [
        (f.__code__, f.__defaults__, set(vars(f)), set(f.__globals__)) for f in (scatter, softmax)
    ]
    tables = [torch._C._dispatch_dump_table(f"aten::{name}") for name in ("index_add_", "quantile")]
    return functions, tables, dict(vars(MessagePassing)), list(sys.meta_path)


def test_disable_leaves_everything_as_it_was():
    import torch._dynamo  # noqa: F401

    before = patched_things()
    bt.enable()
    bt.enable()
    assert bt.is_enabled() and patched_things() != before
    assert not bt.routing_report().notes
    bt.disable()
    bt.disable()
    assert not bt.is_enabled() and patched_things() == before


def test_the_context_restores_the_earlier_state():
    with bt.enable(deterministic=True):
        with pytest.raises(KeyError), bt.enable():
            assert not settings.deterministic
            raise KeyError
        assert bt.is_enabled() and settings.deterministic
    assert not bt.is_enabled()


def test_the_report_runs_from_the_last_time_that_the_switch_went_on(device, any_size):
    x = torch.randn(9, device=device)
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
    monkeypatch.delattr(MessagePassing, "_index_select_safe")
    bt.enable()
    torch.randn(9).sort()
    assert bt.routing_report().routed == 1
    assert "The pyg hook is off" in str(bt.routing_report())
    assert "_index_select_safe" in str(bt.routing_report())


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
def test_a_bad_id_asserts_on_the_device(call, cuda):
    done = python(
        "-c",
        "import torch, baracuda_torch as bt\n"
        + "from torch_geometric.nn import SimpleConv\n" * ("Conv" in call)
        + "x, ids = torch.ones(2**18, 128).cuda(), torch.arange(1, 2**18 + 1).cuda()\n"
        f"bt.enable(); {call.replace('ids, x)', 'ids, x + 1)')}; torch.cuda.synchronize()",
    )
    assert done.returncode and "device-side assert" in done.stderr


SCRIPT = """
import pickle, sys
assert "torch_geometric" not in sys.modules and "torch._dynamo" not in sys.modules
import beside, torch
from torch_geometric.nn import SAGEConv
class Own: pass
pickle.loads(pickle.dumps(Own()))
SAGEConv(64, 2)(torch.ones(99, 64), torch.randint(99, (2, 9999)))
print(__name__, sys.argv[1:])
sys.exit(3)
"""


def test_run_keeps_argv_main_and_status_and_hooks_later_imports(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "beside.py").touch()
    arguments = ["--help", "--", "--deterministic"]
    done = python(
        "-m", "baracuda_torch", "run", "--deterministic", tmp_path / "script.py", *arguments
    )
    assert (done.returncode, done.stdout) == (3, f"__main__ {arguments}\n"), done.stderr
    assert "aggregate (1)" in done.stderr
    assert done.stderr.splitlines()[-1].startswith("total")
