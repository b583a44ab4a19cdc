"""Finds a compiler of NVIDIA's whose code the driver can run, or fetches it from PyPI."""

import glob
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass

from build_support import driver, pytorch
from build_support.settings import BUILD_DIR, BuildError, report, switch

OLDEST = (12, 1)
# The first release of its major version, so that every driver for CUDA 13 can compile its PTX.
# PyPI's packages for CUDA 12 hold no nvcc.
PYPI_MAJOR = 13
PYPI_PACKAGES = [
    f"nvidia-{name}=={PYPI_MAJOR}.0.*"
    for name in ("cuda-nvcc", "cuda-runtime", "cuda-cccl", "cuda-crt", "nvvm")
]
_PYPI_NVCC = "nvidia/cu13/bin/nvcc"
_DOWNLOADS = BUILD_DIR / "toolkit"
_SYSTEM_TOOLKITS = "/usr/local/cuda"  # and its neighbours, such as cuda-12.8


@dataclass(frozen=True)
class Toolkit:
    nvcc: str

    def version(self) -> tuple[int, ...]:
        found = re.search(r"release (\d+)\.(\d+)", self._ask("--version"))
        return tuple(map(int, found.groups())) if found else ()

    def capabilities(self) -> set[int]:
        return set(map(int, re.findall(r"sm_(\d+)", self._ask("--list-gpu-code"))))

    def library_flags(self) -> list[str]:
        """Where the static runtime lies. nvcc is asked, as its path may be only a wrapper's."""
        steps = self._ask("--dryrun", "-c", "any.cu")
        variables = dict(re.findall(r"^#\$ (\w+)=(.*)$", steps, re.MULTILINE))
        # The PyPI packages keep it in lib/, which their nvcc does not search.
        return [*shlex.split(variables.get("LIBRARIES", "")), f"-L{variables.get('TOP', '')}/lib"]

    def _ask(self, *arguments: str) -> str:
        answer = subprocess.run([self.nvcc, *arguments], capture_output=True, text=True)
        return answer.stdout + answer.stderr


@dataclass(frozen=True)
class Limit:
    """The newest major version of CUDA that will run. A driver runs all its minor versions."""

    major: int
    reason: str


def limit() -> Limit | None:
    if text := os.environ.get("BARACUDA_DRIVER_CUDA"):
        if not (found := re.fullmatch(r"(\d\d)(\.\d+)?", text)):
            raise BuildError(f"BARACUDA_DRIVER_CUDA must be a version such as 12.8, got {text!r}")
        return Limit(int(found[1]), f"BARACUDA_DRIVER_CUDA is {text}")
    if version := driver.cuda_version():
        return Limit(version[0], f"the NVIDIA driver runs CUDA {_dotted(version)}")
    if built := pytorch.cuda_version():
        return Limit(built[0], f"there is no driver, and PyTorch is for CUDA {_dotted(built)}")
    return None


def find() -> Toolkit | None:
    """The first nvcc that will do: CUDA_HOME's, PATH's, the system's, or one from PyPI."""
    candidates = [os.path.join(folder, _PYPI_NVCC) for folder in (str(_DOWNLOADS), *sys.path)]
    if not switch("BARACUDA_PYPI_NVCC"):
        named = [f"{home}/bin/nvcc"] if (home := os.environ.get("CUDA_HOME")) else []
        versioned = sorted(glob.glob(f"{_SYSTEM_TOOLKITS}-*/bin/nvcc"), reverse=True)
        candidates = [*named, "nvcc", f"{_SYSTEM_TOOLKITS}/bin/nvcc", *versioned, *candidates]
    newest = limit()
    for nvcc in dict.fromkeys(filter(None, map(shutil.which, candidates))):
        version = Toolkit(nvcc).version()
        if version < OLDEST:
            report(f"passing over {nvcc}: CUDA {_dotted(OLDEST)} or newer is needed")
        elif newest and version[0] > newest.major:
            report(f"passing over {nvcc}, of CUDA {_dotted(version)}: {newest.reason}")
        else:
            return Toolkit(nvcc)
    return None


def find_or_fetch() -> Toolkit:
    if toolkit := find():
        return toolkit
    require_fetchable()
    report(f"found no nvcc: fetching NVIDIA's compiler from PyPI into {_DOWNLOADS}")
    pip = [sys.executable, "-m", "pip", "install", "--upgrade", "--target", str(_DOWNLOADS)]
    if subprocess.run([*pip, *PYPI_PACKAGES]).returncode == 0 and (toolkit := find()):
        return toolkit
    raise BuildError(
        "found no nvcc and could not fetch one. Point CUDA_HOME at a CUDA toolkit, or run\n"
        f"    pip install {shlex.join(PYPI_PACKAGES)}\n"
        "and build with --no-build-isolation, or set BARACUDA_CPU_ONLY=1 to build without CUDA."
    )


def require_fetchable() -> None:
    """Stops the build if every GPU call of a library made by PyPI's compiler would fail."""
    newest = limit()
    if newest is None or newest.major >= PYPI_MAJOR:
        return
    if newest.major < OLDEST[0]:
        raise BuildError(
            f"{newest.reason}, and the kernels need CUDA {OLDEST[0]}. Update the driver to release "
            "525 or newer, or set BARACUDA_CPU_ONLY=1 to build without CUDA."
        )
    raise BuildError(
        f"{newest.reason}, so the build needs an nvcc of CUDA {_dotted(OLDEST)} to 12.9. It found "
        "none, and PyPI has none. Point CUDA_HOME at such a toolkit, for example after\n"
        "    conda create --prefix ~/cuda12 --channel conda-forge cuda-nvcc-impl=12.9\n"
        "    export CUDA_HOME=~/cuda12\n"
        "Or update the driver to release 580 or newer. To build for other machines, which have "
        "such a driver, set BARACUDA_DRIVER_CUDA=13; to build without CUDA, BARACUDA_CPU_ONLY=1."
    )


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
