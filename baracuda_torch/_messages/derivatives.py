"""The derivatives of a program, which are formulas again.

They read one list of tensors: the program's operands, then its results, then the results'
gradients or the operands' tangents.
"""

from collections.abc import Sequence

from .program import Place, Program, Result
from .steps import KERNEL_STEPS, ZERO, apply, rounded
from .terms import Term, in_order, operand, substituted


def places_with_gradients(program: Program) -> tuple[Place, ...]:
    return program.places + 2 * tuple(result.into for result in program.results)


def places_with_tangents(program: Program) -> tuple[Place, ...]:
    return program.places + tuple(result.into for result in program.results) + program.places


def ties(program: Program, position: int) -> Result:
    """How many edges share each element of an extremum."""
    return Result(_wins(program, position), Place.TARGET, program.precision)


def gradients(program: Program, given: Sequence[bool]) -> list[Term | None]:
    """What each edge adds to each operand's gradient, from the results whose own are ``given``.

    The gradient of a mean or an extremum must already be divided among the edges that share it.
    """
    count, first = len(program.places), len(program.places) + len(program.results)
    reached: dict[Term, Term | None] = {}
    for position, result in enumerate(program.results):
        if given[position]:
            share = _where_it_counts(program, position, operand(first + position))
            reached[result.term] = _sum(reached.get(result.term), share)
    for term in reversed(in_order(reached)):
        if (gradient := reached.get(term)) is not None:
            for argument, part in zip(term.arguments, _through(term, gradient)):
                reached[argument] = _sum(reached.get(argument), part)
    kept = {r.term: operand(count + i) for i, r in enumerate(program.results) if r.kept}
    terms = [reached.get(operand(i)) for i in range(count)]
    return [term and substituted([term], kept)[0] for term in terms] if kept else terms


def tangents(program: Program, given: Sequence[bool]) -> list[Result]:
    """The results' tangents, from those of the operands that are ``given``.

    That of an extremum is a sum, which is still to be divided by the ties.
    """
    first = len(program.places) + len(program.results)
    reached: dict[Term, Term | None] = {
        operand(i): operand(first + i) for i, is_given in enumerate(given) if is_given
    }
    for term in in_order(result.term for result in program.results):
        for i, argument in enumerate(term.arguments):
            if (tangent := reached.get(argument)) is not None:
                reached[term] = _sum(reached.get(term), _through(term, tangent)[i])
    results = []
    for position, result in enumerate(program.results):
        term = _where_it_counts(program, position, reached.get(result.term) or ZERO)
        summed = Result(term, result.into, program.precision)
        results.append(summed if result.is_extremum else result._replace(term=term))
    return results


def _through(term: Term, factor: Term) -> list[Term | None]:
    """``factor`` times the derivative of a pointwise step, which serves both directions."""
    if not term.arguments:
        return []
    row = KERNEL_STEPS[term.step]
    parts = row.derivatives(factor, term, *term.arguments) + [None] * row.settings
    return [part and ZERO for part in parts] if factor is ZERO else parts


def _sum(a: Term | None, b: Term | None) -> Term | None:
    if a is None or b is None:
        return a or b
    return a if b is ZERO else b if a is ZERO else a + b


def _wins(program: Program, position: int) -> Term:
    """Whether an edge's message is the extremum. Computed again, it has the same bits."""
    result = program.results[position]
    exact = result.dtype == program.precision
    message = result.term if exact else rounded(result.term, result.dtype)
    extremum = operand(len(program.places) + position)
    return apply("eq" if result.zero_ties else "eq_or_nan", message, extremum)


def _where_it_counts(program: Program, position: int, term: Term) -> Term:
    result = program.results[position]
    if not result.is_extremum:
        return term
    wins = _wins(program, position)
    return wins * term if result.zero_ties else apply("where", wins, term, 0)
