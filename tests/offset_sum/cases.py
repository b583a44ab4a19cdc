"""The record of the sum and the mean between offsets."""

import torch
from support import reference
from support.dense import membership, mix, shares
from support.generators import small_integers
from support.records import Bad, Record
from support.segment_problems import four_ids
from torch import zeros

from baracuda_torch._ops.direct_sums import offset_sum

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def dense(x, offsets, dim, mean):
    rows = torch.arange(x.shape[dim], device=offsets.device)
    ids = (offsets.unsqueeze(1) <= rows).sum(0) - 1
    return mix((shares if mean else membership)(ids, len(offsets) - 1), x, dim)


def exact(x, offsets, dim, mean):
    ids = torch.searchsorted(offsets.long(), torch.arange(x.shape[dim]), right=True) - 1
    return (reference.segment_mean if mean else reference.segment_sum)(
        x, ids, len(offsets) - 1, dim
    )


def problem(shape, segments, dtype=F32, dim=0, mean=False, index_dtype=torch.int64):
    def call(f):
        offsets = torch.randint(-2, shape[dim] + 3, (segments + 1,), dtype=index_dtype)
        return f(small_integers(shape, dtype), offsets.sort().values, dim, mean)

    return call


def bad(rule, value, call):
    return Bad(rule, value, call, name="segment_csr")


RECORDS = [
    Record(
        "offset_sum",
        dense=dense,
        samples={
            "sum": lambda f, x, t, i: f(x, (i[:4] % 3).cumsum(0), 0, False),
            "mean": lambda f, x, t, i: f(x.T, (i[:4] % 3).cumsum(0).int(), -1, True),
        },
        reference=exact,
        problems={
            "short": problem((9000,), 1300, mean=True),
            "long": problem((90001,), 2, index_dtype=torch.int32),
            "mostly empty": problem((40, 3), 9000, torch.int32),
            "vectors": problem((3000, 64), 200, BF16, mean=True),
            "long vectors": problem((7000, 12), 2, F64, mean=True),
            "slabs": problem((600, 131), 9, F16),
            "slabs of vectors": problem((300, 260), 50),
            "middle dim": problem((5, 700, 2), 30, torch.int64, dim=1),
            "last dim": problem((900, 7), 3, dim=-1, mean=True),
            "no rows": problem((0, 4), 3),
            "no segments": problem((5, 4), 0),
        },
        bad_calls=[
            bad("one more", "none", lambda f: f(zeros(4), four_ids()[:0], 0, False)),
            bad("1-D", "[2, 2]", lambda f: f(zeros(4), four_ids().view(2, 2), 0, False)),
            bad("dim", 1, lambda f: f(zeros(4), four_ids(), 1, False)),
            bad("dtype", "int64", lambda f: f(four_ids(), four_ids(), 0, True)),
        ],
        ways={"prepared": offset_sum},
    )
]
