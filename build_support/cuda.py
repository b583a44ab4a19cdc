"""Finds NVIDIA's compiler, or fetches it from PyPI."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass

from build_support.settings import BUILD_DIR, BuildError, report, switch

OLDEST = (12, 1)
PYPI_PACKAGES = [
    f"nvidia-{name}==13.0.*"
    for name in ("cuda-nvcc", "cuda-runtime", "cuda-cccl", "cuda-crt", "nvvm")
]
_PYPI_NVCC = "nvidia/cu13/bin/nvcc"
_DOWNLOADS = BUILD_DIR / "toolkit"
_SYSTEM_TOOLKIT = "/usr/local/cuda"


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


def find() -> Toolkit | None:
    """The first nvcc that is new enough: CUDA_HOME's, PATH's, the system's, or one from PyPI."""
    candidates = [os.path.join(folder, _PYPI_NVCC) for folder in (str(_DOWNLOADS), *sys.path)]
    if not switch("BARACUDA_PYPI_NVCC"):
        named = [f"{home}/bin/nvcc"] if (home := os.environ.get("CUDA_HOME")) else []
        candidates = [*named, "nvcc", f"{_SYSTEM_TOOLKIT}/bin/nvcc", *candidates]
    for nvcc in filter(None, map(shutil.which, candidates)):
        if Toolkit(nvcc).version() >= OLDEST:
            return Toolkit(nvcc)
        report(f"passing over {nvcc}: CUDA {OLDEST[0]}.{OLDEST[1]} or newer is needed")
    return None


def find_or_fetch() -> Toolkit:
    if toolkit := find():
        return toolkit
    report(f"found no nvcc: fetching NVIDIA's compiler from PyPI into {_DOWNLOADS}")
    pip = [sys.executable, "-m", "pip", "install", "--upgrade", "--target", str(_DOWNLOADS)]
    if subprocess.run([*pip, *PYPI_PACKAGES]).returncode == 0 and (toolkit := find()):
        return toolkit
    raise BuildError(
        "found no nvcc and could not fetch one. Point CUDA_HOME at a CUDA toolkit, or run\n"
        f"    pip install {shlex.join(PYPI_PACKAGES)}\n"
        "and build with --no-build-isolation, or set BARACUDA_CPU_ONLY=1 to build without CUDA."
    )
