"""What the benchmark commands share: options, the loop over races, the table and the JSON file."""

import argparse
import dataclasses
import json
import multiprocessing
import os
import platform
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import baracuda_torch

from .race import Entry, Result, run_entry
from .timing import Meter

Entries = Callable[[argparse.Namespace], Iterator[Entry]]

COPY_BYTES = 2**30
SAVE_EVERY_S = 1.0
MOST_COMPILING_PROCESSES = 16  # Each holds its inputs on the GPU.


def make_parser(module: str, description: str, budget_ms: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    add = parser.add_argument
    add("select", nargs="?", default="", help='regular expression searched for in "OPERATOR INPUT"')
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--json", type=Path, metavar="FILE", help="write the results here as they come")
    add("--no-compile", action="store_true", help="leave out whatever uses torch.compile")
    add("--scale", type=float, default=1.0, help="multiply the sizes by this, for a smoke run")
    add("--budget", type=float, default=budget_ms, metavar="MS", help="time spent on each timing")
    add("--list", action="store_true", help="name the selected races and stop")
    parser.set_defaults(module=module, command=_without_json(parser.prog, sys.argv[1:]))
    return parser


def check_selection(names: list[tuple[str, str]], options: argparse.Namespace) -> None:
    """Ends the program if these groups and rows cannot be run, or are only to be listed."""
    if not names:
        sys.exit(f"no race matches {options.select!r}; --list names them")
    if options.list:
        print("\n".join(" ".join(name) for name in names))
        sys.exit()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU; use --device cpu")


def run(
    entries: Entries,
    options: argparse.Namespace,
    compiled_groups: tuple[str, ...] = (),
) -> int:
    """Runs the selected entries and returns the exit status. `compiled_groups` compile first."""
    names = [(entry.group, entry.row) for entry in _selected(entries, options)]
    check_selection(names, options)

    began = saved = time.monotonic()
    if not options.no_compile:
        _compile_ahead(entries, options, [name for name in names if name[0] in compiled_groups])
    meter = Meter(torch.device(options.device), options.budget)
    bandwidth = meter.copy_bandwidth(int(COPY_BYTES * min(options.scale, 1)))
    setting = describe_setting(options) | {"copy_bytes_per_s": bandwidth}
    print(f"{setting['device']}, PyTorch {setting['torch']}, copy {bandwidth / 1e9:.0f} GB/s")
    width = max(len(" ".join(name)) for name in names)
    print(header(width))
    results = []
    for entry in _selected(entries, options):
        results.append(run_entry(entry, meter, bandwidth, not options.no_compile))
        print(format_result(results[-1], width), flush=True)
        if options.json and (len(results) == len(names) or time.monotonic() > saved + SAVE_EVERY_S):
            save(options.json, setting, results)
            saved = time.monotonic()
    return conclude(results, began)


def conclude(results: list[Result], began: float) -> int:
    errors = sum(result.error is not None for result in results)
    print(f"{len(results)} races in {time.monotonic() - began:.0f} s, {errors} errors")
    return 1 if errors else 0


def header(width: int) -> str:
    return f"{'race':<{width}}{'ours ms':>9}{'peer ms':>9} {'peer':<23}{'ratio':>7} floor  peak MiB"


def format_result(r: Result, width: int) -> str:
    line = f"{r.group} {r.row}".ljust(width)
    if r.ratio is not None:
        share = f"{r.floor_share:.0%}" if r.floor_share else ""
        line += f"{r.ours_ms:9.4f}{r.peer_ms:9.4f} {r.peer:<23}{r.ratio:7.2f}{share:>6} "
    if r.peer_peak_bytes is not None:
        line += f" {r.peak_bytes / 2**20:.0f}/{r.peer_peak_bytes / 2**20:.0f}"
    return f"{line} ERROR {r.error}" if r.error else line.rstrip()


def _without_json(program: str, arguments: list[str]) -> str:
    """The command as it is published: where the results went is no part of it."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--json")
    return f"{program} {shlex.join(parser.parse_known_args(arguments)[1])}".strip()


def _selected(entries: Entries, options: argparse.Namespace) -> Iterator[Entry]:
    return (e for e in entries(options) if re.search(options.select, f"{e.group} {e.row}"))


def _compile_ahead(
    entries: Entries, options: argparse.Namespace, names: list[tuple[str, str]]
) -> None:
    """Fills Inductor's disk cache, a process to a row, and is over before any timing starts."""
    rows = {row: [name for name in names if name[1] == row] for _, row in names}
    workers = min(len(rows), os.cpu_count(), MOST_COMPILING_PROCESSES)
    if workers > 2:  # Fewer would not repay their start.
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            # Failures are left unread here: they recur, and are reported, in the race itself.
            for row_names in rows.values():
                pool.submit(_make_compiled_calls, entries, options, row_names)


def _make_compiled_calls(
    entries: Entries, options: argparse.Namespace, names: list[tuple[str, str]]
) -> None:
    for entry in entries(options):
        if (entry.group, entry.row) in names:
            for peer in entry.prepare().peers:
                if peer.compiled:
                    peer.call()


def describe_setting(options: argparse.Namespace) -> dict[str, Any]:
    on_gpu = options.device == "cuda"
    return {
        "module": options.module,
        "device_type": options.device,
        "device": torch.cuda.get_device_name() if on_gpu else _describe_cpu(),
        "torch": str(torch.__version__),
        "baracuda_torch": baracuda_torch.__version__,
        "python": platform.python_version(),
        "command": options.command,
        "scale": options.scale,
        "compiled_peers": not options.no_compile,
    }


def _describe_cpu() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()} ({torch.get_num_threads()} threads)"


def save(path: Path, setting: dict[str, Any], results: list[Result]) -> None:
    """One result to a line, replaced whole, so that a run cut short leaves a valid file."""
    lines = ",\n".join(json.dumps(dataclasses.asdict(result)) for result in results)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text(f'{{"setting": {json.dumps(setting)}, "results": [\n{lines}\n]}}\n')
    draft.replace(path)
