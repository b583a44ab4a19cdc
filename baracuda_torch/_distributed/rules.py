"""How each operator runs on DTensors.

A rule picks, for each mesh dim, placements under which the local kernel gives a piece of the right
answer, moves the inputs to them, and wraps the local result. Sharding on a dim that an operator
does not work along needs no communication.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._core.autograd import Call, library, public_name
from .._core.native import native_op
from .._core.shapes import (
    Shape,
    check_one_id_per_row,
    reduced,
    resized,
    selected,
    size_along,
    wrap_dim,
)
from .._errors import invalid
from .._ops.segment import widened

Placements = Sequence[Placement]

_segment_sum = native_op("_segment_sum")
_index_select = native_op("_index_select")


def _rule(*names: str) -> Callable[[Call], Call]:
    """Decorator for ``rule(op, *args)``, the DTensor rule of the named operators."""

    def register(rule: Call) -> Call:
        def dispatch(_: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
            meshes = {x.device_mesh for x in args if isinstance(x, DTensor)}
            if len(meshes) > 1:
                raise invalid(public_name(op), "DTensors must share one device mesh", meshes)
            # Autograd has recorded the whole call already.
            args = [x.detach() if isinstance(x, DTensor) and x.requires_grad else x for x in args]
            with torch.no_grad():
                return rule(op, *args, **kwargs)

        for name in names:
            torch.library.register_torch_dispatch(native_op(name), DTensor, dispatch, lib=library)
        return rule

    return register


def _sharded_dim(placement: Placement) -> int | None:
    return placement.dim if type(placement) is Shard else None


def _placements(op: Any, x: Tensor) -> Placements:
    if not isinstance(x, DTensor):
        raise invalid(public_name(op), "data must be all DTensors or none", "a plain tensor")
    return x.placements


def _only_shards(op: Any, x: Tensor, *, except_along: Sequence[int] = ()) -> Placements:
    """The placements of ``x``, replicated where it is partial or sharded along a given dim."""
    whole = (None, *(wrap_dim(public_name(op), x.shape, dim) for dim in except_along))
    return [Replicate() if _sharded_dim(p) in whole else p for p in _placements(op, x)]


def _replicated(like: Any) -> Placements:
    return [Replicate()] * like.device_mesh.ndim


def _local(x: Tensor, placements: Placements, like: Any) -> Tensor:
    """This rank's piece of ``x``. A plain tensor, such as ids, counts as replicated."""
    mesh = like.device_mesh
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, mesh, _replicated(like), run_check=False)
    if tuple(placements) != x.placements:
        x = x.redistribute(mesh, placements)
    return x.to_local()


def _whole(x: Tensor | None, like: Any) -> Any:
    return None if x is None else _local(x, _replicated(like), like)


def _wrap(local: Tensor, placements: Placements, shape: Shape, like: Any) -> DTensor:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * torch.sym_max(shape[dim], 1)
    return DTensor.from_local(
        local, like.device_mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
    )


@_rule("msort")
def _msort(op: Any, x: DTensor, dim: int = -1, descending: bool = False, **options: Any) -> Any:
    placements = _only_shards(op, x, except_along=[dim])
    results = op(_local(x, placements, x), dim, descending, **options)
    return tuple(_wrap(result, placements, x.shape, x) for result in results)


@_rule("msort_backward", "_take_along", "_put_along")
def _move(op: Any, x: DTensor, positions: Tensor, dim: int = -1, *size: int) -> DTensor:
    placements = _only_shards(op, x, except_along=[dim])
    result = op(_local(x, placements, x), _local(positions, placements, x), dim, *size)
    shape = resized(public_name(op), x.shape, dim, *size) if size else positions.shape
    return _wrap(result, placements, shape, x)


@_rule("_segment_max", "_segment_min", "_segment_prod", "_segment_softmax")
def _on_whole_segments(
    op: Any, data: DTensor, ids: Tensor, num_segments: int, dim: int, grouping: Any, *rest: Any
) -> Any:
    name, placements = public_name(op), _only_shards(op, data, except_along=[dim])
    shape = reduced(name, data.shape, dim, ids.shape, num_segments)
    local = _local(data, placements, data)
    result = op(local, _whole(ids, data), num_segments, dim, _whole(grouping, data), *rest)
    if isinstance(result, tuple):
        return tuple(_wrap(part, placements, shape, data) for part in result)
    return _wrap(result, placements, data.shape if name == "segment_softmax" else shape, data)


