"""From the many spellings of a pointwise call to the one step of an expression."""

from typing import Any

import torch

from ..steps import STEPS
from ..tracing.calls import INPLACE_FLAG, LOGICAL
from ..tracing.trace import Value

Step = tuple[str, tuple[Any, ...]]  # Operands are values, numbers and other steps.

_REQUIRED = object()
_BINARY = {"other": _REQUIRED}
# The parameters after the first, with their defaults. A step that is not here takes only tensors.
_PARAMETERS: dict[str, dict[str, Any]] = {
    **{name: {**_BINARY, "alpha": 1} for name in ("add", "sub", "rsub")},
    **{name: {} if name.endswith("not") else _BINARY for name in LOGICAL},
    "div": {**_BINARY, "rounding_mode": None},
    "pow": {"exponent": _REQUIRED},
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
    "gelu": {"approximate": "none"},
    "softplus": {"beta": 1.0, "threshold": 20.0},
    "clamp": {"min": None, "max": None},
    "clamp_min": {"min": _REQUIRED},
    "clamp_max": {"max": _REQUIRED},
    "where": {"input": _REQUIRED, "other": _REQUIRED},
    "masked_fill": {"mask": _REQUIRED, "value": _REQUIRED},
}


def settings_of(step: str) -> int:
    """How many of its last operands are numbers that are built into the kernel's formula."""
    return STEPS[step].settings


def _parameters(name: str) -> dict[str, Any]:
    if (parameters := _PARAMETERS.get(name)) is None:
        names = ["other", *map(str, range(2, STEPS[name].arity))][: STEPS[name].arity - 1]
        parameters = dict.fromkeys(names, _REQUIRED)
    return {**parameters, "inplace": False} if name in INPLACE_FLAG else parameters


def step_of(value: Value) -> Step | None:
    """What a call of one of ``calls.POINTWISE`` computes, or None for a rare form of it."""
    name, parameters = value.name, _parameters(value.name)
    if not 0 < len(value.args) <= len(parameters) + 1 or value.kwargs.keys() - parameters.keys():
        return None
    x = value.args[0]
    given = {**parameters, **dict(zip(parameters, value.args[1:])), **value.kwargs}
    given.pop("inplace", None)
    if _REQUIRED in given.values() or given.pop("rounding_mode", None):
        return None
    if name in ("add", "sub", "rsub"):
        if len(value.args) > 2:
            return None
        other, alpha = given.values()
        if name == "rsub":
            name, x, other = "sub", other, x
        return name, (x, other if alpha == 1 else ("mul", (other, alpha)))
    if name == "gelu":
        return "gelu_tanh" if given["approximate"] == "tanh" else "gelu", (x,)
    if name == "clamp":
        for bound in ("min", "max"):
            x = x if given[bound] is None else (f"clamp_{bound}", (x, given[bound]))
        return x
    if name == "masked_fill":
        return "where", (given["mask"], given["value"], x)
    if name in LOGICAL:  # A comparison is 1 or 0.
        if any(type(y) is not Value or y.dtype != torch.bool for y in (x, *given.values())):
            return None
        if name.endswith("not"):
            return "eq", (x, 0)
        return "mul" if name.endswith("and") else "maximum", (x, given["other"])
    return name, (x, *given.values())
