"""Runs a step once some other module is imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[], object]]] = {}


def after_import(name: str, step: Callable[[], object]) -> None:
    """Run ``step`` once module ``name`` is imported, or now if it is."""
    if name in sys.modules:
        step()
    else:
        _waiting.setdefault(name, []).append(step)


class _Finder:
    """An import finder that leaves the finding to the others, and adds the steps to the loading."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not _waiting.get(name) or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_run_steps(module: ModuleType) -> None:
            execute(module)
            for step in _waiting.pop(module.__name__, ()):  # One loader may serve many modules.
                step()

        spec.loader.exec_module = execute_then_run_steps  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _Finder())
