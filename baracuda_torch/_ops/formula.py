"""Evaluates a formula on a graph's edges. Its derivatives of any order are formulas too."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .._core.autograd import bind, primal
from .._core.batching import sample_shape
from .._core.checks import FLOATS, check, check_dtype
from .._core.native import native_op
from .._core.register import fake, sharding_rule, vmap_rule
from .._core.shapes import Shape
from .._errors import invalid
from .._messages import derivatives
from .._messages.program import (
    CACHED_PROGRAMS,
    MAX_OPERANDS,
    Place,
    Program,
    Result,
    read_program,
)
from .._messages.schedule import Schedule, schedule
from .._messages.terms import Term, in_order, operand, operands_of
from .edges import Edges, check_rows, restore, sample_by_sample, with_trailing_dims

_OP = "propagate"  # The name that users know, for errors.
# By the number of results. Each takes MAX_OPERANDS optional tensors, the edges, a shape that the
# rows broadcast to at the least, and a program's text.
NATIVE_OPS = {n: native_op(f"_formula{n if n > 1 else ''}") for n in (1, 2, 3, 4)}
_ABSENT = (None,) * MAX_OPERANDS


class Formulas:
    """Several results of the same operands, made in as few passes over the edges as may be.

    Build it once, and call it as ``formulas(edges, *tensors)``, with a tensor for each of
    ``places``. All their rows broadcast to one shape, and every term has that shape. It is computed
    in float32, or in float64 if an operand, a result or a cast is. A node without edges and a
    skipped edge get 0. NaN wins an extremum, and tied edges share its gradient equally.

    The gradient of an operand at the source, like a result there, needs ``edges.by_source``, and
    groups the edges again if that is absent.
    """

    def __init__(self, results: Sequence[Result], places: Sequence[Place]) -> None:
        results, self._places = [_checked(r, len(places)) for r in results], tuple(places)
        steps = {term.step for term in in_order(result.term for result in results)}
        wide = "to_float64" in steps or any(r.dtype == torch.float64 for r in results)
        self._least_row = (1,) * max(len(result.row or ()) for result in results)
        self._wide = schedule(results, places, torch.float64)
        self._usual = self._wide if wide else schedule(results, places, torch.float32)
        # A lone call that sees every tensor finds the row and the precision by itself.
        first, *others = self._usual.launches
        self._is_whole = not others and len(first.operands) == len(places)

    def __call__(self, edges: Edges, *tensors: Tensor) -> list[Tensor]:
        if len(tensors) != len(self._places):
            raise invalid(_OP, f"the formula takes {len(self._places)} operands", len(tensors))
        if self._is_whole:
            return _run(self._usual, edges, tensors, ())
        rows = [_row_of(x.shape, place) for x, place in zip(tensors, self._places)]
        wide = any(x.dtype == torch.float64 for x in tensors)
        row = _broadcast([self._least_row, *rows])
        return _run(self._wide if wide else self._usual, edges, tensors, row)


class Formula:
    """``Formulas`` with one result, which a call returns. ``Result`` explains the arguments.

    Example:
        >>> from baracuda_torch import Graph
        >>> from baracuda_torch._ops.graph import edges_for
        >>> places = Place.SOURCE, Place.EDGE
        >>> formula = Formula(operand(0) + operand(1), places, Place.TARGET, dtype=torch.float32)
        >>> edges = edges_for("propagate", Graph.from_edges(torch.tensor([[0, 1], [1, 1]]), 2))
        >>> formula(edges, torch.tensor([1.0, 2.0]), torch.tensor([10.0, 20.0]))
        tensor([ 0., 33.])
    """

    def __init__(
        self,
        term: Term,
        places: Sequence[Place],
        into: Place,
        reduce: str = "sum",
        *,
        dtype: torch.dtype,
        row: tuple[int, ...] | None = None,
        zero_ties: bool = False,
    ) -> None:
        self._formulas = Formulas([Result(term, into, dtype, reduce, row, zero_ties)], places)

    def __call__(self, edges: Edges, *tensors: Tensor) -> Tensor:
        return self._formulas(edges, *tensors)[0]


def _checked(result: Result, operand_count: int) -> Result:
    if result.reduce not in ("sum", "mean", "max", "min"):
        raise invalid(_OP, "reduce must be 'sum', 'mean', 'max' or 'min'", repr(result.reduce))
    if result.reduce != "sum" and result.into in (Place.EDGE, Place.SHARED):
        raise invalid(_OP, "a result that is not at a node must be a sum", repr(result.reduce))
    check_dtype(_OP, "the result", result.dtype, FLOATS)
    for position in operands_of([result.term]):
        if not 0 <= position < operand_count:
            raise invalid(_OP, f"an operand's position must be below {operand_count}", position)
    return result if result.row is None else result._replace(row=tuple(result.row))


def _run(plan: Schedule, edges: Edges, given: Sequence[Any], row: Shape) -> list[Tensor]:
    tensors, other_way = list(given), None
    for program, operands, count, by_source, spans_row in plan.launches:
        if by_source and other_way is None:
            other_way = edges.reversed()
        made = _CALLS[count](
            *[tensors[i] for i in operands],
            *_ABSENT[len(operands) :],
            *(other_way if by_source and other_way else edges),
            row if spans_row else (),
            program,
        )
        tensors += (made,) if count == 1 else made
    return [tensors[i] for i in plan.results]


def _row_of(shape: Shape, place: Place) -> Shape:
    return shape if place is Place.SHARED else shape[1:]


def _broadcast(rows: Sequence[Shape]) -> tuple[int, ...]:
    """The shape that ``rows`` broadcast to, if they do."""
    sizes = [1] * max([len(row) for row in rows])
    for row in rows:
        for dim in range(-len(row), 0):
            if row[dim] != 1 and sizes[dim] == 1:
                sizes[dim] = row[dim]
    return tuple(sizes)


def _common_row(program: Program, row: Shape, rows: Sequence[Shape]) -> tuple[int, ...]:
    return _broadcast([row, *rows, *((1,) * len(r.row or ()) for r in program.results)])


class _Layout(NamedTuple):
    """What a call's derivatives depend on, beside its sizes.

    Attributes:
        program: with the precision that the call had.
        rows: each operand's, as a ``Result`` describes it.
    """

    program: Program
    dtypes: tuple[torch.dtype, ...]
    rows: tuple[tuple[int, ...], ...]


class _Adjoint:
    """The gradients of the ``wanted`` operands, from those of the ``given`` results.

    Attributes:
        needed: for each operand and each result, whether they read it.
    """

    def __init__(self, layout: _Layout, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> None:
        program, places = layout.program, derivatives.places_with_gradients(layout.program)
        self.layout, self.wanted = layout, wanted
        terms = derivatives.gradients(program, given)
        results = {
            i: Result(term, places[i], layout.dtypes[i], row=layout.rows[i])
            for i, term in enumerate(terms)
            if wanted[i] and term is not None
        }
        used = [(i, r) for i, r in enumerate(program.results) if given[i] and results]
        self._means = [i for i, result in used if result.reduce == "mean"]
        self._extrema = {i: result.zero_ties for i, result in used if result.is_extremum}
        ties = [derivatives.ties(program, i) for i in self._extrema]
        self._ties = schedule(ties, places, program.precision)
        self._gradients = schedule(list(results.values()), places, program.precision)
        self._receivers = tuple(results)
        read = operands_of(result.term for result in (*ties, *results.values()))
        self.needed = tuple(i in read for i in range(len(wanted) + len(given)))

    def __call__(self, edges: Edges, saved: list[Any], grads: Any, row: Shape) -> tuple[Any, ...]:
        count, grads = len(self.wanted), list(grads)
        if self._means:
            degrees = _degrees(edges, grads[self._means[0]], self.layout.program.precision)
            for i in self._means:
                grads[i] = grads[i] / with_trailing_dims(degrees, grads[i])
        if self._extrema:
            saved[count:] = _detached(saved[count:])
            all_ties = _run(self._ties, edges, _detached(saved) + grads, row)
            for (i, zero_ties), ties in zip(self._extrema.items(), all_ties):
                grads[i] = _shared_out(grads[i], ties, saved[count + i], zero_ties)
        results: list[Tensor | None] = [None] * MAX_OPERANDS
        for i, gradient in zip(self._receivers, _run(self._gradients, edges, saved + grads, row)):
            results[i] = gradient
        return tuple(results)


_adjoint = lru_cache(CACHED_PROGRAMS)(_Adjoint)


@lru_cache(CACHED_PROGRAMS)
def _tangents(program: Program, given: tuple[bool, ...]) -> Schedule:
    """The results' tangents, then the ties of each extremum."""
    ties = [derivatives.ties(program, i) for i, r in enumerate(program.results) if r.is_extremum]
    places = derivatives.places_with_tangents(program)
    return schedule(derivatives.tangents(program, given) + ties, places, program.precision)


