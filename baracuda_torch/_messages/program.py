"""A formula as one call of the native operator takes it, and as exported programs store it.

The text is words, in three parts with ``|`` between them. This one sums ``relu(x_j + e)``::

    1 float32 source edge | add 0 1 relu 2 | 3 target sum float32 *

1. The format's version, the least precision to compute in, and each operand's place.
2. The values that follow the operands: ``number`` and its 64 bits, or a step on earlier values.
3. For each result its value, place, reduction, the names of its flags, its dtype and its row:
   ``*`` for the whole, or ``.`` and a letter for each last dim, ``k`` if kept and ``1`` if summed.
"""

import struct
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

import torch

from .._core.checks import FLOATS, dtype_name
from .._errors import invalid
from .steps import KERNEL_STEPS
from .terms import NUMBER, OPERAND, Term, in_order, number, operand

FORMAT_VERSION = 1
# What one call can take; see csrc/formula/program.h.
MAX_OPERANDS, MAX_RESULTS, MAX_VALUES, MAX_HELD = 12, 4, 128, 20
CACHED_PROGRAMS = 4096

_DTYPES = {dtype_name(dtype): dtype for dtype in FLOATS}


class Place(Enum):
    """Which row of a tensor an edge reads, or adds to."""

    SOURCE = "source"
    TARGET = "target"
    EDGE = "edge"
    SHARED = "shared"  # The whole tensor is the one row of all edges.


class Result(NamedTuple):
    """A tensor that a formula makes of a term.

    Attributes:
        reduce: over a node's edges: sum, mean, max or min. At an edge or shared it must be sum.
        row: as in ``sum_to_size``, the term is summed over dims that are 1 here and over those
            before them. Other sizes, such as -1, keep their dim. None keeps the whole row.
        zero_ties: an extremum's gradient is that of ``scatter_reduce(include_self=False)`` on
            zeros, for which a result of 0 has one more tie and a NaN gives NaN.
        kept: the backward pass reads this result of whole rows at the edges, in place of its term.
    """

    term: Term
    into: Place
    dtype: torch.dtype
    reduce: str = "sum"
    row: tuple[int, ...] | None = None
    zero_ties: bool = False
    kept: bool = False

    @property
    def is_extremum(self) -> bool:
        return self.reduce in ("max", "min")


class Program(NamedTuple):
    precision: torch.dtype
    places: tuple[Place, ...]
    results: tuple[Result, ...]

    def text(self) -> str:
        words: list[object] = [FORMAT_VERSION, dtype_name(self.precision)]
        words += [*(place.value for place in self.places), "|"]
        positions = {operand(i): i for i in range(len(self.places))}
        for term in in_order(result.term for result in self.results):
            if term.step == NUMBER:
                words += [NUMBER, *struct.unpack("q", struct.pack("d", term.value))]
            elif term.step != OPERAND:
                words += [term.step, *(positions[x] for x in term.arguments)]
            positions.setdefault(term, len(positions))
        words.append("|")
        for term, into, dtype, reduce, row, zero_ties, kept in self.results:
            dims = "*" if row is None else "." + "".join("1" if n == 1 else "k" for n in row)
            words += [positions[term], into.value, reduce, *["zero_ties"] * zero_ties]
            words += [*["kept"] * kept, dtype_name(dtype), dims]
        return " ".join(map(str, words))


@lru_cache(CACHED_PROGRAMS)
def read_program(text: str) -> Program:
    """The inverse of ``Program.text``. The native operator has the last word on a text's rules."""
    version = text.partition(" ")[0]
    if version != str(FORMAT_VERSION):
        rule = f"this release reads formulas of format version {FORMAT_VERSION}"
        raise invalid("propagate", rule, version)
    try:
        return _read_parts(*(part.split() for part in text.split("|")))
    except (LookupError, TypeError, ValueError, struct.error):
        raise invalid("propagate", "malformed formula: expected its format", repr(text)) from None


def _read_parts(head: list[str], steps: list[str], tail: list[str]) -> Program:
    places = tuple(map(Place, head[2:]))
    values = [operand(i) for i in range(len(places))]
    while steps:
        if (step := steps.pop(0)) == NUMBER:
            values.append(number(*struct.unpack("d", struct.pack("q", int(steps.pop(0))))))
        else:
            arguments = [values[int(steps.pop(0))] for _ in range(KERNEL_STEPS[step].arity)]
            values.append(Term(step, tuple(arguments)))
    results = []
    while tail:
        flags = [flag in tail[3:5] for flag in ("zero_ties", "kept")]
        length = 5 + sum(flags)
        (value, into, reduce, *_, dtype, dims), tail = tail[:length], tail[length:]
        row = None if dims == "*" else tuple(1 if letter == "1" else -1 for letter in dims[1:])
        term = values[int(value)]
        results.append(Result(term, Place(into), _DTYPES[dtype], reduce, row, *flags))
    return Program(_DTYPES[head[1]], places, tuple(results))


def fits_one_call(terms: Sequence[Term]) -> bool:
    ordered = in_order(terms)
    operands = sum(term.step == OPERAND for term in ordered)
    held: set[Term] = set()
    for term in reversed(ordered):
        held.discard(term)
        held.update(x for x in term.arguments if x.arguments)
        if operands + len(held) > MAX_HELD:
            return False
    return len(terms) <= MAX_RESULTS and operands <= MAX_OPERANDS and len(ordered) <= MAX_VALUES
