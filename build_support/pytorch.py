"""Finds PyTorch's headers and libraries without importing it."""

import re
import sys
import sysconfig
from pathlib import Path

OLDEST = (2, 11)
REQUIREMENT = f"torch>={OLDEST[0]}.{OLDEST[1]}"
TARGET_VERSION = f"0x{OLDEST[0]:02x}{OLDEST[1]:02x}000000000000"


def find() -> Path | None:
    """The folder of a PyTorch that is new enough, if there is one.

    Build isolation hides the interpreter's own packages from `sys.path`, but they are searched
    too: any release gives the same stable ABI, and fetching another costs gigabytes.
    """
    for folder in (*sys.path, sysconfig.get_path("platlib")):
        root = Path(folder, "torch")
        if _version(root) >= OLDEST:
            return root
    return None


def _version(root: Path) -> tuple[int, ...]:
    source = root / "version.py"
    found = source.is_file() and re.search(r"__version__ = .(\d+)\.(\d+)", source.read_text())
    return tuple(map(int, found.groups())) if found else ()
