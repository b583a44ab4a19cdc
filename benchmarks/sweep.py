"""Looks between the rows of the tables for shapes, dtypes and distributions that are slow.

A race is named "OPERATOR SERIES: INPUT", as in "sort length: 512 x 4097 float32". Peers are eager.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, product

import torch
from torch import bfloat16, float16, float32, float64

from .bench_graph import CITATIONS, GraphProblem
from .bench_neighbors import SHAPES, Clouds
from .bench_segment import NORMALISING, LastDimProblem, SegmentProblem
from .bench_select import SelectProblem
from .bench_sort import SortProblem
from .harness import runner
from .harness.inputs import KEYS
from .harness.race import Entry, Race

POWERS = [2**p for p in range(1, 25)]
LENGTHS = sorted({*POWERS, *(n + 1 for n in POWERS[:-1])})
FINE_LENGTHS = sorted({*LENGTHS, *(n * 3 // 2 for n in POWERS[:-1])})
SOME_LENGTHS = [32, 128, 1024, 4096, 32768, 131072, 2**20, 2**24]
SELECTED_LENGTHS = [8, 33, 128, 257, 1024, 1025, 4096, 50257, 2**20, 2**25]
HARD_KEYS = ["sorted", "reversed", "equal", "half zero", "mostly -inf"]

SOME_WIDTHS = [1, 3, 8, 16, 33, 128, 1023, 4096]
WIDTHS = sorted(
    {*SOME_WIDTHS, 2, 4, 5, 7, 12, 17, 24, 31, 32, 48, 64, 65, 100, 127, 129, 256, 300, 512, 1024}
)
GRAPH_WIDTHS = [1, 2, 3, 4, 8, 10, 16, 24, 32, 40, 47, 64, 100, 128, 160, 256, 300, 512, 602, 1024]
ROWS_PER_SEGMENT = 20
LAST_DIM_LENGTHS = [4, 8, 33, 128, 1024, 2048, 2049, 4096, 2**14, 2**18, 2**22]
POINTS = 2**16

# The operators raced on a problem: the method that makes each race.
SORT = {"sort": SortProblem.forward}
SORT_BOTH_WAYS = SORT | {"sort-bw": SortProblem.backward}
ADD = {"add": SegmentProblem.add}
INDEXING = ADD | {"select": SegmentProblem.select}
LAST_DIM = {"add": LastDimProblem.add, "select": LastDimProblem.select}
SEGMENT = INDEXING | {
    "mean": SegmentProblem.mean,
    "mean-bw": SegmentProblem.mean_backward,
    "max": SegmentProblem.max,
}
EXTRAS = NORMALISING | {
    "add-det": partial(SegmentProblem.add, deterministic=True, deterministic_peers=True)
}
GRAPH = {"aggregate": GraphProblem.sum, "edge-dot": GraphProblem.dot}
NEAREST, RADIUS = {"nearest": Clouds.nearest}, {"radius": Clouds.radius}

Problem = SortProblem | SegmentProblem | GraphProblem | Clouds
Point = tuple[str, Problem, dict[str, Callable[..., Race]]]  # the series, which says what varies


def _neighbor_points() -> Iterator[Point]:
    for size in 2**8, 2**10, 2**12, 2**14, 2**16, 2**18:
        yield "size", Clouds(1, size, 16), NEAREST
        yield "size", Clouds(1, size, 32, periodic=True), RADIUS
        yield "size", Clouds(1, size, 128), {"farthest": Clouds.farthest}
    for size in 32, 256, 2048, 16384:
        yield "batching", Clouds(POINTS // size, size, 16), NEAREST | RADIUS
    for wanted in 1, 8, 32, 64, 128, 512:
        yield "density", Clouds(1, POINTS, wanted), NEAREST
        yield "density", Clouds(1, POINTS, wanted, periodic=True), RADIUS
    for dims in 2, 4, 6, 8, 16, 128, 512, 2048:
        yield "dims", Clouds(16, 1024, 16, dims=dims), NEAREST
    for shape in SHAPES:
        yield "clustering", Clouds(1, POINTS, 16, shape=shape), NEAREST
        if shape != "half copies":  # Every two of those would be an edge.
            yield "clustering", Clouds(1, POINTS, 8, shape=shape), RADIUS


def _graph_points() -> Iterator[Point]:
    for dtype, width in product((float32, bfloat16), GRAPH_WIDTHS):
        yield "width", replace(CITATIONS, row=(width,), dtype=dtype), GRAPH
    for degree, width in product((1, 2, 4, 8, 16, 32, 64, 128, 256, 1024), (16, 128)):
        yield "degree", GraphProblem(2**22 // degree, 2**22, (width,)), GRAPH
    for skew, width in product((0.125, 0.25, 0.5, 0.75, 1, 1.5, 2), (16, 128)):
        yield "skew", replace(CITATIONS, row=(width,), skew=skew), GRAPH


def _select_points() -> Iterator[Point]:
    changes = [{"keys": keys} for keys in HARD_KEYS] + [{"dim": 0}]
    changes += [{"dtype": dtype} for dtype in (bfloat16, float64, torch.int32)]
    for n, change in [*product(SELECTED_LENGTHS, [{}]), *product((1024, 50257), changes)]:
        series = next(iter(change), "length")
        problem = SelectProblem((n, 2**25 // n) if series == "dim" else (2**25 // n, n), **change)
        for k in sorted({k for k in (2, 32, 256, n // 8, n * 3 // 4) if k < n}):
            yield series, replace(problem, k=k), {"topk": SelectProblem.topk}
        yield series, problem, {"median": SelectProblem.median}


def _sort_points() -> Iterator[Point]:
    by_dtype = {float32: FINE_LENGTHS, bfloat16: LENGTHS, float64: LENGTHS, float16: POWERS}
    for dtype, lengths in by_dtype.items():
        for n in lengths:
            for rows in sorted({max(keys // n, 1) for keys in (2**21, 2**25)}):
                yield "length", SortProblem((rows, n), dtype), SORT_BOTH_WAYS
    kinds = [(k, d) for k, d in product(KEYS, (float32, bfloat16, float64)) if k != "normal"]
    kinds += [("uniform", dtype) for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)]
    kinds += [("labels", dtype) for dtype in (torch.int32, torch.int64)]
    for (kind, dtype), n in product(kinds, SOME_LENGTHS):
        yield "keys", SortProblem((2**24 // n, n), dtype, kind), SORT
    for n in POWERS[:-1]:
        yield "dim", SortProblem((n, 2**24 // n), dim=0), SORT_BOTH_WAYS
    for inner, n in product((3, 64), (5, 32, 100, 1024, 5000, 131072)):
        yield "dim", SortProblem((2**24 // (n * inner), n, inner), dim=1), SORT_BOTH_WAYS


def _of_width(width: int, elements: int, dtype: torch.dtype = float32) -> SegmentProblem:
    rows = min(elements // width, 2**24)
    return SegmentProblem(rows, width, rows // ROWS_PER_SEGMENT, dtype)


def _segment_points() -> Iterator[Point]:
    by_dtype = {float32: WIDTHS, bfloat16: WIDTHS, float16: SOME_WIDTHS, float64: SOME_WIDTHS}
    for dtype, widths in by_dtype.items():
        for width in widths:
            operators = SEGMENT | (EXTRAS if dtype == float32 and width in SOME_WIDTHS else {})
            yield "width", _of_width(width, 2**26, dtype), operators
    for dtype, width in product((float32, bfloat16), SOME_WIDTHS):
        yield "width", _of_width(width, 2**21, dtype), SEGMENT
    for rows, width in ((2**22, 1), (2**21, 8), (2**19, 64)):
        for segments in (4**p for p in range(13) if 4**p <= 4 * rows):
            yield "count", SegmentProblem(rows, width, segments), SEGMENT
    for spread in ("sorted", "zipf", "hot"):
        for dtype, widths in ((float32, (1, 3, 16, 128, 1024)), (bfloat16, (32, 128, 1024))):
            for width in widths:
                problem = _of_width(width, min(2**22 * width, 2**26), dtype)
                yield "ids", replace(problem, spread=spread), SEGMENT
    for rows, per_segment in product(LAST_DIM_LENGTHS, (2, 20)):
        yield "last", LastDimProblem(rows, 2**25 // rows, max(rows // per_segment, 1)), LAST_DIM
    for width, rows in product((16, 1024), (1024, 16384, 131072)):
        if rows * width >= 2**20:  # A smaller call is mostly launches.
            yield "sparse", SegmentProblem(rows, width, 2**27 // width), INDEXING
    for width in 3, 8, 33, 128, 1024:
        problem = _of_width(width, 2**25)
        yield "layout", replace(problem, layout="column-major"), ADD
        yield "layout", replace(problem, layout="expanded"), ADD
        yield "layout", problem, {"elements": SegmentProblem.sum_of_elements}
        yield (
            "layout",
            replace(problem, spread="sorted"),
            {"csr": SegmentProblem.sum_between_offsets},
        )


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    families = _neighbor_points, _graph_points, _select_points, _segment_points, _sort_points
    for series, unscaled, operators in chain.from_iterable(points() for points in families):
        problem = unscaled.on(options.device, options.scale)
        for operator, make_race in operators.items():
            race = partial(make_race, problem)
            yield Entry(operator, f"{series}: {unscaled}", race, {"series": series})


def main() -> int:
    parser = runner.make_parser("benchmarks.sweep", __doc__, budget_ms=1)
    parser.set_defaults(no_compile=True)
    return runner.run(entries, parser.parse_args())


if __name__ == "__main__":
    sys.exit(main())
