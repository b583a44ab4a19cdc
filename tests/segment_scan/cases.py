"""The record of running sums."""

import torch
from support import dense, selection
from support.generators import small_integers
from support.records import Record
from support.segment_problems import bad_segment_calls, through_segments

import baracuda_torch as bt


def dense_cumsum(data, ids, size, *, dim=0, exclusive=False, reverse=False):
    together = dense.membership(ids, size).double()
    earlier = (together.T @ together).tril(-int(exclusive))
    return dense.mix(earlier.T if reverse else earlier, data, dim)


def problem(lengths, columns, **options):
    def call(f):
        ids = selection.ids_of_lengths(lengths, skipped=5)
        return f(small_integers((len(ids), columns), torch.float32), ids, len(lengths), **options)

    return call


RECORDS = [
    Record(
        "segment_cumsum",
        dense=dense_cumsum,
        samples={
            "rows": lambda f, x, t, i: f(x, i, t.shape[0]),
            "last": lambda f, x, t, i: f(x.T, i, t.shape[0], dim=-1, exclusive=True, reverse=True),
        },
        reference=selection.segment_cumsum,
        problems={
            "narrow": problem([3, 0, 9000, 70], 1),
            "wide": problem([3, 0, 300, 70], 40, reverse=True),
        },
        bad_calls=bad_segment_calls(),
        prepared=through_segments(bt.segment_cumsum),
    )
]
