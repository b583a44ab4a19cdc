"""Looks for sizes, densities and kinds of clustering at which a neighbour search is slow.

A race is named "SEARCH SERIES: PROBLEM".
"""

import argparse
import sys
from collections.abc import Iterator

from .bench_neighbors import SHAPES, Clouds, prepare
from .harness import runner
from .harness.race import Entry

POINTS = 2**16


def _points() -> Iterator[tuple[str, str, float, Clouds]]:
    """Search, series, position along the series, problem."""
    for size in 2**8, 2**10, 2**12, 2**14, 2**16, 2**18:
        yield "nearest", "neighbors-size", size, Clouds(1, size, 16)
        yield "radius", "neighbors-size", size, Clouds(1, size, 32, periodic=True)
        yield "farthest", "neighbors-size", size, Clouds(1, size, 128)
    for size in 32, 256, 2048, 16384:
        yield "nearest", "neighbors-example", size, Clouds(POINTS // size, size, 16)
        yield "radius", "neighbors-example", size, Clouds(POINTS // size, size, 16)
    for wanted in 1, 8, 32, 64, 128, 512:
        yield "nearest", "neighbors-density", wanted, Clouds(1, POINTS, wanted)
        yield "radius", "neighbors-density", wanted, Clouds(1, POINTS, wanted, periodic=True)
    for dims in 2, 4, 6, 8, 16, 128, 512:
        yield "nearest", "neighbors-dims", dims, Clouds(16, 1024, 16, dims=dims)
    for position, shape in enumerate(SHAPES):
        yield "nearest", "neighbors-shape", position, Clouds(1, POINTS, 16, shape=shape)
        if shape != "half copies":  # Every two of those would be an edge.
            yield "radius", "neighbors-shape", position, Clouds(1, POINTS, 8, shape=shape)


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    for search, series, x, unscaled in _points():
        race = prepare(search, unscaled.on(options.device, options.scale))
        tags = {"series": series, "line": search, "x": x}
        yield Entry(search, f"{series}: {unscaled}", race, tags)


def main() -> int:
    parser = runner.make_parser("benchmarks.sweep_neighbors", __doc__, budget_ms=2)
    parser.set_defaults(no_compile=True)
    return runner.run(entries, parser.parse_args())


if __name__ == "__main__":
    sys.exit(main())
