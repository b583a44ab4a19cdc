"""The records of grouping."""

import torch
from support import reference
from support.dense import membership, mix
from support.generators import make_ids, small_integers
from support.records import Bad, Record
from support.segment_problems import four_ids
from torch import zeros

import baracuda_torch as bt
from baracuda_torch._ops.direct_sums import element_sum
from baracuda_torch._ops.element_ids import element_ids


def sum_between(data, offsets):
    return bt.segment_sum(data, bt.Segments.from_offsets(offsets, data.shape[0]))


def ids_of(offsets, num_rows):
    rows = torch.arange(num_rows, device=offsets.device)
    return (offsets.unsqueeze(1) <= rows).sum(0) - 1


def offsets_problem(rows, segments):
    def problem(f):
        offsets = torch.randint(rows + 1, (segments + 1,)).sort().values
        return f(small_integers((rows, 3), torch.float32), offsets)

    return problem


def members(ids, size):
    segments = bt.Segments.from_ids(ids, size)
    return torch.cat([segments.order, segments.offsets, segments.counts])


def dense_members(ids, size):
    keys = torch.where((ids >= 0) & (ids < size), ids, size)
    offsets = (keys < torch.arange(size + 1, device=ids.device).unsqueeze(1)).sum(1)
    return torch.cat([keys.argsort(stable=True), offsets, offsets[1:] - offsets[:-1]])


def dense_element_ids(index, size):
    before, _, after = index.shape
    places = torch.arange(before * size * after, device=index.device).view(before, size, after)
    kept = (index >= 0) & (index < size)
    return torch.where(kept, places.gather(1, index.long() * kept), -1).flatten()


def elements_problem(shape, size, index_dtype=torch.int64):
    return lambda f: f(torch.randint(-1, size + 1, shape, dtype=index_dtype), size)


def two_matrices(ids):
    return torch.stack([ids, ids.flip(0)], 1).expand(2, -1, -1)


def sum_by_places(places_of, total):
    def call(x, index, size, dim):
        return total(x, places_of(index, size), index.shape[0] * size * index.shape[2], dim)

    return call


def element_sum_problem(shape, size, dtype=torch.float32, index_dtype=torch.int64, columns=()):
    def problem(f):
        index = torch.randint(-1, size + 1, shape, dtype=index_dtype)
        return f(small_integers((index.numel(), *columns), dtype), index, size, 0)

    return problem


RECORDS = [
    Record(
        "Segments.from_ids",
        dense=dense_members,
        samples={"members": lambda f, x, t, i: f(i, t.shape[0]) * x[0, 0]},
        reference=dense_members,
        problems={
            "ranked": lambda f: f(make_ids("some skipped", 700, 40), 40),
            "radix": lambda f: f(make_ids("some skipped", 20001, 300, torch.int32), 300),
            "mostly empty": lambda f: f(make_ids("zipf", 30, 70000), 70000),
            "no rows": lambda f: f(four_ids()[:0], 3),
            "no segments": lambda f: f(four_ids(), 0),
        },
        bad_calls=[
            Bad("negative", -2, lambda f: f(four_ids(), -2)),
            Bad("int32 or int64", "float32", lambda f: f(zeros(4), 2)),
            Bad("1-D", "[2, 2]", lambda f: f(four_ids().view(2, 2), 2)),
        ],
        ways={"prepared": members},
    ),
    Record(
        "Segments.from_offsets",
        dense=lambda x, offsets: mix(membership(ids_of(offsets, len(x)), len(offsets) - 1), x, 0),
        samples={"sum": lambda f, x, t, i: f(x, (i[:4] % 3).cumsum(0))},
        reference=lambda x, at: reference.segment_sum(x, ids_of(at, len(x)), len(at) - 1),
        problems={"long": offsets_problem(5000, 7), "mostly empty": offsets_problem(40, 900)},
        bad_calls=[
            Bad("offsets", "", lambda f: f(zeros(4), four_ids()[:0]), name="Segments"),
            Bad("1-D", "[2, 2]", lambda f: f(zeros(4), four_ids().view(2, 2)), name="Segments"),
            Bad("int32 or int64", "float32", lambda f: f(zeros(4), zeros(4))),
        ],
        ways={"prepared": sum_between},
    ),
    Record(
        "element_ids",
        dense=dense_element_ids,
        samples={"places": lambda f, x, t, i: f(two_matrices(i), t.shape[0]) * x[0, 0]},
        reference=dense_element_ids,
        problems={
            "first dim": elements_problem((1, 701, 3), 40),
            "middle dim": elements_problem((7, 2001, 5), 9, torch.int32),
            "last dim": elements_problem((300, 5, 1), 4),
            "no rows": elements_problem((1, 0, 3), 4),
        },
        bad_calls=[
            Bad("int32 or int64", "float32", lambda f: f(zeros(1, 2, 2), 2), name="scatter")
        ],
        ways={"prepared": element_ids},
    ),
    Record(
        "element_sum",
        dense=sum_by_places(dense_element_ids, lambda x, i, n, dim: mix(membership(i, n), x, dim)),
        samples={
            "sum": lambda f, x, t, i: f(x[:, :2].flatten(), two_matrices(i)[:1], t.shape[0], 0),
            "rows": lambda f, x, t, i: f(torch.cat([x, x]).T, two_matrices(i)[:1], t.shape[0], 1),
        },
        reference=sum_by_places(dense_element_ids, reference.segment_sum),
        problems={
            "first dim": element_sum_problem((1, 7001, 3), 4000),
            "hot ids": element_sum_problem((7, 2001, 5), 2, index_dtype=torch.int32),
            "last dim": element_sum_problem((300, 5, 1), 4),
            "listed ids": element_sum_problem((2, 90, 3), 9, torch.bfloat16),
            "columns": element_sum_problem((2, 90, 3), 9, columns=(4,)),
            "no rows": element_sum_problem((1, 0, 3), 4),
        },
        bad_calls=[
            Bad("int32", "float32", lambda f: f(zeros(4), zeros(1, 2, 2), 2, 0), name="scatter")
        ],
        ways={"prepared": element_sum},
    ),
]

RAW_OPERATORS = [
    "_checked_group",  # For routed calls, below autograd.
    "_ids_from_offsets",  # For saved programs.
]
