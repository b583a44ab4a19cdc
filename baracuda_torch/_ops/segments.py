"""Ids, and ``Segments``: ids grouped once for many calls."""

from __future__ import annotations

import operator
import traceback
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.arguments import check_id_dtype, checked_size
from .._core.batching import sample_shape
from .._core.native import native_op
from .._core.register import fake, vmap_rule
from .._core.shapes import id_count, size_along
from .._core.torch_private import is_exporting
from .._core.tracing import check_same_size, dispatch, plain_number
from .._distributed import sharding_rule
from .._errors import invalid

_FORMAT_VERSION = 1
_INT32_LIMIT = 2**31 - 1

_group = native_op("_group")
_group_offsets = native_op("_group_offsets")
_offsets = native_op("_offsets")
_ids_from_offsets = native_op("_ids_from_offsets")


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


def needs_int64(num_rows: int, num_segments: int) -> bool:
    if torch.jit.is_tracing():  # A replay with more rows than int32 can number is refused.
        num_rows, num_segments = operator.index(num_rows), operator.index(num_segments)
    if not torch.compiler.is_compiling():
        return bool(num_rows >= _INT32_LIMIT or num_segments >= _INT32_LIMIT)
    from torch.fx.experimental import symbolic_shapes  # Slow to import, and loaded by now.

    fits = (num_rows < _INT32_LIMIT) & (num_segments < _INT32_LIMIT)
    if is_exporting():  # A guard would put a ceiling on the program's sizes.
        return not symbolic_shapes.statically_known_true(fits)
    return not symbolic_shapes.guard_or_false(fits)


def usable_in_training() -> AbstractContextManager[Any]:
    """Backward cannot save tensors made in inference mode, as by a validation pass's cache."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode(False)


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
        num_segments = resolve_num_segments("Segments.from_ids", ids, num_segments)
        wide = needs_int64(num_rows, num_segments)
        with usable_in_training():
            ids = ids.reshape(num_rows).clone()
            return Segments(ids, dispatch(_group, ids, num_segments, wide), num_segments)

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
            ids, grouping = dispatch(_group_offsets, offsets, num_rows, wide)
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
        return dispatch(_offsets, self._trusted_grouping(), self._num_segments)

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
        version = state.get("version")
        if version != _FORMAT_VERSION:
            rule = f"this release reads format version {_FORMAT_VERSION}"
            raise invalid("Segments", rule, f"version {version}")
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


def _sort_keys(ids: Tensor, num_segments: int) -> Tensor:
    """What a grouping is in the order of: the ids, with ``num_segments`` for the skipped ones."""
    ids = ids.long()
    return torch.where((ids >= 0) & (ids < num_segments), ids, num_segments)


def skipping_segments(ids: Tensor, num_segments: int) -> Segments:
    """Segments of 1-D ids that are out of range on purpose, which strict ids must not refuse."""
    wide = needs_int64(ids.shape[0], num_segments + 1)
    grouping = dispatch(_group, _sort_keys(ids, num_segments), num_segments + 1, wide)
    return Segments(ids, grouping, num_segments)


def in_legacy_load() -> bool:
    """PyTorch's file format from before 1.6 fills in tensors only after their owners are built."""
    return any(frame.f_code.co_name == "_legacy_load" for frame, _ in traceback.walk_stack(None))


def is_loaded(x: Tensor) -> bool:
    """Whether a tensor in the state of an object being unpickled has values to check."""
    return type(x) is Tensor and not x.is_meta and not in_legacy_load()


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
    keys, (sorted_ids, order) = _sort_keys(ids, num_segments), grouping.long()
    if ((order < 0) | (order >= len(ids))).any():
        return False
    ascends = torch.where(sorted_ids.diff() == 0, order.diff(), sorted_ids.diff()) > 0
    return torch.equal(keys[order], sorted_ids) and bool(ascends.all())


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
        size = _largest_id_plus_one(op, ids) if num_segments is None else num_segments
        return checked_size(op, "num_segments", size)
    if num_segments is not None:
        rule = "num_segments must be the Segments' {}"
        check_same_size(op, rule, plain_number(num_segments), ids._num_segments)
    return ids._num_segments


def _largest_id_plus_one(op: str, ids: Tensor) -> Any:
    check_id_dtype(op, ids)
    if torch.jit.is_tracing():  # A trace follows a tensor, but neither a number nor a branch.
        return torch.cat([ids.flatten(), ids.new_full((1,), -1)]).max().long() + 1
    return ids.max().clamp(min=-1).item() + 1 if ids.numel() else 0


