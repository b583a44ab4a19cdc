"""The native operators between ids, their grouping and offsets."""

from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.batching import sample_shape
from .._core.native import native_op
from .._core.register import fake, sharding_rule, vmap_rule
from .._core.shapes import id_count

group_op = native_op("_group")
group_offsets_op = native_op("_group_offsets")
offsets_op = native_op("_offsets")
ids_from_offsets_op = native_op("_ids_from_offsets")


def sort_keys(ids: Tensor, num_segments: int) -> Tensor:
    """What a grouping is in the order of: the ids, with ``num_segments`` for the skipped ones."""
    ids = ids.long()
    return torch.where((ids >= 0) & (ids < num_segments), ids, num_segments)


sharding_rule(group_op, "replicated")
sharding_rule(group_offsets_op, "replicated")
sharding_rule(offsets_op, "replicated")
sharding_rule(ids_from_offsets_op, "replicated")


@fake(group_op)
def _group_fake(ids: Tensor, num_segments: int, wide: bool) -> Tensor:
    checks.check_id_list("Segments", "ids", ids)
    checks.check_not_negative("Segments", "num_segments", num_segments)
    return ids.new_empty((2, ids.numel()), dtype=torch.int64 if wide else torch.int32)


@vmap_rule(group_op)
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


@fake(ids_from_offsets_op)
def _ids_from_offsets_fake(offsets: Tensor, num_rows: int) -> Tensor:
    checks.check_id_list("Segments", "offsets", offsets)
    checks.check(
        offsets.numel() > 0, "Segments", "offsets must be one more than the segments", "none"
    )
    return offsets.new_empty((num_rows,), dtype=torch.int64)


@vmap_rule(ids_from_offsets_op)
def _ids_from_offsets_vmap(info: Any, in_dims: Any, offsets: Tensor, num_rows: int) -> Any:
    # Laid end to end, the samples gain one segment each: the gap before the next sample.
    offsets = offsets.movedim(in_dims[0], 0).long().clamp(0, num_rows)
    period = id_count("Segments.from_offsets", offsets.shape[1:])
    starts = torch.arange(info.batch_size, device=offsets.device).unsqueeze(1) * num_rows
    ids = ids_from_offsets_op((offsets + starts).flatten(), info.batch_size * num_rows)
    local = ids % period  # Takes -1 to the gap, too.
    return torch.where(local == period - 1, -1, local).reshape(info.batch_size, num_rows), 0


@fake(group_offsets_op)
def _group_offsets_fake(offsets: Tensor, num_rows: int, wide: bool) -> tuple[Tensor, Tensor]:
    ids = _ids_from_offsets_fake(offsets, num_rows)
    return ids, _group_fake(ids, 0, wide)


@vmap_rule(group_offsets_op)
def _group_offsets_vmap(info: Any, in_dims: Any, offsets: Tensor, num_rows: int, wide: bool) -> Any:
    ids, _ = _ids_from_offsets_vmap(info, in_dims, offsets, num_rows)
    num_segments = id_count("Segments.from_offsets", sample_shape(offsets, in_dims[0])) - 1
    return (ids, _group_each(sort_keys(ids, num_segments), wide)), (0, 0)


@fake(offsets_op)
def _offsets_fake(grouping: Tensor, num_segments: int) -> Tensor:
    checks.check_dtype("Segments", "grouping", grouping.dtype, checks.INDICES)
    return grouping.new_empty((num_segments + 1,), dtype=torch.int64)


@vmap_rule(offsets_op)
def _offsets_vmap(info: Any, in_dims: Any, grouping: Tensor, num_segments: int) -> Any:
    # Laid end to end, the samples gain one segment each: their skipped rows.
    sorted_ids = grouping.movedim(in_dims[0], 0)[:, 0]
    samples, period = (
        torch.arange(info.batch_size, device=grouping.device)[:, None],
        num_segments + 1,
    )
    joined = (sorted_ids + samples * period).flatten().expand(2, -1)
    offsets = offsets_op(joined, info.batch_size * period)[:-1].reshape(info.batch_size, period)
    return offsets - samples * sorted_ids.shape[1], 0