def _prepare(
    text: str, row: Shape, wanted: tuple[bool, ...], *operands: tuple[Shape, torch.dtype]
) -> tuple[_Adjoint, Shape]:
    """The backward pass of a call with operands of these rows and dtypes, and the call's row."""
    program, rows, dtypes = read_program(text), [x[0] for x in operands], [x[1] for x in operands]
    if torch.float64 in (*dtypes, *(result.dtype for result in program.results)):
        program = program._replace(precision=torch.float64)
    kept = tuple(tuple(1 if size == 1 else -1 for size in row) for row in rows)
    layout, given = _Layout(program, tuple(dtypes), kept), (True,) * len(program.results)
    return _adjoint(layout, wanted[: len(operands)], given), _common_row(program, row, rows)


_prepared = lru_cache(CACHED_PROGRAMS)(_prepare)

_SUM_INTO_TARGETS = {
    dtype: Formula(operand(0), [Place.SHARED], Place.TARGET, dtype=dtype)
    for dtype in (torch.float32, torch.float64)
}


def _degrees(edges: Edges, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Each target's number of edges, or 1. Beside a DTensor it is one too."""
    return _SUM_INTO_TARGETS[dtype](edges, like.new_ones(())).clamp(min=1)


def _detached(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [x if x is None else x.detach() for x in tensors]


def _shared_out(total: Tensor, ties: Tensor, extremum: Tensor, zero_ties: bool) -> Tensor:
    return total / (ties + (extremum == 0) if zero_ties else ties.clamp(min=1))


class Evaluate(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        *edges, row, text = inputs[MAX_OPERANDS:]
        program = read_program(text)
        tensors = inputs[: len(program.places)]
        operands = [(_row_of(x.shape, at), x.dtype) for x, at in zip(tensors, program.places)]
        key: Any = text, tuple(row), ctx.needs_input_grad, *operands
        try:
            ctx.adjoint, ctx.row = _prepared(*key)
        except TypeError:  # A symbolic size has no hash.
            ctx.adjoint, ctx.row = _prepare(*key)
        outputs = (output,) if isinstance(output, Tensor) else output
        kept = [x if r.is_extremum or r.kept else None for x, r in zip(outputs, program.results)]
        Edges(*edges).save(ctx, *tensors, *kept, needed=ctx.adjoint.needed)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        edges, *saved = restore(ctx)
        adjoint, given = ctx.adjoint, tuple([grad is not None for grad in grads])
        if False in given:
            adjoint = _adjoint(adjoint.layout, adjoint.wanted, given)
        return adjoint(edges, saved, grads, ctx.row)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        edges, *saved = restore(ctx)
        program = ctx.adjoint.layout.program
        count, results = len(program.places), program.results
        plan = _tangents(program, tuple(x is not None for x in tangents[:count]))
        extrema = _detached(saved[count:])
        tensors = [*map(primal, saved[:count]), *extrema, *tangents[:count]]
        made = _run(plan, edges, tensors, ctx.row)
        for i, result in enumerate(results):
            if result.is_extremum:
                ties = made.pop(len(results)).detach()
                made[i] = _shared_out(made[i], ties, extrema[i], result.zero_ties).to(result.dtype)
        return made[0] if len(made) == 1 else tuple(made)


def _result_shape(result: Result, row: Shape, edges: Edges) -> Shape:
    if result.row is not None:
        last = row[len(row) - len(result.row) :]
        row = [1 if wanted == 1 else size for wanted, size in zip(result.row, last)]
    return row if result.into is Place.SHARED else (_row_count(edges, result.into), *row)


def _row_count(edges: Edges, place: Place) -> int:
    if place is Place.EDGE:
        return edges.sources.shape[0]
    return edges.num_sources if place is Place.SOURCE else edges.num_targets


def _fake(*args: Any) -> Any:
    edges, (least_row, text) = Edges(*args[MAX_OPERANDS:-2]), args[-2:]
    program = read_program(text)
    for i, (x, place) in enumerate(zip(args, program.places)):
        if x is None:
            rule = f"the formula takes {len(program.places)} operands"
            raise invalid(_OP, rule, f"None for operand {i}")
        check_dtype(_OP, f"operand {i}", x.dtype, FLOATS)
        if place is not Place.SHARED:
            check_rows(_OP, f"operand {i}", x, _row_count(edges, place), f"{place.value}s")
    rows = [_row_of(x.shape, place) for x, place in zip(args, program.places)]
    row = _common_row(program, least_row, rows)
    for i, own in enumerate(rows):
        for dim in range(-1, -len(own) - 1, -1):
            if own[dim] != 1:
                rule = (
                    f"the rows of operand {i} must broadcast against size {row[dim]} in dim {dim}"
                )
                check(own[dim] == row[dim], _OP, rule, f"shape {list(args[i].shape)}")
    outputs = [
        edges.sources.new_empty(_result_shape(result, row, edges), dtype=result.dtype)
        for result in program.results
    ]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _batched(op: Any, info: Any, in_dims: Any, args: tuple[Any, ...]) -> Any:
    """On one graph, the batch becomes the first dim of the row."""
    *edges, row, text = args[MAX_OPERANDS:]
    if any(dim is not None for dim in in_dims[MAX_OPERANDS:-2]):
        return sample_by_sample(op, info, in_dims[:-2], args)
    program, tensors = read_program(text), list(args[:MAX_OPERANDS])
    rows = [_row_of(sample_shape(*x), at) for *x, at in zip(tensors, in_dims, program.places)]
    row = _common_row(program, row, rows)
    for i, place in enumerate(program.places):
        if in_dims[i] is not None:
            first = int(place is not Place.SHARED)
            if tensors[i].dim() == first:
                raise invalid(_OP, f"operand {i} must have at least 1 dim", "shape []")
            x = tensors[i].movedim(in_dims[i], first)
            padding = [1] * (len(row) - len(rows[i]))
            tensors[i] = x.reshape(*x.shape[: first + 1], *padding, *rows[i])
    lacking = [0 if r.row is None else len(row) - len(r.row) for r in program.results]
    results = tuple(
        r if r.row is None else r._replace(row=(-1, *[1] * count, *r.row))
        for r, count in zip(program.results, lacking)
    )
    made = op(*tensors, *edges, (info.batch_size, *row), program._replace(results=results).text())
    dims = tuple(int(result.into is not Place.SHARED) for result in results)
    outputs = tuple(
        x.flatten(dim, dim + count)
        for x, dim, count in zip((made,) if len(dims) == 1 else made, dims, lacking)
    )
    return (outputs[0], dims[0]) if len(dims) == 1 else (outputs, dims)


_CALLS = {count: bind(op, Evaluate) for count, op in NATIVE_OPS.items()}
for _op in NATIVE_OPS.values():
    fake(_op)(_fake)
    vmap_rule(_op)(lambda info, in_dims, *args, op=_op: _batched(op, info, in_dims, args))
    sharding_rule(_op, "formula_on_edges")
