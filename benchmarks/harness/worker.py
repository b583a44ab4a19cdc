"""An object in a process of its own, whose crash or hang costs the caller one error."""

import multiprocessing
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from .race import describe


class WorkerError(Exception):
    pass


class Worker:
    def __init__(self, make: Callable[[], object], timeout_s: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(make, theirs), daemon=True)
        self._process.start()
        self._timeout_s = timeout_s
        theirs.close()

    def start(self, method: str, *args: object) -> None:
        """Calls the object's method. `connection` becomes readable when it has returned."""
        with suppress(ConnectionError):  # The process has ended, as `finish` will say.
            self.connection.send((method, args))

    def finish(self) -> Any:
        if not self.connection.poll(self._timeout_s):
            self.close()
            raise WorkerError(f"no answer in {self._timeout_s:g} s")
        try:
            error, value = self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise WorkerError(f"its process ended with status {self._process.exitcode}") from None
        if error:
            raise WorkerError(error)
        return value

    def call(self, method: str, *args: object) -> Any:
        self.start(method, *args)
        return self.finish()

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(make: Callable[[], object], connection: Connection) -> None:
    served = make()
    while True:
        method, args = connection.recv()
        try:
            connection.send((None, getattr(served, method)(*args)))
        except Exception as error:
            traceback.print_exc()
            connection.send((describe(error), None))
