"""Matches the keywords of ``propagate`` to the parameters of its message.

It reads the message's code, since Dynamo cannot follow ``inspect.signature`` for a local function.
"""

from collections.abc import Collection
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._core.tracing import check_same_size
from .._errors import invalid
from .edges import Edges, row_count
from .propagate_rows import OP, SOURCE, TARGET


def bind_arguments(
    message: Any, keywords: dict[str, Any], edges: Edges
) -> tuple[CodeType, dict[str, Any]]:
    """The message's code and arguments. A parameter that gets rows has their table."""
    function, taken, preset = _unwrapped(message)
    code = function.__code__
    if is_dynamo_compiling():  # Which cannot read the defaults. The call will miss an argument.
        names = _given(code, taken, code.co_varnames, tuple(keywords))
    else:
        first = code.co_argcount - len(function.__defaults__ or ())
        optional = *code.co_varnames[first : code.co_argcount], *(function.__kwdefaults__ or ())
        names = _given_once(code, taken, optional + preset, tuple(keywords))
    return code, {
        name: _table(name, keywords, edges) if name.endswith((SOURCE, TARGET)) else keywords[name]
        for name in names
    }


def _unwrapped(message: Any) -> tuple[FunctionType, int, tuple[str, ...]]:
    """The function inside, how many of its first parameters are taken, and the preset ones."""
    if isinstance(message, FunctionType):
        inner = message.__wrapped__ if hasattr(message, "__wrapped__") else None
        return (message, 0, ()) if inner is None else _unwrapped(inner)
    if isinstance(message, MethodType):
        function, taken, preset = _unwrapped(message.__func__)
        return function, taken + 1, preset
    if isinstance(message, partial):
        function, taken, preset = _unwrapped(message.func)
        return function, taken + len(message.args), (*preset, *message.keywords)
    if isinstance(message, nn.Module):
        return _unwrapped(message.forward)
    if callable(message) and isinstance(message.__call__, MethodType):
        return _unwrapped(message.__call__)
    rule = "message must be a module, or a function written in Python"
    raise invalid(OP, rule, type(message).__name__)


def _keyword_of(name: str) -> str:
    return name[:-2] if name.endswith((SOURCE, TARGET)) else name


def _given(
    code: CodeType, taken: int, optional: Collection[str], keywords: tuple[str, ...]
) -> tuple[str, ...]:
    """The parameters that get an argument."""
    parameters = list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    parameters = parameters[min(taken, code.co_argcount) :]
    if code.co_posonlyargcount > taken:
        raise invalid(OP, "message must take its parameters by name", f"{parameters[0]}, /")
    names = tuple([name for name in parameters if _keyword_of(name) in keywords])
    for name in parameters:
        if name not in names and name not in optional:
            rule = f"the parameter {name} of message needs the keyword {_keyword_of(name)}"
            raise invalid(OP, rule, list(keywords))
    for keyword in keywords:
        if keyword not in [_keyword_of(name) for name in names]:
            rule = f"every keyword must be used by the parameters of message, {parameters}"
            raise invalid(OP, rule, keyword)
    return names


_given_once = lru_cache(maxsize=1024)(_given)


def _table(name: str, keywords: dict[str, Any], edges: Edges) -> Tensor | None:
    keyword, is_target = name[:-2], name.endswith(TARGET)
    table = keywords[keyword]
    if isinstance(table, (tuple, list)) and len(table) == 2:
        table = table[1 if is_target else 0]
    if table is None:
        return None
    if not isinstance(table, Tensor):
        raise invalid(OP, f"{keyword} must be a tensor or a pair of tensors", type(table).__name__)
    if table.device != edges.sources.device:
        rule = f"{keyword} must be on the graph's device, {edges.sources.device}"
        raise invalid(OP, rule, table.device)
    count, end = (edges.num_targets, "targets") if is_target else (edges.num_sources, "sources")
    rows = row_count(OP, keyword, table)
    if type(rows) is not int or type(count) is not int or rows != count:
        check_same_size(OP, f"{keyword} must have a row for each of the {{}} {end}", rows, count)
    return table
