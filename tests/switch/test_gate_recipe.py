"""The gate's name, and its compiling by many processes at once. A script plays the compiler."""

import subprocess
import sys

import pytest

from baracuda_torch._switch.aten import recipe


@pytest.fixture
def folders(tmp_path):
    pytorch, sources = tmp_path / "torch", tmp_path / "sources"
    (pytorch / "lib").mkdir(parents=True)
    sources.mkdir()
    for path in (
        "torch/version.py",
        "torch/lib/libtorch_cpu.so",
        "sources/a.h",
        "sources/gate.cpp",
    ):
        (tmp_path / path).write_text("first")
    return pytorch, sources


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    def compiler(script):
        (tmp_path / "compiler").write_text(f"for output; do :; done\n{script}\n")
        monkeypatch.setenv("CXX", f"sh {tmp_path}/compiler")

    return compiler


@pytest.mark.parametrize(
    "path", ["torch/version.py", "torch/lib/libtorch_cpu.so", "sources/a.h", "sources/gate.cpp"]
)
def test_the_name_follows_pytorchs_build_and_the_sources(path, folders, tmp_path):
    before = recipe.file_name(*folders)
    assert recipe.file_name(*folders) == before
    (tmp_path / path).write_text("another")
    assert recipe.file_name(*folders) != before


def test_of_many_processes_one_compiles_and_all_get_the_whole_file(folders, compiler, tmp_path):
    compiler(f"echo run >>{tmp_path}/log; echo half >$output; sleep 0.5; echo whole >$output")
    program = (
        f"import pathlib, runpy, sys; recipe = runpy.run_path({recipe.__file__!r})\n"
        "print(recipe['compiled'](*map(pathlib.Path, sys.argv[1:])).read_text(), end='')"
    )
    command = [sys.executable, "-c", program, *folders, tmp_path / "cache"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert [process.communicate()[0] for process in processes] == ["whole\n"] * 4
    assert (tmp_path / "log").read_text() == "run\n"


@pytest.mark.parametrize("is_conda", [False, True])
def test_the_headers_are_in_the_package_or_in_condas_prefix(is_conda, folders, compiler, tmp_path):
    library = folders[0] / "lib" / "libtorch_cpu.so"
    headers = (tmp_path / "prefix" if is_conda else folders[0]) / "include"
    (headers / "ATen").mkdir(parents=True)
    (tmp_path / "prefix" / "lib").mkdir(parents=True)
    library.symlink_to(library.rename(tmp_path / "prefix" / "lib" / library.name))
    compiler('echo "$@" >$output')
    assert f"-isystem{headers} " in recipe.compiled(*folders, tmp_path / "cache").read_text()


def test_a_failure_gives_the_compilers_error_and_leaves_no_gate(folders, compiler, tmp_path):
    compiler("echo 'error: too old' >&2; exit 1")
    with pytest.raises(recipe.CompileError, match="too old"):
        recipe.compiled(*folders, tmp_path / "cache")
    assert not list(tmp_path.glob("cache/*.so"))
