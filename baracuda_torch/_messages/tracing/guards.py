"""What a trace read from the program, as steps that fetch it again and check that it holds."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from ..._core.native import Call
from ..script import Script

_FETCH = object()  # In the place of an expected answer, for a step that only fetches.


@dataclass(frozen=True)
class Slot:
    """The place of one of the program's objects in the list that ``Guards.fetch`` returns."""

    index: int


class Guards:
    """Holds none of the objects that it fetches, so a cached trace keeps no layer alive."""

    def __init__(self, root_count: int) -> None:
        self.root_count = root_count
        self.constants: list[Any] = [None] * root_count
        self.steps: list[tuple[Call, tuple[int, ...], int, Any]] = []
        self._fetchers: dict[bool, Call] = {}

    def fetch(self, roots: Sequence[Any], checked: bool = True) -> list[Any] | None:
        """The objects in each slot, or None if the program has changed."""
        if checked not in self._fetchers:
            self._fetchers[checked] = self._fetcher(checked)
        try:
            return self._fetchers[checked](roots)
        except (ArithmeticError, AttributeError, LookupError, ValueError):
            return None

    def _fetcher(self, checked: bool) -> Call:
        script = Script("guards")
        names = [f"given[{i}]" for i in range(self.root_count)]
        names += map(script.name, self.constants[self.root_count :])
        for function, sources, target, expected in self.steps:
            call = script.call(function, (names[i] for i in sources))
            if expected is _FETCH:
                names[target] = f"slot_{target}"
                script.add(f"{names[target]} = {call}")
            elif checked:
                script.add(f"if {call} != {script.name(expected)}: return None")
        script.add(f"return [{', '.join(names)}]")
        return script.function()


class Reading:
    """Looks at the program's objects while a trace is made, and writes the guards for each look.

    The functions that it is given must have no effects and run none of the program's code.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self.guards = Guards(len(roots))
        self._objects = list(roots)
        self._done: dict[Hashable, Any] = {}

    def __getitem__(self, slot: Slot) -> Any:
        return self._objects[slot.index]

    def derive(self, function: Call, *arguments: Any) -> Slot:
        """The slot of ``function(*arguments)``, each of which is a slot or a constant."""
        sources = tuple(map(self._index, arguments))
        if (key := (_FETCH, function, sources)) not in self._done:
            result = function(*(self._objects[i] for i in sources))
            self._done[key] = Slot(self._append(result, None))
            self.guards.steps.append((function, sources, self._done[key].index, _FETCH))
        return self._done[key]

    def observe(self, function: Call, *arguments: Any) -> Any:
        """``function(*arguments)``, which from now on must compare equal to what it is now."""
        sources = tuple(map(self._index, arguments))
        if (key := (function, sources)) not in self._done:
            self._done[key] = function(*(self._objects[i] for i in sources))
            self.guards.steps.append((function, sources, 0, self._done[key]))
        return self._done[key]

    def constant(self, x: Any) -> Slot:
        """A slot that always holds ``x``, and so keeps it alive."""
        return Slot(self._index(x))

    def forget(self) -> None:
        self._objects.clear()

    def _index(self, argument: Any) -> int:
        if type(argument) is Slot:
            return argument.index
        key = argument if type(argument) is str else id(argument)
        if key not in self._done:
            self._done[key] = self._append(argument, argument)
        return self._done[key]

    def _append(self, present: Any, constant: Any) -> int:
        self._objects.append(present)
        self.guards.constants.append(constant)
        return len(self._objects) - 1
