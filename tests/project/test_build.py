"""The build's decisions: which architectures, which compiler, when to stop. Compiles nothing."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

CUDA_13 = {75, 80, 86, 89, 90, 100, 120}
SWITCHES = ["TORCH_CUDA_ARCH_LIST", "BARACUDA_CPU_ONLY", "BARACUDA_PYPI_NVCC", "CUDA_HOME"]


@pytest.fixture
def build(monkeypatch, tmp_path):
    """The module that drives the build, in an empty folder and with no switch set."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    monkeypatch.chdir(tmp_path)
    for name in SWITCHES:
        monkeypatch.delenv(name, raising=False)
    return importlib.import_module("build_support.library")


@pytest.fixture
def choose(build, monkeypatch):
    def choose(arch_list="", cards="", known=CUDA_13):
        architectures = build.architectures
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
        monkeypatch.setattr(architectures, "local", lambda: architectures.parse(cards))
        return " ".join(map(str, architectures.choose(known)))

    return choose


@pytest.mark.parametrize(
    ("arch_list", "cards", "expected"),
    [
        ("", "", "7.5 8.0 8.9 9.0 10.0 12.0+PTX"),
        ("", "9.0 9.0", "9.0"),
        ("All", "9.0", "7.5 8.0 8.9 9.0 10.0 12.0+PTX"),
        ("9.0a;8.0+PTX 8.0", "7.5", "8.0+PTX 9.0a"),
        ("Hopper", "", "9.0+PTX"),
        ("6.0 7.0 7.5", "", "7.5"),
    ],
)
def test_the_list_wins_over_the_cards_and_they_over_the_default(arch_list, cards, expected, choose):
    assert choose(arch_list, cards) == expected


def test_a_card_newer_than_nvcc_gets_ptx_and_a_notice(choose, capsys):
    assert choose(cards="12.0", known={75, 90}) == "9.0+PTX"
    assert "does not know 12.0" in capsys.readouterr().err


@pytest.mark.parametrize(("arch_list", "message"), [("sm_90", "got 'sm_90'"), ("7.0", "got 7.0")])
def test_an_unusable_list_stops_the_build(arch_list, message, choose):
    with pytest.raises(SystemExit, match=message):
        choose(arch_list)


@pytest.mark.parametrize(
    ("platform", "value", "expected"),
    [("linux", "", True), ("linux", "1", False), ("darwin", "", False), ("darwin", "0", True)],
)
def test_cuda_is_built_unless_switched_off(platform, value, expected, build, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setenv("BARACUDA_CPU_ONLY", value)
    assert build.wants_cuda() == expected


def test_a_misspelt_switch_stops_the_build(build, monkeypatch):
    monkeypatch.setenv("BARACUDA_CPU_ONLY", "yes")
    with pytest.raises(SystemExit, match="must be 0 or 1, got 'yes'"):
        build.wants_cuda()


def toolkit(folder, release):
    nvcc = folder / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V0'\n")
    nvcc.chmod(0o755)
    return nvcc


@pytest.mark.parametrize(
    ("arch_list", "old"), [("all", 0), ("8.0 9.0+PTX", 0), ("8.9+PTX 12.0a", 1), ("Ampere", 1)]
)
def test_ptx_whose_kernels_cannot_await_each_other_is_flagged(arch_list, old, build, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
    monkeypatch.setattr(build.cuda.Toolkit, "capabilities", lambda self: CUDA_13)
    command = build._cuda_compile_command(build.cuda.Toolkit("nvcc"))
    assert f"-DBARACUDA_OLD_PTX={old}" in command


@pytest.mark.parametrize(("release", "expected"), [("12.8", "home"), ("11.8", "path")])
def test_cuda_home_comes_first_unless_it_is_too_old(
    release, expected, build, monkeypatch, tmp_path
):
    monkeypatch.setenv("CUDA_HOME", str(toolkit(tmp_path / "home", release).parents[1]))
    monkeypatch.setenv("PATH", str(toolkit(tmp_path / "path", "13.0").parent))
    assert build.cuda.find().nvcc == str(tmp_path / expected / "bin" / "nvcc")


def test_cuda_is_not_dropped_when_no_compiler_can_be_had(build, monkeypatch):
    monkeypatch.setenv("BARACUDA_CPU_ONLY", "0")
    monkeypatch.setattr(build.cuda, "find", lambda: None)
    monkeypatch.setattr(subprocess, "run", lambda command: subprocess.CompletedProcess(command, 1))
    with pytest.raises(SystemExit, match=r"(?s)found no nvcc.*BARACUDA_CPU_ONLY=1"):
        build.build_library()


def test_every_kernel_starts_by_awaiting_the_one_before():
    """Launches overlap, so a kernel that did not would race with it."""
    sources = Path(__file__).parents[2].glob("csrc/**/*.cu*")
    openings = [
        (path.name, opening)
        for path in sources
        for opening in re.findall(r"__global__[^{]*\{\s*(.*)", path.read_text())
    ]
    assert len(openings) > 20
    assert [pair for pair in openings if pair[1] != "await_earlier_kernels();"] == []
