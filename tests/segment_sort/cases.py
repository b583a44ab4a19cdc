"""The records of ordering inside segments."""

import math

import torch
from support import dense, selection
from support.generators import make_keys
from support.records import Bad, Record
from support.segment_problems import bad_segment_calls, through_segments
from torch import zeros

import baracuda_torch as bt


def dense_sort(data, ids, size, *, dim=0, descending=False):
    rows = data.movedim(dim, -1)
    kept = (ids >= 0) & (ids < size)
    by_key = torch.where(kept, rows, 0).sort(dim=-1, descending=descending, stable=True).indices
    by_id = torch.where(kept, ids, size)[by_key].sort(dim=-1, stable=True).indices
    indices = by_key.gather(-1, by_id)
    return rows.gather(-1, indices).movedim(-1, dim), indices.movedim(-1, dim)


def dense_topk(data, ids, size, *, dim=0, k, largest=True):
    padded, member = dense.by_segment(data, ids, size, dim, -math.inf if largest else math.inf)
    values, indices = (t[..., :k] for t in padded.sort(dim=-1, descending=largest, stable=True))
    real = torch.arange(k, device=data.device) < member.sum(1, keepdim=True)
    pair, dim = (torch.where(real, values, 0), torch.where(real, indices, -1)), dim % data.dim()
    return tuple(part.movedim((-2, -1), (dim, dim + 1)) for part in pair)


def dense_quantile(data, ids, size, *, dim=0, q, interpolation="linear"):
    padded, member = dense.by_segment(data, ids, size, dim, math.inf)
    counts, ranks = member.sum(1, keepdim=True), torch.arange(len(ids), device=data.device)
    place = q * (counts - 1).double()
    place = place.floor() if interpolation == "lower" else place
    ordered = torch.where(ranks < counts, padded.sort(dim=-1, stable=True).values, 0)
    weights = (1 - (ranks - place).abs()).clamp(min=0).to(data.dtype)
    return (ordered * weights).sum(-1).movedim(-1, dim)


def dense_median(data, ids, size, *, dim=0):
    return dense_quantile(data, ids, size, dim=dim, q=0.5, interpolation="lower")


def problem(lengths, **options):
    def call(f):
        ids = selection.ids_of_lengths(lengths, skipped=5)
        data = make_keys("some specials", len(ids), 2, torch.float32, "cpu")
        return f(data, ids, len(lengths), **options)

    return call


def record(name, dense, samples, more_bad_calls=(), **options):
    return Record(
        name,
        dense=dense,
        samples=samples,
        reference=getattr(selection, name),
        problems={
            "short": problem([3, 0, 20, 1], **options),
            "every length": problem([3, 0, 70, 900, 9000], **options),
        },
        bad_calls=[*bad_segment_calls(**options), *more_bad_calls],
        prepared=through_segments(getattr(bt, name)),
    )


def with_ids(**options):
    return lambda f: f(zeros(3), zeros(3, dtype=torch.int64), 2, **options)


RECORDS = [
    record(
        "segment_sort",
        dense_sort,
        {
            "rows": lambda f, x, t, i: f(x, i, t.shape[0]),
            "last": lambda f, x, t, i: f(x.T, i, t.shape[0], dim=-1, descending=True),
        },
    ),
    record(
        "segment_topk",
        dense_topk,
        {
            "rows": lambda f, x, t, i: f(x, i, t.shape[0], k=2),
            "last": lambda f, x, t, i: f(x.T, i, t.shape[0], dim=-1, k=3, largest=False),
        },
        [Bad("k must not be negative", -1, with_ids(k=-1))],
        k=4,
    ),
    record("segment_median", dense_median, {"rows": lambda f, x, t, i: f(x, i, t.shape[0])}),
    record(
        "segment_quantile",
        dense_quantile,
        {"rows": lambda f, x, t, i: f(x, i, t.shape[0], q=0.3)},
        [
            Bad("q must be in [0, 1]", -0.5, with_ids(q=-0.5)),
            Bad("interpolation", "cubic", with_ids(q=0.5, interpolation="cubic")),
        ],
        q=0.7,
        interpolation="higher",
    ),
]
