"""The gate's name, and its compiling by many processes at once."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from baracuda_torch._switch.aten import gate, recipe

FILES = {
    "sources/gate.cpp": '#include "a.h"',
    "sources/a.h": "#include <ATen/direct.h>\n#include <vector>",
    "torch/include/ATen/direct.h": "#if X\n#  include <c10/indirect.h>\n#endif",
    "torch/include/c10/indirect.h": "#include <ATen/direct.h>",
    "torch/include/ATen/cuda/unused.h": "",
    "torch/lib/libtorch_cpu.so": "",
    "torch/version.py": "",
}


@pytest.fixture
def folders(tmp_path):
    for path, text in FILES.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    return tmp_path / "torch", tmp_path / "sources"


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Has a script play the compiler."""

    def compiler(script):
        (tmp_path / "compiler").write_text(f"for output; do :; done\n{script}\n")
        monkeypatch.setenv("CXX", f"sh {tmp_path}/compiler")

    return compiler


@pytest.mark.parametrize("path", FILES)
def test_the_name_follows_what_the_compiler_reads_and_nothing_else(path, folders, tmp_path):
    before = recipe.file_name(*folders)
    (tmp_path / path).write_text(f"{FILES[path]}\n// changed")
    assert (recipe.file_name(*folders) != before) == bool(FILES[path])


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a compiler")
def test_the_name_covers_each_header_that_a_real_compiler_reads():
    headers = recipe.headers_of(Path(torch.__file__).parent)
    command = ["c++", "-std=c++20", "-M", f"-isystem{headers}", gate.SOURCES / "gate.cpp"]
    read = re.findall(
        rf"{re.escape(str(headers))}/(\S+)", subprocess.check_output(command, text=True)
    )
    texts = [path.read_bytes() for path in recipe.source_files(gate.SOURCES)]
    covered = recipe.included(headers, texts)
    assert "torch/headeronly/version.h" in read
    assert [name for name in read if name not in covered and "ATen/ops/" not in name] == []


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
    (tmp_path / "prefix" / "lib").mkdir(parents=True)
    (folders[0] / "include").rename(headers)
    library.symlink_to(library.rename(tmp_path / "prefix" / "lib" / library.name))
    compiler('echo "$@" >$output')
    assert f"-isystem{headers} " in recipe.compiled(*folders, tmp_path / "cache").read_text()


def test_a_failure_gives_the_compilers_error_and_leaves_no_gate(folders, compiler, tmp_path):
    compiler("echo 'error: too old' >&2; exit 1")
    with pytest.raises(recipe.CompileError, match="too old"):
        recipe.compiled(*folders, tmp_path / "cache")
    assert not list(tmp_path.glob("cache/*.so"))
