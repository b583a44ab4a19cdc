"""The records of selection."""

import torch
from support import selection
from support.generators import make_keys
from support.records import Bad, Record
from torch import zeros


def dense_topk(x, k, dim=-1, largest=True, sorted=True, index_dtype=None):
    pair = torch.sort(x, dim=dim, descending=largest, stable=True)
    return tuple(part.narrow(dim, 0, k) for part in pair)


def dense_kthvalue(x, k, dim=-1, keepdim=False):
    pair = (part.narrow(dim, k - 1, 1) for part in torch.sort(x, dim=dim, stable=True))
    return tuple(part if keepdim else part.squeeze(dim) for part in pair)


def dense_median(x, dim, keepdim=False):
    return dense_kthvalue(x, (x.shape[dim] + 1) // 2, dim, keepdim)


def dense_quantile(x, q, dim=None, keepdim=False, *, interpolation="linear"):
    return torch.quantile(x, q, dim, keepdim, interpolation=interpolation)


def rows(count, length, *args, dtype=torch.float32, **options):
    return lambda f: f(make_keys("some specials", count, length, dtype, "cpu"), *args, **options)


def bad_rows(*args):
    """What every operator here refuses. `args` come between the tensor and the dim."""
    return [
        Bad("dim", 2, lambda f: f(zeros(3, 4), *args, 2)),
        Bad("dtype", "complex64", lambda f: f(zeros(3, dtype=torch.complex64), *args, 0)),
    ]


def median_record(name):
    return Record(
        name,
        dense=dense_median,
        samples={"dim0": lambda f, x, t, i: f(x, 0, name == "median")},
        reference=getattr(selection, name),
        problems={
            "direct": rows(70, 9, 1),
            "network": rows(9, 100, 1),
            "radix": rows(5, 700, 1),
            "split": rows(2, 40000, 1),
        },
        bad_calls=[*bad_rows(), Bad("not be empty", "[3, 0]", lambda f: f(zeros(3, 0), 1))],
    )


def quantile_record(name, samples):
    return Record(
        name,
        dense=dense_quantile,
        samples=samples,
        reference=getattr(selection, name),
        problems={
            "direct": rows(70, 9, 0.4, 1, interpolation="lower"),
            "sampled": rows(3, 5000, 0.7, 1, interpolation="nearest"),
        },
        bad_calls=[
            *bad_rows(0.5),
            Bad("not be empty", "[0]", lambda f: f(zeros(3, 0), 0.5)),
            Bad("q must be in [0, 1]", 1.5, lambda f: f(zeros(3), 1.5)),
            Bad("at most one dim", "[1, 2]", lambda f: f(zeros(3), zeros(1, 2))),
            Bad("dtype of q", "int64", lambda f: f(zeros(3), zeros(1, dtype=torch.int64))),
            Bad("interpolation", "cubic", lambda f: f(zeros(3), 0.5, interpolation="cubic")),
        ],
    )


def close_fractions(x):
    """Their quantiles share entries."""
    return torch.arange(1, 4, dtype=x.dtype, device=x.device) / 7


RAW_OPERATORS = ["_topk_by_signs"]  # For routed calls, below autograd.

RECORDS = [
    Record(
        "topk",
        dense=dense_topk,
        samples={
            "last": lambda f, x, t, i: f(x, 2),
            "dim0": lambda f, x, t, i: f(x, 3, 0, False, index_dtype=torch.int32),
        },
        reference=selection.topk,
        problems={
            "direct": rows(70, 9, 2),
            "warp": rows(9, 256, 8, dtype=torch.bfloat16),
            "network": rows(9, 100, 50),
            "sampled": rows(3, 5000, 40),
            "split": rows(2, 40000, 40),
            "compacted": rows(2, 30000, 4000),
            "sorted": rows(1, 20000, 15000),
        },
        bad_calls=[
            *bad_rows(1),
            Bad("k must be in [0, 4]", 5, lambda f: f(zeros(3, 4), 5)),
            Bad("k must be in [0, 4]", -1, lambda f: f(zeros(3, 4), -1)),
            Bad("int32 or int64", "int16", lambda f: f(zeros(3), 1, index_dtype=torch.int16)),
            Bad(
                "int32",
                2**31 + 1,
                lambda f: f(zeros(1).expand(2**31 + 1), 1, index_dtype=torch.int32),
            ),
        ],
    ),
    Record(
        "kthvalue",
        dense=dense_kthvalue,
        samples={"dim0": lambda f, x, t, i: f(x, 2, 0)},
        reference=selection.kthvalue,
        problems={"warp": rows(9, 256, 8), "sampled": rows(3, 5000, 4000)},
        bad_calls=[
            *bad_rows(1),
            Bad("k must be in [1, 4]", 0, lambda f: f(zeros(3, 4), 0)),
            Bad("k must be in [1, 4]", 5, lambda f: f(zeros(3, 4), 5)),
        ],
    ),
    median_record("median"),
    median_record("nanmedian"),
    quantile_record(
        "quantile",
        {
            "number": lambda f, x, t, i: f(x, 0.3, 0),
            "list": lambda f, x, t, i: f(x, close_fractions(x), 1, True),
        },
    ),
    quantile_record(
        "nanquantile",
        {
            "all": lambda f, x, t, i: f(x, 0.6, interpolation="midpoint"),
            "scalar": lambda f, x, t, i: f(x, x.new_full((), 0.5), 0),
        },
    ),
]
