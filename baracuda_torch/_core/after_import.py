"""Defers work on a module that is slow to import until something else has imported it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    """An import finder that leaves the finding to the others, and adds a step to the loading."""

    def __init__(self, name: str, step: Callable[[], object]) -> None:
        self._name, self._step = name, step
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_step(module: ModuleType) -> None:
            execute(module)
            # One loader may serve many modules.
            if module.__name__ == name and self in sys.meta_path:
                self._step()

        spec.loader.exec_module = execute_then_step  # type: ignore[method-assign]
        return spec

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)


def after_import(name: str, step: Callable[[], object]) -> Callable[[], None]:
    """Run ``step`` once module ``name`` is imported, or now if it is. Returns a way to cancel."""
    finder = _Finder(name, step)
    if name in sys.modules:
        step()
    else:
        sys.meta_path.insert(0, finder)
    return finder.cancel
