"""Finds PyTorch's headers and libraries without importing it."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

OLDEST = (2, 11)
REQUIREMENT = f"torch>={OLDEST[0]}.{OLDEST[1]}"
TARGET_VERSION = f"0x{OLDEST[0]:02x}{OLDEST[1]:02x}000000000000"


def importable() -> Path | None:
    """The folder of this interpreter's PyTorch, if it has one that is new enough."""
    return _first_in(sys.path)


def find() -> Path | None:
    """The folder of a PyTorch that is new enough, in this environment or the user's.

    Build isolation hides the user's, but any release gives the same stable ABI, and fetching
    another costs gigabytes.
    """
    return importable() or _first_in(
        folder for python in _users_interpreters() for folder in _search_path(python)
    )


def cuda_version() -> tuple[int, ...]:
    """`torch.version.cuda`; empty for a CPU-only PyTorch, or none."""
    root = find()
    return _version(root, "cuda") if root else ()


def _first_in(folders: Iterable[str]) -> Path | None:
    roots = (Path(folder, "torch") for folder in folders)
    return next((root for root in roots if _version(root, "__version__") >= OLDEST), None)


def _users_interpreters() -> Iterator[str]:
    """The one that runs pip, then those on PATH, where an activated environment comes first."""
    on_path = (os.path.join(folder, "python3") for folder in os.get_exec_path())
    return filter(shutil.which, dict.fromkeys([sys.executable, *on_path]))


def _search_path(python: str) -> list[str]:
    """Its `sys.path`, with what .pth files add. -E undoes pip's isolation."""
    command = [python, "-E", "-c", "import sys; print(*sys.path, sep='\\n')"]
    return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()


def _version(root: Path, name: str) -> tuple[int, ...]:
    source = root / "version.py"
    pattern = rf"^{name}\b.*= .(\d+)\.(\d+)"
    found = source.is_file() and re.search(pattern, source.read_text(), re.MULTILINE)
    return tuple(map(int, found.groups())) if found else ()
