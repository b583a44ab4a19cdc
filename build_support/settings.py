"""What the user asked of the build, and how the build answers."""

import os
import shlex
import sys
from pathlib import Path

# Relative to the project's root, where every front end runs the build.
BUILD_DIR = Path("build")


class BuildError(SystemExit):
    """Ends the build with a message and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(f"baracuda_torch: {message}")


def report(message: str) -> None:
    print(f"baracuda_torch: {message}", file=sys.stderr, flush=True)


def switch(name: str, default: bool = False) -> bool:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise BuildError(f"{name} must be 0 or 1, got {value!r}")
    return value == "1" if value else default


def words(name: str) -> list[str]:
    """An environment variable, split as a shell would split it."""
    return shlex.split(os.environ.get(name, ""))


def wants_cuda() -> bool:
    return not switch("BARACUDA_CPU_ONLY", default=sys.platform == "darwin")
