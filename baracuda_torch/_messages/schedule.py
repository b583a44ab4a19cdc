"""Shares a formula's results among as few native calls as can make them, and cuts what is too big.

A call walks the edges by one end, and on the way can also write per-edge and shared results.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .program import MAX_VALUES, Place, Program, Result, fits_one_call
from .terms import Term, in_order, operand, operands_of, substituted

_OTHER_END = {Place.SOURCE: Place.TARGET, Place.TARGET: Place.SOURCE}


class Launch(NamedTuple):
    """One native call. Its results are appended to the list of tensors that it reads.

    Attributes:
        by_source: it takes the reversed edges, and its program has the two ends exchanged.
        spans_row: its terms are broadcast to the whole formula's row, not only to its operands'.
    """

    program: str
    operands: tuple[int, ...]
    result_count: int
    by_source: bool
    spans_row: bool


class Schedule(NamedTuple):
    launches: tuple[Launch, ...]
    results: tuple[int, ...]  # Where they are in the list of tensors, afterwards.


def schedule(
    results: Sequence[Result], places: Sequence[Place], precision: torch.dtype
) -> Schedule:
    """``precision`` is what all of it is computed in, and the dtype of any piece that is stored."""
    planner = _Planner(places, precision)
    terms = planner.cut([result.term for result in results])
    results = [result._replace(term=term) for result, term in zip(results, terms)]
    # An extremum compares whole sums, so those are stored first.
    late = [r for r in results if r.is_extremum and r.row is not None]
    sums = {r: Result(r.term, Place.EDGE, precision, row=r.row) for r in late}
    positions = planner.make([sums.get(result, result) for result in results])
    for result in late:
        positions |= planner.reduce_stored({result: positions[sums[result]]})
    return Schedule(tuple(planner.launches), tuple(positions[result] for result in results))


class _Planner:
    def __init__(self, places: Sequence[Place], precision: torch.dtype) -> None:
        self.places, self.precision = list(places), precision
        self.launches: list[Launch] = []

    def cut(self, terms: list[Term]) -> list[Term]:
        """Store pieces for each edge, until each of ``terms`` fits one call."""
        for i in range(len(terms)):
            while not fits_one_call([terms[i]]):
                piece = _largest_fitting_piece(terms[i])
                (position,) = self.launch([Result(piece, Place.EDGE, self.precision)], False)
                terms = substituted(terms, {piece: operand(position)})
        return terms

    def make(self, results: list[Result]) -> dict[Result, int]:
        results = list(dict.fromkeys(results))
        # A second walk reads what the first has stored, if that is all it needs, as for x_j + e.
        twins = {
            r: Result(r.term, Place.EDGE, self.precision, row=r.row)
            for r in results
            if r.into is Place.SOURCE
        }
        if not (
            any(result.into is Place.TARGET for result in results)
            and len({result.row for result in twins}) == 1
            and all(twin in results for twin in twins.values())
        ):
            return self._make_in_groups(results, True)
        positions = self._make_in_groups([r for r in results if r not in twins], True)
        return positions | self.reduce_stored({r: positions[twin] for r, twin in twins.items()})

    def reduce_stored(self, stored: dict[Result, int]) -> dict[Result, int]:
        """Make results from their terms' per-edge tensors, whose rows all have one shape."""
        readers = {r: r._replace(term=operand(at), row=None) for r, at in stored.items()}
        positions = self._make_in_groups(list(readers.values()), False)
        return {result: positions[reader] for result, reader in readers.items()}

    def _make_in_groups(self, results: list[Result], spans_row: bool) -> dict[Result, int]:
        groups: list[list[Result]] = []
        # Those that can join either walk come last, and prefer the one by target.
        order = Place.TARGET, Place.SOURCE, Place.EDGE, Place.SHARED
        for result in sorted(results, key=lambda r: order.index(r.into)):
            for group in groups:
                opposed = group[0].into is _OTHER_END.get(result.into)
                if not opposed and fits_one_call([r.term for r in (*group, result)]):
                    group.append(result)
                    break
            else:
                groups.append([result])
        return {r: at for group in groups for r, at in zip(group, self.launch(group, spans_row))}

    def launch(self, results: list[Result], spans_row: bool) -> range:
        by_source = results[0].into is Place.SOURCE
        ends = _OTHER_END if by_source else {}
        terms = [result.term for result in results]
        read = operands_of(terms)
        terms = substituted(terms, {operand(at): operand(i) for i, at in enumerate(read)})
        program = Program(
            self.precision,
            tuple(ends.get(self.places[at], self.places[at]) for at in read),
            tuple(
                r._replace(term=t, into=ends.get(r.into, r.into)) for r, t in zip(results, terms)
            ),
        )
        self.launches.append(Launch(program.text(), tuple(read), len(terms), by_source, spans_row))
        self.places += (result.into for result in results)
        return range(len(self.places) - len(results), len(self.places))


def _largest_fitting_piece(whole: Term) -> Term:
    parts: dict[Term, int] = {}  # What each term is made of, as a set of bits.
    for position, term in enumerate(in_order([whole])):
        parts[term] = 1 << position
        for argument in term.arguments:
            parts[term] |= parts[argument]
    small = (term for term in parts if term.arguments and parts[term].bit_count() <= MAX_VALUES)
    by_size = sorted(small, key=lambda term: -parts[term].bit_count())
    return next(term for term in by_size if fits_one_call([term]))
