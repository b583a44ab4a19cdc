"""`python -m baracuda_torch`. Other machines are simulated by replacing what it finds."""

import subprocess
import sys

import pytest
import torch

import baracuda_torch
from baracuda_torch import __main__ as doctor

WHEEL = [750, 800, 890, 900, 1000, 1200]


def test_reports_this_installation(device):
    run = subprocess.run([sys.executable, "-m", "baracuda_torch"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    report = {line[:16].strip(): line[16:] for line in run.stdout.splitlines()}
    assert report["baracuda_torch"].startswith(baracuda_torch.__version__)
    assert report["PyTorch"].startswith(torch.__version__)
    assert report["back ends"].startswith("CPU")
    assert report["architectures"] and report["driver"]
    assert report["cpu" if device == "cpu" else "cuda:0"].endswith("self-check passed")


@pytest.fixture
def run_on(monkeypatch, capsys):
    """Runs the command on a made-up machine, and returns its exit status and output."""

    def run(build_info, capability=None, launches=True):
        def self_check(device):
            if device != "cpu" and not launches:
                raise RuntimeError("the launch failed")

        cards = [("cuda:0", "Some GPU", capability)] if capability else []
        monkeypatch.setattr(doctor.ops, "_build_info", lambda: build_info)
        monkeypatch.setattr(doctor, "_cards", lambda: cards)
        monkeypatch.setattr(doctor, "_self_check", self_check)
        return doctor._main(), capsys.readouterr().out

    return run


@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (9, 0), (12, 1)])
def test_a_covered_card_needs_no_cure(capability, run_on):
    status, output = run_on([13020, 13000, *WHEEL], capability)
    assert status == 0
    assert "CPU, CUDA 13.2" in output
    assert "7.5 8.0 8.9 9.0 10.0 12.0" in output
    assert output.endswith("self-check passed\n")


@pytest.mark.parametrize(
    ("build_info", "capability", "expected_status", "cure"),
    [
        ([13000, 12040, *WHEEL], (9, 0), 1, "Update the driver to 580 or newer"),
        ([13000, 12040, *WHEEL], None, 1, "it runs CUDA 12.4"),
        ([13000, 13000, 900], (8, 6), 1, "TORCH_CUDA_ARCH_LIST=8.6 pip install"),
        ([13000, 13000, 890], (8, 0), 1, "TORCH_CUDA_ARCH_LIST=8.0 pip install"),
        ([13000, 13000, *WHEEL], (7, 0), 1, "too old: compute capability 7.5"),
        ([13000, 13000, *WHEEL], None, 0, "sees no GPU"),
        ([0, 0], (9, 0), 0, "rebuild with BARACUDA_CPU_ONLY unset"),
    ],
)
def test_names_the_cure(build_info, capability, expected_status, cure, run_on):
    status, output = run_on(build_info, capability, launches=False)
    assert status == expected_status
    assert cure in output


def test_a_wrong_result_fails_the_self_check(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "trace", lambda x: x.sum())
    assert doctor._main() == 1
    assert "self-check FAILED: trace gave a wrong result" in capsys.readouterr().out
