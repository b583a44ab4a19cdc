"""The command and the environment that start a user's program with the hook."""

import os
import shutil
import signal
import sys
import tempfile

from . import hook

# Python ignores these, and what it starts would inherit that.
IGNORED_SIGNALS = signal.SIGPIPE, signal.SIGXFSZ

_STARTUP_FOLDER = os.path.join(hook.PACKAGE_FOLDER, "_launcher", "startup")
_PYTHON_SUFFIXES = ".py", ".pyc", ".pyz", ".zip"
_EXECUTABLE_STARTS = b"#!", b"\x7fELF"


def interpreter_options() -> list[str] | None:
    """What came before ``-m baracuda_torch``, or None if Python was started in another way."""
    *options, module = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1] or [""]
    if module == hook.PACKAGE and options:
        module = options.pop() + module
    if not (module.startswith("-") and module.endswith(f"m{hook.PACKAGE}")):
        return None
    joined = module.removesuffix(f"m{hook.PACKAGE}")  # as in -um
    return options[1:] + [joined] * (joined != "-")


def _is_command(word: str) -> bool:
    """Whether the shell should run it. Where Python could too, its name or first bytes decide."""
    if word.endswith(_PYTHON_SUFFIXES) and os.path.exists(word):
        return False
    if os.sep not in word:
        is_script = os.path.isfile(word) or os.path.isfile(os.path.join(word, "__main__.py"))
        return not is_script and shutil.which(word) is not None
    if shutil.which(word) is None:
        return False
    with open(word, "rb") as file:
        return file.read(4).startswith(_EXECUTABLE_STARTS)


def command(words: list[str]) -> list[str] | None:
    """What to execute for ``(SCRIPT | -m MODULE | COMMAND) [ARGS]``, or None if it is missing."""
    if not words[0].startswith("-m"):
        if _is_command(words[0]):
            return words
        if not os.path.exists(words[0]):
            return None
    return [sys.executable, *(interpreter_options() or ()), *words]


def environment(mode: str, *, reports_here: bool = False) -> dict[str, str]:
    paths = filter(None, [_STARTUP_FOLDER, os.environ.get("PYTHONPATH")])
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        hook.MODE: mode,
        hook.PREFIX: sys.prefix,
        hook.LAUNCHER: str(os.getpid()),
        hook.LOGS: os.path.join(tempfile.gettempdir(), f"{hook.PACKAGE}-{os.urandom(12).hex()}"),
        hook.REPORTER: str(os.getpid()) if reports_here else "",
    }
