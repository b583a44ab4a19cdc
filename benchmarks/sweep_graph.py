"""Looks for widths, degrees and skews at which aggregate or edge_dot is slow.

A race is named "OPERATOR SERIES: PROBLEM". The peer is a CSR tensor wherever PyTorch has one.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from torch import bfloat16, float32

from .bench_graph import CITATIONS, GraphProblem
from .harness import runner
from .harness.inputs import dtype_name
from .harness.race import Entry

WIDTHS = [1, 2, 3, 4, 8, 10, 16, 24, 32, 40, 47, 64, 100, 128, 160, 256, 300, 512, 602, 1024]
EDGES = 2**22


def _points() -> Iterator[tuple[str, str, float, GraphProblem]]:
    """Series, line of the series, position along the line, problem."""
    for dtype, width in product((float32, bfloat16), WIDTHS):
        yield "graph-width", dtype_name(dtype), width, replace(CITATIONS, row=(width,), dtype=dtype)
    for degree, width in product((1, 2, 4, 8, 16, 32, 64, 128, 256, 1024), (16, 128)):
        problem = GraphProblem(EDGES // degree, EDGES, (width,))
        yield "graph-degree", f"width {width}", degree, problem
    for skew, width in product((0.125, 0.25, 0.5, 0.75, 1, 1.5, 2), (16, 128)):
        yield "graph-skew", f"width {width}", skew, replace(CITATIONS, row=(width,), skew=skew)


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    for series, line, x, unscaled in _points():
        problem, row = unscaled.on(options.device, options.scale), f"{series}: {unscaled}"
        tags = {"series": series, "line": line, "x": x}
        yield Entry("aggregate", row, problem.sum, tags)
        yield Entry("edge-dot", row, problem.dot, tags)


def main() -> int:
    parser = runner.make_parser("benchmarks.sweep_graph", __doc__, budget_ms=2)
    parser.set_defaults(no_compile=True)
    return runner.run(entries, parser.parse_args())


if __name__ == "__main__":
    sys.exit(main())
