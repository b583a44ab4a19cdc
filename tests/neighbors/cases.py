"""The records of the neighbour searches."""

import math

import torch
from support import neighbors as dense
from support.neighbors import grid_points, uneven_batch
from support.records import Bad, Record
from torch import eye, zeros

import baracuda_torch as bt

ops = torch.ops.baracuda


def radius(points, r, queries=None, batch=None, query_batch=None, num_examples=None, **options):
    found = bt.radius_neighbors(
        points,
        r,
        queries=queries,
        batch=batch,
        query_batch=query_batch,
        num_examples=num_examples,
        **options,
    )
    no_shifts = found.edge_index.new_zeros(0, 3, dtype=torch.int32)
    return found.edge_index, no_shifts if found.shifts is None else found.shifts, found.count


def nearest(points, k, queries=None, batch=None, query_batch=None, **options):
    batches = {"batch": batch, "query_batch": query_batch}
    found = bt.nearest_neighbors(points, k, queries=queries, **batches, **options)
    return found.edge_index, found.count


def farthest(points, count, batch=None, num_examples=None, start=None):
    return bt.farthest_points(points, count, batch=batch, num_examples=num_examples, start=start)


def vectors(points, queries, cell):
    """Of all pairs, in a cell whose every axis is open, and with padding."""
    found = bt.radius_neighbors(
        points, 1e9, queries=queries, cell=cell, pbc=False, capacity=70, allow_overflow=True
    )
    found.shifts = found.shifts + (found.edge_index[0].unsqueeze(1) % 3).int() - 1
    return found.vectors(points, cell, queries)


def dense_vectors(points, queries, cell):
    edges = torch.arange(70, device=points.device)
    sources, targets = edges % len(points), edges // len(points)
    kept = (targets < len(queries)).unsqueeze(1)
    ends = points.index_select(0, sources), queries.index_select(0, targets % len(queries))
    return (ends[0] - ends[1] + (sources.unsqueeze(1) % 3 - 1) * cell.sum(0)) * kept


def weighed(results, x):
    """Integers have no gradient, so a sample multiplies them by something that has."""
    return (results[0] + results[-1]) * x[0, 0]


def three_columns(x):
    return torch.stack([x[:, 0], x[:, -1].sin(), x[:, 0].cos()], 1)


def batched(f, size, count, dims, side, **options):
    return f(grid_points(count, dims, side), size, None, uneven_batch(count, 6), **options)


def four_ids():
    return zeros(4, dtype=torch.int64)


def bad_points():
    return [
        Bad("shape [N, D]", "[4]", lambda f: f(zeros(4), 1)),
        Bad("dtype of points", "int64", lambda f: f(zeros(4, 3).long(), 1)),
    ]


def bad_pairs():
    return [
        *bad_points(),
        Bad("queries must have shape", "[2, 2]", lambda f: f(zeros(4, 3), 1, zeros(2, 2))),
        Bad("same dtype", "float64", lambda f: f(zeros(4, 3), 1, zeros(2, 3).double())),
        Bad("batch must have shape", "[4]", lambda f: f(zeros(5, 3), 1, None, four_ids())),
        Bad("dtype of batch", "float32", lambda f: f(zeros(4, 3), 1, None, zeros(4))),
        Bad("query_batch", None, lambda f: f(zeros(4, 3), 1, zeros(2, 3), four_ids())),
        Bad("query_batch", "a tensor", lambda f: f(zeros(4, 3), 1, None, None, four_ids())),
    ]


SKEWED = torch.tensor([[9.0, 0, 0], [7, 8, 0], [-3, 2, 11]])

