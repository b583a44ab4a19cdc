"""How the gate is named and compiled, for the package's build and for ``enable()`` alike.

The build loads this file by its path, so it imports neither the package nor PyTorch.
"""

import fcntl
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

_FLAGS = [
    "-std=c++20",
    "-O2",
    "-DNDEBUG",
    "-fPIC",
    "-fvisibility=hidden",
    "-fvisibility-inlines-hidden",
    "-ffp-contract=off",
    "-pthread",
    "-shared",
]
# ATen/ops/ has thousands of files, too slow to read. They only declare operators, whose signatures
# the loader checks.
_INCLUDE = re.compile(rb'include [<"](?!ATen/ops/)([^>"\s]+)[>"]')


class CompileError(Exception):
    """The gate could not be compiled."""


def file_name(torch: Path, sources: Path) -> str:
    """The name of the gate of these sources, for the PyTorch in this folder.

    A gate would load into any other PyTorch without complaint, and then crash. The name covers what
    the compiler reads, so the CPU and CUDA builds of a release share one, and a patched build does
    not.
    """
    texts = [path.read_bytes() for path in source_files(sources)]
    digest = hashlib.sha256(repr((sys.platform, platform.machine(), _FLAGS)).encode())
    for text in (*texts, *included(headers_of(torch), texts).values()):
        digest.update(text)
    return f"libgate-{digest.hexdigest()[:16]}.so"


def included(headers: Path, texts: list[bytes]) -> dict[str, bytes]:
    """The files of the folder ``headers`` that these texts include, directly or not."""
    found: dict[str, bytes] = {}
    unread = list(texts)
    while unread:
        for name in map(bytes.decode, _INCLUDE.findall(unread.pop())):
            if name not in found and (headers / name).is_file():
                found[name] = (headers / name).read_bytes()
                unread.append(found[name])
    return found


def headers_of(torch: Path) -> Path:
    if (torch / "include" / "ATen").exists():
        return torch / "include"
    # Conda keeps them in its prefix, with the libraries that the package only links to.
    return (torch / "lib" / "libtorch_cpu.so").resolve().parents[1] / "include"


def source_files(sources: Path) -> list[Path]:
    return sorted([*sources.glob("*.h"), *sources.glob("*.cpp")])


def compiled(torch: Path, sources: Path, folder: Path) -> Path:
    """The gate in ``folder``. If it is missing, one process compiles it while the others wait."""
    gate = folder / file_name(torch, sources)
    if gate.exists():
        return gate
    command = _command(torch, sources)
    folder.mkdir(parents=True, exist_ok=True)
    with open(gate.with_suffix(".lock"), "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not gate.exists():
            print("baracuda_torch: compiling the switch for this PyTorch, once", file=sys.stderr)
            # Renamed when whole, since a process that finds the gate takes no lock.
            unfinished = gate.with_suffix(f".{platform.node()}.{os.getpid()}")
            done = subprocess.run([*command, "-o", unfinished], capture_output=True, text=True)
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "error" in line]
                raise CompileError(f"{command[0]} failed: {' '.join(errors[:2])}")
            unfinished.replace(gate)
    return gate


def _command(torch: Path, sources: Path) -> list[str]:
    compiler = _words("CXX") or ["c++"]
    if not shutil.which(compiler[0]):
        raise CompileError(f"found no C++ compiler {compiler[0]!r}: install g++, or set CXX")
    headers = headers_of(torch)
    return [
        *compiler,
        *_FLAGS,
        *_words("CXXFLAGS"),
        f"-isystem{headers}",
        f"-ffile-prefix-map={headers}=torch/include",
        str(sources / "gate.cpp"),
        f"-L{torch}/lib",
        *_words("LDFLAGS"),
        "-ltorch_cpu",
        "-lc10",
    ]


def _words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))
