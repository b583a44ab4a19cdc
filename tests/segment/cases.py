"""The records of the segment reductions and of index_add."""

import math
from functools import partial

import torch
from support import checks, reference
from support.dense import by_segment, membership, mix, shares
from support.generators import FLOATS, NUMBERS
from support.records import Bad, Record
from support.segment_problems import (
    bad_segment_calls,
    four_ids,
    on_each_path,
    through_segments,
    through_segments_of_table,
)
from torch import zeros

import baracuda_torch as bt
from baracuda_torch._ops.segment_product import segment_prod

DTYPES_OF = {}  # test_values.py runs each reduction that is named here on every suite of problems.

SAMPLES = {
    "rows": lambda f, x, t, i: f(x, i, t.shape[0]),
    "columns": lambda f, x, t, i: f(x.T, i.int(), t.shape[0], dim=-1),
    "scalar": lambda f, x, t, i: f(x[0, 0], i[0], 3),
}


def reduction(name, dense, reference, dtypes, samples=SAMPLES, ulps=0):
    """The record of an operator with the arguments of `segment_sum`."""
    DTYPES_OF[name] = dtypes
    refused = [torch.int8] if torch.int64 in dtypes else [torch.int8, torch.int64]
    bad_dtypes = [
        Bad("dtype", str(dtype)[6:], lambda f, t=dtype: f(zeros(4, dtype=t), four_ids(), 3))
        for dtype in refused
    ]
    uncounted = Bad("int32 or int64", "float32", lambda f: f(zeros(4), zeros(4), None))
    return Record(
        name,
        dense,
        samples,
        reference,
        on_each_path(lambda f, x, table, ids, dim: f(x, ids, table.shape[dim], dim=dim), dtypes),
        [*bad_segment_calls(), *bad_dtypes, uncounted],
        ulps,
        prepared=through_segments(getattr(bt, name)),
    )


def values_alone(name, dense, samples):
    """The record of an extremum without its positions. `check_extrema` takes it down each path."""
    exact = partial(reference.segment_extremum, largest=name == "segment_max")
    return Record(
        f"{name}_values",
        lambda *args, **options: dense(*args, **options)[0],
        samples,
        lambda *args, **options: exact(*args, **options)[0],
        on_each_path(lambda f, x, t, ids, dim: f(x, ids, t.shape[dim], dim=dim), [torch.float64]),
        [Bad("dtype", "int8", lambda f: f(four_ids().char(), four_ids(), 3), name=name)],
        ways={"prepared": partial(getattr(bt, name), return_indices=False)},
    )


def dense_sum(data, ids, size, dim=0, deterministic=None):
    return mix(membership(ids, size), data, dim)


def dense_mean(data, ids, size, dim=0, deterministic=None):
    return mix(shares(ids, size), data, dim)


def dense_max(data, ids, size, dim=0):
    padded, member = by_segment(data, ids, size, dim, -torch.inf)
    values, indices = padded.max(-1)
    filled = member.any(1)
    values, indices = torch.where(filled, values, 0), torch.where(filled, indices, -1)
    return values.movedim(-1, dim), indices.movedim(-1, dim)


def dense_min(data, ids, size, dim=0):
    values, indices = dense_max(-data, ids, size, dim)
    return -values, indices


def dense_softmax(data, ids, size, dim=0, deterministic=None):
    padded, member = by_segment(data, ids, size, dim, -1e4)
    weights = (padded - padded.logsumexp(-1, keepdim=True)).exp() * member
    return weights.sum(-2).movedim(-1, dim).reshape(data.shape)


def dense_product(data, ids, size, dim):
    first, *factors = by_segment(data, ids, size, dim, 1.0)[0].unbind(-1)
    for factor in factors:
        first = first * factor
    return first.movedim(-1, dim)


def dense_index_add(dst, dim, index, src, alpha=1, deterministic=None):
    return dst + alpha * mix(membership(index, dst.shape[dim]), src, dim)


def add_in_place(f, x, table, ids):
    dst = table * 2 + ids[0] * x[0, 0]  # Batched whenever any input is.
    f(dst, 0, ids, x, alpha=-0.5)
    return dst


def add_into_view(f, x, table, ids):
    base = torch.cat([table, table], 1) + ids[0] * x[0, 0]
    f(base[:, ::2].T, 1, ids, x.T)
    return base


def add_into_constant(f, x, table, ids):
    dst = torch.ones_like(table) + ids[0] * x.detach()[0, 0].sign()
    f(dst, 0, ids, x, alpha=3)
    return dst


def add_constant_in_place(f, x, table, ids):
    dst = (table * (ids[0] + 2)).clone()  # A product's second tangent is read-only in PyTorch.
    f(dst, 0, ids, torch.ones(x.shape, dtype=x.dtype, device=x.device))
    return dst


def bad_additions():
    def dtypes(dst, src, alpha=1):
        return lambda f: f(
            zeros(3, dtype=dst), 0, four_ids(), torch.ones(4, dtype=src), alpha=alpha
        )

    def into_table(arguments):
        return lambda f: f(zeros(3, 2), *arguments(four_ids(), torch.ones(4, 2)))

    f16, f32, i32 = torch.float16, torch.float32, torch.int32
    return [
        Bad("dim", 2, into_table(lambda ids, src: (2, ids, src))),
        Bad("1-D", "[2, 2]", into_table(lambda ids, src: (0, ids.view(2, 2), src))),
        Bad("int32 or int64", "int16", into_table(lambda ids, src: (0, ids.short(), src))),
        Bad("int32 or int64", "bool", into_table(lambda ids, src: (0, ids.bool(), src))),
        Bad("one id for each", 3, into_table(lambda ids, src: (0, ids[:3], src))),
        Bad("shape", "[4, 1]", into_table(lambda ids, src: (0, ids, src[:, :1]))),
        Bad("shape", "[4, 2, 1]", into_table(lambda ids, src: (0, ids, src[..., None]))),
        Bad("dtype", "float64", dtypes(f32, torch.float64)),
        Bad("dtype", "int32", dtypes(f32, i32)),
        Bad("dtype", "float32", dtypes(f16, f32)),
        Bad("dtype", "float16", dtypes(torch.float64, f16)),
        Bad("dtype", "uint8", dtypes(torch.uint8, torch.uint8)),
        *(Bad("alpha", a, dtypes(i32, i32, a)) for a in (0.5, 2**31, math.inf, math.nan)),
        *(Bad("alpha must be one that float32", -1e39, dtypes(t, t, -1e39)) for t in (f16, f32)),
        Bad("alpha", "complex", dtypes(f32, f32, 1j)),
    ]


def addition(name, dense, samples):
    return Record(
        name,
        dense,
        samples,
        reference.index_add,
        on_each_path(lambda f, src, dst, ids, dim: f(dst, dim, ids, src, alpha=2), NUMBERS),
        bad_additions(),
        prepared=through_segments_of_table(getattr(bt, name)),
    )


MEAN = reduction("segment_mean", dense_mean, reference.segment_mean, FLOATS, ulps=1)
RECORDS = [
    reduction("segment_sum", dense_sum, reference.segment_sum, NUMBERS),
    MEAN,
    reduction("segment_max", dense_max, partial(reference.segment_extremum, largest=True), NUMBERS),
    values_alone("segment_max", dense_max, SAMPLES),
    values_alone("segment_min", dense_min, {"columns": SAMPLES["columns"]}),
    reduction(
        "segment_min",
        dense_min,
        partial(reference.segment_extremum, largest=False),
        NUMBERS,
        {"columns": SAMPLES["columns"]},
    ),
    reduction(
        "segment_softmax",
        dense_softmax,
        reference.segment_softmax,
        FLOATS,
        {label: SAMPLES[label] for label in ("rows", "scalar")},
        ulps=checks.softmax_ulps,
    ),
    Record(
        "unsorted_segment_mean",
        dense_mean,
        {"deterministic": lambda f, x, t, i: f(x, i, t.shape[0], deterministic=True)},
        reference.segment_mean,
        dict([next(iter(MEAN.problems.items()))]),
        [Bad("dtype", "int64", lambda f: f(four_ids(), four_ids(), 3), name="segment_mean")],
        ulps=1,
        prepared=through_segments(bt.unsorted_segment_mean),
    ),
    Record(
        "segment_prod",
        dense_product,
        {"rows": lambda f, x, t, i: f(x, i, t.shape[0], 0)},
        reference.segment_prod,
        on_each_path(lambda f, x, t, ids, dim: f(x.sign(), ids, t.shape[dim], dim), NUMBERS),
        [Bad("dtype", "int8", lambda f: f(four_ids().char(), four_ids(), 3, 0))],
        ways={"function": segment_prod},
    ),
    addition(
        "index_add",
        dense_index_add,
        {
            "rows": lambda f, x, t, i: f(t, 0, i, x),
            "alpha": lambda f, x, t, i: f(t.T, -1, i, x.T, alpha=2.5),
            "scalar": lambda f, x, t, i: f(t[:, 0], 0, i[0], x[0, 0]),
        },
    ),
    addition(
        "index_add_",
        lambda dst, *args, **options: dst.copy_(dense_index_add(dst, *args, **options)),
        {
            "whole": add_in_place,
            "view": add_into_view,
            "into_constant": add_into_constant,
            "of_constant": add_constant_in_place,
        },
    ),
]

RAW_OPERATORS = ["_checked_add_"]  # For routed calls, below autograd.
