"""Joins the formulas that reduce one message, so that they share each pass over the edges."""

import operator
from typing import NamedTuple

from ..._ops.formula import Formulas
from ..program import Place, Result
from ..terms import operand, substituted
from ..tracing.trace import Value


class FormulaCall(NamedTuple):
    """A value's function until ``with_merged_formulas``. Its arguments are edges and operands."""

    result: Result
    places: tuple[Place, ...]
    row: tuple[int, ...]
    has_gradient: bool


def with_merged_formulas(calls: list[Value]) -> list[Value]:
    """The same calls in an order that still works, with a kernel for each ``FormulaCall``."""
    groups: list[list[Value]] = []
    open_groups: list[list[Value]] = []
    for call in calls:
        if call.has_effect:  # Nothing moves past it.
            open_groups = []
        if isinstance(call.function, FormulaCall):
            group = next((x for x in open_groups if _may_join(call, x, groups)), None)
            if group is None:
                groups.append(group := [])
                open_groups.append(group)
            group.append(call)
    for group in groups:
        _merge(group)
    ordered: dict[Value, None] = {}
    for call in calls:
        _put_after_inputs(call, ordered)
    return list(ordered)


def _may_join(call: Value, group: list[Value], groups: list[list[Value]]) -> bool:
    ours, theirs = (_kind(x) for x in (call, group[0]))
    shares_operands = any({*call.args[1:]} & {*other.args[1:]} for other in group)
    if ours != theirs or ours[0] is Place.EDGE or not shares_operands:
        return False
    # A merged call needs the inputs of all its members.
    needed, waiting = set(), list(call.inputs)
    while waiting:
        if (x := waiting.pop()) not in needed:
            needed.add(x)
            waiting += (*x.inputs, *next((g for g in groups if x in g), ()))
    return needed.isdisjoint(group)


def _kind(call: Value) -> tuple[object, ...]:
    assert isinstance(call.function, FormulaCall)
    result, _, row, has_gradient = call.function
    return result.into, row, has_gradient


def _merge(group: list[Value]) -> None:
    """Turn each call into one result of a new call."""
    positions: dict[tuple[Value, Place], int] = {}
    results: list[Result] = []
    for call in group:
        assert isinstance(call.function, FormulaCall)
        result, places, *_ = call.function
        renumbered = {
            operand(i): operand(positions.setdefault(key, len(positions)))
            for i, key in enumerate(zip(call.args[1:], places))
        }
        results.append(result._replace(term=substituted([result.term], renumbered)[0]))
    tensors, places = zip(*positions)
    merged = Value("formulas", Formulas(results, places), (group[0].args[0], *tensors), {}, None)
    for index, call in enumerate(group):
        call.function, call.args, call.inputs = operator.getitem, (merged, index), [merged]


def _put_after_inputs(call: Value, ordered: dict[Value, None]) -> None:
    if call.function is not None and call not in ordered:
        for x in call.inputs:
            _put_after_inputs(x, ordered)
        ordered[call] = None
