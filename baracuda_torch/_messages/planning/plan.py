"""A planned message as a list of calls on real tensors."""

from typing import Any

from ..._core.native import Call
from ..script import Script
from ..tracing.trace import INPUT, Value
from .memory import Excess


class Plan:
    """``pieces`` names each fused call, and ``unfused`` each step that ran on real rows.

    ``run`` takes what the trace's guards fetched. ``excess`` is explained in ``memory.py``, and
    ``gain`` in ``gain.py``.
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
        self.run = _function_of(values, result)


def _function_of(values: list[Value], result: Value) -> Call:
    script, names = Script("plan"), {value: f"value_{i}" for i, value in enumerate(values)}

    def text(x: Any) -> str:
        if type(x) is Value:
            return f"given[{x.args[0].index}]" if x.name == INPUT else names[x]
        if type(x) in (tuple, list):
            items = "".join(f"{text(item)}, " for item in x)
            return f"({items})" if type(x) is tuple else f"[{items}]"
        if type(x) is dict:
            return "{" + ", ".join(f"{text(key)}: {text(item)}" for key, item in x.items()) + "}"
        if type(x) is slice:
            return script.call(slice, map(text, (x.start, x.stop, x.step)))
        return script.name(x)

    last_reader = {x: value for value in values for x in (value, *value.inputs) if x is not result}
    for value in values:
        assert value.function
        arguments = [*map(text, value.args), *[f"**{text(value.kwargs)}"] * bool(value.kwargs)]
        script.add(f"{names[value]} = {script.call(value.function, arguments)}")
        for x in {value, *value.inputs} & names.keys():
            if last_reader.get(x) is value:
                script.add(f"del {names[x]}")
    script.add(f"return {text(result)}")
    return script.function()
