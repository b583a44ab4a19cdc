"""A planned message as a list of calls on real tensors."""

from typing import Any, NamedTuple

from ..tracing.guards import Slot
from ..tracing.trace import INPUT, Value, map_values
from .memory import Excess


class _Instruction(NamedTuple):
    function: Any
    arguments: Any  # Those by position and those by name, with a slot for each value.
    slots: list[int] | None  # Where they are, if all are values given by position.
    finished: list[int]  # The slots that nothing later reads.


class Plan:
    """``pieces`` names each fused call, and ``unfused`` each step that ran on real rows.

    ``excess`` is explained in ``memory.py``, and ``gain`` in ``gain.py``.
    """

    def __init__(
        self,
        values: list[Value],
        result: Value,
        pieces: list[str],
        unfused: list[str],
        excess: Excess,
        gain: float,
    ) -> None:
        self.gain = gain
        self.pieces, self.unfused, self.excess = tuple(pieces), tuple(unfused), excess
        # Results lie after the trace's inputs, however many those are.
        slots = {value: Slot(i - len(values)) for i, value in enumerate(values)}

        def slot_of(value: Value) -> Slot:
            return value.args[0] if value.name == INPUT else slots[value]

        last_reader = {x: value for value in values for x in (value, *value.inputs)}
        last_reader.pop(result, None)
        self._result = slot_of(result).index
        self._instructions = [
            _Instruction(
                value.function,
                map_values(slot_of, (value.args, value.kwargs)),
                [slot_of(x).index for x in value.args]
                if not value.kwargs and all(type(x) is Value for x in value.args)
                else None,
                [
                    slots[x].index
                    for x in {value, *value.inputs} & slots.keys()
                    if last_reader.get(x) is value
                ],
            )
            for value in values
        ]

    def run(self, objects: list[Any]) -> Any:
        """``objects`` is what the trace's guards fetched. It is used up."""

        def fill(slot: Slot) -> Any:
            return objects[slot.index]

        objects += [None] * len(self._instructions)
        for at, step in enumerate(self._instructions, -len(self._instructions)):
            function, arguments, slots, finished = step
            if slots is None:
                args, kwargs = map_values(fill, arguments, Slot)
                objects[at] = function(*args, **kwargs)
                del args, kwargs
            else:
                objects[at] = function(*map(objects.__getitem__, slots))
            for index in finished:
                objects[index] = None
        return objects[self._result]
