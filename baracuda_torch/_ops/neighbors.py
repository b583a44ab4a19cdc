"""Radius, k-nearest and farthest-point search."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import check_id_dtype, checked_size, split_scalar
from .._core.tracing import dispatch
from .._errors import invalid
from .neighbor_list import Neighbors, found_neighbors
from .neighbor_ops import ALL_AXES, farthest_op, nearest_op, radius_op
from .segment_arguments import resolve_num_segments


def radius_neighbors(
    points: Tensor,
    r: float,
    *,
    queries: Tensor | None = None,
    batch: Tensor | None = None,
    query_batch: Tensor | None = None,
    num_examples: int | None = None,
    loop: bool = False,
    cell: Tensor | None = None,
    pbc: bool | Sequence[bool] | Tensor | None = None,
    max_neighbors: int | None = None,
    capacity: int | None = None,
    allow_overflow: bool = False,
) -> Neighbors:
    """For each query, the points closer than ``r``, by ascending index and then shift.

    A pair is an edge if its float64 distance is less than ``r``. A point with a NaN or infinite
    coordinate has no edges. Both devices give the same edges in the same order.

    Args:
        points: ``[N, D]`` floats.
        queries: ``[Q, D]``; by default the points, and then ``loop`` says whether each is its own
            neighbour.
        batch, query_batch: the example of each point and query, in any order. No edge joins two
            examples. An id that is negative, or not below ``num_examples``, is skipped.
        cell: ``[3, 3]`` or ``[num_examples, 3, 3]``, a vector in each row. Every image counts, a
            point's own too, and points may lie outside the cell.
        pbc: which axes are periodic: a bool, three, or ``[num_examples, 3]``. By default, all.
        max_neighbors: keeps a query's nearest so many, ties going to the lower index.
        capacity: pads the result to so many edges, and so spares the one wait for the GPU. More
            edges are an error, and on a GPU a device assert, unless ``allow_overflow`` keeps the
            first ``capacity`` of them.

    Example:
        >>> radius_neighbors(torch.tensor([[0.0], [1.0], [3.0]]), 2.5).edge_index
        tensor([[1, 0, 2, 1],
                [0, 1, 1, 2]])
    """
    op = "radius_neighbors"
    _check_tensors(op, points, queries=queries, batch=batch, query_batch=query_batch, cell=cell)
    flags, axes = _periodic_axes(op, pbc, cell)
    radius, whole_radius = split_scalar(op, "r", r)
    edge_index, shifts, count = dispatch(
        radius_op,
        points,
        radius if whole_radius is None else float(whole_radius),
        queries,
        batch,
        query_batch,
        _optional_size(op, "num_examples", num_examples),
        loop,
        cell,
        flags,
        axes,
        _optional_size(op, "max_neighbors", max_neighbors),
        _optional_size(op, "capacity", capacity),
        allow_overflow,
    )
    if cell is None:
        return found_neighbors(edge_index, None, count, points, queries)
    examples = batch if queries is None else query_batch
    return found_neighbors(edge_index, shifts, count, points, queries, examples, cell)


def nearest_neighbors(
    points: Tensor,
    k: int,
    *,
    queries: Tensor | None = None,
    batch: Tensor | None = None,
    query_batch: Tensor | None = None,
    num_examples: int | None = None,
    loop: bool = False,
    metric: str = "euclidean",
) -> Neighbors:
    """Exactly ``k`` edges for each query, nearest first, ties going to the lower index.

    Where its example has too few points, a query's last edges are (-1, -1). It never waits for the
    GPU. The other arguments are those of :func:`radius_neighbors`.

    Args:
        metric: ``"euclidean"`` or ``"cosine"``. A zero vector's cosine with any other is 0.

    Example:
        >>> nearest_neighbors(torch.tensor([[4.0], [4.0], [4.0], [9.0]]), 1).edge_index
        tensor([[1, 0, 0, 0],
                [0, 1, 2, 3]])
    """
    op = "nearest_neighbors"
    _check_tensors(op, points, queries=queries, batch=batch, query_batch=query_batch)
    k, num_examples = checked_size(op, "k", k), _optional_size(op, "num_examples", num_examples)
    edge_index, count = dispatch(
        nearest_op, points, k, queries, batch, query_batch, num_examples, loop, metric
    )
    return found_neighbors(edge_index, None, count, points, queries)


def farthest_points(
    points: Tensor,
    count: int,
    *,
    batch: Tensor | None = None,
    num_examples: int | None = None,
    start: Tensor | None = None,
) -> Tensor:
    """``[num_examples, count]`` distinct indices, each the farthest from those before it.

    Ties go to the lower index, and an example that runs out of finite points is padded with -1.
    With ``batch`` but no ``num_examples``, it waits for the GPU.

    Args:
        start: each example's first sample, as an index into ``points``. Without it, or where it is
            no finite point of that example, that is the example's first point.

    Example:
        >>> farthest_points(torch.tensor([[0.0], [0.0], [0.0], [8.0], [3.0]]), 5)
        tensor([[0, 3, 4, 1, 2]])
    """
    op = "farthest_points"
    _check_tensors(op, points, batch=batch, start=start)
    if batch is not None:
        check_id_dtype(op, batch, "batch")
        num_examples = resolve_num_segments(op, batch, num_examples)
    count = checked_size(op, "count", count)
    num_examples = _optional_size(op, "num_examples", num_examples)
    return dispatch(farthest_op, points, count, batch, num_examples, start)


def _check_tensors(op: str, points: Tensor, **optional: Tensor | None) -> None:
    if not isinstance(points, Tensor):
        raise invalid(op, "points must be a tensor", type(points).__name__)
    for name, x in optional.items():
        if x is not None and not isinstance(x, Tensor):
            raise invalid(op, f"{name} must be a tensor", type(x).__name__)


def _optional_size(op: str, name: str, size: int | None) -> int | None:
    return None if size is None else checked_size(op, name, size)


def _periodic_axes(op: str, pbc: Any, cell: Tensor | None) -> tuple[Tensor | None, int]:
    """``pbc`` as a tensor, or else as a bit for each axis, which needs no copy to the device."""
    if pbc is None:
        return None, ALL_AXES
    if isinstance(pbc, Tensor):
        return pbc, ALL_AXES
    flags = pbc.tolist() if hasattr(pbc, "tolist") else pbc  # ASE gives a NumPy array.
    flags = list(flags) if isinstance(flags, (list, tuple)) else [flags] * 3
    is_nested = bool(flags) and all(isinstance(row, (list, tuple)) for row in flags)
    for row in flags if is_nested else [flags]:
        if len(row) != 3 or not all(flag in (False, True) for flag in row):
            raise invalid(op, "pbc must be a bool, three, or three for each example", row)
    if cell is None and any(flags):
        raise invalid(op, "pbc needs a cell", None)
    if cell is not None and is_nested:
        return torch.tensor(flags, dtype=torch.bool, device=cell.device), ALL_AXES
    return None, sum(1 << axis for axis, flag in enumerate(flags) if flag)
