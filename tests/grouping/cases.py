"""The records of grouping."""

import torch
from support import reference
from support.dense import membership, mix
from support.generators import small_integers
from support.records import Bad, Record
from support.segment_problems import (
    four_ids,
)
from torch import zeros

import baracuda_torch as bt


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


RECORDS = [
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
    )
]

RAW_OPERATORS = ["_checked_group"]  # For routed calls, below autograd.
