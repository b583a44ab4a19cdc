"""Counts what the switch did with each call."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

Outcome = Literal["routed", "fused", "declined"]

_tallies: dict[tuple[str, Outcome], defaultdict[str, int]] = {}
_notes: list[str] = []


class Line(NamedTuple):
    """How often one operator had one outcome: why it was declined, or what it was fused into."""

    operator: str
    outcome: Outcome
    detail: str
    calls: int


# Counts that are kept elsewhere. Each of these gives the calls since it was last asked.
sources: list[Callable[[], Iterable[Line]]] = []


@dataclass(frozen=True, repr=False)
class RoutingReport:
    """What :func:`routing_report` returns. ``notes`` name the hooks that are off."""

    lines: tuple[Line, ...]
    notes: tuple[str, ...]

    @property
    def routed(self) -> int:
        """Calls that ran on one of our kernels in place of PyTorch's."""
        return self._total("routed")

    @property
    def fused(self) -> int:
        """Chains of calls that ran as one of our operators."""
        return self._total("fused")

    @property
    def declined(self) -> int:
        """Calls that stayed with PyTorch."""
        return self._total("declined")

    def _total(self, outcome: Outcome, operator: str | None = None) -> int:
        lines = (line for line in self.lines if operator in (None, line.operator))
        return sum(line.calls for line in lines if line.outcome == outcome)

    def _row(self, operator: str | None) -> tuple[object, ...]:
        outcomes: tuple[Outcome, ...] = ("routed", "fused", "declined")
        details = (x for x in self.lines if x.operator == operator and x.detail)
        why = ", ".join(f"{line.detail} ({line.calls})" for line in details)
        return operator or "total", *(self._total(outcome, operator) for outcome in outcomes), why

    def __repr__(self) -> str:
        operators = sorted({line.operator for line in self.lines})
        rows: list[tuple[object, ...]] = [("operator", "routed", "fused", "declined", "details")]
        rows += map(self._row, [*operators, None])
        width = max(len(str(row[0])) for row in rows)
        layout = f"{{:<{width}}} {{:>8}} {{:>8}} {{:>8}}  {{}}"
        return "\n".join([*(layout.format(*row).rstrip() for row in rows), *self.notes])


def tally(operator: str, outcome: Outcome) -> defaultdict[str, int]:
    """The calls so far, by detail. Adding one calls no function, so needs no lock."""
    return _tallies.setdefault((operator, outcome), defaultdict(int))


def count(operator: str, outcome: Outcome, detail: str = "") -> None:
    tally(operator, outcome)[detail] += 1


def note(text: str) -> None:
    if text not in _notes:
        _notes.append(text)


@contextmanager
def noting_missing_names(hook: str) -> Iterator[None]:
    """A release of PyTorch or PyTorch Geometric that lacks a name costs only that hook."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        note(f"The {hook} hook is off, since a name that it needs is missing: {error}")


def _collect() -> None:
    for source in sources:
        for line in source():
            tally(line.operator, line.outcome)[line.detail] += line.calls


def clear() -> None:
    _collect()
    for calls in list(_tallies.values()):
        calls.clear()
    _notes.clear()


def snapshot() -> RoutingReport:
    _collect()
    tallies = _tallies.copy().items()
    lines = (Line(*key, *item) for key, calls in tallies for item in calls.copy().items())
    return RoutingReport(tuple(sorted(lines)), tuple(_notes))
