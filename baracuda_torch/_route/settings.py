"""The state of the switch, and the one table of sizes from which our kernels win."""

from math import inf
from typing import NamedTuple

import torch

enabled = False
deterministic = False


class Least(NamedTuple):
    """The smallest call that is worth taking."""

    elements: float  # moved, added or ordered, in all
    row: int = 1  # elements in each row that is moved, added or ordered


NEVER = Least(inf)

# Measured with `python -m benchmarks.thresholds`, on an H100 and on its host.
THRESHOLDS = {
    "gather": {"cuda": Least(2**22, 2), "cpu": NEVER},
    "sum": {"cuda": Least(2**22, 4), "cpu": Least(2**18, 4)},
    "reduce": {"cuda": Least(2**24, 16), "cpu": NEVER},
    "sort": {"cuda": Least(2**16), "cpu": Least(2**12)},
    "topk": {"cuda": Least(2**16), "cpu": Least(2**16)},
    "rank": {"cuda": Least(2**16), "cpu": Least(2**16)},
    "quantile": {"cuda": Least(2**22), "cpu": Least(2**16)},
    "layer": {"cuda": Least(2**24), "cpu": Least(2**17)},
    "softmax": {"cuda": Least(2**18), "cpu": Least(2**14)},
    "pooling": {"cuda": Least(2**16), "cpu": Least(2**12)},
    "compiled": {"cuda": Least(2**24, 16), "cpu": Least(2**17, 4)},
}


def too_small(kind: str, device: str, elements: int, row: int) -> str | None:
    """Why PyTorch's kernel is the faster one for this call, or None if ours is."""
    least = THRESHOLDS[kind].get(device, NEVER)
    if elements < least.elements:
        return "no faster on this device" if least is NEVER else "too small"
    return "rows too short" if row < least.row else None


def sums_must_repeat() -> bool:
    return deterministic or torch.are_deterministic_algorithms_enabled()