class _RowSplit:
    """Where rows and their ids lie: the rows of one segment may be spread over several ranks.

    Attributes:
        rows: placements of a tensor with one row for each id.
        table: placements of one with a row for each segment, which is whole along ``dim``.
        partial: the same for local sums, which still have to be added across ranks.
        ids, grouping: this rank's.
    """

    def __init__(self, rows: Placements, dim: int, ids: Tensor, grouping: Any, like: Any) -> None:
        self._like, self.rows = like, rows
        self._across = [_sharded_dim(p) == dim for p in rows]
        self.is_split = any(self._across)
        self.table = self._where_split(Replicate(), rows)
        self.partial = self._where_split(Partial(), rows)
        self.ids = _local(ids, self._where_split(Shard(0)), like)
        self.grouping = None if self.is_split else _whole(grouping, like)

    def _where_split(self, placement: Placement, elsewhere: Placements | None = None) -> Placements:
        elsewhere = elsewhere or [Replicate()] * len(self.rows)
        return [placement if across else p for across, p in zip(self._across, elsewhere)]

    def counts(self, num_segments: int, dim: int, rank: int) -> Tensor:
        """Each segment's rows on all ranks together, at least 1, shaped to divide a table."""
        ones = torch.ones_like(self.ids, dtype=torch.int64)
        local = _segment_sum(ones, self.ids, num_segments, 0, None, False)
        total = _wrap(local, self._where_split(Partial()), [num_segments], self._like)
        return _whole(total, self._like).clamp(min=1).reshape(num_segments, *[1] * (rank - dim - 1))


def _summable(x: Tensor) -> Tensor:
    return widened(x) if x.is_floating_point() else x


@_rule("_segment_sum", "_segment_mean")
def _sum(
    op: Any,
    data: DTensor,
    ids: Tensor,
    num_segments: int,
    dim: int,
    grouping: Any,
    deterministic: bool,
) -> DTensor:
    shape = reduced(public_name(op), data.shape, dim, ids.shape, num_segments)
    dim = wrap_dim(public_name(op), data.shape, dim)
    split = _RowSplit(_only_shards(op, data), dim, ids, grouping, data)
    local = _local(data, split.rows, data)
    if not split.is_split:
        result = op(local, split.ids, num_segments, dim, split.grouping, deterministic)
        return _wrap(result, split.table, shape, data)
    result = _segment_sum(_summable(local), split.ids, num_segments, dim, None, deterministic)
    if op is not _segment_sum:
        _check_floats(op, data)
        result = result / split.counts(num_segments, dim, data.dim())
    partial = _wrap(result, split.partial, shape, data)
    if result.dtype == data.dtype:
        return partial
    # 16-bit partial sums would each be rounded, so they are added up now, in float32.
    return _wrap(_local(partial, split.table, data).to(data.dtype), split.table, shape, data)


def _check_floats(op: Any, x: Tensor) -> None:
    if not x.is_floating_point():
        raise invalid(public_name(op), "unsupported: the data must be floats", x.dtype)


def _split_for_reading(op: Any, table: DTensor, dim: int, ids: Tensor, grouping: Any) -> _RowSplit:
    """Rows come out sharded as their ids are, and otherwise as the table is."""
    rows = _only_shards(op, table, except_along=[dim])
    dim = wrap_dim(public_name(op), table.shape, dim)
    if isinstance(ids, DTensor):
        rows = [Shard(dim) if _sharded_dim(i) == 0 else p for i, p in zip(ids.placements, rows)]
    return _RowSplit(rows, dim, ids, grouping, table)


@_rule("_index_select")
def _select(
    op: Any, table: DTensor, dim: int, ids: Tensor, grouping: Any, deterministic: bool
) -> DTensor:
    shape = selected("index_select", table.shape, dim, ids.shape)
    split = _split_for_reading(op, table, dim, ids, grouping)
    result = op(_local(table, split.table, table), dim, split.ids, split.grouping, deterministic)
    return _wrap(result, split.rows, shape, table)


@_rule("_segment_mean_backward")
def _share(
    op: Any, table: DTensor, ids: Tensor, dim: int, grouping: Any, deterministic: bool
) -> DTensor:
    name = public_name(op)
    shape = selected(name, table.shape, dim, ids.shape)
    split = _split_for_reading(op, table, dim, ids, grouping)
    local = _local(table, split.table, table)
    if split.is_split:
        _check_floats(op, table)
        dim = wrap_dim(name, table.shape, dim)
        counts = split.counts(size_along(name, table.shape, dim), dim, table.dim())
        shares = (_summable(local) / counts).to(table.dtype)
        result = _index_select(shares, dim, split.ids, None, deterministic)
    else:
        result = op(local, split.ids, dim, split.grouping, deterministic)
    return _wrap(result, split.rows, shape, table)


def _added(dst: DTensor, dim: int, ids: Tensor, src: DTensor, grouping: Any, *rest: Any) -> DTensor:
    op = native_op("_index_add")
    check_one_id_per_row("index_add", src.shape, dim, ids.shape)
    dim = wrap_dim("index_add", dst.shape, dim)
    if resized("index_add", src.shape, dim, 0) != resized("index_add", dst.shape, dim, 0):
        rule = f"src must have the shape of dst, {list(dst.shape)}, except along dim"
        raise invalid("index_add", rule, list(src.shape))
    pairs = zip(_only_shards(op, src), _only_shards(op, dst, except_along=[dim]))
    rows = [s if _sharded_dim(s) == dim or d.is_replicate() else d for s, d in pairs]
    split = _RowSplit(rows, dim, ids, grouping, dst)
    table, local = _local(dst, split.table, dst), _local(src, rows, dst)
    if not split.is_split:
        result = op(table, dim, split.ids, local, split.grouping, *rest)
    else:
        start = torch.zeros_like(_summable(table))
        sums = _wrap(op(start, dim, split.ids, local, None, *rest), split.partial, dst.shape, dst)
        result = (table + _local(sums, split.table, dst)).to(dst.dtype).contiguous()
    return _wrap(result, split.table, dst.shape, dst)


@_rule("_index_add")
def _add(op: Any, *args: Any) -> DTensor:
    return _added(*args)


def _check_writable(op: Any, x: Tensor) -> None:
    if any(placement.is_partial() for placement in _placements(op, x)):
        rule = "the tensor written must be sharded or replicated"
        raise invalid(public_name(op), rule, _placements(op, x))


@_rule("_index_add_")
def _add_in_place(op: Any, dst: DTensor, *args: Any) -> None:
    _check_writable(op, dst)
    dst.to_local().copy_(_local(_added(dst, *args), dst.placements, dst))


@_rule("_fill_")
def _fill(op: Any, x: DTensor, *value: Any) -> None:
    _check_writable(op, x)
    op(x.to_local(), *value)


@_rule("_full")
def _full(op: Any, like: DTensor, size: Shape, *value: Any) -> DTensor:
    if tuple(size) != like.shape:
        return _wrap(op(like.to_local(), size, *value), _replicated(like), size, like)
    placements = [Replicate() if p.is_partial() else p for p in like.placements]
    local = like.to_local()
    return _wrap(op(local, local.shape, *value), placements, size, like)


@_rule("trace")
def _trace(op: Any, x: DTensor) -> DTensor:
    placements = _only_shards(op, x, except_along=[-2, -1])
    return _wrap(op(_local(x, placements, x)), placements, x.shape[:-2], x)


@_rule("_trace_backward")
def _trace_backward(op: Any, grad: DTensor, rows: int, columns: int) -> DTensor:
    placements = _only_shards(op, grad)
    result = op(_local(grad, placements, grad), rows, columns)
    return _wrap(result, placements, (*grad.shape, rows, columns), grad)


@_rule("_group", "_ids_from_offsets")
def _on_whole_ids(op: Any, ids: DTensor, *args: Any) -> DTensor:
    result = op(_whole(ids, ids), *args)
    return _wrap(result, _replicated(ids), result.shape, ids)
