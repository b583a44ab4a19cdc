"""Importing the package: what it leaves alone, and what it says when it cannot work."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import baracuda_torch
from baracuda_torch._core.after_import import after_import
from baracuda_torch._core.torch_private import OPTIONAL_PATHS


def run_python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


def test_import_names_the_supported_versions_when_a_private_name_is_gone():
    result = run_python("import torch; del torch._C._set_fwd_grad_enabled; import baracuda_torch")
    assert "ImportError: baracuda_torch supports PyTorch 2.11" in result.stderr.splitlines()[-1]


WITHOUT_OPTIONAL_NAMES = """
import functools, torch, torch._dynamo
hidden = []
for path in {paths}:
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, torch)
    if hasattr(owner, name):
        hidden.append((owner, name, vars(owner)[name]))
        delattr(owner, name)
import baracuda_torch as bt
for entry in hidden:  # PyTorch itself still needs them.
    setattr(*entry)

def loss(x):
    table = torch.zeros(2)
    bt.index_add_(table, 0, torch.tensor([1, 1]), bt.msort(x).values)
    return table.square().sum()

x = torch.tensor([2.0, 1.0], requires_grad=True)
loss(x).backward()
compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
print(x.grad.tolist(), torch.func.jvp(loss, (x,), (x,))[1].item(), compiled(x).item())
"""


def test_optional_private_names_can_go():
    result = run_python(WITHOUT_OPTIONAL_NAMES.format(paths=OPTIONAL_PATHS))
    assert result.stdout == "[6.0, 6.0] 18.0 9.0\n", result.stderr


def test_a_step_runs_once_after_its_module_is_imported(tmp_path, monkeypatch):
    (tmp_path / "awaited_module.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    after_import("awaited_module", lambda: seen.append(sys.modules["awaited_module"].VALUE))
    assert seen == []
    importlib.reload(importlib.import_module("awaited_module"))
    after_import("awaited_module", lambda: seen.append("at once"))
    assert seen == [7, "at once"]


def test_import_starts_nothing_heavy():
    result = run_python(
        "import sys, torch, baracuda_torch\n"
        "heavy = {'torch._dynamo', 'torch.distributed.tensor', 'sympy'} & set(sys.modules)\n"
        "print(sorted(heavy), torch.cuda.is_initialized())"
    )
    assert result.stdout == "[] False\n", result.stderr


@pytest.fixture
def sources(tmp_path):
    """A copy of the package without its native library."""
    package = Path(baracuda_torch.__file__).parent
    return shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("*.so"))


@pytest.mark.parametrize(("content", "reason"), [(None, "is missing"), (b"x", "does not load")])
def test_a_missing_or_broken_library_says_how_to_rebuild(sources, content, reason):
    if content:
        (sources / "libbaracuda.so").write_bytes(content)
    code = (
        "import os, sys, torch\n"
        "sys.path[1:] = [p for p in sys.path[1:] if not os.path.isdir(p + '/baracuda_torch')]\n"
        "import baracuda_torch"
    )
    message = run_python(code, cwd=sources.parent).stderr.splitlines()[-1]
    assert message.startswith("ImportError")
    assert reason in message
    assert "Rebuild" in message


def test_sources_without_a_library_use_the_installed_one(sources):
    installed = str(baracuda_torch._core.native._LIBRARY.parent.parent)
    code = "import baracuda_torch as bt; print(bt.__file__, bt.full((1,), 7).item())"
    result = run_python(code, cwd=sources.parent, env=os.environ | {"PYTHONPATH": installed})
    assert result.stdout == f"{sources / '__init__.py'} 7\n", result.stderr


def test_import_after_dtensor():
    result = run_python("import torch.distributed.tensor, baracuda_torch")
    assert result.returncode == 0, result.stderr


def test_without_torchscript_the_switch_works_and_pyg_names_the_cure():
    pytest.importorskip("torch_geometric")
    result = run_python(
        "import torch; vars(torch.jit).pop('script', None); import baracuda_torch as bt\n"
        "bt.enable(deterministic=True)\n"
        "torch.ones(2).index_add(0, torch.tensor([0, 0]), torch.ones(2))\n"
        "print(bool(bt.routing_report().routed)); import baracuda_torch.pyg"
    )
    assert result.stdout == "True\n", result.stderr
    assert result.stderr.endswith("pip install 'torch<2.16'\n")
