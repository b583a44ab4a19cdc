"""The way to deploy that the docs give: an AOTInductor package and the bare library."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import baracuda_torch as bt

SERVE = """
import sys, torch
torch.ops.load_library(sys.argv[1])
inputs, expected = torch.load("case.pt")
torch.testing.assert_close(torch._inductor.aoti_load_package("model.pt2")(*inputs), expected)
assert "baracuda_torch" not in sys.modules
"""


class Model(torch.nn.Module):
    def forward(self, x, ids):
        means = bt.segment_mean(bt.msort(x).values, ids, 3)
        return bt.index_add(means, 0, ids, bt.segment_softmax(x, ids, 3), alpha=2)


@pytest.mark.inductor
def test_a_compiled_package_runs_on_the_bare_library(device, tmp_path):
    inputs = torch.randn(5, 4, device=device), torch.tensor([0, 2, 0, -1, 2], device=device)
    program = torch.export.export(Model(), inputs)
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    torch.save((inputs, Model()(*inputs)), tmp_path / "case.pt")
    library = Path(bt.__file__).with_name("libbaracuda.so")
    subprocess.run([sys.executable, "-c", SERVE, library], cwd=tmp_path, check=True)
