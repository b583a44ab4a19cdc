"""The rows of the main table, with their targets: the fastest peer's time over ours."""

import argparse
import math
from collections.abc import Iterator
from functools import partial

from torch import bfloat16, float32, float64

from . import bench_dense
from .bench_segment import SegmentProblem
from .bench_sort import SortProblem
from .inputs import scaled
from .race import Entry, and_lighter, faster, near_floor, within_microseconds

# row: problem, forward target, backward target
GPU_SORTS = {
    "S1": (SortProblem((2**21, 32)), 15, 1),
    "S2": (SortProblem((2**19, 128)), 8, 1.15),
    "S3": (SortProblem((65536, 1024)), 5, 2.5),
    "S4": (SortProblem((65536, 1000)), 4.5, 2.5),
    "S5": (SortProblem((65536, 1024), bfloat16), 3.8, 2),
    "S6": (SortProblem((32768, 1024), float64), 2.5, 2.5),
    "S7": (SortProblem((65536, 1024), keys="close"), 1.5, 2.5),
    "S8": (SortProblem((16384, 4096)), 2.5, 3),
    "S9": (SortProblem((2048, 32768)), 2, 2),
    "S10": (SortProblem((256, 131072)), 1.8, 1),
    "S11": (SortProblem((256, 131072), bfloat16), 1.5, 1),
    "S12": (SortProblem((1, 2**26)), 1.2, 1),
    "S13": (SortProblem((1024, 65536), dim=0), 3, 3),
}
CPU_SORTS = {
    "C1": (SortProblem((16384, 128)), 4, None),
    "C2": (SortProblem((2048, 1024)), 4, None),
    "C3": (SortProblem((1, 2**21)), 4, None),
    "C4": (SortProblem((1024, 2048), dim=0), 4, None),
}
LONGEST_ROW_WITHOUT_WORKSPACE = 4096

# row: problem, index_add_ target, segment_mean target
GPU_SEGMENTS = {
    "G1": (SegmentProblem(2**22, 128, 200_000), 2, 2.3),
    "G2": (SegmentProblem(2**22, 128, 200_000, bfloat16), 2.7, 1.9),
    "G3": (SegmentProblem(2**22, 128, 200_000, spread="zipf"), 2.4, 3),
    "G4": (SegmentProblem(2**22, 128, 200_000, bfloat16, "zipf"), 6, 6.5),
    "G5": (SegmentProblem(2**22, 128, 200_000, spread="sorted"), 1.25, 1.4),
    "G6": (SegmentProblem(2**24, 16, 1_000_000), 1, 1.3),
    "G7": (SegmentProblem(2**25, 1, 1_000_000), 1, 1.1),
    "G8": (SegmentProblem(2**23, 3, 100_000), 1, 1.2),
    "G9": (SegmentProblem(2**21, 64, 64), 1.7, 3.5),
    "G10": (SegmentProblem(65536, 4096, 8192, bfloat16), 2.9, 2.2),
    "G11": (SegmentProblem(10556, 64, 2708, host_bound=True), 0.5, 1.5),
}
CPU_SEGMENTS = {
    "C5": (SegmentProblem(2**18, 128, 12_500), 1.5, 1.5),
    "C6": (SegmentProblem(2**18, 1, 12_500), 1, 1),
}
WIDE_ROWS = {"G1", "G2", "G3", "G4", "G5", "G9", "G10"}
NARROW_ROWS = {"G6", "G7", "G8"}
# Here deterministic=True races PyTorch's deterministic mode; elsewhere, its fastest way.
AGAINST_DETERMINISTIC = {"G7", "G8"}
SOFTMAX = SegmentProblem(2**22, 8, 200_000)
SMALL_SORT = SortProblem((64, 128), host_bound=True)

COMPILED_GROUPS = ("add", "add-det", "mean", "mean-det", "segments", "select", "mean-bw")


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    device, scale = options.device, options.scale
    for_gpu = (options.rows or device) == "cuda"
    for row, (sort, *targets) in (GPU_SORTS if for_gpu else CPU_SORTS).items():
        yield from _sort_entries(row, sort.on(device, scale), *targets)
    for row, (problem, *targets) in (GPU_SEGMENTS if for_gpu else CPU_SEGMENTS).items():
        yield from _segment_entries(row, problem.on(device, scale), *targets)
    if for_gpu:
        softmax = SOFTMAX.on(device, scale)
        yield Entry("softmax", "G12", softmax.softmax, faster(2))
        yield Entry("softmax-bw", "G12", softmax.softmax_backward, faster(2))
        for race in (bench_dense.fill, bench_dense.trace):
            large = partial(race, scaled(2**28, scale), float32, device)
            yield Entry(race.__name__, "large", large, faster(1 / 1.05))
        yield from _small_entries(device)


def _sort_entries(
    row: str, sort: SortProblem, forward: float, backward: float | None
) -> Iterator[Entry]:
    short = sort.shape[sort.dim] <= LONGEST_ROW_WITHOUT_WORKSPACE
    most_bytes = sort.output_bytes if short else math.inf
    yield Entry("sort", row, sort.forward, and_lighter(faster(forward), most_bytes))
    yield Entry("sort-bw", row, sort.backward, faster(backward))


def _segment_entries(row: str, problem: SegmentProblem, add: float, mean: float) -> Iterator[Entry]:
    wide, large = row in WIDE_ROWS, row in WIDE_ROWS | NARROW_ROWS
    like_for_like = row in AGAINST_DETERMINISTIC
    for group, race, target in (("add", problem.add, add), ("mean", problem.mean, mean)):
        yield Entry(group, row, race, faster(target))
        deterministic = partial(race, deterministic=True, deterministic_peers=like_for_like)
        bar = 4 if like_for_like else target if large else None
        yield Entry(f"{group}-det", row, deterministic, faster(bar))
    yield Entry("segments", row, problem.grouped_mean, near_floor(1.25) if wide else None)
    no_slower = faster(1 if large else None)
    yield Entry("select", row, problem.select, no_slower)
    yield Entry("mean-bw", row, partial(problem.mean_backward, against_gather=True), no_slower)
    yield Entry("max", row, problem.max, faster(3) if wide else no_slower)
    for reduce in ("sum", "mean", "max") if large else ():
        layer = partial(problem.scatter_layer, reduce)
        yield Entry(f"scatter-{reduce}", row, layer, faster(1 / 1.1))


def _small_entries(device: str) -> Iterator[Entry]:
    sort = SMALL_SORT.on(device, 1)
    yield Entry("sort", "small", sort.forward, faster(1))
    yield Entry("sort-bw", "small", sort.backward, faster(1))
    yield Entry("sort-step", "small", sort.step, faster(1))
    for race in (bench_dense.fill, bench_dense.full, bench_dense.trace):
        small = partial(race, 4096, float32, device, host_bound=True)
        yield Entry(race.__name__, "small", small, within_microseconds(10))
