"""Restates a ``vmap`` of calls as one call on larger tensors."""

from typing import Any

import torch
from torch import Tensor

from .arguments import check_id_dtype
from .shapes import Shape, id_count, wrap_dim


def sample_shape(x: Tensor, batch_dim: int | None) -> Shape:
    """The shape of ``x`` as the vmapped function sees it."""
    return [size for dim, size in enumerate(x.shape) if dim != batch_dim]


def batch_first(info: Any, x: Tensor, batch_dim: int | None) -> Tensor:
    """``x`` with the batch as dim 0, and a 0-dim sample as one row."""
    x = x.expand(info.batch_size, *x.shape) if batch_dim is None else x.movedim(batch_dim, 0)
    return x.unsqueeze(1) if x.dim() == 1 else x


class IdBatch:
    """A batch of calls that pair rows with segments through ids.

    With shared ids the batch is one more dim of the data. With batched ids the samples are laid
    end to end along ``dim``, each with its own range of segments.

    Attributes:
        dim, ids, num_segments, grouping: the arguments of the single call.
    """

    def __init__(
        self,
        op: str,
        info: Any,
        shape: Shape,
        dim: int,
        num_segments: int,
        ids: tuple[Tensor, int | None],
        grouping: tuple[Tensor | None, int | None],
    ) -> None:
        self._info = info
        self._sample_dim = wrap_dim(op, shape, dim)
        self._rows = id_count(op, sample_shape(*ids))
        self._end_to_end = ids[1] is not None or grouping[1] is not None
        self.dim, self.num_segments = self._sample_dim + 1, num_segments
        self.ids, self.grouping = ids[0], grouping[0]
        if self._end_to_end:
            check_id_dtype(op, ids[0])
            local = batch_first(info, *ids).long()
            kept = (local >= 0) & (local < num_segments)
            self.ids = torch.where(kept, local + self._starts(num_segments, 2), -1).flatten()
            self.dim, self.num_segments = self._sample_dim, num_segments * info.batch_size
            self.grouping = None

    def _starts(self, length: int, rank: int) -> Tensor:
        starts = torch.arange(self._info.batch_size, device=self.ids.device) * length
        return starts.reshape(self._info.batch_size, *[1] * (rank - 1))

    def merge(self, x: Tensor, batch_dim: int | None) -> Tensor:
        """A data argument as the single call takes it."""
        x = batch_first(self._info, x, batch_dim)
        return x.movedim(0, self.dim).flatten(self.dim, self.dim + 1) if self._end_to_end else x

    def split(self, result: Tensor, shape: Shape) -> Tensor:
        """The single call's result as samples of ``shape``, batched on dim 0."""
        batch_size = self._info.batch_size
        if self._end_to_end:
            length = shape[self.dim] if len(shape) else 1
            result = result.unflatten(self.dim, (batch_size, length)).movedim(self.dim, 0)
        return result.reshape(batch_size, *shape)

    def split_positions(self, positions: Tensor, shape: Shape) -> Tensor:
        """``split`` for row numbers, which then count from each sample's first row."""
        positions = self.split(positions, shape)
        if not self._end_to_end:
            return positions
        return torch.where(positions < 0, -1, positions - self._starts(self._rows, positions.dim()))
