"""Importing the package: what it leaves alone, and what it says when it cannot work."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import baracuda_torch


def run_python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


def test_import_names_the_supported_versions_when_a_private_name_is_gone():
    result = run_python("import torch; del torch._C._any_requires_grad; import baracuda_torch")
    assert "ImportError: baracuda_torch supports PyTorch 2.11" in result.stderr.splitlines()[-1]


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
