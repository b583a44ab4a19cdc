"""The benchmark commands at a tiny scale: their checks and their output, never their times."""

import json
import re
import runpy
import shutil
import sys
from importlib import import_module
from itertools import combinations
from pathlib import Path

import pytest
import torch

import baracuda_torch as bt

ROOT = Path(__file__).parents[2]
FAMILIES = sorted(path.stem.removeprefix("bench_") for path in ROOT.glob("benchmarks/bench_*.py"))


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


@pytest.fixture
def publish(command, tmp_path):
    """Publishes the run into a copy of the docs, and returns each section that changed."""

    def sections():
        text = "".join(page.read_text() for page in tmp_path.rglob("*.md"))
        return dict(re.findall(r"<!-- begin (.*?) -->(.*?)<!-- end", text, flags=re.DOTALL))

    def run(device_type="cuda"):
        files = list(tmp_path.glob("*.json"))
        for path in files:
            saved = json.loads(path.read_text())
            saved["setting"]["device_type"] = device_type
            path.write_text(json.dumps(saved))
        shutil.copy(ROOT / "README.md", tmp_path)
        shutil.copytree(ROOT / "docs", tmp_path / "docs", ignore=lambda *_: ["images"])
        before = sections()
        assert command("benchmarks.report", *files, "--root", tmp_path) == 0
        return {name: text for name, text in sections().items() if text != before[name]}

    return run


def assert_all_timed(status, results):
    assert [result["error"] for result in results if result["error"]] == []
    assert all(result["ours_ms"] and result["peer_ms"] for result in results)
    assert status == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_passes_its_checks_and_rewrites_its_own_tables(family, benchmark_run, publish):
    assert_all_timed(*benchmark_run("benchmarks", "--family", family, "--rows", "cuda"))
    own = {table.name for table in import_module(f"benchmarks.bench_{family}").TABLES}
    assert set(publish()) - {"operator-headlines"} == own


def test_a_summary_names_the_worst_input_and_counts_the_losses(benchmark_run, publish, tmp_path):
    _, results = benchmark_run("benchmarks", "^topk ", "--rows", "cpu")
    for result, ratio in zip(results, [3, 0.5, 8, 2], strict=True):
        result["ratio"] = ratio
    path = tmp_path / "benchmarks.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"results": results}))
    ((name, text),) = publish("cpu").items()
    assert name == "cpu"
    assert f"| `topk` | 4 | 0.50x | 2.50x | 8.00x | 1 | {results[1]['problem']} |" in text


def test_the_sweep_passes_its_checks_and_reaches_the_docs(benchmark_run, publish):
    some = r"x 33 | 47 float32|clustering|size: .* 256 |^sort dim: 2 "
    assert_all_timed(*benchmark_run("benchmarks.sweep", some))
    changed = publish()
    assert set(changed) == {"sweep", "neighbors-sweep"}
    for operator in "msort", "topk", "median", "segment_max", "segment_csr", "aggregate":
        assert f"| `{operator}` |" in changed["sweep"]
    assert "| `radius_neighbors` | clustering | 4 |" in changed["neighbors-sweep"]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_replayed_step_is_checked_timed_and_published(benchmark_run, publish):
    assert_all_timed(*benchmark_run("benchmarks.replay"))
    assert "| `GATConv`, 128 wide | **" in publish()["replay"]


def test_every_model_is_checked_timed_and_published(benchmark_run, publish, tmp_path):
    status, results = benchmark_run("benchmarks.models", "^eager|deterministic sage$")
    assert_all_timed(status, results)
    assert len(results) == len(import_module("benchmarks.unedited").MODELS) + 2
    assert all(any(line.startswith("total") for line in r["tags"]["report"]) for r in results)

    changed = publish()
    tables = changed["ordinary-models"] + changed["other-models"]
    titles = re.findall(r"^\| (.*?) \| .* \| \*\*", tables, flags=re.MULTILINE)
    assert titles == [r["problem"] for r in results if r["group"] == "eager"]
    (chart,) = re.findall(r"!\[.*\]\((.*)\)", changed["model-headlines"])
    assert (tmp_path / chart).stat().st_size > 0


def test_a_compiled_model_that_is_late_costs_no_other_its_figures(command, device, tmp_path):
    path = tmp_path / "results.json"
    tiny = ["--scale", 0.001, "--budget", 0, "--device", device, "--json", path]
    races = "(eager|compiled) lovasz"
    assert command("benchmarks.models", races, "--compile-timeout", 0.1, *tiny) == 1
    eager, compiled = json.loads(path.read_text())["results"]
    assert eager["ratio"] and not eager["error"]
    assert "not compiled within 0.1 s" in compiled["error"]


def test_the_ratio_of_turns_ignores_drift_and_pauses(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    ours = [1 + drift / 10 for drift in range(20)]
    theirs = [0.98 * ms for ms in ours]
    ours[3] = theirs[7] = theirs[8] = 100
    ratio = import_module("benchmarks.harness.turns").ratio_of(ours, theirs)
    assert ratio.value == pytest.approx(0.98)
    assert ratio.is_settled


def test_no_two_families_share_a_group(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    modules = [import_module(f"benchmarks.bench_{family}") for family in FAMILIES]
    shown = [{group for table in module.TABLES for group in table.headings} for module in modules]
    assert [group for a, b in combinations(shown, 2) for group in a & b] == []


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
        ("msort", unstable_sort, "sort 65536 x 1024 bfloat16", "ties in input order"),
        (
            "segment_mean",
            mean_without_the_last_row,
            "mean 2^22 x 128 -> 200000 float32",
            "the float64 reference",
        ),
        (
            "index_add_",
            lambda dst, *_, **__: dst,
            "add 2^22 x 128 -> 200000 bfloat16",
            "the float64 reference",
        ),
        (
            "segment_max",
            bt.segment_min,
            "max 2^22 x 128 -> 200000 float32",
            "the first largest row",
        ),
        ("index_select", broken, "select 2^22 x 128 -> 200000 float32", "no such kernel"),
    ],
)
def test_a_fault_is_reported_untimed_and_the_run_goes_on(
    benchmark_run, monkeypatch, name, fault, race, complaint
):
    monkeypatch.setattr(bt, name, fault)
    races = f"^{re.escape(race)}$|^sort-bw 64 x 128 "
    status, (faulty, later) = benchmark_run("benchmarks", races, "--rows", "cuda")
    assert complaint in faulty["error"]
    assert faulty["ours_ms"] is None
    assert later["error"] is None
    assert status == 1
