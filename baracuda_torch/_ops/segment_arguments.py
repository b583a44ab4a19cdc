"""How a function hands plain ids or a ``Segments`` to its operator."""

import torch
from torch import Tensor

from .._core.ids import checked_num_segments
from .._core.shapes import size_along
from .._core.tracing import check_same_size, plain_number
from .segments import Segments


def names_public_op(ids: Tensor | Segments) -> bool:
    """Whether a function should call its public operator, so that a traced graph records that.

    Eager calls skip it to save host time, and its schema has no room for a ``Segments``.
    """
    return torch.compiler.is_compiling() and not isinstance(ids, Segments)


def unpack(
    ids: Tensor | Segments, deterministic: bool | None
) -> tuple[Tensor, Tensor | None, bool]:
    """The ids, grouping and determinism that a native operator takes."""
    if isinstance(ids, Segments):
        return ids._ids, ids._trusted_grouping(), True
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    return ids, None, deterministic


def resolve_num_segments(op: str, ids: Tensor | Segments, num_segments: int | None) -> int:
    """Settle a segment function's optional ``num_segments``."""
    if not isinstance(ids, Segments):
        return checked_num_segments(op, ids, num_segments)
    if num_segments is not None:
        rule = "num_segments must be the Segments' {}"
        check_same_size(op, rule, plain_number(num_segments), ids._num_segments)
    return ids._num_segments


def check_table(op: str, table: Tensor, dim: int, segments: Segments) -> None:
    """Refuse a tensor that does not have one row for each segment."""
    rule = "the table must have the Segments' size {} along dim"
    check_same_size(op, rule, size_along(op, table.shape, dim), segments._num_segments)
