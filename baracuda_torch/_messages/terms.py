"""The value of one element of one edge's row, as pointwise steps on operands and numbers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

# The two kinds of term that are no step.
OPERAND = "operand"
NUMBER = "number"


class Term:
    """A step on other terms. Make one with ``operand``, ``number``, ``apply`` or arithmetic.

    Equal terms are one object, so they compare at once and a formula computes each of them once.

    Attributes:
        value: an operand's position, or a number.
        depth: the most steps between this term and an operand or a number.
    """

    __slots__ = ("__weakref__", "arguments", "depth", "step", "value")
    step: str
    arguments: tuple[Term, ...]
    value: Any
    depth: int

    def __new__(cls, step: str, arguments: tuple[Term, ...] = (), value: Any = None) -> Any:
        term = super().__new__(cls)
        depth = max((argument.depth + 1 for argument in arguments), default=0)
        fields = {"step": step, "arguments": arguments, "value": value, "depth": depth}
        for name, field in fields.items():
            object.__setattr__(term, name, field)
        with _existing_lock:
            # By its text a NaN equals itself, and the two zeros differ.
            return _existing.setdefault((step, arguments, repr(value)), term)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a Term cannot change, got a new {name}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Term, (self.step, self.arguments, self.value)

    def __repr__(self) -> str:
        inside = ", ".join(repr(x) if x.depth < 6 else "..." for x in self.arguments)
        return f"{self.step}({inside or self.value})"

    def __add__(self, other: Term | float) -> Term:
        return Term("add", (self, as_term(other)))

    def __sub__(self, other: Term | float) -> Term:
        return Term("sub", (self, as_term(other)))

    def __rsub__(self, other: float) -> Term:
        return number(other) - self

    def __mul__(self, other: Term | float) -> Term:
        return Term("mul", (self, as_term(other)))

    def __truediv__(self, other: Term | float) -> Term:
        return Term("div", (self, as_term(other)))

    def __neg__(self) -> Term:
        return Term("neg", (self,))


_existing: WeakValueDictionary[Any, Term] = WeakValueDictionary()
_existing_lock = Lock()


def operand(position: int) -> Term:
    """An element of the formula's tensor at this position."""
    return Term(OPERAND, (), position)


def number(value: float) -> Term:
    return Term(NUMBER, (), float(value))


def as_term(x: Term | float) -> Term:
    return x if isinstance(x, Term) else number(x)


def in_order(terms: Iterable[Term]) -> list[Term]:
    """All that ``terms`` are made of, each after its arguments.

    The deepest argument comes first, so that few values wait to be used.
    """
    ordered: dict[Term, None] = {}
    waiting = [(term, False) for term in reversed(list(terms))]
    while waiting:
        term, is_ready = waiting.pop()
        if is_ready:
            ordered[term] = None
        elif term not in ordered:
            waiting.append((term, True))
            waiting += ((x, False) for x in sorted(term.arguments, key=lambda x: x.depth))
    return list(ordered)


def operands_of(terms: Iterable[Term]) -> list[int]:
    """The positions that ``terms`` read, ascending."""
    return sorted(term.value for term in in_order(terms) if term.step == OPERAND)


def substituted(terms: list[Term], replacements: Mapping[Term, Term]) -> list[Term]:
    made = dict(replacements)
    for term in in_order(terms):
        if term not in made:
            made[term] = Term(term.step, tuple(made[x] for x in term.arguments), term.value)
    return [made[term] for term in terms]
