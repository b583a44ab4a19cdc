"""From the many spellings of a pointwise call to the one step of an expression."""

from typing import Any

from torch import Tensor

from ..tracing.trace import Value

Step = tuple[str, tuple[Any, ...]]  # Operands are values, numbers and other steps.

_REQUIRED = object()
_BINARY = {"other": _REQUIRED}
# The parameters after the first, with their defaults. A call that is not here has none.
_PARAMETERS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("mul", "minimum", "maximum", "gt", "ge", "lt", "le", "eq", "ne"), _BINARY),
    **{name: {**_BINARY, "alpha": 1} for name in ("add", "sub")},
    **{name: {"inplace": False} for name in ("relu", "silu")},
    "div": {**_BINARY, "rounding_mode": None},
    "pow": {"exponent": _REQUIRED},
    "leaky_relu": {"negative_slope": 0.01, "inplace": False},
    "elu": {"alpha": 1.0, "inplace": False},
    "gelu": {"approximate": "none"},
    "softplus": {"beta": 1.0, "threshold": 20.0},
    "clamp": {"min": None, "max": None},
    "clamp_min": {"min": _REQUIRED},
    "clamp_max": {"max": _REQUIRED},
    "where": {"input": _REQUIRED, "other": _REQUIRED},
    "masked_fill": {"mask": _REQUIRED, "value": _REQUIRED},
}
# Every operand of these after the first is a number that is built into the kernel's formula.
WITH_CONSTANTS = {"pow", "leaky_relu", "elu", "softplus", "clamp_min", "clamp_max"}


def step_of(value: Value) -> Step | None:
    """What a call of one of ``calls.POINTWISE`` computes, or None for a rare form of it."""
    name, parameters = value.name, _PARAMETERS.get(value.name, {})
    if value.function is Tensor.where:
        parameters = {"condition": _REQUIRED, "other": _REQUIRED}
    if not 0 < len(value.args) <= len(parameters) + 1 or value.kwargs.keys() - parameters.keys():
        return None
    x = value.args[0]
    given = {**parameters, **dict(zip(parameters, value.args[1:])), **value.kwargs}
    given.pop("inplace", None)
    if _REQUIRED in given.values() or given.pop("rounding_mode", None):
        return None
    if name in ("add", "sub"):
        if len(value.args) > 2:
            return None
        other, alpha = given.values()
        return name, (x, other if alpha == 1 else ("mul", (other, alpha)))
    if name == "gelu":
        return "gelu_tanh" if given["approximate"] == "tanh" else "gelu", (x,)
    if name == "clamp":
        for bound in ("min", "max"):
            x = x if given[bound] is None else (f"clamp_{bound}", (x, given[bound]))
        return x
    if name == "masked_fill":
        return "where", (given["mask"], given["value"], x)
    if value.function is Tensor.where:
        return "where", (given["condition"], x, given["other"])
    return name, (x, *given.values())
