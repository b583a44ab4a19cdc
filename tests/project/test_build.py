"""The build's decisions: which architectures, which compiler, when to stop. Builds nothing."""

import importlib
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CUDA_13 = {75, 80, 86, 87, 89, 90, 100, 110, 120}
ALL = "7.5 8.0 8.9 9.0 10.0+PTX 12.0"
SWITCHES = [
    "TORCH_CUDA_ARCH_LIST",
    "BARACUDA_ALL_GATES",
    "BARACUDA_CPU_ONLY",
    "BARACUDA_DRIVER_CUDA",
    "BARACUDA_PYPI_NVCC",
    "CUDA_HOME",
]


@pytest.fixture
def build(monkeypatch, tmp_path):
    """The module that drives the build, in an empty folder and with no switch set."""
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.chdir(tmp_path)
    for name in SWITCHES:
        monkeypatch.delenv(name, raising=False)
    return importlib.import_module("build_support.library")


@pytest.fixture
def choose(build, monkeypatch):
    def choose(arch_list="", cards="", known=CUDA_13):
        architectures = build.architectures
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
        capabilities = [card.capability for card in architectures.parse(cards)]
        monkeypatch.setattr(architectures.driver, "capabilities", lambda: capabilities)
        return " ".join(map(str, architectures.choose(known)))

    return choose


@pytest.mark.parametrize(
    ("arch_list", "cards", "expected"),
    [
        ("", "", ALL),
        ("", "9.0 9.0", "9.0+PTX"),
        ("", "8.6 7.0 7.5", "7.5 8.6+PTX"),
        ("native", "8.9", "8.9+PTX"),
        ("native", "", ALL),
        ("All", "9.0", ALL),
        ("Pascal;Volta;Turing", "", "7.5+PTX"),
        ("Volta", "", "7.5+PTX"),
        ("Ampere+Tegra;Blackwell+Tegra", "", "8.7 11.0"),
        ("9.0a;8.0+PTX 8.0", "7.5", "8.0+PTX 9.0a"),
        ("Hopper", "", "9.0+PTX"),
        ("6.0 7.0 7.5", "", "7.5"),
    ],
)
def test_the_list_wins_over_the_cards_and_they_over_the_default(arch_list, cards, expected, choose):
    assert choose(arch_list, cards) == expected


@pytest.mark.parametrize("card", [75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121, 130])
def test_all_serves_every_card(card, build):
    assert any(
        code.capability <= card and (code.ptx or code.capability // 10 == card // 10)
        for code in build.architectures.parse("all")
    )


def test_a_machine_whose_cards_are_all_too_old_stops_the_build(choose):
    with pytest.raises(SystemExit, match="got 7.0"):
        choose(cards="7.0")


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


@pytest.fixture
def machine(build, monkeypatch, tmp_path):
    """Sets up a driver, a PyTorch and toolkits in CUDA_HOME, on PATH and beside the system's."""

    def machine(driver=None, pytorch=None, **releases):
        for place, release in releases.items():
            toolkit(tmp_path / {"system": "cuda-x"}.get(place, place), release)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("PATH", str(tmp_path / "path" / "bin"))
        monkeypatch.setattr(build.cuda, "_SYSTEM_TOOLKITS", str(tmp_path / "cuda"))
        monkeypatch.setattr(build.cuda.driver, "cuda_version", lambda: driver)
        monkeypatch.setattr(sys, "path", [str(install_pytorch(tmp_path, cuda=pytorch).parent)])
        return build.cuda

    return machine


def install_pytorch(folder, cuda=None):
    root = folder / "torch"
    root.mkdir(parents=True)
    (root / "version.py").write_text(f"__version__ = '2.12.0'\ncuda: Optional[str] = {cuda!r}\n")
    return root


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ({"home": "12.8", "path": "13.0"}, (12, 8)),
        ({"home": "11.8", "path": "13.0"}, (13, 0)),
        ({"home": "13.0", "path": "12.8", "driver": (12, 4)}, (12, 8)),
        ({"path": "13.0", "system": "12.6", "pytorch": "12.8"}, (12, 6)),
        ({"home": "13.2", "path": "12.8", "driver": (13, 0), "pytorch": "12.8"}, (13, 2)),
    ],
)
def test_the_first_compiler_whose_code_can_run_is_chosen(setting, expected, machine):
    assert machine(**setting).find().version() == expected


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"driver": (12, 8)}, "driver runs CUDA 12.8.*CUDA_HOME.*580"),
        ({"pytorch": "12.6"}, "PyTorch is for CUDA 12.6.*CUDA_HOME.*BARACUDA_DRIVER_CUDA=13"),
        ({"driver": (11, 8)}, "driver runs CUDA 11.8.*525"),
    ],
)
def test_a_compiler_too_new_for_the_driver_is_neither_used_nor_fetched(setting, message, machine):
    with pytest.raises(SystemExit, match=f"(?s){message}"):
        machine(path="13.0", **setting).find_or_fetch()


