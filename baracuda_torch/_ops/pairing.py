"""What the operators that pair rows with segments share: saved ids, fake kernels, batching."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .._core.autograd import Call
from .._core.batching import IdBatch, sample_shape
from .._core.register import fake, vmap_rule
from .._core.shapes import Shape, reduced, selected, size_along


class Pairing(NamedTuple):
    """How one call paired rows with segments. Its derivatives pair them the same way."""

    ids: Tensor
    num_segments: int
    dim: int
    grouping: Tensor | None
    deterministic: bool

    def save(self, ctx: Any, *tensors: Tensor) -> None:
        ctx.save_for_backward(self.ids, self.grouping, *tensors)
        ctx.save_for_forward(self.ids, self.grouping, *tensors)
        ctx.num_segments, ctx.dim = self.num_segments, self.dim
        ctx.deterministic = self.deterministic


def restore(ctx: Any) -> tuple[Any, ...]:
    """The pairing, then the tensors, that ``Pairing.save`` kept."""
    ids, grouping, *tensors = ctx.saved_tensors
    return Pairing(ids, ctx.num_segments, ctx.dim, grouping, ctx.deterministic), *tensors


def register_reduction(
    name: str, op: Any, result_shape: Callable[[str, Shape, int, Shape, int], Shape] = reduced
) -> None:
    """Give a fake kernel and a batching rule to ``op(data, *pairing)``."""

    @fake(op)
    def _(data: Tensor, ids: Tensor, num_segments: int, dim: int, *_: Any) -> Tensor:
        return data.new_empty(result_shape(name, data.shape, dim, ids.shape, num_segments))

    @vmap_rule(op)
    def _(info: Any, in_dims: Any, data: Tensor, *args: Any) -> tuple[Tensor, int]:
        result, batch, shape = reduce_batch(name, op, result_shape, info, in_dims, data, *args)
        return batch.split(result, shape), 0


def reduce_batch(
    name: str, op: Any, result_shape: Call, info: Any, in_dims: Any, *args: Any
) -> tuple[Any, IdBatch, Shape]:
    """Reduce a whole batch in one call. Returns the result, the batch and a sample's shape."""
    data, ids, num_segments, dim, grouping, *rest = args
    data_shape = sample_shape(data, in_dims[0])
    shape = result_shape(name, data_shape, dim, sample_shape(ids, in_dims[1]), num_segments)
    batch = IdBatch(
        name, info, data_shape, dim, num_segments, (ids, in_dims[1]), (grouping, in_dims[4])
    )
    data = batch.merge(data, in_dims[0])
    return op(data, batch.ids, batch.num_segments, batch.dim, batch.grouping, *rest), batch, shape


def read_batch(name: str, read: Call, info: Any, *args: Any) -> Any:
    """Batch ``read(table, pairing)``. Each tensor comes with its batch dim."""
    table, dim, ids, grouping, deterministic = args
    table_shape = sample_shape(*table)
    num_segments = size_along(name, table_shape, dim)
    batch = IdBatch(name, info, table_shape, dim, num_segments, ids, grouping)
    pairing = Pairing(batch.ids, batch.num_segments, batch.dim, batch.grouping, deterministic)
    shape = selected(name, table_shape, dim, sample_shape(*ids))
    return batch.split(read(batch.merge(*table), pairing), shape), 0
