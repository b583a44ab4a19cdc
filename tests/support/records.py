"""One record for each operator. The tests in every_operator/ run each record in every mode.

A family lists its records as `RECORDS` in its cases.py. Private operators need none, since the
samples reach them. Those that no sample can reach are named there in `RAW_OPERATORS`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

import baracuda_torch as bt


@dataclass
class Bad:
    """A call that is refused with `baracuda.<name>: ... <rule> ..., got ... <value>`.

    `call(f)` makes its tensors on the default device. It must be refused in the same words on meta
    tensors, unless `on_meta` is False. `name` is for an error that names another operator.
    """

    rule: str
    value: object
    call: Callable
    on_meta: bool = True
    name: str | None = None


@dataclass
class Record:
    """Every callable here, and each `f` below, takes the arguments of `torch.ops.baracuda.<name>`.

    Attributes:
        dense: a formula in plain PyTorch, which PyTorch differentiates by itself.
        samples: small programs `(f, x, table, ids)` on the inputs of `modes.make_inputs`, the most
            general first. Each returns a tensor, or several of one shape. They are traced and
            captured, so they take sizes from shapes and never read a value.
        reference: the result in float64 or int64 on the CPU, for inputs of any size.
        problems: calls `(f)` with CPU tensors, one for each path through the kernels.
        ulps: how far a result may be from the reference, or a function of the arguments for that.
        prepared: makes the call through a `Segments` or a `Graph`.
        ways: how the operator can be called; by default as a "function" and as an "op".
    """

    name: str
    dense: Callable
    samples: Mapping[str, Callable]
    reference: Callable
    problems: Mapping[str, Callable]
    bad_calls: Sequence[Bad]
    ulps: float | Callable = 0
    prepared: Callable | None = None
    ways: dict[str, Callable] | None = None

    def __post_init__(self):
        if self.ways is None:
            function, op = getattr(bt, self.name), getattr(torch.ops.baracuda, self.name)
            self.ways = {"function": function, "op": op}
        if self.prepared:
            self.ways["prepared"] = self.prepared


def arguments_of(call, *inputs):
    """The positional and keyword arguments that `call(f, *inputs)` gives to `f`."""
    return call(lambda *args, **options: (args, options), *inputs)
