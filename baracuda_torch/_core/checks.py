"""The native library's checks of arguments, in its words, for fake kernels and batching rules.

Each takes the operator's name and the argument's, as its namesake in ``csrc/binding`` does.
"""

from typing import Any

import torch
from torch import Tensor

from .._errors import invalid, unsupported
from .shapes import Shape, id_count
from .torch_private import require

DTypes = tuple[torch.dtype, ...]

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
NUMBERS = (*FLOATS, *INDICES)
ALL_DTYPES = (*FLOATS, torch.int8, torch.int16, *INDICES, torch.uint8, torch.bool)
# What an operator takes if it only moves elements.
MOVABLE_DTYPES = (
    *ALL_DTYPES,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check(condition: Any, op: str, rule: str, value: object) -> None:
    """Raise ``invalid(op, rule, value)`` unless ``condition``, which may be symbolic, holds."""
    require(condition, lambda: str(invalid(op, rule, value)))


def check_dtype(op: str, name: str, dtype: torch.dtype, allowed: DTypes) -> None:
    if dtype not in allowed:
        *first, last = map(dtype_name, ALL_DTYPES if allowed is MOVABLE_DTYPES else allowed)
        if allowed is MOVABLE_DTYPES:
            first[: len(FLOATS)] = ["a float of 8 to 64 bits"]
        rule = f"the dtype of {name} must be {', '.join(first)} or {last}"
        raise unsupported(op, rule, dtype_name(dtype))


def check_same_dtype(op: str, **pair: Tensor) -> None:
    first, second = (dtype_name(x.dtype) for x in pair.values())
    if first != second:
        raise invalid(op, f"{' and '.join(pair)} must have the same dtype", f"{first} and {second}")


def check_shape(op: str, name: str, shape: Shape, expected: Shape) -> None:
    for holds in (len(shape) == len(expected), *(a == b for a, b in zip(shape, expected))):
        check(holds, op, f"{name} must have shape {list(expected)}", list(shape))


def check_same_columns(op: str, dim: int, **pair: Shape) -> None:
    """The two shapes are equal, but for ``dim``, which counts from the front."""
    first, second = pair.values()
    rule = f"{' and '.join(pair)} must have the same shape but for dim {dim}"
    sizes = (a == b for d, (a, b) in enumerate(zip(first, second)) if d != dim)
    for holds in (max(len(first), 1) == max(len(second), 1), *sizes):
        check(holds, op, rule, f"{list(first)} and {list(second)}")


def check_id_list(op: str, name: str, ids: Tensor) -> None:
    check_dtype(op, name, ids.dtype, INDICES)
    id_count(op, ids.shape, name)


def check_not_negative(op: str, name: str, size: int) -> None:
    check(size >= 0, op, f"{name} must not be negative", size)


def check_grouping(op: str, grouping: Tensor | None, ids: Tensor) -> None:
    if grouping is not None:
        check_dtype(op, "grouping", grouping.dtype, INDICES)
        check_shape(op, "grouping", grouping.shape, (2, ids.numel()))


def check_positions_fit(op: str, dtype: torch.dtype, length: int) -> None:
    # A symbolic length is left to the kernel: a guard would put a ceiling on exported sizes.
    if dtype == torch.int32 and isinstance(length, int) and length > 2**31:
        raise invalid(op, "int32 indices hold rows of at most 2^31 elements", f"a row of {length}")


def can_ask_the_kernel(x: Tensor) -> bool:
    """Whether ``x`` is a plain meta tensor, so that a check can be left to an empty CPU call.

    Traced code needs no such check: its kernel will run, and make it.
    """
    return type(x) is Tensor and not torch.compiler.is_compiling()
