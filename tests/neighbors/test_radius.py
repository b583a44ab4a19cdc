"""radius_neighbors without a cell."""

import math
import subprocess
import sys

import pytest
import torch
from support.neighbors import check_radius, grid_points, uneven_batch

import baracuda_torch as bt


def line(*values, device, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=device).unsqueeze(1)


def test_a_cap_keeps_the_nearest(device):
    points, query = line(9, 7, 5, 1, 2, device=device), line(0, device=device)
    found = bt.radius_neighbors(points, 10, queries=query, max_neighbors=2)
    assert found.edge_index.tolist() == [[3, 4], [0, 0]]
    assert found.shifts is None


def test_distances_hold_far_from_the_origin(device):
    points = (100000 + torch.arange(30.0, device=device)).unsqueeze(1)
    assert bt.radius_neighbors(points, 1.5).count.item() == 58


def test_halves_do_not_overflow(device):
    points = line(0, 300, 700, device=device, dtype=torch.float16)
    assert bt.radius_neighbors(points, 350).edge_index.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("scale", [1e-42, 1e-30, 1e25, 1e36])
def test_squares_that_float32_cannot_hold(device, scale):
    check_radius(device, torch.randn(100, 3) * scale, scale)


@pytest.mark.parametrize("r", [0, 1, math.nextafter(2, 3), 5, math.inf])
def test_the_radius_is_strict(device, r):
    check_radius(device, grid_points(200, 3, 6), r, loop=True)


def test_a_radius_that_is_a_rounded_root_leaves_that_distance_out(device):
    corners = torch.eye(3, device=device)
    assert bt.radius_neighbors(corners, math.sqrt(2)).count == 0
    assert bt.radius_neighbors(corners, math.nextafter(math.sqrt(2), 2)).count == 6


def test_pairs_within_rounding_of_the_radius_are_decided_in_float64(device):
    on_sphere = torch.nn.functional.normalize(torch.randn(3000, 3)) * 0.7
    assert 1000 < check_radius(device, on_sphere, 0.7, queries=torch.zeros(1, 3)).count < 2000


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
@pytest.mark.parametrize("dims", [0, 1, 2, 3, 4, 20])
def test_dtypes_dims_and_strides(device, dtype, dims):
    points = torch.randn(dims, 300).to(dtype).T
    points[::17, :1], points[5::31, -1:] = math.nan, -math.inf
    batch, r = uneven_batch(600, 4).int()[::2], 0.5 + dims / 4
    check_radius(device, points, r, batch=batch, num_examples=4)
    check_radius(
        device, points, r, batch=batch, queries=points[3:90] + 0.25, query_batch=batch[:87]
    )


@pytest.mark.parametrize(
    "count", [0, 1, 2, 32, 33, 64, 65, 66, 129, 256, 257, 258, 385, 641, 1152, 1153, 2049, 4097]
)
def test_lists_either_side_of_each_threshold(device, count):
    points = torch.randn(count, 3)
    check_radius(device, points, 99, queries=torch.zeros(2, 3))
    if count < 3000:
        check_radius(device, points, 99 if count < 300 else 0.4)


@pytest.mark.parametrize("sizes", [[25] * 50, [96, 1, 0, 33], [5, 97, 64, 300, 2]], ids=len)
def test_examples_that_come_one_after_another(device, sizes):
    """Skipped points come last."""
    batch = torch.repeat_interleave(torch.tensor([*sizes, 200]))
    points, options = grid_points(len(batch), 3, 9), {"batch": batch, "num_examples": len(sizes)}
    check_radius(device, points, 4, **options)
    check_radius(device, points, 4, queries=points[::7] + 1, query_batch=batch[::7], **options)


@pytest.mark.parametrize("max_neighbors", [None, 0, 1, 5, 32, 33, 300])
@pytest.mark.parametrize("capacity", [None, 0, 3, 1013, 200_000])
def test_caps_and_capacities(device, max_neighbors, capacity):
    points = grid_points(400, 2, 20)
    check_radius(
        device, points, 14, max_neighbors=max_neighbors, capacity=capacity, allow_overflow=True
    )


def test_too_small_a_capacity_is_an_error_on_the_cpu():
    with pytest.raises(RuntimeError, match="radius_neighbors: capacity must hold all 6 .*got 5"):
        bt.radius_neighbors(torch.zeros(3, 1), 1, capacity=5)


@pytest.mark.parametrize(
    ("options", "words"),
    [("capacity=5", "edges_fit"), ("capacity=9, cell=torch.zeros(3, 3).cuda()", "cells_are")],
)
def test_what_a_gpu_cannot_refuse_is_a_device_assert(cuda, options, words):
    search = f"bt.radius_neighbors(torch.zeros(3, 3).cuda(), 1, {options})"
    code = f"import torch, baracuda_torch as bt; {search}.count.item()"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode and words in run.stdout + run.stderr


def test_an_absurd_number_of_edges_is_refused_before_all_are_counted(device):
    with pytest.raises(RuntimeError, match="radius_neighbors: r must give at most .*got r=9"):
        bt.radius_neighbors(torch.rand(300_000, 3, device=device), 9)


def test_an_outlier_takes_no_more_memory(cuda):
    def peak(far):
        points = torch.tensor([[0, 0, 0], [1, 0, 0], [far] * 3], device=cuda)
        torch.cuda.reset_peak_memory_stats()
        assert bt.radius_neighbors(points, 1.5).edge_index.tolist() == [[1, 0], [0, 1]]
        return torch.cuda.max_memory_allocated()

    assert peak(9e5) == peak(9.0)


def test_an_id_beyond_32_bits_is_skipped(device):
    batch = torch.tensor([1, 2**32 + 1, 1], device=device)
    found = bt.radius_neighbors(torch.zeros(3, 1, device=device), 1, batch=batch, num_examples=2)
    assert found.edge_index.tolist() == [[2, 0], [0, 2]]
