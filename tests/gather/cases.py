"""The records of the operators that read rows by id."""

import torch
from support import reference
from support.dense import membership, mix, shares
from support.generators import FLOATS, NUMBERS
from support.records import Bad, Record
from support.segment_problems import (
    four_ids,
    on_each_path,
    through_segments_of_table,
)
from torch import zeros

import baracuda_torch as bt
from baracuda_torch._core.tracing import plain_number


def mean_backward_through_segments(grad, ids, dim=0):
    return bt.segment_mean_backward(
        grad, bt.Segments.from_ids(ids, grad.shape[plain_number(dim)]), dim=dim
    )


RECORDS = [
    Record(
        "index_select",
        dense=lambda x, dim, index, **_: mix(membership(index, x.shape[dim]).T, x, dim),
        samples={
            "rows": lambda f, x, t, i: f(t, 0, i),
            "dim1": lambda f, x, t, i: f(t.T, 1, i.int(), deterministic=True),
            "scalar": lambda f, x, t, i: f(t, 0, i[0]),
        },
        reference=reference.index_select,
        problems=on_each_path(lambda f, rows, table, ids, dim: f(table, dim, ids), NUMBERS),
        bad_calls=[
            Bad("dim", -2, lambda f: f(zeros(3), -2, four_ids())),
            Bad("1-D", "[4, 1]", lambda f: f(zeros(3), 0, four_ids()[:, None])),
            Bad("int32 or int64", "float32", lambda f: f(zeros(3), 0, zeros(4))),
            Bad("dtype", "complex128", lambda f: f(zeros(3, dtype=torch.cdouble), 0, four_ids())),
        ],
        prepared=through_segments_of_table(bt.index_select),
    ),
    Record(
        "segment_mean_backward",
        dense=lambda grad, ids, dim=0: mix(shares(ids, grad.shape[dim]).T, grad, dim),
        samples={"dim1": lambda f, x, t, i: f(t.T, i, dim=1)},
        reference=reference.segment_mean_backward,
        problems=on_each_path(lambda f, rows, table, ids, dim: f(table, ids, dim=dim), FLOATS),
        bad_calls=[
            Bad("dim", 1, lambda f: f(zeros(3), four_ids(), dim=1)),
            Bad("1-D", "[1, 4]", lambda f: f(zeros(3), four_ids()[None])),
            Bad("dtype", "int64", lambda f: f(four_ids(), four_ids())),
        ],
        ulps=1,
        prepared=mean_backward_through_segments,
    ),
]

RAW_OPERATORS = ["_checked_select"]  # For routed calls, below autograd.