def check_table(op: str, table: Tensor, dim: int, segments: Segments) -> None:
    """Refuse a tensor that does not have one row for each segment."""
    rule = "the table must have the Segments' size {} along dim"
    check_same_size(op, rule, size_along(op, table.shape, dim), segments._num_segments)


sharding_rule(_group, "replicated")
sharding_rule(_group_offsets, "replicated")
sharding_rule(_offsets, "replicated")
sharding_rule(_ids_from_offsets, "replicated")


@fake(_group)
def _group_fake(ids: Tensor, num_segments: int, wide: bool) -> Tensor:
    checks.check_id_list("Segments", "ids", ids)
    checks.check_not_negative("Segments", "num_segments", num_segments)
    return ids.new_empty((2, ids.numel()), dtype=torch.int64 if wide else torch.int32)


@vmap_rule(_group)
def _group_vmap(info: Any, in_dims: Any, ids: Tensor, num_segments: int, wide: bool) -> Any:
    ids = ids.movedim(in_dims[0], 0)
    return _group_each(torch.where(kept_ids(ids, num_segments), ids.long(), num_segments), wide), 0


def kept_ids(ids: Tensor, num_segments: int) -> Tensor:
    """Which ids are in range. A gather finds that, and so refuses the others if ids are strict."""
    ones = ids.new_ones(1, dtype=torch.bool).expand(num_segments)
    return torch.ops.baracuda.index_select(ones, 0, ids.flatten()).reshape(ids.shape)


def _group_each(keys: Tensor, wide: bool) -> Tensor:
    grouping = torch.stack(torch.ops.baracuda.msort(keys), 1)
    return grouping.to(torch.int64 if wide else torch.int32)


@fake(_ids_from_offsets)
def _ids_from_offsets_fake(offsets: Tensor, num_rows: int) -> Tensor:
    checks.check_id_list("Segments", "offsets", offsets)
    checks.check(
        offsets.numel() > 0, "Segments", "offsets must be one more than the segments", "none"
    )
    return offsets.new_empty((num_rows,), dtype=torch.int64)


@vmap_rule(_ids_from_offsets)
def _ids_from_offsets_vmap(info: Any, in_dims: Any, offsets: Tensor, num_rows: int) -> Any:
    # Laid end to end, the samples gain one segment each: the gap before the next sample.
    offsets = offsets.movedim(in_dims[0], 0).long().clamp(0, num_rows)
    period = id_count("Segments.from_offsets", offsets.shape[1:])
    starts = torch.arange(info.batch_size, device=offsets.device).unsqueeze(1) * num_rows
    ids = _ids_from_offsets((offsets + starts).flatten(), info.batch_size * num_rows)
    local = ids % period  # Takes -1 to the gap, too.
    return torch.where(local == period - 1, -1, local).reshape(info.batch_size, num_rows), 0


@fake(_group_offsets)
def _group_offsets_fake(offsets: Tensor, num_rows: int, wide: bool) -> tuple[Tensor, Tensor]:
    ids = _ids_from_offsets_fake(offsets, num_rows)
    return ids, _group_fake(ids, 0, wide)


@vmap_rule(_group_offsets)
def _group_offsets_vmap(info: Any, in_dims: Any, offsets: Tensor, num_rows: int, wide: bool) -> Any:
    ids, _ = _ids_from_offsets_vmap(info, in_dims, offsets, num_rows)
    num_segments = id_count("Segments.from_offsets", sample_shape(offsets, in_dims[0])) - 1
    return (ids, _group_each(_sort_keys(ids, num_segments), wide)), (0, 0)


@fake(_offsets)
def _offsets_fake(grouping: Tensor, num_segments: int) -> Tensor:
    checks.check_dtype("Segments", "grouping", grouping.dtype, checks.INDICES)
    return grouping.new_empty((num_segments + 1,), dtype=torch.int64)


@vmap_rule(_offsets)
def _offsets_vmap(info: Any, in_dims: Any, grouping: Tensor, num_segments: int) -> Any:
    # Laid end to end, the samples gain one segment each: their skipped rows.
    sorted_ids = grouping.movedim(in_dims[0], 0)[:, 0]
    samples, period = (
        torch.arange(info.batch_size, device=grouping.device)[:, None],
        num_segments + 1,
    )
    joined = (sorted_ids + samples * period).flatten().expand(2, -1)
    offsets = _offsets(joined, info.batch_size * period)[:-1].reshape(info.batch_size, period)
    return offsets - samples * sorted_ids.shape[1], 0
