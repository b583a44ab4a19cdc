"""Ids, and ``Segments``: ids grouped once for many calls."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import check_id_dtype, checked_size
from .._core.ids import checked_num_segments, needs_int64
from .._core.shapes import id_count
from .._core.stored import check_format_version, in_legacy_load, is_loaded, usable_in_training
from .._core.tracing import dispatch
from .._errors import invalid
from .grouping import group_offsets_op, group_op, offsets_op, sort_keys

_FORMAT_VERSION = 1


def check_ids(ids: Tensor, size: int) -> None:
    """Raise if an operator would skip any of ``ids``. Synchronises with the device.

    Raises:
        InvalidProblemError: an id is outside ``[0, size)``. Names the first, and its position.

    Example:
        >>> check_ids(torch.tensor([0, 2, 1]), 3)
    """
    check_id_dtype("check_ids", ids)
    size = checked_size("check_ids", "size", size)
    largest = min(size - 1, torch.iinfo(ids.dtype).max)  # A larger bound would wrap around.
    skipped = ((ids < 0) | (ids > largest)).flatten()
    if skipped.any():
        position = int(skipped.to(torch.uint8).argmax())
        found = f"{int(ids.flatten()[position])} at position {position}"
        raise invalid("check_ids", f"ids must be in [0, {size})", found)


@dataclass(frozen=True, eq=False, repr=False)
class Segments:
    """Ids grouped by segment once, for reuse in every layer and step, forward and backward.

    Build one with :meth:`from_ids` or :meth:`from_offsets`. The segment functions take it in place
    of ``segment_ids`` and ``num_segments``, and ``index_add`` and ``index_select`` in place of
    ``index``; those calls are deterministic. It holds its own copy of the ids, saves with
    ``torch.save``, loads with ``weights_only=True``, and passes into compiled and exported code.

    Example:
        >>> from baracuda_torch import segment_sum
        >>> segments = Segments.from_ids(torch.tensor([1, 0, 1]), 2)
        >>> segment_sum(torch.tensor([1.0, 2.0, 3.0]), segments)
        tensor([2., 4.])
    """

    _ids: Tensor
    _grouping: Tensor
    _num_segments: int
    # Not a field. True for one that was loaded before its tensors had values, until its first use.
    _awaits_check = False

    @staticmethod
    def from_ids(ids: Tensor, num_segments: int | None = None) -> Segments:
        """Group 1-D ids, given in any order. Ids outside ``[0, num_segments)`` are skipped.

        ``num_segments=None`` means the largest id + 1, and synchronises with the device.
        """
        check_id_dtype("Segments.from_ids", ids)
        num_rows = id_count("Segments.from_ids", ids.shape)
        num_segments = checked_num_segments("Segments.from_ids", ids, num_segments)
        wide = needs_int64(num_rows, num_segments)
        with usable_in_training():
            ids = ids.reshape(num_rows).clone()
            return Segments(ids, dispatch(group_op, ids, num_segments, wide), num_segments)

    @staticmethod
    def from_offsets(offsets: Tensor, num_rows: int) -> Segments:
        """Segment ``k`` is rows ``offsets[k]`` up to ``offsets[k + 1]``; other rows are skipped.

        ``offsets`` must ascend. Checking that would synchronise, so offsets that do not give
        unspecified segments, though never an access out of bounds.
        """
        check_id_dtype("Segments.from_offsets", offsets, "offsets")
        num_rows = checked_size("Segments.from_offsets", "num_rows", num_rows)
        num_segments = id_count("Segments.from_offsets", offsets.shape) - 1
        wide = needs_int64(num_rows, num_segments)
        with usable_in_training():
            ids, grouping = dispatch(group_offsets_op, offsets, num_rows, wide)
        return Segments(ids, grouping, num_segments)

    @property
    def num_segments(self) -> int:
        return self._num_segments

    @property
    def num_rows(self) -> int:
        """How many rows the data must have, skipped ones included."""
        return self._ids.shape[0]

    @property
    def order(self) -> Tensor:
        """All rows as int64, by segment and then ascending; the skipped ones come last.

        ``order[offsets[k]:offsets[k + 1]]`` are the rows of segment ``k``. Like ``offsets`` and
        ``counts`` it is a new tensor on each use, so editing it leaves the segments alone.
        """
        return self._trusted_grouping()[1].to(torch.int64, copy=True)

    @property
    def offsets(self) -> Tensor:
        """Where each segment starts in ``order``, and then where the last one ends, as int64."""
        return dispatch(offsets_op, self._trusted_grouping(), self._num_segments)

    @property
    def counts(self) -> Tensor:
        """How many rows each segment has, as int64."""
        offsets = self.offsets
        return offsets[1:] - offsets[:-1]

    @property
    def device(self) -> torch.device:
        return self._ids.device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Segments:
        """The same segments on ``device``, without grouping again."""
        with usable_in_training():
            ids = self._ids.to(device=device, non_blocking=non_blocking)
            grouping = self._trusted_grouping().to(device=device, non_blocking=non_blocking)
        return Segments(ids, grouping, self._num_segments)

    def _trusted_grouping(self) -> Tensor:
        if self._awaits_check and not torch.compiler.is_compiling():
            _check_loaded(self._ids, self._grouping, self._num_segments)
            object.__setattr__(self, "_awaits_check", False)
        return self._grouping

    def __repr__(self) -> str:
        sizes = f"num_rows={self.num_rows}, num_segments={self.num_segments}"
        return f"Segments({sizes}, device='{self.device}')"

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": _FORMAT_VERSION,
            "ids": self._ids,
            "grouping": self._grouping,
            "num_segments": self._num_segments,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format_version("Segments", state, _FORMAT_VERSION)
        fields = {name: state.get(name) for name in ("ids", "grouping", "num_segments")}
        _check_loaded(**fields)
        for name, value in fields.items():
            object.__setattr__(self, f"_{name}", value)
        if in_legacy_load():
            object.__setattr__(self, "_awaits_check", True)


# Files name the class by its public path, which stays when this module moves.
Segments.__module__ = "baracuda_torch"
torch.serialization.add_safe_globals([Segments])
torch.export.register_dataclass(Segments, serialized_type_name="baracuda_torch.Segments")


def skipping_segments(ids: Tensor, num_segments: int) -> Segments:
    """Segments of 1-D ids that are out of range on purpose, which strict ids must not refuse."""
    wide = needs_int64(ids.shape[0], num_segments + 1)
    grouping = dispatch(group_op, sort_keys(ids, num_segments), num_segments + 1, wide)
    return Segments(ids, grouping, num_segments)


def _check_loaded(ids: Any, grouping: Any, num_segments: Any) -> None:
    """The kernels trust a grouping, so one from a damaged file would give wrong numbers."""
    check_id_dtype("Segments", ids)
    check_id_dtype("Segments", grouping, "the grouping")
    num_segments = checked_size("Segments", "num_segments", num_segments)
    if ids.dim() != 1 or grouping.shape != (2, *ids.shape) or grouping.device != ids.device:
        rule = "the saved ids must be 1-D, and the grouping two such rows on their device"
        raise invalid("Segments", rule, f"shapes {list(ids.shape)} and {list(grouping.shape)}")
    if is_loaded(ids) and not _is_grouping_of(ids, grouping, num_segments):
        raise invalid("Segments", "the saved grouping must be that of the ids", "a damaged one")


def _is_grouping_of(ids: Tensor, grouping: Tensor, num_segments: int) -> bool:
    """Whether ``grouping`` is the stable sort of ``ids``, the skipped ones last."""
    keys, (sorted_ids, order) = sort_keys(ids, num_segments), grouping.long()
    if ((order < 0) | (order >= len(ids))).any():
        return False
    ascends = torch.where(sorted_ids.diff() == 0, order.diff(), sorted_ids.diff()) > 0
    return torch.equal(keys[order], sorted_ids) and bool(ascends.all())
