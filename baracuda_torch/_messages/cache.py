"""Keeps the plans of one message, and finds the one whose guards hold."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from .._core.torch_private import transforms_active
from .planning import planner
from .planning.plan import Plan
from .tracing.guards import Guards, Slot
from .tracing.modes import apart_from_the_program
from .tracing.numbers import Numbers
from .tracing.symbolic import SymbolicNumbers
from .tracing.trace import Abandon, Value
from .tracing.tracer import Known, Tracer

# A trace takes milliseconds. With this many kept, only one miss in so many makes another.
_MOST_TRACES = 16
_MISSES_FOR_A_TRACE = 64
# A call of `propagate` is always traced, and one function may serve layers of many widths.
_MOST_PUBLIC_TRACES = 128
# After this many, floats are inputs and not constants. One of them may change at every step.
_TRACES_WITH_FIXED_FLOATS = 4

RAISES = "it raises"  # How the reason begins where the code itself is at fault.
NOTHING_TO_FUSE = "nothing to fuse"  # And where it was traced to the end.


class Entry(NamedTuple):
    """A plan, or why there is none, and when that is so."""

    guards: Guards
    plan: Plan | str
    requires_grad: bool = False


class Message(NamedTuple):
    """How to trace a message. ``run`` calls it on stand-ins, and returns the result's value.

    One with ``edges`` is a call of ``propagate``. Its plan follows from the call alone and not from
    earlier ones, so that its bits repeat and a checkpoint's recomputation saves the same tensors.
    """

    run: Callable[[Tracer], Value]
    known: Known
    shortest_row: int = 0
    edges: Slot | None = None  # See ``planner.Rules``.


class Plans:
    def __init__(self) -> None:
        self._entries: tuple[Entry, ...] = ()  # Replaced whole, since other threads may be reading.
        self._misses = 0

    def find(
        self, roots: Sequence[Any], message: Callable[[], Message]
    ) -> tuple[Entry, list[Any]] | str:
        """An entry with a plan, and the objects to run it on; or why there is none."""
        entries = self._entries
        for entry in entries:
            if (objects := entry.guards.fetch(roots)) is not None:
                break
        else:
            self._misses += 1
            how = message()
            is_public = how.edges is not None
            is_rationed = len(entries) == _MOST_TRACES and not is_public
            if is_rationed and self._misses % _MISSES_FOR_A_TRACE:
                return "it changes too often"
            entry = _traced(roots, how, is_public or len(entries) >= _TRACES_WITH_FIXED_FLOATS)
            most = _MOST_PUBLIC_TRACES if is_public else _MOST_TRACES
            self._entries = entry, *self._entries[: most - 1]
            if (objects := entry.guards.fetch(roots)) is None:
                return "it changes too often"
        return entry.plan if isinstance(entry.plan, str) else (entry, objects)


def _traced(roots: Sequence[Any], message: Message, floats_vary: bool) -> Entry:
    """Code that names a size, as ``view(5000, -1)`` does, gets a plan for that size alone."""
    numbers = partial(Numbers, floats_vary=floats_vary)
    general, is_final = _attempt(roots, message, partial(numbers, has_symbols=True))
    if is_final or roots[2][0] < 2:  # One edge would pass for a dim that broadcasts.
        return general
    exact, _ = _attempt(roots, message, partial(numbers, has_symbols=False))
    return general if isinstance(exact.plan, str) else exact


def plan_once(roots: Sequence[Any], message: Message) -> tuple[Entry, list[Any]] | str:
    """As ``Plans.find``, for the fake tensors of one of PyTorch's tracers. Nothing is kept."""
    entry, _ = _attempt(roots, message, partial(SymbolicNumbers, opens_widths=True))
    if isinstance(entry.plan, str):
        entry, _ = _attempt(roots, message, partial(SymbolicNumbers, opens_widths=False))
    if isinstance(entry.plan, str):
        return entry.plan
    objects = entry.guards.fetch(roots, checked=False)
    assert objects is not None
    return entry, objects


def _attempt(
    roots: Sequence[Any], message: Message, numbers: Callable[[Tracer], Numbers]
) -> tuple[Entry, bool]:
    """An entry, and whether a trace for the present sizes would do no better."""
    is_public, is_transformed = message.edges is not None, transforms_active()
    with (
        apart_from_the_program(),
        closing(Tracer(roots, message.known, numbers, is_public, is_transformed)) as tracer,
    ):
        trace, guards = tracer.trace, tracer.reading.guards
        try:
            result = message.run(tracer)
            tracer.numbers.check_plannable()
        except Abandon as reason:
            # An int that equals a count by chance was taken for it.
            return Entry(guards, str(reason)), not is_public
        except Exception as error:  # The code's own, which it will raise again when it really runs.
            return Entry(guards, f"{RAISES} {type(error).__name__} when traced"), False
        is_dense = tracer.numbers.outnumbered()
        dense = {end for end, flag in zip((trace.sources, trace.targets), is_dense) if flag}
        rules = planner.Rules(
            dense, message.shortest_row, trace.input(message.edges) if message.edges else None
        )
        try:
            plan = planner.plan(trace, result, rules, tracer.numbers)
        except Exception as error:  # Nothing has run yet, so the program need not suffer for it.
            return Entry(guards, f"the planner failed with {error!r}"), True
    if not plan.pieces:
        steps = ", ".join(plan.unfused) or "its steps"
        return Entry(guards, f"{NOTHING_TO_FUSE} around {steps}"), False
    return Entry(guards, plan, result.requires_grad), True
