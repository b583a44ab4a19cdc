"""Fetches what a gate is compiled against, from PyTorch's releases on PyPI."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from build_support.settings import BUILD_DIR, BuildError, report

SUPPORTED = ("2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1", "2.15.0", "2.16.0")
# Each release has a wheel for this Python, and the same headers in its wheels for the others.
_PYTHON = "3.12"
_NEEDED = ("torch/include/", "torch/lib/libc10.so", "torch/lib/libtorch_cpu.so")


def fetch(release: str) -> Path:
    """A folder like the package `torch` of this release, with its headers and two libraries."""
    folder = BUILD_DIR / "pytorch" / release
    if folder.exists():
        return folder
    report(f"fetching PyTorch {release} for its gate")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch]
        wheels_only = ["--only-binary=:all:", f"--python-version={_PYTHON}"]
        if subprocess.run([*pip, *wheels_only, f"torch=={release}"]).returncode:
            raise BuildError(f"pip could not fetch PyTorch {release}; its message is above")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(scratch, [x for x in wheel.namelist() if x.startswith(_NEEDED)])
        Path(scratch, "torch").rename(folder)
    return folder
