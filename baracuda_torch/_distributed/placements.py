"""Moves tensors between DTensors and the pieces that a rank's kernels see."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._core.native import native_op, public_name
from .._core.shapes import (
    Shape,
    wrap_dim,
)
from .._errors import invalid
from .._ops.segments import skipping_segments

Placements = Sequence[Placement]


def sharded_dim(placement: Placement) -> int | None:
    return placement.dim if type(placement) is Shard else None


def placements_of(op: Any, x: Tensor) -> Placements:
    if not isinstance(x, DTensor):
        raise invalid(public_name(op), "data must be all DTensors or none", "a plain tensor")
    return x.placements


def only_shards(op: Any, x: Tensor, *, except_along: Sequence[int] = ()) -> Placements:
    """The placements of ``x``, replicated where it is partial or sharded along a given dim."""
    gathered = (None, *(wrap_dim(public_name(op), x.shape, dim) for dim in except_along))
    return [Replicate() if sharded_dim(p) in gathered else p for p in placements_of(op, x)]


def replicas(like: Any) -> Placements:
    return [Replicate()] * like.device_mesh.ndim


def local_piece(x: Tensor, placements: Placements, like: Any) -> Tensor:
    """This rank's piece of ``x``. A plain tensor, such as ids, counts as replicated."""
    mesh = like.device_mesh
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, mesh, replicas(like), run_check=False)
    if tuple(placements) != x.placements:
        x = x.redistribute(mesh, placements)
    return x.to_local()


def whole(x: Tensor | None, like: Any) -> Any:
    return None if x is None else local_piece(x, replicas(like), like)


def wrap(local: Tensor, placements: Placements, shape: Shape, like: Any) -> DTensor:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * torch.sym_max(shape[dim], 1)
    return DTensor.from_local(
        local, like.device_mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
    )


class RowSplit:
    """Where rows and their ids lie: the rows of one segment may be spread over several ranks.

    Attributes:
        rows: placements of a tensor with one row for each id.
        table: placements of one with a row for each segment, which is whole along ``dim``.
        partial: the same for local sums, which still have to be added across ranks.
        ids: this rank's.
    """

    def __init__(self, rows: Placements, dim: int, ids: Tensor, grouping: Any, like: Any) -> None:
        self._like, self.rows = like, rows
        self._across = [sharded_dim(p) == dim for p in rows]
        self.is_split = any(self._across)
        self.table = self._where_split(Replicate(), rows)
        self.partial = self._where_split(Partial(), rows)
        self.ids = local_piece(ids, self._where_split(Shard(0)), like)
        self._grouping = grouping

    def grouping(self, num_segments: int) -> Tensor | None:
        """This rank's grouping if the call had one, so that rows which it skips stay excused."""
        if self._grouping is None or not self.is_split:
            return whole(self._grouping, self._like)
        return skipping_segments(self.ids, num_segments)._grouping

    def _where_split(self, placement: Placement, elsewhere: Placements | None = None) -> Placements:
        elsewhere = elsewhere or [Replicate()] * len(self.rows)
        return [placement if across else p for across, p in zip(self._across, elsewhere)]

    def counts(self, num_segments: int, dim: int, rank: int, grouping: Tensor | None) -> Tensor:
        """Each segment's rows on all ranks together, at least 1, shaped to divide a table."""
        ones = torch.ones_like(self.ids, dtype=torch.int64)
        local = native_op("_segment_sum")(ones, self.ids, num_segments, 0, grouping, False)
        total = wrap(local, self._where_split(Partial()), [num_segments], self._like)
        return whole(total, self._like).clamp(min=1).reshape(num_segments, *[1] * (rank - dim - 1))
