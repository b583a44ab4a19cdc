"""Comparisons of a result with its reference, and their tolerances."""

import torch

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(x):
    """The same memory as integers, which tell NaNs and zeros apart."""
    return x.view(_BITS[x.element_size()])


def _assert_all(agrees, actual, expected, case):
    if not agrees.all():
        wrong = (~agrees).nonzero()
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{case}: {len(wrong)} of {agrees.numel()} elements differ, from {first} to "
            f"{tuple(wrong[-1].tolist())}; the first is {actual[first].item()!r}, "
            f"expected {expected[first].item()!r}"
        )


def assert_same_bits(actual, expected, case=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case
    expected = expected.to(actual.device)
    _assert_all(bits(actual) == bits(expected), actual, expected, case)


def assert_rounds_to(actual, expected, case="", *, ulps=0, slack=0.0):
    """`actual` is the wide `expected` in its own dtype, give or take `ulps` and `slack`."""
    assert actual.shape == expected.shape, case
    actual = actual.detach().cpu()
    rounded = expected.to(actual.dtype)
    agrees = (actual == rounded) | (actual.isnan() & rounded.isnan())
    if actual.is_floating_point() and not agrees.all():
        info = torch.finfo(actual.dtype)
        allowed = ulps * info.eps * expected.abs().clamp(min=info.tiny) + slack
        agrees |= ((actual.double() - expected).abs() <= allowed) & expected.isfinite()
    _assert_all(agrees, actual, expected, case)


def accumulator_eps(dtype):
    return torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps
