"""Writes a list of calls as one Python function, which takes half the time of a loop over them."""

from collections.abc import Iterable
from typing import Any

from .._core.native import Call


class Script:
    """The body of a function of ``given``. Objects enter it by ``name``, and never as text."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._lines: list[str] = []
        self._objects: dict[str, Any] = {}

    def name(self, x: Any) -> str:
        name = f"constant_{id(x)}"
        self._objects[name] = x
        return name

    def call(self, function: Call, arguments: Iterable[str]) -> str:
        return f"{self.name(function)}({', '.join(arguments)})"

    def add(self, line: str) -> None:
        self._lines.append(line)

    def function(self) -> Call:
        names = dict(self._objects)
        source = "\n    ".join([f"def {self._title}(given):", *self._lines])
        exec(compile(source, f"<baracuda_torch {self._title}>", "exec"), names)
        return names.pop(self._title)  # Left among its own globals, it would be a cycle.
