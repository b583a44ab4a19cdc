"""``python -m baracuda_torch run``."""

import argparse
import atexit
import os
import runpy
import sys

from . import enable, routing_report


def run_script(arguments: list[str]) -> int:
    """Run a script as ``python`` would, but with the switch on. Its exceptions pass through."""
    parser = argparse.ArgumentParser(
        prog="python -m baracuda_torch run",
        usage="%(prog)s [--deterministic] SCRIPT [ARGS ...]",
        description="Runs an unedited script under enable(), then prints the routing report.",
    )
    parser.add_argument("--deterministic", action="store_true", help="repeat sums bit for bit")
    # All that follows the script's name is the script's, even `--` and `--help`.
    own = next((i for i, word in enumerate(arguments) if not word.startswith("-")), len(arguments))
    options, argv = parser.parse_args(arguments[:own]), arguments[own:]
    if not argv:
        parser.error("name a script")
    if not os.path.exists(argv[0]):
        parser.error(f"can't open {argv[0]!r}: no such file")
    sys.argv = argv
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(argv[0]))
    enable(deterministic=options.deterministic)
    # At exit, so that it follows a traceback and counts the work of threads still running.
    atexit.register(lambda: print(routing_report(), file=sys.stderr))
    runpy.run_path(argv[0], run_name="__main__")
    return 0
