"""The records of sorting."""

import torch
from support import reference
from support.generators import make_keys
from support.records import Bad, Record
from torch import zeros


def dense_sort(x, dim=-1, descending=False, index_dtype=None):
    return torch.sort(x, dim=dim, descending=descending, stable=True)


def keys(rows, length, dtype):
    return lambda f: f(make_keys("some specials", rows, length, dtype, "cpu"))


RECORDS = [
    Record(
        "msort",
        dense=dense_sort,
        samples={
            "last": lambda f, x, t, i: f(x),
            "dim0": lambda f, x, t, i: f(x, 0, True, index_dtype=torch.int32),
            "scalar": lambda f, x, t, i: f(x[0, 0]),
        },
        reference=reference.sort,
        problems={
            "network": keys(70, 13, torch.float32),
            "bucketed": keys(2, 5001, torch.float32),
            "merge": keys(2, 33001, torch.float32),
            "radix": keys(2, 17000, torch.bfloat16),
        },
        bad_calls=[
            Bad("dim", 2, lambda f: f(zeros(3, 4), 2)),
            Bad("dim", -3, lambda f: f(zeros(3, 4), -3)),
            Bad("dim", 1, lambda f: f(zeros(()), 1)),
            Bad("dtype", "complex64", lambda f: f(zeros(3, dtype=torch.complex64))),
            Bad("int32 or int64", "int16", lambda f: f(zeros(3), index_dtype=torch.int16)),
            Bad(
                "int32", 2**31 + 1, lambda f: f(zeros(1).expand(2**31 + 1), index_dtype=torch.int32)
            ),
        ],
    )
]
