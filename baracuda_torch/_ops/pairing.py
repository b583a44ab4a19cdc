"""What the operators that pair rows with segments share: saved ids, fake kernels, batching."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .._core import checks
from .._core.batching import IdBatch, sample_shape
from .._core.checks import DTypes
from .._core.native import Call, ops, public_name
from .._core.register import define, fake, vmap_rule
from .._core.shapes import Shape, check_id_count, reduced, selected, size_along
from .._core.tracing import dispatch
from .segment_arguments import names_public_op, resolve_num_segments, unpack
from .segments import Segments, skipping_segments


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


def reduce(
    name: str,
    call: Call,
    data: Tensor,
    segment_ids: Tensor | Segments,
    num_segments: int | None,
    dim: int,
    deterministic: bool | None,
) -> Tensor:
    """The body of a segment function with the arguments of ``segment_sum``."""
    num_segments = resolve_num_segments(name, segment_ids, num_segments)
    if names_public_op(segment_ids):
        options = {"dim": dim, "deterministic": deterministic}
        return dispatch(getattr(ops, name).default, data, segment_ids, num_segments, **options)
    ids, grouping, deterministic = unpack(segment_ids, deterministic)
    return call(data, ids, num_segments, dim, grouping, deterministic)


def define_reduction(name: str, op: Any) -> None:
    """Define a public operator with the arguments of ``segment_sum``."""

    def composite(
        data: Tensor, ids: Tensor, count: int, *, dim: int = 0, deterministic: bool | None = None
    ) -> Tensor:
        ids, grouping, deterministic = unpack(ids, deterministic)
        return op(data, ids, count, dim, grouping, deterministic)

    options = "int dim=0, bool? deterministic=None"
    arguments = f"Tensor data, Tensor segment_ids, SymInt num_segments, *, {options}"
    define(f"{name}({arguments}) -> Tensor", composite)


def register_reduction(
    op: Any, dtypes: DTypes, result_shape: Callable[[str, Shape, int, Shape, int], Shape] = reduced
) -> None:
    """Give a fake kernel and a batching rule to ``op(data, *pairing)``."""
    name = public_name(op)

    @fake(op)
    def _(data: Tensor, ids: Tensor, count: int, dim: int, grouping: Any, *_: Any) -> Tensor:
        check_reduction(name, dtypes, data, ids, count, dim, grouping)
        return data.new_empty(result_shape(name, data.shape, dim, ids.shape, count))

    @vmap_rule(op)
    def _(info: Any, in_dims: Any, data: Tensor, *args: Any) -> tuple[Tensor, int]:
        result, batch, shape = reduce_batch(name, op, result_shape, info, in_dims, data, *args)
        return batch.split(result, shape), 0


def check_reduction(
    name: str,
    dtypes: DTypes,
    data: Tensor,
    ids: Tensor,
    num_segments: int,
    dim: int,
    grouping: Tensor | None,
) -> None:
    """What every native operator on segments checks, for its fake kernel."""
    checks.check_dtype(name, "data", data.dtype, dtypes)
    checks.check_id_list(name, "segment_ids", ids)
    checks.check_not_negative(name, "num_segments", num_segments)
    check_id_count(name, dim, data=data.shape, segment_ids=ids.shape)
    checks.check_grouping(name, grouping, ids)


def id_batch(name: str, info: Any, shape: Shape, dim: int, count: int, *pairs: Any) -> IdBatch:
    """The ``IdBatch`` of ids and a grouping. Rows that a grouping skips stay excused."""
    ids, grouping = pairs
    batch = IdBatch(name, info, shape, dim, count, ids, grouping)
    if grouping[0] is not None and batch.grouping is None:
        batch.grouping = skipping_segments(batch.ids, batch.num_segments)._grouping
    return batch


def reduce_batch(
    name: str, op: Any, result_shape: Call, info: Any, in_dims: Any, *args: Any
) -> tuple[Any, IdBatch, Shape]:
    """Reduce a whole batch in one call. Returns the result, the batch and a sample's shape."""
    data, ids, num_segments, dim, grouping, *rest = args
    data_shape = sample_shape(data, in_dims[0])
    shape = result_shape(name, data_shape, dim, sample_shape(ids, in_dims[1]), num_segments)
    batch = id_batch(
        name, info, data_shape, dim, num_segments, (ids, in_dims[1]), (grouping, in_dims[4])
    )
    data = batch.merge(data, in_dims[0])
    return op(data, batch.ids, batch.num_segments, batch.dim, batch.grouping, *rest), batch, shape


def read_batch(name: str, read: Call, info: Any, *args: Any) -> Any:
    """Batch ``read(table, pairing)``. Each tensor comes with its batch dim."""
    table, dim, ids, grouping, deterministic = args
    table_shape = sample_shape(*table)
    num_segments = size_along(name, table_shape, dim)
    batch = id_batch(name, info, table_shape, dim, num_segments, ids, grouping)
    pairing = Pairing(batch.ids, batch.num_segments, batch.dim, batch.grouping, deterministic)
    shape = selected(name, table_shape, dim, sample_shape(*ids))
    return batch.split(read(batch.merge(*table), pairing), shape), 0
