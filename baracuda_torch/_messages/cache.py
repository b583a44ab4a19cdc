"""Keeps the plans of one message, and finds the one whose guards hold."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from .planning import planner
from .planning.plan import Plan
from .tracing.guards import Guards, Slot
from .tracing.modes import apart_from_the_program
from .tracing.trace import Abandon, Value
from .tracing.tracer import Known, Tracer

# A trace takes milliseconds. With this many kept, only one miss in so many makes another.
_MOST_TRACES = 16
_MISSES_FOR_A_TRACE = 64
# After this many, floats are inputs and not constants. One of them may change at every step.
_TRACES_WITH_FIXED_FLOATS = 4

RAISES = "it raises"  # How the reason begins where the code itself is at fault.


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
            self._entries = entry, *self._entries[: _MOST_TRACES - 1]
            if (objects := entry.guards.fetch(roots)) is None:
                return "it changes too often"
        return entry.plan if isinstance(entry.plan, str) else (entry, objects)


def _traced(roots: Sequence[Any], message: Message, floats_vary: bool) -> Entry:
    """Code that names a size, as ``view(5000, -1)`` does, gets a plan for that size alone."""
    general, is_final = _attempt(roots, message, True, floats_vary)
    if is_final or roots[2][0] < 2:  # One edge would pass for a dim that broadcasts.
        return general
    exact, _ = _attempt(roots, message, False, floats_vary)
    return general if isinstance(exact.plan, str) else exact


def _outnumbered(counts: tuple[int, int, int]) -> tuple[bool, bool]:
    edges, sources, targets = counts
    return edges >= sources, edges >= targets


def _attempt(
    roots: Sequence[Any], message: Message, has_symbols: bool, floats_vary: bool
) -> tuple[Entry, bool]:
    with (
        apart_from_the_program(),
        closing(
            Tracer(roots, message.known, has_symbols, floats_vary, message.edges is not None)
        ) as tracer,
    ):
        trace, guards = tracer.trace, tracer.reading.guards
        try:
            result = message.run(tracer)
        except Abandon as reason:
            return Entry(guards, str(reason)), True
        except Exception as error:  # The code's own, which it will raise again when it really runs.
            return Entry(guards, f"{RAISES} {type(error).__name__} when traced"), False
        is_dense = tracer.reading.observe(_outnumbered, Slot(2))
        dense = {end for end, flag in zip((trace.sources, trace.targets), is_dense) if flag}
        rules = planner.Rules(
            dense, message.shortest_row, trace.input(message.edges) if message.edges else None
        )
        try:
            plan = planner.plan(trace, result, rules, tracer.numbers.fixed)
        except Exception as error:  # Nothing has run yet, so the program need not suffer for it.
            return Entry(guards, f"the planner failed with {error!r}"), True
    if not plan.pieces:
        return Entry(
            guards, f"nothing to fuse around {', '.join(plan.unfused) or 'its steps'}"
        ), False
    return Entry(guards, plan, result.requires_grad), True
