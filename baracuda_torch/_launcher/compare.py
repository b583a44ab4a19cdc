"""``python -m baracuda_torch compare``: does the switch help this program?"""

import os
import time
from typing import Any, NamedTuple

from . import hook, program

# Single runs differ by a few percent, and start-up by a second or so. Less than this says nothing.
_CLEAR_RATIO, _CLEAR_SECONDS = 1.05, 2.0


class Run(NamedTuple):
    status: int
    seconds: float
    host_peak_bytes: int  # Both peaks are those of the process that held most.
    gpu_peak_bytes: int
    report: Any


def _measure(command: list[str], mode: str) -> Run:
    environment, began = program.environment(mode, reports_here=True), time.monotonic()
    try:
        child = os.posix_spawnp(command[0], command, environment, setsigdef=program.IGNORED_SIGNALS)
        _, status, usage = os.wait4(child, 0)
        seconds = time.monotonic() - began
    finally:
        summary = hook.consume(hook.log_path(environment[hook.LOGS], os.getpid()))
    code = os.waitstatus_to_exitcode(status)
    shells_code = code if code >= 0 else 128 - code
    return Run(shells_code, seconds, usage.ru_maxrss * 1024, summary.gpu_peak_bytes, summary.report)


def advice(off: Run, on: Run) -> str:
    if on.status:
        return f"Leave the switch off: only with it did the program fail, with status {on.status}."
    if off.report.lines:
        return "Take enable() out of the program and compare again: both runs had the switch on."
    if not on.report.routed and not on.report.fused:
        return "This program has no use for the switch: none of its calls was routed or fused."
    speed_up = off.seconds / on.seconds if abs(off.seconds - on.seconds) >= _CLEAR_SECONDS else 1
    if speed_up >= _CLEAR_RATIO:
        return f"Use the switch: the program ran {speed_up:.2f} times as fast with it."
    before, after = (run.gpu_peak_bytes or run.host_peak_bytes for run in (off, on))
    if before >= _CLEAR_RATIO * after:
        saved = 1 - after / before
        gain = f"it saved {saved:.0%} of the peak, with no clear gain in time"
        return f"Use the switch if memory is short: {gain}."
    if speed_up <= 1 / _CLEAR_RATIO:
        return f"Leave the switch off: the program took {1 / speed_up:.2f} times as long with it."
    return "The switch made no clear difference; if start-up is most of this run, try a longer one."


def _table(off: Run, on: Run) -> str:
    rows = [
        ("", "switch off", "switch on"),
        ("wall time", *(f"{run.seconds:.2f} s" for run in (off, on))),
        ("peak host memory", *(f"{run.host_peak_bytes / 2**20:.0f} MiB" for run in (off, on))),
    ]
    if off.gpu_peak_bytes or on.gpu_peak_bytes:
        rows += [("peak GPU memory", *(f"{x.gpu_peak_bytes / 2**20:.0f} MiB" for x in (off, on)))]
    return "\n".join("{:<16}{:>14}{:>14}".format(*row) for row in rows)


def compare(command: list[str], mode: str) -> int:
    """Runs the command without the switch and then in `mode`. Returns the status of a failure."""
    off = _measure(command, "off")
    if off.status:
        print(f"\nMend the program first: it failed without the switch, with status {off.status}.")
        return off.status
    on = _measure(command, mode)
    print(f"\n{_table(off, on)}\n\n{on.report}\n\n{advice(off, on)}")
    return on.status
