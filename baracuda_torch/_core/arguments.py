"""Checks and converts sizes, numbers and ids before they reach a kernel."""

import operator
from math import inf, nextafter
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from .._errors import invalid
from .checks import INDICES
from .tracing import is_traced_size, plain_number

Number = bool | int | float

_INT64_MIN, _INT64_MAX = -(2**63), 2**63 - 1


def checked_size(op: str, name: str, size: Any) -> int:
    """``size`` as a Python int. A symbolic or traced size is left for the kernel to check."""
    if type(size) is not int:
        size = plain_number(size)
        if isinstance(size, torch.SymInt) or is_traced_size(size):
            return size
        try:
            size = size if type(size) is int else operator.index(size)
        except TypeError:
            raise invalid(op, f"{name} must be an integer", repr(size)) from None
    if not torch.compiler.is_dynamo_compiling() and not 0 <= size <= _INT64_MAX:
        raise invalid(op, f"{name} must not be negative, nor over 2**63 - 1", size)
    return size


def split_scalar(op: str, name: str, value: Any) -> tuple[float, int | None]:
    """A number as the native operators take it: a double, or an exact int64 that overrides it."""
    if type(value) is int and _INT64_MIN <= value <= _INT64_MAX:
        return 0.0, value
    value = plain_number(value)
    if isinstance(value, float):
        return value, None
    if isinstance(value, torch.SymInt):
        return 0.0, value  # type: ignore[return-value]
    if isinstance(value, (Integral, torch.SymBool)):
        value = int(value)
        if _INT64_MIN <= value <= _INT64_MAX:
            return 0.0, value
        if value < 0:  # Must not round to -2**63, which int64 can hold.
            value = min(value, nextafter(_INT64_MIN, -inf))
    if not isinstance(value, (Real, torch.SymFloat)):
        raise invalid(op, f"{name} must be a real number", type(value).__name__)
    try:
        return float(value), None
    except OverflowError:
        raise invalid(op, f"{name} must fit float64", value) from None


def check_id_dtype(op: str, ids: Tensor, name: str = "ids") -> None:
    if not isinstance(ids, Tensor):
        raise invalid(op, f"{name} must be a tensor", type(ids).__name__)
    if ids.dtype not in INDICES:
        raise invalid(op, f"{name} must be int32 or int64", ids.dtype)
