"""``propagate``: any message along a graph's edges. This file matches arguments to parameters."""

import inspect
from collections.abc import Callable, Hashable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._core.checks import check
from .._core.torch_private import is_jit_tracing
from .._errors import invalid, unsupported
from .edges import Edges
from .graph import Graph, edges_for
from .propagate_plans import call_message, run_planned
from .propagate_rows import OP, REDUCES, SOURCE, TARGET, on_real_rows

_MOST_SIGNATURES = 4096
_signatures: dict[Hashable, tuple[str, ...]] = {}  # `inspect.signature` takes longer than a launch.


def propagate(
    message: Callable[..., Tensor],
    graph: Graph,
    *,
    reduce: Literal["sum", "mean", "max", "min"] | None = "sum",
    must_fuse: bool = False,
    **tensors: Any,
) -> Tensor:
    """Gather rows for each edge, call ``message`` on them, and reduce the results at the targets.

    Pointwise steps, views, slices and sums within a row are fused, forward and backward, and make
    no tensor of edges x features. Any other step runs as ordinary PyTorch on real rows. A target
    without edges is 0, and a skipped edge adds nothing. Always deterministic.

    Args:
        message: a function or a module without side effects. Its parameter ``x_j`` gets the rows
            of the keyword ``x`` at each edge's source, and ``x_i`` those at its target. Any other
            parameter gets the keyword of its own name.
        reduce: in ``"max"`` and ``"min"`` NaN wins, and tied edges share the gradient equally.
            None returns the messages, in the order of the edges.
        must_fuse: raise :class:`UnsupportedError` for a step that would run on real rows.
        tensors: ``x`` may be a pair, for the sources and for the targets.

    Example:
        >>> graph = Graph.from_edges(torch.tensor([[0, 1, 2], [1, 2, 1]]), 3)
        >>> x, e = torch.tensor([1.0, 2.0, 4.0]), torch.tensor([-5.0, 1.0, 2.0])
        >>> propagate(lambda x_j, e: (x_j + e).relu(), graph, x=x, e=e)
        tensor([0., 6., 3.])
    """
    edges = edges_for(OP, graph)
    if not (reduce is None or isinstance(reduce, str)) or reduce not in REDUCES:
        raise invalid(OP, "reduce must be 'sum', 'mean', 'max', 'min' or None", repr(reduce))
    function = message.forward if isinstance(message, nn.Module) else message
    key = _signature_key(function), *tensors
    if key[0] is None or (names := _signatures.get(key)) is None:
        names = _given_parameters(function, tensors)
        if len(_signatures) > _MOST_SIGNATURES:
            _signatures.clear()
        _signatures[key] = names
    arguments = {name: _argument(name, tensors, edges) for name in names}

    def for_training() -> Edges:
        return graph._edges(any(name.endswith(SOURCE) for name in names))

    def unplanned() -> Tensor:
        return on_real_rows(
            message, arguments, for_training() if torch.is_grad_enabled() else edges, reduce
        )

    if is_jit_tracing():
        if must_fuse:
            raise unsupported(OP, "with must_fuse every step must fuse", "torch.jit.trace")
        return unplanned()
    return run_planned(
        (key, names),
        partial(call_message, names),
        (message, *arguments.values()),
        edges,
        reduce,
        must_fuse,
        for_training=for_training,
        unplanned=unplanned,
    )


def _signature_key(function: Any) -> Hashable:
    """Equal for functions with the same parameters, such as a lambda made anew. Or None."""
    is_bound = type(function) is MethodType
    plain = function.__func__ if is_bound else function
    if type(plain) is not FunctionType or plain.__dict__:  # It may wrap another.
        return None
    return plain.__code__, is_bound, len(plain.__defaults__ or ()), *(plain.__kwdefaults__ or ())


def _keyword_of(name: str) -> str:
    return name[:-2] if name.endswith((SOURCE, TARGET)) else name


def _given_parameters(function: Any, tensors: dict[str, Any]) -> tuple[str, ...]:
    """The parameters that get an argument. The others have defaults."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        rule = "message must be a function or a module with named parameters"
        raise invalid(OP, rule, type(function).__name__) from None
    names = []
    for name, parameter in parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.kind == parameter.POSITIONAL_ONLY:
            raise invalid(OP, "message must take its parameters by name", f"positional-only {name}")
        if _keyword_of(name) in tensors:
            names.append(name)
        elif parameter.default is parameter.empty:
            rule = f"the parameter {name} of message needs the keyword {_keyword_of(name)}"
            raise invalid(OP, rule, list(tensors))
    for keyword in tensors:
        if keyword not in [_keyword_of(name) for name in names]:
            rule = f"every keyword must be used by the parameters of message, {list(parameters)}"
            raise invalid(OP, rule, keyword)
    return tuple(names)


def _argument(name: str, tensors: dict[str, Any], edges: Edges) -> Any:
    """For a parameter that gets rows, their table."""
    if not name.endswith((SOURCE, TARGET)):
        return tensors[name]
    keyword, is_target = name[:-2], name.endswith(TARGET)
    table = tensors[keyword]
    if isinstance(table, (tuple, list)) and len(table) == 2:
        table = table[1 if is_target else 0]
    if table is None:
        return None
    if not isinstance(table, Tensor):
        raise invalid(OP, f"{keyword} must be a tensor or a pair of tensors", type(table).__name__)
    if table.device != edges.sources.device:
        raise invalid(OP, f"{keyword} must be on the graph's {edges.sources.device}", table.device)
    count, end = (edges.num_targets, "targets") if is_target else (edges.num_sources, "sources")
    if table.dim() == 0 or (fits := table.shape[0] == count) is not True:
        rule = f"{keyword} must have a row for each of the graph's {count} {end}"
        check(table.dim() > 0 and fits, OP, rule, f"shape {list(table.shape)}")
    return table
