"""Loads the DTensor rules once DTensor itself is imported, which takes about a second."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_DTENSOR = "torch.distributed.tensor"


def _load_rules() -> None:
    importlib.import_module(".rules", __package__)


class _AfterDTensorImport:
    """An import finder that leaves the finding to the others, and adds a step to the loading."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _DTENSOR or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_load_rules(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _DTENSOR:  # One loader may serve many modules.
                _load_rules()

        spec.loader.exec_module = execute_then_load_rules  # type: ignore[method-assign]
        return spec


if _DTENSOR in sys.modules:
    _load_rules()
else:
    sys.meta_path.insert(0, _AfterDTensorImport())