def test_a_build_for_other_machines_may_name_their_driver(machine, monkeypatch):
    cuda = machine(path="13.0", driver=(12, 8))
    monkeypatch.setenv("BARACUDA_DRIVER_CUDA", "13")
    assert cuda.find().version() == (13, 0)
    monkeypatch.setenv("BARACUDA_DRIVER_CUDA", "580")
    with pytest.raises(SystemExit, match="such as 12.8, got '580'"):
        cuda.find()


@pytest.mark.parametrize("route", ["activated", "pip"])
def test_an_isolated_build_finds_the_users_pytorch_even_through_a_pth_file(route, tmp_path):
    user, other = tmp_path / "project" / ".venv", tmp_path / "isolated"
    for environment in (user, other):
        venv.create(environment, symlinks=True)
    torch = install_pytorch(tmp_path / "inherited")
    (next(user.glob("lib/*/site-packages")) / "base.pth").write_text(str(torch.parent))
    python = (user if route == "pip" else other) / "bin/python"
    # pip hides the environment's packages from the Python that runs the build.
    program = (
        "import sys; from build_support import pytorch; sys.path.clear(); print(pytorch.find())"
    )
    found = subprocess.run(
        [python, "-c", program],
        cwd=ROOT,
        env={"PATH": str((user if route == "activated" else other) / "bin")},
        capture_output=True,
        text=True,
    )
    assert found.stdout.strip() == str(torch), found.stderr


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_compiles_beside_the_declarations_of_a_new_glibc(build, monkeypatch, tmp_path):
    header = tmp_path / "glibc" / "bits" / "mathcalls.h"
    header.parent.mkdir(parents=True)
    header.write_text(
        "#include_next <bits/mathcalls.h>\n#if __GLIBC_USE_IEC_60559_FUNCS_EXT_C23\n"
        "extern double rsqrt(double) noexcept(true);\n#endif\n"
    )
    (tmp_path / "empty.cu").touch()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    command = build._cuda_compile_command(build.cuda.Toolkit("nvcc"))
    files = ["-isystem", tmp_path / "glibc", "-c", tmp_path / "empty.cu", "-o", tmp_path / "o"]
    subprocess.run([*command, *files], cwd=ROOT, check=True)


def test_cuda_is_not_dropped_when_no_compiler_can_be_had(build, monkeypatch):
    monkeypatch.setenv("BARACUDA_CPU_ONLY", "0")
    monkeypatch.setenv("BARACUDA_DRIVER_CUDA", "13")
    monkeypatch.setattr(build.cuda, "find", lambda: None)
    monkeypatch.setattr(subprocess, "run", lambda command: subprocess.CompletedProcess(command, 1))
    with pytest.raises(SystemExit, match=r"(?s)found no nvcc.*BARACUDA_CPU_ONLY=1"):
        build.build_library()


def test_the_kernels_find_the_headers_of_condas_pytorch(build, tmp_path):
    torch = install_pytorch(tmp_path / "lib" / "python3" / "site-packages")
    (torch / "lib").mkdir()
    (torch / "lib" / "libtorch_cpu.so").symlink_to(tmp_path / "lib" / "libtorch_cpu.so")
    assert f"-isystem{tmp_path}/include" in build._host_compile_command(torch)


def test_the_gate_is_no_part_of_the_kernels_library(build, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = build._ninja_file({".cpp": ["c++"]}, [], Path("library.so"), {})
    assert "csrc/sort/op.cpp" in text and "csrc/gate" not in text


@pytest.mark.parametrize("compiler", ["sh compiler", "false"])
def test_a_package_gets_the_gates_sources_and_the_gate_if_it_compiles(
    compiler, build, monkeypatch, tmp_path, capsys
):
    Path("csrc").symlink_to(ROOT / "csrc")
    Path("compiler").write_text("for output; do :; done; touch $output")
    monkeypatch.setenv("CXX", compiler)
    build.gate.add_gates(tmp_path / "package", with_sources=True)
    assert Path("package/gate/gate.cpp").exists()
    fails = compiler == "false"
    assert len(list(tmp_path.glob("package/libgate-*.so"))) == (not fails)
    assert ("built no gate" in capsys.readouterr().err) == fails


def test_a_release_gets_a_gate_for_each_supported_pytorch(build, monkeypatch, tmp_path):
    for release in build.gate.published.SUPPORTED:
        header = Path("build/pytorch", release, "include/ATen/Context.h")
        header.parent.mkdir(parents=True)
        header.write_text(release)
    Path("csrc").symlink_to(ROOT / "csrc")
    Path("compiler").write_text("for output; do :; done; touch $output")
    monkeypatch.setenv("CXX", "sh compiler")
    monkeypatch.setenv("BARACUDA_ALL_GATES", "1")
    build.gate.add_gates(tmp_path / "package", with_sources=True)
    assert len(list(tmp_path.glob("package/libgate-*.so"))) == len(build.gate.published.SUPPORTED)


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
