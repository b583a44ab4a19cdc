"""The problems on which every operator of the segment family is checked."""

import itertools
from typing import NamedTuple

import torch

import baracuda_torch as bt
from support.generators import (
    ID_KINDS,
    INDEX_DTYPES,
    LAYOUTS,
    around_powers_of_two,
    around_thresholds,
    lay_out,
    make_ids,
    small_integers,
)

WIDTHS = [1, 2, 3, 4, 7, 8, 16, 31, 32, 33, 64, 130, 1024]


class Case(NamedTuple):
    shape: tuple  # of the side that has one row for each id
    segments: int
    kind: str = "uniform"
    dim: int = 0
    layout: str = "contiguous"

    @property
    def note(self):
        return f"{self.kind} ({self.layout})"

    def ids(self, device):
        rows = self.shape[self.dim]
        dtype = INDEX_DTYPES[(rows + self.segments + len(self.kind)) % 2]
        return lay_out(make_ids(self.kind, rows, self.segments, dtype).to(device), self.layout)

    def rows(self, dtype, device, values=small_integers):
        return lay_out(values(self.shape, dtype).to(device), self.layout)

    def table(self, dtype, device, values=small_integers):
        shape = list(self.shape)
        shape[self.dim] = self.segments
        return lay_out(values(shape, dtype).to(device), self.layout)


def _kinds():
    return itertools.cycle([kind for kind in ID_KINDS if kind != "all skipped"])


def widths(device, dtype):
    """Every width, with few and with many segments."""
    kinds = _kinds()
    for width in WIDTHS:
        rows = (1 << 18 if device == "cuda" else 1 << 14) // width + 301
        for segments in 3, rows // 9:
            yield Case((rows, width), segments, next(kinds))


def row_counts(device, dtype):
    """Row counts at the edges of tiles, and of the levels of carries between tiles."""
    kinds = itertools.cycle(["all equal", "runs", "zipf", "some skipped", "sorted"])
    for rows in [0, *around_powers_of_two(14 if device == "cuda" else 11)]:
        for width in 1, 12:
            yield Case((rows, width), 1 + rows // 50, next(kinds))


def id_kinds(device, dtype):
    rows = 20011 if device == "cuda" else 2503
    for kind, width, segments in itertools.product(ID_KINDS, [1, 3, 16], [40, 5000]):
        yield Case((rows, width), segments, kind)


def segment_counts(device, dtype):
    """From no segment to far more than rows, with every number of bits in an id."""
    kinds = _kinds()
    for segments in [0, 1, 2, 255, 256, 257, 2047, 2048, 2049, 65535, 65536, 65537]:
        for shape in (5000,), (700, 5):
            yield Case(shape, segments, next(kinds))


def dims(device, dtype):
    kinds = _kinds()
    shapes = [(5, 300, 8), (3, 1500, 3), (40, 9, 33), (2, 3, 2500), (130, 1, 70), (1, 700, 1)]
    for shape, dim in itertools.product(shapes, [0, 1, -1]):
        yield Case(shape, 1 + shape[dim] // 7, next(kinds), dim)


def layouts(device, dtype):
    kinds = _kinds()
    shapes = [((600,), 0), ((300, 4), 0), ((150, 32), 0), ((3, 90, 16), 1), ((2, 8, 3, 50), 3)]
    for layout, (shape, dim) in itertools.product(LAYOUTS, shapes):
        yield Case(shape, 11, next(kinds), dim, layout)


def high_ranks(device, dtype):
    """More dims than a kernel can index, and no two of them can be merged."""
    for rank, layout in itertools.product([6, 7, 8, 10], ["oddly padded", "transposed with gaps"]):
        for dim in 0, rank // 2, rank - 1:
            yield Case(tuple(9 if d == dim else 2 for d in range(rank)), 4, "zipf", dim, layout)


def empty_shapes(device, dtype):
    for shape, segments in itertools.product([(0,), (0, 3), (4, 0), (0, 0), (2, 0, 3)], [0, 3]):
        for dim in range(len(shape)):
            yield Case(shape, segments, dim=dim)


def large(device, dtype):
    if device == "cpu":
        yield Case((150_001,), 70_000, "zipf")
        yield Case((70_000,), 300_000, "some skipped")
        yield Case((70_000, 9), 2, "uniform")
        return
    yield Case((2_500_001,), 1_500_000, "uniform")
    yield Case((2_100_000,), 1, "all equal")
    yield Case((700_001, 3), 3000, "zipf")
    yield Case((300_000, 8), 70_000, "some skipped")
    yield Case((40_000, 64), 64, "uniform")
    yield Case((1000, 2), 1_200_000, "uniform")
    yield Case((70_000, 3, 2), 2, "uniform", dim=1)
    yield Case((33, 70_001), 5, "zipf")
    yield Case((24, 70_001), 900, "zipf", dim=1)
    for columns, rows in (70_001, 5), (9, 2048), (9, 2049):
        yield Case((columns, rows), 1 + rows // 2, "some skipped", dim=1)


def _plans(shape, segments, dtype):
    add = bt.IndexAddDescriptor(src_shape=shape, add_dim=0, dst_dim_size=segments, dtype=dtype)
    sizes = {"num_inputs": shape[0], "embedding_dim": shape[1], "num_segments": segments}
    return [
        (bt.IndexAddPlan, add),
        (bt.UnsortedSegmentMeanPlan, bt.UnsortedSegmentMeanDescriptor(**sizes, dtype=dtype)),
    ]


def thresholds(device, dtype):
    """Both sides of each change of variant, as the rows, the width or the segments grow."""
    directions = [
        (lambda n: ((n, 32), 500), 1 << 17),
        (lambda n: ((n, 2), 500), 1 << 20),
        (lambda n: ((40_000, n), 3000), 128),
        (lambda n: ((3000, 8), n), 1 << 19),
    ]
    found = {((100, 8), 10)}
    for (problem, largest), which in itertools.product(directions, range(2)):

        def plan_for(n, problem=problem, which=which):
            plan, descriptor = _plans(*problem(n), dtype)[which]
            fastest = bt.PlanPreference(deterministic=False)
            return plan.select(descriptor, device=device, preference=fastest)

        found.update(map(problem, around_thresholds(plan_for, largest)))
    for shape, segments in sorted(found):
        yield Case(shape, segments, "some skipped")


SUITES = [
    widths,
    row_counts,
    id_kinds,
    segment_counts,
    dims,
    layouts,
    high_ranks,
    empty_shapes,
    large,
    thresholds,
]


def suites_and_dtypes(dtypes):
    """Every dtype for the suites where its size matters, and two for the others."""
    common = [torch.bfloat16, torch.float32]
    return [
        (suite, dtype)
        for suite in SUITES
        for dtype in (dtypes if suite in (widths, id_kinds, layouts) else common)
    ]


def name_of(value):
    return getattr(value, "__name__", str(value))
