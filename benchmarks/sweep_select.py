"""Looks between the rows of the selection tables for lengths, k and keys that are slow.

Each race has our own msort as a peer, beside PyTorch. A race is named "OPERATOR LINE: COLUMN".
"""

import argparse
import sys
from collections.abc import Iterator
from functools import partial

import torch

from .bench_select import SelectProblem
from .harness import runner
from .harness.inputs import dtype_name, size_name
from .harness.race import Entry

KEYS_IN_ALL = 2**25
LENGTHS = [8, 33, 128, 257, 1024, 1025, 4096, 50257, 2**20, 2**25]
HARD_LENGTHS = [1024, 50257]
HARD_KEYS = ["sorted", "reversed", "equal", "half zero", "mostly -inf"]


def _lines() -> Iterator[tuple[str, int, dict[str, object]]]:
    """A name, a length, and what else differs from normal float32 keys along the last dim."""
    for length in LENGTHS:
        yield size_name(length), length, {}
    for length in HARD_LENGTHS:
        for keys in HARD_KEYS:
            yield f"{length}, {keys}", length, {"keys": keys}
        for dtype in (torch.bfloat16, torch.float64, torch.int32):
            yield f"{length}, {dtype_name(dtype)}", length, {"dtype": dtype}
        yield f"{length}, along dim 0", length, {"dim": 0}


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    for line, length, changes in _lines():
        shape = (KEYS_IN_ALL // length, length)[:: -1 if "dim" in changes else 1]
        ks = {f"k = {k}": k for k in (2, 32, 256) if k < length}
        ks |= {"k an eighth": length // 8, "k three quarters": length * 3 // 4}
        for column, k in {**ks, "median": None}.items():
            problem = SelectProblem(shape, k=k, **changes).on(options.device, options.scale)
            race = partial(problem.topk if k else problem.median, against_msort=True)
            tags = {"line": line, "column": column}
            yield Entry("topk" if k else "median", f"{line}: {column}", race, tags)


def main() -> int:
    parser = runner.make_parser("benchmarks.sweep_select", __doc__, budget_ms=1)
    parser.set_defaults(no_compile=True)
    return runner.run(entries, parser.parse_args())


if __name__ == "__main__":
    sys.exit(main())
