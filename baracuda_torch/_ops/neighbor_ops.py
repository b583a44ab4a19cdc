"""The searches' native operators, with their fake kernels and batching rules."""

from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.batching import sample_shape
from .._core.checks import FLOATS, INDICES, check
from .._core.native import library, native_op, public_name
from .._core.register import fake, sharding_rule, vmap_rule
from .._core.schema import Arguments
from .._errors import invalid, unsupported

ALL_AXES = 0b111

radius_op = native_op("radius_neighbors")
radius_lowest_op = native_op("_radius_lowest")
nearest_op = native_op("nearest_neighbors")
farthest_op = native_op("farthest_points")


def _check_points(op: str, names: tuple[str, str], x: Tensor, batch: Tensor | None) -> None:
    checks.check_dtype(op, names[0], x.dtype, FLOATS)
    if x.dim() != 2:
        raise invalid(op, f"{names[0]} must have shape [N, D]", list(x.shape))
    if batch is not None:
        checks.check_dtype(op, names[1], batch.dtype, INDICES)
        checks.check_shape(op, names[1], batch.shape, x.shape[:1])


def _check_inputs(
    op: str,
    points: Tensor,
    queries: Tensor | None,
    batch: Tensor | None,
    query_batch: Tensor | None,
) -> None:
    if (query_batch is not None) != (queries is not None and batch is not None):
        rule = "query_batch must be given if both queries and batch are, and only then"
        raise invalid(op, rule, None if query_batch is None else "a tensor")
    _check_points(op, ("points", "batch"), points, batch)
    if queries is not None:
        _check_points(op, ("queries", "query_batch"), queries, query_batch)
        checks.check_same_dtype(op, points=points, queries=queries)
        checks.check_shape(op, "queries", queries.shape, (queries.shape[0], points.shape[1]))


def _check_sizes(op: str, **sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None:
            checks.check_not_negative(op, name, size)


def _check_cells(op: str, cell: Tensor, pbc: Tensor | None, num_examples: int | None) -> None:
    checks.check_dtype(op, "cell", cell.dtype, FLOATS)
    if pbc is not None and pbc.dtype != torch.bool:
        raise invalid(op, "pbc must hold bools", checks.dtype_name(pbc.dtype))
    for name, x, shape in ("cell", cell, [3, 3]), ("pbc", pbc, [3]):
        if x is None or (name == "pbc" and x.dim() == 0):
            continue
        if x.dim() > len(shape):
            num_examples = x.shape[0] if num_examples is None else num_examples
            shape = [num_examples, *shape]
        checks.check_shape(op, name, x.shape, shape)


def _edges(like: Tensor, count: int | None) -> Tensor:
    size = torch.library.get_ctx().new_dynamic_size() if count is None else count
    return like.new_empty((2, size), dtype=torch.int64)


@fake(radius_op)
def _radius_fake(
    points: Tensor,
    r: float,
    queries: Tensor | None = None,
    batch: Tensor | None = None,
    query_batch: Tensor | None = None,
    num_examples: int | None = None,
    loop: bool = False,
    cell: Tensor | None = None,
    pbc: Tensor | None = None,
    periodic_axes: int = ALL_AXES,
    max_neighbors: int | None = None,
    capacity: int | None = None,
    allow_overflow: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    op = "radius_neighbors"
    _check_inputs(op, points, queries, batch, query_batch)
    if cell is not None:
        _check_cells(op, cell, pbc, num_examples)
        check(points.shape[1] == 3, op, "points in a cell must have 3 dims", points.shape[1])
    elif pbc is not None:
        raise invalid(op, "pbc needs a cell", None)
    _check_sizes(op, num_examples=num_examples, max_neighbors=max_neighbors, capacity=capacity)
    if not r >= 0:
        raise invalid(op, "r must be neither negative nor NaN", f"{r:g}")
    edges = _edges(points, capacity)
    shifts = edges.new_empty((0 if cell is None else edges.shape[1], 3), dtype=torch.int32)
    return edges, shifts, edges.new_empty(())


@fake(radius_lowest_op)
def _radius_lowest_fake(points: Tensor, *_: Any) -> Tensor:
    return _edges(points, None)


@fake(nearest_op)
def _nearest_fake(
    points: Tensor,
    k: int,
    queries: Tensor | None = None,
    batch: Tensor | None = None,
    query_batch: Tensor | None = None,
    num_examples: int | None = None,
    loop: bool = False,
    metric: str = "euclidean",
) -> tuple[Tensor, Tensor]:
    op = "nearest_neighbors"
    _check_inputs(op, points, queries, batch, query_batch)
    _check_sizes(op, num_examples=num_examples, k=k)
    if metric not in ("euclidean", "cosine"):
        raise invalid(op, "metric must be euclidean or cosine", metric)
    edges = _edges(points, (points if queries is None else queries).shape[0] * k)
    return edges, edges.new_empty(())


@fake(farthest_op)
def _farthest_fake(
    points: Tensor,
    count: int,
    batch: Tensor | None = None,
    num_examples: int | None = None,
    start: Tensor | None = None,
) -> Tensor:
    op = "farthest_points"
    if batch is not None and num_examples is None:
        raise invalid(op, "a batch needs num_examples", None)
    examples = 1 if num_examples is None else num_examples
    _check_points(op, ("points", "batch"), points, batch)
    _check_sizes(op, num_examples=examples, count=count)
    if start is not None:
        checks.check_id_list(op, "start", start)
        rule = f"start must have an index for each of the {examples} examples"
        check(start.numel() == examples, op, rule, start.numel())
    return points.new_empty((examples, count), dtype=torch.int64)


def _search_each(op: Any, info: Any, in_dims: Any, *args: Any) -> Any:
    """A search for each sample: each has its own capacity, and its own count of edges."""
    if op is radius_op and dict(zip(Arguments(op).names, args)).get("capacity") is None:
        raise unsupported(public_name(op), "under vmap, a search needs a capacity", None)
    size = info.batch_size

    def sample(x: Any, dim: int | None, number: int) -> Any:
        if dim is None:
            return x
        # An empty batch searches zeros once, to learn the shapes.
        return x.select(dim, number) if size else x.new_zeros(sample_shape(x, dim))

    results = [op(*map(sample, args, in_dims, repeat(number))) for number in range(max(size, 1))]
    if isinstance(results[0], Tensor):
        return torch.stack(results)[:size], 0
    return tuple(torch.stack(parts)[:size] for parts in zip(*results)), (0,) * len(results[0])


for _op in radius_op, radius_lowest_op, nearest_op, farthest_op:
    library.impl(_op, torch.library.fallthrough_kernel, "Autograd")  # The results are integers.
    sharding_rule(_op, "replicated")
for _op in radius_op, nearest_op, farthest_op:
    vmap_rule(_op)(partial(_search_each, _op))
