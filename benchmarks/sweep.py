"""Looks between the rows of the main table for shapes, dtypes and distributions that are slow.

A race is named "OPERATOR SERIES: PROBLEM", as in "sort length: 512 x 4097 float32".
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import bfloat16, float16, float32, float64

from .bench_segment import LastDimProblem, SegmentProblem
from .bench_sort import SortProblem
from .harness import runner
from .harness.inputs import KEYS, dtype_name
from .harness.race import Entry, Peer, Race

POWERS = [2**p for p in range(1, 25)]
LENGTHS = sorted({*POWERS, *(n + 1 for n in POWERS[:-1])})
FINE_LENGTHS = sorted({*LENGTHS, *(n * 3 // 2 for n in POWERS[:-1])})
SOME_LENGTHS = [32, 128, 1024, 4096, 32768, 131072, 2**20, 2**24]
KEYS_IN_ALL = {"many rows": 2**25, "few rows": 2**21}

SOME_WIDTHS = [1, 3, 8, 16, 33, 128, 1023, 4096]
WIDTHS = sorted(
    {*SOME_WIDTHS, 2, 4, 5, 7, 12, 17, 24, 31, 32, 48, 64, 65, 100, 127, 129, 256, 300, 512, 1024}
)
ROWS_PER_SEGMENT = 20
LAST_DIM_LENGTHS = [4, 8, 33, 128, 1024, 2048, 2049, 4096, 2**14, 2**18, 2**22]

# The operators raced on a problem: the method that makes each race.
SORT = {"sort": SortProblem.forward}
SORT_BOTH_WAYS = {**SORT, "sort-bw": SortProblem.backward}
INDEXING = {"add": SegmentProblem.add, "select": SegmentProblem.select}
LAST_DIM = {"add": LastDimProblem.add, "select": LastDimProblem.select}
SEGMENT = {
    **INDEXING,
    "mean": SegmentProblem.mean,
    "mean-bw": SegmentProblem.mean_backward,
    "max": SegmentProblem.max,
}
EXTRAS = {
    "add-det": partial(SegmentProblem.add, deterministic=True, deterministic_peers=True),
    "softmax": SegmentProblem.softmax,
    "softmax-bw": SegmentProblem.softmax_backward,
}

Problem = SortProblem | SegmentProblem
Operators = dict[str, Callable[..., Race]]
# series, line of the series, position along the line, problem, operators
Point = tuple[str, str, int, Problem, Operators]

# Each is raced against a tenth of itself.
GROWING = [
    (SortProblem((200_000, 1000)), SORT_BOTH_WAYS),
    (SortProblem((4000, 50_000)), SORT_BOTH_WAYS),
    (SortProblem((1, 200_000_000)), SORT_BOTH_WAYS),
    (SegmentProblem(4_000_000, 64, 200_000, spread="zipf"), SEGMENT),
    (SegmentProblem(100_000_000, 1, 1_000_000), SEGMENT),
]


def _sort_points() -> Iterator[Point]:
    by_dtype = {float32: FINE_LENGTHS, bfloat16: LENGTHS, float64: LENGTHS, float16: POWERS}
    for (dtype, lengths), (amount, keys) in product(by_dtype.items(), KEYS_IN_ALL.items()):
        for n in lengths:
            problem = SortProblem((max(keys // n, 1), n), dtype)
            yield "length", f"{dtype_name(dtype)}, {amount}", n, problem, SORT_BOTH_WAYS
    kinds = [(k, d) for k, d in product(KEYS, (float32, bfloat16, float64)) if k != "normal"]
    kinds += [("uniform", dtype) for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)]
    kinds += [("labels", dtype) for dtype in (torch.int32, torch.int64)]
    for (kind, dtype), n in product(kinds, SOME_LENGTHS):
        problem = SortProblem((2**24 // n, n), dtype, kind)
        yield "keys", f"{dtype_name(dtype)}, {kind}", n, problem, SORT
    for n in POWERS[:-1]:
        yield "dim", "dim 0", n, SortProblem((n, 2**24 // n), dim=0), SORT_BOTH_WAYS
    for inner, n in product((3, 64), (5, 32, 100, 1024, 5000, 131072)):
        problem = SortProblem((2**24 // (n * inner), n, inner), dim=1)
        yield "dim", f"dim 1, {inner} after it", n, problem, SORT_BOTH_WAYS


def _of_width(width: int, elements: int, dtype: torch.dtype) -> SegmentProblem:
    rows = min(elements // width, 2**24)
    return SegmentProblem(rows, width, rows // ROWS_PER_SEGMENT, dtype)


def _segment_points() -> Iterator[Point]:
    by_dtype = {float32: WIDTHS, bfloat16: WIDTHS, float16: SOME_WIDTHS, float64: SOME_WIDTHS}
    for dtype, widths in by_dtype.items():
        for width in widths:
            operators = SEGMENT | (EXTRAS if dtype == float32 and width in SOME_WIDTHS else {})
            yield "width", dtype_name(dtype), width, _of_width(width, 2**26, dtype), operators
    for dtype, width in product((float32, bfloat16), SOME_WIDTHS):
        problem = _of_width(width, 2**21, dtype)
        yield "width", f"{dtype_name(dtype)}, small", width, problem, SEGMENT
    for rows, width in ((2**22, 1), (2**21, 8), (2**19, 64)):
        for segments in (4**p for p in range(13) if 4**p <= 4 * rows):
            problem = SegmentProblem(rows, width, segments)
            yield (
                "count",
                f"width {width}",
                segments,
                problem,
                SEGMENT | {"sum": SegmentProblem.sum},
            )
    for spread in ("sorted", "zipf", "hot"):
        for dtype, widths in ((float32, (1, 3, 16, 128, 1024)), (bfloat16, (32, 128, 1024))):
            for width in widths:
                problem = replace(_of_width(width, min(2**22 * width, 2**26), dtype), spread=spread)
                yield "ids", f"{dtype_name(dtype)}, {spread}", width, problem, SEGMENT
    for rows, per_segment in product(LAST_DIM_LENGTHS, (2, 20)):
        problem = LastDimProblem(rows, 2**25 // rows, max(rows // per_segment, 1))
        yield "last", f"{per_segment} ids a segment", rows, problem, LAST_DIM
    for width, rows in product((16, 1024), (64, 1024, 16384, 131072)):
        yield (
            "sparse",
            f"width {width}",
            rows,
            SegmentProblem(rows, width, 2**27 // width),
            INDEXING,
        )


def _layout_points() -> Iterator[Point]:
    forms = [
        ("column-major", {"layout": "column-major"}, {"add": SegmentProblem.add}),
        ("expanded", {"layout": "expanded"}, {"add": SegmentProblem.add}),
        ("an id for each element", {}, {"elements": SegmentProblem.sum_of_elements}),
        ("offsets", {"spread": "sorted"}, {"csr": SegmentProblem.sum_between_offsets}),
    ]
    for (line, changes, operators), width in product(forms, (3, 8, 33, 128, 1024)):
        problem = replace(_of_width(width, 2**25, float32), **changes)
        yield "layout", line, width, problem, operators


def _against_a_tenth(make_race: Callable[..., Race], problem: Problem) -> Race:
    tenth = make_race(problem.on(problem.device, 0.1))
    return replace(make_race(problem), peers=[Peer("ours on a tenth", tenth.ours)], weigh=True)


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    for points in (_sort_points(), _segment_points(), _layout_points()):
        for series, line, x, unscaled, operators in points:
            problem = unscaled.on(options.device, options.scale)
            for operator, make_race in operators.items():
                tags = {"series": series, "line": line, "x": x}
                yield Entry(operator, f"{series}: {unscaled}", partial(make_race, problem), tags)
    for unscaled, operators in GROWING:
        problem = unscaled.on(options.device, options.scale)
        for operator, make_race in operators.items():
            race = partial(_against_a_tenth, make_race, problem)
            yield Entry(operator, f"growth: {unscaled}", race, {"series": "growth"})


def main() -> int:
    parser = runner.make_parser("benchmarks.sweep", __doc__, budget_ms=2)
    parser.set_defaults(no_compile=True)
    return runner.run(entries, parser.parse_args())


if __name__ == "__main__":
    sys.exit(main())