RECORDS = [
    Record(
        "radius_neighbors",
        dense=dense.radius,
        samples={
            "nearest few": lambda f, x, t, i: weighed(
                f(
                    x,
                    2.5,
                    t,
                    i,
                    i[: t.shape[0]],
                    4,
                    max_neighbors=2,
                    capacity=12,
                    allow_overflow=True,
                ),
                x,
            ),
            "padded": lambda f, x, t, i: weighed(f(t, 2.0, capacity=20, allow_overflow=True), x),
        },
        reference=dense.radius,
        problems={
            "tree": lambda f: f(grid_points(1500, 3, 16), 3.0),
            "batch": lambda f: batched(f, 2.0, 1200, 2, 12),
            "long lists": lambda f: f(
                grid_points(700, 1, 9, torch.float64), 3.0, zeros(3, 1).double()
            ),
            "capped": lambda f: batched(f, 9.0, 500, 5, 9, max_neighbors=40),
            "periodic": lambda f: f(grid_points(90), 7.0, cell=SKEWED),
            "cut short": lambda f: f(grid_points(90), 30.0, capacity=777, allow_overflow=True),
            "no points": lambda f: f(zeros(0, 3), 1.0, zeros(2, 3), capacity=3),
        },
        bad_calls=[
            *bad_pairs(),
            Bad("negative nor NaN", -1, lambda f: f(zeros(4, 3), -1.0)),
            Bad("negative nor NaN", "nan", lambda f: f(zeros(4, 3), math.nan)),
            Bad("capacity", -1, lambda f: f(zeros(4, 3), 1.0, capacity=-1)),
            Bad("max_neighbors", -1, lambda f: f(zeros(4, 3), 1.0, max_neighbors=-1)),
            Bad("3 dims", 2, lambda f: f(zeros(4, 2), 1.0, cell=eye(3))),
            Bad("cell must have shape", "[2, 2]", lambda f: f(zeros(4, 3), 1.0, cell=eye(2))),
            Bad(
                "cell must have shape [3, 3, 3]",
                "[2, 3, 3]",
                lambda f: f(zeros(4, 3), 1.0, None, four_ids(), None, 3, cell=zeros(2, 3, 3)),
            ),
            Bad("bools", "float32", lambda f: f(zeros(4, 3), 1.0, cell=eye(3), pbc=zeros(3))),
            Bad("pbc needs a cell", None, lambda f: f(zeros(4, 3), 1.0, pbc=zeros(3).bool())),
            Bad("independent", "singular", lambda f: f(zeros(4, 3), 1.0, cell=zeros(3, 3)), False),
            Bad("images", "r=1000", lambda f: f(zeros(4, 3), 1000.0, cell=eye(3)), False),
            Bad("cells of the origin", "", lambda f: f(eye(3) * 1e12, 1.0, cell=eye(3)), False),
        ],
        ways={"function": radius, "op": ops.radius_neighbors},
    ),
    Record(
        "nearest_neighbors",
        dense=dense.nearest,
        samples={
            "batch": lambda f, x, t, i: weighed(f(x, 2, t, i, i[: t.shape[0]]), x),
            "own": lambda f, x, t, i: weighed(f(t, 3), x),
        },
        reference=dense.nearest,
        problems={
            "tree": lambda f: f(grid_points(1500, 3, 16), 9),
            "rounds": lambda f: batched(f, 70, 900, 2, 30),
            "all pairs": lambda f: batched(f, 40, 700, 19, 4),
            "float64": lambda f: f(grid_points(300, 9, 9).double(), 5, zeros(3, 9).double()),
            "no points": lambda f: f(zeros(0, 3), 2, zeros(2, 3)),
        },
        bad_calls=[
            *bad_pairs(),
            Bad("k must not be negative", -1, lambda f: f(zeros(4, 3), -1)),
            Bad("metric", "manhattan", lambda f: f(zeros(4, 3), 1, metric="manhattan")),
            Bad("memory", "", lambda f: f(zeros(4, 3), 2**60), on_meta=False),
        ],
        ways={"function": nearest, "op": ops.nearest_neighbors},
    ),
    Record(
        "farthest_points",
        dense=dense.farthest,
        samples={"batch": lambda f, x, t, i: f(x, 3, i, t.shape[0]) * x[0, 0]},
        reference=dense.farthest,
        problems={
            "held": lambda f: f(grid_points(3000), 50, uneven_batch(3000, 9), 9),
            "streamed": lambda f: f(grid_points(9000), 20),
            "many dims": lambda f: f(grid_points(300, 7, 9, torch.float64), 20),
            "copies": lambda f: f(grid_points(40, 2, 3), 50),
        },
        bad_calls=[
            *bad_points(),
            Bad("count must not be negative", -1, lambda f: f(zeros(4, 3), -1)),
            Bad("batch must have shape", "[4]", lambda f: f(zeros(5, 3), 1, four_ids(), 1)),
            Bad(
                "each of the 2 examples", 4, lambda f: f(zeros(4, 3), 1, four_ids(), 2, four_ids())
            ),
        ],
        ways={"function": farthest, "op": ops.farthest_points},
    ),
    Record(
        "Neighbors.vectors",
        dense=dense_vectors,
        samples={
            "all three": lambda f, x, t, i: f(
                three_columns(x), three_columns(t), three_columns(t)[:3]
            )
        },
        reference=lambda *tensors: dense_vectors(*(x.double() for x in tensors)),
        problems={"padded": lambda f: f(grid_points(9), grid_points(5), SKEWED)},
        bad_calls=[
            Bad("3 dims", 2, lambda f: f(zeros(4, 2), zeros(4, 2), eye(3)), name="radius_neighbors")
        ],
        ways={"prepared": vectors},
    ),
]

RAW_OPERATORS = ["_radius_lowest"]  # For PyTorch Geometric, under the switch.
