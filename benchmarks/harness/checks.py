"""Comparisons that a result passes, on its device, before it is timed."""

import torch
from torch import Tensor

# A sum may be off by this many epsilons of its accumulator, times the sum of its terms' sizes.
SUM_EPSILONS = 16


class WrongResultError(Exception):
    pass


def require(holds: Tensor | bool, claim: str) -> None:
    if not torch.as_tensor(holds).all():
        raise WrongResultError(f"expected {claim}")


def require_equal(actual: Tensor, expected: Tensor) -> None:
    _require_kind(actual, expected.shape, expected.dtype)
    require(torch.equal(actual, expected), "exactly the reference's values")


def require_close(actual: Tensor, exact: Tensor, magnitude: Tensor, dtype: torch.dtype) -> None:
    """Allows a sum in float32 or wider, rounded once to `dtype`; `magnitude` sums |terms|."""
    _require_kind(actual, exact.shape, dtype)
    output, accumulator = torch.finfo(dtype), torch.finfo(torch.promote_types(dtype, torch.float32))
    allowed = output.eps * (exact.abs() + output.tiny) + SUM_EPSILONS * accumulator.eps * magnitude
    excess = ((actual.double() - exact).abs() / allowed).max().item()
    require(excess <= 1, f"the float64 reference, got {excess:.3g} times the allowed error")


def _require_kind(actual: Tensor, shape: torch.Size, dtype: torch.dtype) -> None:
    got = f"{actual.dtype} {list(actual.shape)}"
    require(actual.shape == shape and actual.dtype == dtype, f"{dtype} {list(shape)}, got {got}")
