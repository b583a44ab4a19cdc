"""The kinds of rule by which an operator runs on DTensors.

A rule picks, for each mesh dim, placements under which the local kernel gives a piece of the right
answer, moves the inputs to them, and wraps the local result. Sharding on a dim that an operator
does not work along needs no communication.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from .._core.checks import HALVES
from .._core.native import Call, library, native_op, public_name
from .._core.schema import Arguments
from .._core.shapes import (
    Shape,
    check_id_count,
    reduced,
    resized,
    selected,
    size_along,
    wrap_dim,
)
from .._errors import invalid
from .graph_rules import (  # noqa: F401
    edges_copied,
    edges_grouped,
    for_each_edge,
    formula_on_edges,
    on_all_edges,
    summed_over_edges,
)
from .placements import (
    RowSplit,
    local_piece,
    only_shards,
    placements_of,
    replicas,
    sharded_dim,
    whole,
    wrap,
)

_segment_sum = native_op("_segment_sum")
_index_select = native_op("_index_select")


def register(op: Any, rule: Call, options: dict[str, Any]) -> None:
    defaults = Arguments(op).defaults

    def dispatch(_: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        meshes = {x.device_mesh for x in args if isinstance(x, DTensor)}
        if len(meshes) > 1:
            raise invalid(public_name(op), "DTensors must share one device mesh", meshes)
        # Autograd has recorded the whole call already.
        args = [x.detach() if isinstance(x, DTensor) and x.requires_grad else x for x in args]
        with torch.no_grad():
            return rule(op, *args, *defaults[len(args) :], **options, **kwargs)

    torch.library.register_torch_dispatch(op, DTensor, dispatch, lib=library)


def replicated(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Every rank gathers all the tensors, and computes the whole result. Right for any operator."""
    like = next(x for x in args if isinstance(x, DTensor))
    results = op(*(whole(x, like) if isinstance(x, Tensor) else x for x in args), **kwargs)
    return _each(results, lambda x: wrap(x, replicas(like), x.shape, like))


def whole_along(
    op: Any,
    *args: Any,
    dims: Sequence[int | str] = ("dim",),
    alike: Sequence[str] = (),
    **kwargs: Any,
) -> Any:
    """The first argument is gathered along ``dims``, and its other dims stay sharded.

    Those dims must pass into every result: from the back if they lie behind all of ``dims``, and
    otherwise from the front.

    Args:
        dims: numbers, or the names of arguments that hold one.
        alike: names of tensors that are sharded as the first one, in the dims that they have.
            All other tensors are replicated.
    """
    data, named = args[0], dict(zip(Arguments(op).names, args))
    along = [{**named, **kwargs}[dim] if isinstance(dim, str) else dim for dim in dims]
    placements = only_shards(op, data, except_along=along)
    last = max((wrap_dim(public_name(op), data.shape, dim) for dim in along), default=data.dim())
    sharded = (next(iter(named)), *alike)

    def piece(name: str, x: Tensor) -> Tensor:
        rank = x.dim() if name in sharded else 0
        shared = [p if sharded_dim(p) in range(rank) else Replicate() for p in placements]
        return local_piece(x, shared, data)

    def spread(result: Tensor) -> DTensor:
        shape, moved = list(result.shape), list(placements)
        for mesh_dim, dim in enumerate(map(sharded_dim, placements)):
            if dim is not None:
                new_dim = dim if dim < last else dim + result.dim() - data.dim()
                shape[new_dim], moved[mesh_dim] = data.shape[dim], Shard(new_dim)
        return wrap(result, moved, shape, data)

    pieces = (piece(name, x) if isinstance(x, Tensor) else x for name, x in named.items())
    return _each(op(*pieces, **kwargs), spread)


def _each(results: Any, function: Call) -> Any:
    return function(results) if isinstance(results, Tensor) else tuple(map(function, results))


def _summable(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALVES else x


def summed_rows(
    op: Any,
    data: DTensor,
    ids: Tensor,
    num_segments: int,
    dim: int,
    grouping: Any,
    deterministic: bool,
) -> DTensor:
    """A sum or mean of segments whose rows may be spread over ranks."""
    shape = reduced(public_name(op), data.shape, dim, ids.shape, num_segments)
    dim = wrap_dim(public_name(op), data.shape, dim)
    split = RowSplit(only_shards(op, data), dim, ids, grouping, data)
    local, grouping = local_piece(data, split.rows, data), split.grouping(num_segments)
    if not split.is_split:
        result = op(local, split.ids, num_segments, dim, grouping, deterministic)
        return wrap(result, split.table, shape, data)
    result = _segment_sum(_summable(local), split.ids, num_segments, dim, grouping, deterministic)
    if op is not _segment_sum:
        _check_floats(op, data)
        result = result / split.counts(num_segments, dim, data.dim(), grouping)
    partial = wrap(result, split.partial, shape, data)
    if result.dtype == data.dtype:
        return partial
    # 16-bit partial sums would each be rounded, so they are added up now, in float32.
    return wrap(local_piece(partial, split.table, data).to(data.dtype), split.table, shape, data)


def _check_floats(op: Any, x: Tensor) -> None:
    if not x.is_floating_point():
        raise invalid(public_name(op), "unsupported: the data must be floats", x.dtype)


def _split_for_reading(op: Any, table: DTensor, dim: int, ids: Tensor, grouping: Any) -> RowSplit:
    """Rows come out sharded as their ids are, and otherwise as the table is."""
    rows = only_shards(op, table, except_along=[dim])
    dim = wrap_dim(public_name(op), table.shape, dim)
    if isinstance(ids, DTensor):
        rows = [Shard(dim) if sharded_dim(i) == 0 else p for i, p in zip(ids.placements, rows)]
    return RowSplit(rows, dim, ids, grouping, table)


def read_by_ids(
    op: Any, table: DTensor, dim: int, ids: Tensor, grouping: Any, deterministic: bool
) -> DTensor:
    """A row of a table for each id. The ids may be spread over ranks."""
    shape = selected("index_select", table.shape, dim, ids.shape)
    split = _split_for_reading(op, table, dim, ids, grouping)
    grouping = split.grouping(size_along("index_select", table.shape, dim))
    result = op(local_piece(table, split.table, table), dim, split.ids, grouping, deterministic)
    return wrap(result, split.rows, shape, table)


def shared_by_ids(
    op: Any, table: DTensor, ids: Tensor, dim: int, grouping: Any, deterministic: bool
) -> DTensor:
    """``read_by_ids``, with each row divided by the number of ids that name it."""
    name = public_name(op)
    shape = selected(name, table.shape, dim, ids.shape)
    split = _split_for_reading(op, table, dim, ids, grouping)
    num_segments = size_along(name, table.shape, dim)
    local, grouping = local_piece(table, split.table, table), split.grouping(num_segments)
    if split.is_split:
        _check_floats(op, table)
        dim = wrap_dim(name, table.shape, dim)
        counts = split.counts(num_segments, dim, table.dim(), grouping)
        shares = (_summable(local) / counts).to(table.dtype)
        result = _index_select(shares, dim, split.ids, grouping, deterministic)
    else:
        result = op(local, split.ids, dim, grouping, deterministic)
    return wrap(result, split.rows, shape, table)


def added_rows(
    _: Any, dst: DTensor, dim: int, ids: Tensor, src: DTensor, grouping: Any, *rest: Any
) -> DTensor:
    """Rows that may be spread over ranks, added to a copy of a table."""
    op = native_op("_index_add")
    check_id_count("index_add", dim, src=src.shape, index=ids.shape)
    dim = wrap_dim("index_add", dst.shape, dim)
    if resized("index_add", src.shape, dim, 0) != resized("index_add", dst.shape, dim, 0):
        rule = f"src must have the shape of dst, {list(dst.shape)}, except along dim"
        raise invalid("index_add", rule, list(src.shape))
    pairs = zip(only_shards(op, src), only_shards(op, dst, except_along=[dim]))
    rows = [s if sharded_dim(s) == dim or d.is_replicate() else d for s, d in pairs]
    split = RowSplit(rows, dim, ids, grouping, dst)
    table, local = local_piece(dst, split.table, dst), local_piece(src, rows, dst)
    grouping = split.grouping(size_along("index_add", dst.shape, dim))
    if not split.is_split:
        result = op(table, dim, split.ids, local, grouping, *rest)
    else:
        start = torch.zeros_like(_summable(table))
        sums = op(start, dim, split.ids, local, grouping, *rest)
        sums = wrap(sums, split.partial, dst.shape, dst)
        result = (table + local_piece(sums, split.table, dst)).to(dst.dtype).contiguous()
    return wrap(result, split.table, dst.shape, dst)


def _check_writable(op: Any, x: Tensor) -> None:
    if any(placement.is_partial() for placement in placements_of(op, x)):
        rule = "the tensor written must be sharded or replicated"
        raise invalid(public_name(op), rule, placements_of(op, x))


def added_rows_in_place(op: Any, dst: DTensor, *args: Any) -> None:
    """``added_rows``, written back in the table's own placements."""
    _check_writable(op, dst)
    dst.to_local().copy_(local_piece(added_rows(op, dst, *args), dst.placements, dst))


def written_locally(op: Any, x: DTensor, *value: Any) -> None:
    """Each rank writes its own piece."""
    _check_writable(op, x)
    op(x.to_local(), *value)


def made_like(op: Any, like: DTensor, size: Shape, *value: Any) -> DTensor:
    """A new tensor, sharded as ``like`` if it has that shape."""
    if tuple(size) != like.shape:
        return wrap(op(like.to_local(), size, *value), replicas(like), size, like)
    placements = [Replicate() if p.is_partial() else p for p in like.placements]
    local = like.to_local()
    return wrap(op(local, local.shape, *value), placements, size, like)
