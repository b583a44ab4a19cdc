"""``python -m baracuda_torch run`` and ``compare``, which need nothing of PyTorch.

The program gets a fresh interpreter, so it runs as it always does. Every Python that it starts
finds ``startup/sitecustomize.py`` on its path, which installs ``hook.py``.
"""

import argparse
import os
import signal
import sys

from . import program
from .compare import compare

USAGE = "[--deterministic] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]"
_DESCRIPTIONS = {
    "run": "Runs an unedited program under enable(), then prints the switch's report.",
    "compare": "Runs a program without the switch and with it, and says whether it helps.",
}


def launch_if_asked() -> None:
    """Does not return if the command line is ``run ...`` or ``compare ...``."""
    if sys.argv[1:] and sys.argv[1] in _DESCRIPTIONS:
        sys.exit(_launch(sys.argv[1], sys.argv[2:]))


def _launch(action: str, arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog=f"python -m baracuda_torch {action}",
        usage=f"%(prog)s {USAGE}",
        description=_DESCRIPTIONS[action],
    )
    parser.add_argument("--deterministic", action="store_true", help="repeat sums bit for bit")
    # All that follows the program's name is the program's, even `--` and `--help`.
    starts = (i for i, word in enumerate(arguments) if word[:1] != "-" or word[:2] == "-m")
    own = next(starts, len(arguments))
    options = parser.parse_args([word for word in arguments[:own] if word != "--"])
    words, mode = arguments[own:], "deterministic" if options.deterministic else "on"
    if words in ([], ["-m"]):
        parser.error("name a script, a module or a command")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("the switch reaches a program through PYTHONPATH: leave out -E, -I and -S")
    try:
        if (command := program.command(words)) is None:
            parser.error(f"can't open {words[0]!r}: no such file or command")
        if action == "compare":
            return compare(command, mode)
        for number in program.IGNORED_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], command, program.environment(mode))
    except OSError as error:
        parser.error(f"can't run {words[0]!r}: {error.strerror}")


# `python -m` imports the whole package before its __main__. Leaving from here spares that wait,
# and the program inherits nothing from PyTorch's libraries, such as OpenMP's binding to one core.
if sys.argv[:1] == ["-m"] and program.interpreter_options() is not None:
    launch_if_asked()
