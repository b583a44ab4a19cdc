"""The problems on which every operator of the segment family is checked."""

import itertools
from typing import NamedTuple

import torch

import baracuda_torch as bt
from baracuda_torch._core.tracing import plain_number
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
from support.records import Bad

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
    assert device != "cpu" or len(found) > 1, "the CPU's planner hides its variants"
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


# One problem for each path through the kernels.
PATHS = [
    # dtype, shape, dim, segments, ids
    (torch.float32, (9001,), 0, 5, "runs"),  # several levels of carries; a cache with many copies
    (torch.float32, (40001,), 0, 70000, "zipf"),  # radix grouping in two passes; a hashed cache
    (torch.float32, (5000, 3), 0, 300, "some skipped"),
    (torch.float32, (700, 32), 0, 40, "zipf"),  # ids ranked in one launch; vectors
    (torch.bfloat16, (1500, 8), 0, 2000, "some skipped"),
    (torch.float16, (300, 130), 0, 1, "all equal"),
    (torch.float32, (900, 47), 0, 400, "zipf"),  # a thread's columns are spread over an odd row
    (torch.float64, (4500, 2), 0, 60, "sorted"),
    (torch.float32, (3, 2049), 1, 17, "uniform"),  # rows that are neighbours in memory
    (torch.float32, (19, 33), 1, 7, "some skipped"),  # the same, in short columns
    (torch.bfloat16, (3, 200, 8), 1, 9, "all skipped"),
    (torch.int32, (600, 4), 0, 7, "zipf"),
    (torch.int64, (600, 5), 0, 900, "some skipped"),
]


def on_each_path(call, dtypes):
    """A record's problems, from `call(f, rows, table, ids, dim)`."""

    def problem(dtype, shape, dim, segments, kind):
        case = Case(shape, segments, kind, dim)
        return lambda f: call(
            f, case.rows(dtype, "cpu"), case.table(dtype, "cpu"), case.ids("cpu"), dim
        )

    return {" ".join(map(str, path)): problem(*path) for path in PATHS if path[0] in dtypes}


def four_ids():
    return torch.zeros(4, dtype=torch.int64)


def through_segments(function):
    """`function(data, ids, num_segments, ...)`, with a `Segments` in place of the last two."""
    return lambda data, ids, size, *args, **options: function(
        data, bt.Segments.from_ids(ids, size), None, *args, **options
    )


def through_segments_of_table(function):
    """`function(table, dim, ids, ...)`, with a `Segments` in place of the ids."""
    return lambda table, dim, ids, *args, **options: function(
        table, dim, bt.Segments.from_ids(ids, table.shape[plain_number(dim)]), *args, **options
    )


def bad_segment_calls(*args, **options):
    """What every `f(data, ids, num_segments, *args, dim=, **options)` must refuse."""
    zeros = torch.zeros
    return [
        Bad("dim", 2, lambda f: f(zeros(4, 2), four_ids(), 3, *args, dim=2, **options)),
        Bad("one id for each", 4, lambda f: f(zeros(4, 2), four_ids(), 3, *args, dim=1, **options)),
        Bad("1-D", "[4, 1]", lambda f: f(zeros(4, 2), four_ids()[:, None], 3, *args, **options)),
        Bad(
            "int32 or int64",
            "uint8",
            lambda f: f(zeros(4, 2), four_ids().byte(), 3, *args, **options),
        ),
        Bad("int32 or int64", "float32", lambda f: f(zeros(4, 2), zeros(4), 3, *args, **options)),
        Bad("negative", -1, lambda f: f(zeros(4, 2), four_ids(), -1, *args, **options)),
        Bad(
            "dtype",
            "complex64",
            lambda f: f(zeros(4, dtype=torch.cfloat), four_ids(), 3, *args, **options),
        ),
    ]
