"""The records of the trace."""

import torch
from support import reference
from support.generators import small_integers
from support.records import Bad, Record
from torch import zeros

RECORDS = [
    Record(
        "trace",
        dense=lambda x: x.diagonal(0, -2, -1).sum(-1),
        samples={
            "matrix": lambda f, x, t, i: f(x),
            "batched": lambda f, x, t, i: f(x.unsqueeze(1) * t),
        },
        reference=reference.trace,
        problems={
            "many short diagonals": lambda f: f(small_integers((300, 3, 2), torch.float32)),
            "long diagonals": lambda f: f(small_integers((2, 150, 150), torch.bfloat16)),
        },
        bad_calls=[
            Bad("2 dims", "[3]", lambda f: f(zeros(3))),
            Bad("dtype", "bool", lambda f: f(zeros(3, 3, dtype=torch.bool))),
        ],
    )
]
