"""The range of ids: where it ends, how many bits it takes, and what becomes of an id outside."""

import operator
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from .arguments import check_id_dtype, checked_size
from .torch_private import is_exporting

INT32_LIMIT = 2**31 - 1  # From this count on, positions need int64. One value means "none".


class IdRule(Enum):
    """The values are those that the native operators take. Exported programs store them."""

    AS_SET = 0  # Skipped, or refused under `strict_ids`.
    STRICT = 1  # Refused, as by `torch.index_select`.
    WRAP = 2  # The same, but -1 is the last row, as in `x[ids]`.
    SKIP = 3


def checked_num_segments(op: str, ids: Tensor, num_segments: int | None) -> int:
    """None means the largest id + 1, which synchronises with the device."""
    size = _largest_id_plus_one(op, ids) if num_segments is None else num_segments
    return checked_size(op, "num_segments", size)


def _largest_id_plus_one(op: str, ids: Tensor) -> Any:
    check_id_dtype(op, ids)
    if torch.jit.is_tracing():  # A trace follows a tensor, but neither a number nor a branch.
        return torch.cat([ids.flatten(), ids.new_full((1,), -1)]).max().long() + 1
    return ids.max().clamp(min=-1).item() + 1 if ids.numel() else 0


def needs_int64(num_rows: int, num_segments: int) -> bool:
    if torch.jit.is_tracing():  # A replay with more rows than int32 can number is refused.
        num_rows, num_segments = operator.index(num_rows), operator.index(num_segments)
    if not torch.compiler.is_compiling():
        return bool(num_rows >= INT32_LIMIT or num_segments >= INT32_LIMIT)
    from torch.fx.experimental import symbolic_shapes  # Slow to import, and loaded by now.

    fits = (num_rows < INT32_LIMIT) & (num_segments < INT32_LIMIT)
    if is_exporting():  # A guard would put a ceiling on the program's sizes.
        return not symbolic_shapes.statically_known_true(fits)
    return not symbolic_shapes.guard_or_false(fits)
