"""Each record's problems against its reference: every path through the kernels, for sanitizers."""

import pytest
import torch
from support.compare import assert_rounds_to
from support.records import arguments_of
from support.reference import widen
from support.registry import RECORDS


def on(device, value):
    """A tensor gets an allocation of its exact size, so that an overrun shows."""
    if isinstance(value, torch.device):
        return torch.device(device)
    return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value


def as_tuple(results):
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        pytest.param(record, problem, id=f"{record.name}-{label}")
        for record in RECORDS
        for label, problem in record.problems.items()
    ],
)
def test_problems_match_the_reference(record, problem, device):
    args, options = arguments_of(problem)
    expected = as_tuple(record.reference(*args, **options))
    ulps = record.ulps(*args, **options) if callable(record.ulps) else record.ulps
    for way, f in record.ways.items():
        moved = [on(device, value) for value in args]
        results = f(*moved, **{name: on(device, value) for name, value in options.items()})
        results = moved[0] if record.name.endswith("_") else results
        for actual, wanted in zip(as_tuple(results), expected, strict=True):
            assert actual.device.type == device
            assert_rounds_to(actual, widen(wanted), way, ulps=ulps)
