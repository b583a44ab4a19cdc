"""The records of filling."""

import torch
from support.records import Bad, Record
from torch import zeros


def fill(f, x, table, ids):
    y = x.clone()
    f(y, 2)
    return y * x


def fill_view(f, x, table, ids):
    y = x.clone()
    f(y[:, 1], -1.5)
    return y


RECORDS = [
    Record(
        "fill_",
        dense=lambda x, value: x.fill_(value),
        samples={"whole": fill, "view": fill_view},
        reference=torch.full_like,
        problems={"dense": lambda f: f(zeros(1027), 1.5)},
        bad_calls=[
            Bad("uint8", 300, lambda f: f(zeros(3, dtype=torch.uint8), 300)),
            Bad("dtype", "complex64", lambda f: f(zeros(3, dtype=torch.complex64), 1)),
            Bad("value", "complex", lambda f: f(zeros(3), 2j)),
        ],
    ),
    Record(
        "full",
        dense=torch.full,
        samples={"like": lambda f, x, t, i: x * f(x.shape, 1.5, dtype=x.dtype, device=x.device)},
        reference=lambda size, value, device: torch.full(size, value),
        problems={"dense": lambda f: f((1027,), 7, device=torch.device("cpu"))},
        bad_calls=[
            Bad(rule, value, lambda f, args=args: f(*args, device=torch.get_default_device()))
            for rule, value, args in [
                ("negative", -1, ((2, -1), 1.0)),
                ("over 2**63", 2**64, ((2, 2**64), 1.0)),
                ("integer", 2.5, ((2, 2.5), 1.0)),
                ("float32", -1e39, ((2,), -1e39)),
            ]
        ],
    ),
]
