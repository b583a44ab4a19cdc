"""The one table of sizes from which our kernels win."""

from math import inf
from typing import NamedTuple


class Least(NamedTuple):
    """The smallest call that is worth taking."""

    elements: float  # moved, added or ordered, in all
    shortest_row: int = 0  # elements in each row that is moved, added or ordered
    longest_row: float = inf


# For each kind of call and device, the ways to qualify. `python -m benchmarks.thresholds` measures
# them: these come from an H100 and an H200, and from 2 CPU threads. In a model that is bound by the
# host a call costs some 25 microseconds more than in that loop, so on a GPU it must save as much.
_GPU_GATHERS = [Least(2**24, 2), Least(2**23, 4, longest_row=32), Least(2**21, 4, longest_row=8)]
_GPU_HOPS = [Least(2**25), Least(2**24, longest_row=32), Least(2**22, longest_row=8)]
THRESHOLDS: dict[str, dict[str, list[Least]]] = {
    "gather": {"cuda": _GPU_GATHERS, "cpu": [Least(2**15, longest_row=8)]},
    "index": {"cuda": _GPU_GATHERS, "cpu": [Least(2**14)]},
    "sum": {"cuda": [Least(5 * 2**22, 4), Least(2**23, 4, longest_row=32)], "cpu": [Least(2**14)]},
    "put": {"cuda": [Least(2**16)], "cpu": [Least(2**15)]},
    "reduce": {"cuda": [Least(2**26, 16)], "cpu": []},
    # A scatter with an id for each element, which is only taken where a GPU's sum must repeat.
    "elements": {"cuda": [], "cpu": []},
    # A sum over the first dims. A row is what is left.
    "columns": {"cuda": [Least(2**23, 64, 256), Least(2**24, 64, 1024)], "cpu": []},
    "sort": {"cuda": [Least(2**17)], "cpu": [Least(2**13)]},
    "topk": {"cuda": [Least(2**19), Least(2**16, 2**14)], "cpu": [Least(2**14)]},
    # On a GPU, a top-k that is unsorted or of up to 32 takes more launches, for PyTorch's order.
    "short topk": {"cuda": [Least(2**23, 2**8)]},
    # On a GPU, only for the median of a whole tensor: along a dim, every size is taken.
    "rank": {"cuda": [Least(2**20), Least(2**16, 2**14)], "cpu": [Least(2**13)]},
    "quantile": {"cuda": [Least(2**23)], "cpu": [Least(2**14)]},
    "layer": {"cuda": [Least(2**25, 4)], "cpu": [Least(2**17, 8)]},
    # The elements that each call of a traced layer's plan must spare, to repay the host's time.
    "planned call": {"cuda": [Least(2**25)], "cpu": [Least(0)]},
    # Known layers, which `python -m benchmarks.known_layers` measures on an H200. A hop is a sum
    # over neighbours, and "rectified" is GINE's. A graph is small if one launch groups it.
    "small hop": {"cuda": [Least(0)], "cpu": [Least(0, 8)]},
    "hop": {"cuda": _GPU_HOPS, "cpu": [Least(2**14, 8)]},
    "rectified": {"cuda": [Least(2**26)], "cpu": []},
    "filtered": {"cuda": [Least(2**23)], "cpu": [Least(2**16, 8)]},
    "normalised": {"cuda": [Least(0)], "cpu": [Least(0, 4)]},
    "attention": {"cuda": [Least(0)], "cpu": [Least(0, 16)]},
    "attention with loops": {"cuda": [Least(0)], "cpu": [Least(0, 16)]},
    "attention with features": {"cuda": [Least(2**26)], "cpu": [Least(2**19, 64)]},
    "relations": {"cuda": [Least(0)], "cpu": [Least(0, 128)]},
    "towers": {"cuda": [Least(0)], "cpu": [Least(0)]},
    "pooling": {"cuda": [Least(2**16)], "cpu": [Least(2**12)]},
    # One way for each device. Its elements are for each call that fusing adds, groupings included.
    "compiled": {"cuda": [Least(2**26, 16)], "cpu": [Least(2**15, 8)]},
    # What each formula among those calls needs besides. Its rows must be a multiple of the
    # shortest, or part of the kernel idles. On the CPU, Inductor's loop is faster.
    "compiled formula": {"cuda": [Least(2**26, 128)]},
}


def too_small(kind: str, device: str, elements: int, row: int) -> str | None:
    """Why PyTorch's kernel is the faster one for this call, or None if ours is."""
    reason = "no faster on such rows"
    for least_elements, shortest, longest in THRESHOLDS[kind].get(device, ()):
        if shortest <= row <= longest:
            if elements >= least_elements:
                return None
            reason = "too small"
    return reason


def shortest_row(kind: str, device: str) -> int:
    return min((way.shortest_row for way in THRESHOLDS[kind].get(device, ())), default=0)
