"""The records of the sort's backward."""

import torch
from support.records import Bad, Record
from support.segment_problems import four_ids
from torch import zeros


def unsort(grad, indices, dim=-1):
    return grad.gather(dim, indices.argsort(dim))


def permutations(rows, length):
    return lambda f: f(torch.randn(rows, length), torch.rand(rows, length).argsort())


def too_long_for_int32(f):
    return f(zeros(1).expand(2**31 + 1), zeros(1, dtype=torch.int32).expand(2**31 + 1))


RECORDS = [
    Record(
        "msort_backward",
        dense=unsort,
        samples={
            "dim0": lambda f, x, t, i: f(x, i.argsort(stable=True).unsqueeze(1).expand_as(x), 0)
        },
        reference=unsort,
        problems={
            "staged": permutations(70, 33),
            "direct": permutations(1, 70001),
            "bucketed": permutations(1, 1400003),
        },
        bad_calls=[
            Bad("shape", "[4]", lambda f: f(zeros(5), four_ids())),
            Bad("int32 or int64", "float32", lambda f: f(zeros(4), zeros(4))),
            Bad("dtype", "int64", lambda f: f(four_ids(), four_ids())),
            Bad("dim", 1, lambda f: f(zeros(4), four_ids(), 1)),
            Bad("int32", 2**31 + 1, too_long_for_int32),
        ],
    )
]
