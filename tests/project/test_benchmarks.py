"""The benchmark commands at a tiny scale: their checks and their output, never their times."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

import baracuda_torch as bt

ROOT = Path(__file__).parents[2]


@pytest.fixture
def command(monkeypatch):
    """Runs `python -m module arguments` in this process and returns its exit status."""
    monkeypatch.syspath_prepend(ROOT)

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
        if module != "benchmarks":
            monkeypatch.delitem(sys.modules, module, raising=False)  # runpy wants it fresh
        with pytest.raises(SystemExit) as ended:
            runpy.run_module(module, run_name="__main__")
        return ended.value.code

    return run


@pytest.fixture
def benchmark_run(command, device, tmp_path):
    """Runs a benchmark and returns its exit status and results."""

    def run(module, *arguments):
        path = tmp_path / f"{module}.json"
        tiny = ["--scale", 0.001, "--budget", 0, "--no-compile"]
        status = command(module, *arguments, *tiny, "--device", device, "--json", path)
        return status, json.loads(path.read_text())["results"]

    return run


def test_every_command_passes_its_checks_and_reaches_the_page(
    benchmark_run, command, device, tmp_path
):
    for run in (
        ["benchmarks", "--rows", "cuda"],
        ["benchmarks.sweep", r"x (33|1024) |growth: (200000|4000000) x"],
        ["benchmarks.training"],
    ):
        status, results = benchmark_run(*run)
        assert [result["error"] for result in results if result["error"]] == []
        assert all(result["ours_ms"] and result["peer_ms"] for result in results)
        assert status == 0

    page = Path(shutil.copy(ROOT / "docs" / "benchmarks.md", tmp_path))
    blank = re.sub(r"(<!-- begin .*?\n).*?(<!-- end)", r"\1\2", page.read_text(), flags=re.DOTALL)
    page.write_text(blank)
    assert command("benchmarks.report", *tmp_path.glob("*.json"), "--page", page) == 0
    text = page.read_text()
    for expected in ("| S13 |", "| G11 |", "### The worst points", "| wasserstein:", "## Method"):
        assert expected in text
    images = re.findall(r"!\[.*\]\((.*)\)", text)
    assert f"images/speedup-{device}.png" in images
    assert all((tmp_path / image).stat().st_size > 0 for image in images)


def unstable_sort(x, dim):
    values, indices = torch.sort(x.flip(dim), dim=dim, stable=True)
    return values, x.shape[dim] - 1 - indices


def mean_without_the_last_row(data, ids, count, deterministic):
    return torch.ops.baracuda.segment_mean(data[:-1], ids[:-1], count)


def broken(*args, **kwargs):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("name", "fault", "race", "complaint"),
    [
        ("msort", unstable_sort, "sort S5", "ties in input order"),
        ("segment_mean", mean_without_the_last_row, "mean G1", "the float64 reference"),
        ("index_add_", lambda dst, *_, **__: dst, "add G2", "the float64 reference"),
        ("segment_max", bt.segment_min, "max G1", "the first largest row"),
        ("index_select", broken, "select G1", "no such kernel"),
    ],
)
def test_a_fault_is_reported_untimed_and_the_run_goes_on(
    benchmark_run, monkeypatch, name, fault, race, complaint
):
    monkeypatch.setattr(bt, name, fault)
    status, (faulty, later) = benchmark_run("benchmarks", f"^{race}$|fill small", "--rows", "cuda")
    assert complaint in faulty["error"]
    assert faulty["ours_ms"] is None
    assert later["error"] is None
    assert status == 1
