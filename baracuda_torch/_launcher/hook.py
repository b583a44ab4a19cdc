"""What each Python process of a launched program does: turn the switch on, and report at exit.

This runs before the program, and in Pythons that lack the package, so it imports none of it.
Each process appends a record to a log. The outermost one, the reporter, prints their sum.
"""

import atexit
import importlib.util
import os
import sys
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

PACKAGE = "baracuda_torch"
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

# The variables that the launcher sets.
MODE = "BARACUDA_RUN_MODE"  # off, on or deterministic
PREFIX = "BARACUDA_RUN_PREFIX"  # the launcher's sys.prefix
LAUNCHER = "BARACUDA_RUN_LAUNCHER"  # its process id, which the program takes over
LOGS = "BARACUDA_RUN_LOGS"  # how the path of a log starts
REPORTER = "BARACUDA_RUN_REPORTER"  # a process id, or empty if no Python has started yet

# The last two import PyTorch, and the switch must not meet them half imported.
_AWAITED = "torch", "torch_geometric", PACKAGE


class Summary(NamedTuple):
    report: Any  # a RoutingReport
    processes: int
    gpu_peak_bytes: int  # of the process and device that held most


def _load_alone(*path: str) -> ModuleType:
    """A new copy of one of the package's modules, which must need only the standard library."""
    name = f"_{PACKAGE}_{path[-1].removesuffix('.py')}"
    spec = importlib.util.spec_from_file_location(name, os.path.join(PACKAGE_FOLDER, *path))
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def log_path(logs: str, reporter: int) -> str:
    return f"{logs}-{reporter}"


def consume(log: str, *more: dict[str, Any]) -> Summary:
    """Adds up the records of a log and `more`, and removes the log."""
    import json

    records = list(more)
    with suppress(FileNotFoundError), open(log) as lines:
        os.remove(log)
        # A process may write twice, and one that is still running may be halfway through a line.
        written = (json.loads(line) for line in lines if line.endswith("\n"))
        records += {record["process"]: record for record in written}.values()
    report = _load_alone("_switch", "report.py")
    for record in records:
        for *key, detail, calls in record["lines"]:
            report.tally(*key)[detail] += calls
        for text in record["notes"]:
            report.note(text)
    gpu_peak_bytes = max((record["gpu_peak_bytes"] for record in records), default=0)
    return Summary(report.snapshot(), len(records), gpu_peak_bytes)


class _Process:
    def __init__(self) -> None:
        if not os.environ[REPORTER]:
            os.environ[REPORTER] = str(os.getpid())
        self.launcher, self.reporter = int(os.environ[LAUNCHER]), int(os.environ[REPORTER])
        self.log = log_path(os.environ[LOGS], self.reporter)
        self.mode, self.has_launchers_packages = os.environ[MODE], os.environ[PREFIX] == sys.prefix
        self.name = os.urandom(8).hex()  # Process ids are used again.
        self.imported: set[str] = set()
        self.has_started = False

    def note_import(self, name: str) -> None:
        self.imported.add(name)
        if self.has_started or any(x in sys.modules and x not in self.imported for x in _AWAITED):
            return
        self.has_started = True
        self._follow_forks()
        if self.mode != "off":
            try:
                self._enable()
            except Exception as error:  # The program's own import of PyTorch must not fail.
                print(f"{PACKAGE}: the switch is off in {sys.executable}: {error}", file=sys.stderr)

    def _enable(self) -> None:
        spec = importlib.util.find_spec(PACKAGE)
        if not (spec and spec.origin):
            if not self.has_launchers_packages:
                return
            # The launcher found the package in its working directory.
            sys.path.append(parent := os.path.dirname(PACKAGE_FOLDER))
            try:
                importlib.import_module(PACKAGE)
            finally:
                sys.path.remove(parent)
        importlib.import_module(PACKAGE).enable(deterministic=self.mode == "deterministic")

    def _follow_forks(self) -> None:
        from multiprocessing import util

        def save_at_end(process: _Process) -> None:  # A forked worker skips atexit.
            util.Finalize(None, process.save, exitpriority=-sys.maxsize)

        os.register_at_fork(after_in_child=self._forget_parent)
        util.register_after_fork(self, save_at_end)
        save_at_end(self)

    def _forget_parent(self) -> None:
        self.name = os.urandom(8).hex()
        if report := sys.modules.get(f"{PACKAGE}._switch.report"):
            report.clear()

    def _records(self) -> list[dict[str, Any]]:
        """This process's record, unless it has nothing to tell."""
        if not self.has_started:
            return []
        lines, notes, cuda = (), (), sys.modules.get("torch.cuda")
        if routing_report := getattr(sys.modules.get(PACKAGE), "routing_report", None):
            report = routing_report()
            lines, notes = report.lines, report.notes
        peak = 0
        if cuda and cuda.is_initialized():
            peak = max(map(cuda.max_memory_allocated, range(cuda.device_count())))
        record = {"process": self.name, "lines": lines, "notes": notes, "gpu_peak_bytes": peak}
        return [record] if lines or notes or peak else []

    def save(self) -> None:
        for record in self._records() if os.getpid() != self.reporter else ():
            import json

            private = partial(os.open, mode=0o600)
            with suppress(OSError), open(self.log, "ab", buffering=0, opener=private) as log:
                log.write(f"{json.dumps(record)}\n".encode())

    def end(self) -> None:
        if os.getpid() != self.reporter:
            self.save()
        # A shell script's small uses of Python stay silent.
        elif self.has_started or os.getpid() == self.launcher or os.path.exists(self.log):
            summary = consume(self.log, *self._records())
            heading = f"In {summary.processes} processes:\n" if summary.processes > 1 else ""
            with suppress(OSError, ValueError):  # The program may have closed stderr.
                print(f"{heading}{summary.report}", file=sys.stderr)


def install() -> None:
    if not all(name in os.environ for name in (MODE, PREFIX, LAUNCHER, LOGS, REPORTER)):
        return  # The program handed on PYTHONPATH alone.
    process = _Process()
    # Registered first, it runs last: after a traceback, threads, children and other handlers.
    atexit.register(process.end)
    after_import = _load_alone("_core", "after_import.py").after_import
    for name in _AWAITED:
        after_import(name, partial(process.note_import, name))
