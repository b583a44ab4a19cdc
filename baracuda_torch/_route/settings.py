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
    longest_row: float = inf


NEVER = Least(inf)

# `python -m benchmarks.thresholds` measures these: the GPU's on an H100, the CPU's on 2 threads.
THRESHOLDS = {
    "gather": {"cuda": Least(2**23), "cpu": Least(2**15, longest_row=8)},
    "index": {"cuda": Least(2**23), "cpu": Least(2**14)},
    "sum": {"cuda": Least(2**23, 4), "cpu": Least(2**14)},
    "put": {"cuda": Least(2**12), "cpu": Least(2**15)},
    "reduce": {"cuda": Least(2**24, 16), "cpu": NEVER},
    "sort": {"cuda": Least(2**16), "cpu": Least(2**13)},
    "topk": {"cuda": Least(2**16), "cpu": Least(2**14)},
    "rank": {"cuda": Least(2**16), "cpu": Least(2**13)},
    "quantile": {"cuda": Least(2**22), "cpu": Least(2**14)},
    "layer": {"cuda": Least(2**24, 16), "cpu": Least(2**17, 8)},
    "softmax": {"cuda": Least(2**21, 4), "cpu": Least(2**14, 4)},
    "pooling": {"cuda": Least(2**16), "cpu": Least(2**12)},
}


def too_small(kind: str, device: str, elements: int, row: int) -> str | None:
    """Why PyTorch's kernel is the faster one for this call, or None if ours is."""
    least = THRESHOLDS[kind].get(device, NEVER)
    if least is NEVER or row > least.longest_row:
        return "no faster on this device"
    if elements < least.elements:
        return "too small"
    return "rows too short" if row < least.row else None


def sums_must_repeat() -> bool:
    return deterministic or torch.are_deterministic_algorithms_enabled()
