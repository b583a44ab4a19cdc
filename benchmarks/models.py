"""Times whole steps of unedited models, with the switch against without it.

Models run in worker processes, so that one that fails or hangs costs no other its figures.
"""

import argparse
import math
import os
import re
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from multiprocessing.connection import wait

from .harness import runner
from .harness.race import Result
from .harness.tables import Table
from .harness.turns import ratio_of, take_turns
from .harness.worker import Worker, WorkerError
from .stepper import Reading, Side, Stepper
from .unedited import MODELS, ORDINARY, OTHERS

STOCK, SWITCHED = Side(switched=False), Side(switched=True)
# group: our side, and PyTorch's
GROUPS = {
    "eager": (SWITCHED, STOCK),
    "deterministic": (Side(True, deterministic=True), STOCK),
    "both-deterministic": (Side(True, deterministic=True), Side(False, deterministic=True)),
    "compiled": (SWITCHED, STOCK),
}
_HEADINGS = {"eager": "Eager", "compiled": "Compiled", "deterministic": "`deterministic=True`"}
ORDINARY_TABLE = Table("ordinary-models", _HEADINGS)
OTHER_TABLE = Table("other-models", _HEADINGS | {"both-deterministic": "Both deterministic"})
# How far the loss and the gradients may be from PyTorch's, as a share of their norm.
TOLERANCE, TF32_TOLERANCE = 2e-2, 1e-1


def groups_of(name: str, options: argparse.Namespace) -> list[str]:
    left_out = {
        "compiled": options.no_compile or not MODELS[name].compiles,
        "both-deterministic": name not in OTHERS,
    }
    return [g for g in GROUPS if not left_out.get(g) and re.search(options.select, f"{g} {name}")]


def race(
    name: str, groups: Sequence[str], workers: Mapping[Side, Worker], budget_ms: float
) -> list[Result]:
    """Checks, weighs and times the sides of these groups, whose workers hold the model."""
    readings = {side: worker.call("read", side) for side, worker in workers.items()}
    turns = {side: partial(worker.call, "time", side) for side, worker in workers.items()}
    times = take_turns(turns, [GROUPS[group] for group in groups], budget_ms)
    return [_result(name, group, readings, times) for group in groups]


def _result(
    name: str, group: str, readings: Mapping[Side, Reading], times: Mapping[Side, list[float]]
) -> Result:
    ours, theirs = (readings[side] for side in GROUPS[group])
    our_times, their_times = (times[side] for side in GROUPS[group])
    ratio, peer_ms = ratio_of(our_times, their_times), statistics.median(their_times)
    gaps = [
        math.dist(a, b) / (math.hypot(*b) or 1) if len(a) == len(b) else math.inf
        for a, b in zip(ours.sketches, theirs.sketches)
    ]
    tags = {
        "rounds": len(our_times),
        "standard_error": ratio.error,
        "differences": gaps,
        "report": ours.report,
    }
    r = Result(group, name, tags, MODELS[name].title, statistics.median(our_times))
    r.peer, r.peer_ms, r.peers_ms, r.ratio = "PyTorch", peer_ms, {"PyTorch": peer_ms}, ratio.value
    if ours.peak_bytes is not None:
        r.peak_bytes, r.peers_peak_bytes = ours.peak_bytes, {r.peer: theirs.peak_bytes}
    if not all(gap <= (TF32_TOLERANCE if group == "compiled" else TOLERANCE) for gap in gaps):
        r.error = "the results differ from those without the switch"
    elif ours.repeats is False:
        r.error = "two steps gave different bits"
    return r


def _failed(name: str, group: str, error: object) -> Result:
    return Result(group, name, {}, MODELS[name].title, error=str(error))


def _start(options: argparse.Namespace) -> Worker:
    return Worker(partial(Stepper, options.device, options.scale), options.timeout)


def _if_sound(worker: Worker) -> Worker | None:
    try:
        worker.call("unload")
    except WorkerError:
        worker.close()
        return None
    return worker


def _print_profiles(name: str, workers: Mapping[Side, Worker]) -> None:
    for side in (STOCK, SWITCHED):
        title = f"{name}, {'with' if side.switched else 'without'} the switch"
        print(f"{title}\n{workers[side].call('profile', side)}", flush=True)


def eager_results(rows: Mapping[str, list[str]], options: argparse.Namespace) -> Iterator[Result]:
    """One worker serves all sides and models, for as long as it stays sound."""
    worker, timed = None, []
    for name, groups in rows.items():
        worker = worker or _start(options)
        sides = chain.from_iterable(GROUPS[group][::-1] for group in groups)
        try:
            worker.call("load", name)
            yield from race(name, groups, dict.fromkeys(sides, worker), options.budget)
            timed.append(name)
        except WorkerError as error:
            worker = _if_sound(worker)
            yield from (_failed(name, group, error) for group in groups)
    # The profiler slows a process for good, so it comes after all the timing.
    for name in timed if options.profile else ():
        worker = worker or _start(options)
        try:
            worker.call("load", name)
            _print_profiles(name, dict.fromkeys((STOCK, SWITCHED), worker))
        except WorkerError:
            worker = _if_sound(worker)
    if worker:
        worker.close()


def _compile_all(
    names: Sequence[str], options: argparse.Namespace
) -> dict[tuple[str, Side], Worker | WorkerError]:
    """A worker for each side of each model, or why there is none. All are idle on return."""
    # A model's second side comes late, and so finds most of its kernels in Triton's cache.
    waiting = [(name, side) for side in (STOCK, SWITCHED) for name in names]
    late = WorkerError(f"not compiled within {options.compile_timeout:g} s")
    outcomes, busy, began = dict.fromkeys(waiting, late), {}, time.monotonic()
    while (waiting or busy) and (left_s := began + options.compile_timeout - time.monotonic()) > 0:
        while waiting and len(busy) < options.jobs:
            key, worker = waiting.pop(0), _start(options)
            worker.start("compile", *key)
            busy[worker.connection] = key, worker
        for connection in wait(list(busy), left_s):
            key, worker = busy.pop(connection)
            try:
                worker.finish()
                outcomes[key] = worker
            except WorkerError as error:
                worker.close()
                outcomes[key] = error
    for _, worker in busy.values():
        worker.close()
    print(f"compiling took {time.monotonic() - began:.0f} s", flush=True)
    return outcomes


def compiled_results(names: Sequence[str], options: argparse.Namespace) -> Iterator[Result]:
    """The middle one of several races, each in new processes.

    Two processes that run the same code differ by a few percent, which no number of rounds removes.
    """
    repeats = [list(_compiled_races(names, options)) for _ in range(options.repeats) if names]
    for races in zip(*repeats):
        if failed := [r for r in races if r.error]:
            yield failed[0]
            continue
        middle = sorted(races, key=lambda r: r.ratio)[(len(races) - 1) // 2]
        middle.tags["ratios"] = [r.ratio for r in races]
        yield middle


def _compiled_races(names: Sequence[str], options: argparse.Namespace) -> Iterator[Result]:
    outcomes = _compile_all(names, options)
    for name in names:
        sides = {side: outcomes[name, side] for side in (STOCK, SWITCHED)}
        workers = {side: x for side, x in sides.items() if isinstance(x, Worker)}
        try:
            for side in sides.keys() - workers.keys():
                raise WorkerError(
                    f"{'with' if side.switched else 'without'} the switch: {sides[side]}"
                )
            yield from race(name, ["compiled"], workers, options.budget)
            if options.profile:
                with suppress(WorkerError):
                    _print_profiles(name, workers)
        except WorkerError as error:
            yield _failed(name, "compiled", error)
        for worker in workers.values():
            worker.close()


def _line(r: Result) -> str:
    line = f"{r.group:<19}{r.row:<18}"
    if r.ratio is not None:
        line += f"{r.ours_ms:8.2f}{r.peer_ms:9.2f}{r.ratio:7.3f}{r.tags['standard_error']:6.1%}"
        line += f"{max(r.tags['differences']):8.0e}"
    if r.peak_bytes is not None:
        line += f" {r.peak_bytes / 2**20:.1f}/{r.peer_peak_bytes / 2**20:.1f}"
    return f"{line} ERROR {r.error}" if r.error else line


def _print_means(results: Sequence[Result]) -> None:
    for table, models in (ORDINARY_TABLE, ORDINARY), (OTHER_TABLE, OTHERS):
        for group in table.headings:
            if ratios := [
                r.ratio for r in results if r.group == group and r.row in models and r.ratio
            ]:
                mean = statistics.geometric_mean(ratios)
                print(f"{table.name}, {group}: geometric mean {mean:.2f}, least {min(ratios):.2f}")


def _parse() -> argparse.Namespace:
    parser = runner.make_parser("benchmarks.models", __doc__, budget_ms=2500)
    add = parser.add_argument
    add("--jobs", type=int, default=os.cpu_count(), help="processes that compile at once")
    add("--repeats", type=int, default=3, help="races of each compiled model, in new processes")
    add("--compile-timeout", type=float, default=1800, metavar="S", help="for compiling all models")
    add("--timeout", type=float, default=120, metavar="S", help="for any other part of one model")
    add("--profile", action="store_true", help="also print the top host and device items of a step")
    options = parser.parse_args()
    for name in "jobs", "repeats":
        if (count := getattr(options, name)) < 1:
            parser.error(f"--{name} must be 1 or more, got {count}")
    return options


def main() -> int:
    options, began = _parse(), time.monotonic()
    chosen = {name: groups_of(name, options) for name in MODELS}
    runner.check_selection([(g, name) for name, groups in chosen.items() for g in groups], options)
    compiled = [name for name, groups in chosen.items() if "compiled" in groups]
    eager = {name: [g for g in groups if g != "compiled"] for name, groups in chosen.items()}
    eager = {name: groups for name, groups in eager.items() if groups}

    setting, results = runner.describe_setting(options), []
    setting["compiled_peers"] = True  # No race here loses a peer to --no-compile.
    print(f"{setting['device']}, PyTorch {setting['torch']}")
    print(f"{'race':<37}{'ours ms':>8}{'peer ms':>9}{'ratio':>7}{'+-':>6}{'off by':>8} peak MiB")
    for result in chain(eager_results(eager, options), compiled_results(compiled, options)):
        results.append(result)
        print(_line(result), flush=True)
        if options.json:
            runner.save(options.json, setting, results)
    _print_means(results)
    return runner.conclude(results, began)


if __name__ == "__main__":
    sys.exit(main())
