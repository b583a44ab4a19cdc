"""nearest_neighbors."""

import math

import pytest
import torch
from support.neighbors import check_nearest, grid_points, nearest, uneven_batch

import baracuda_torch as bt


def test_a_copy_of_the_query_is_its_neighbour_and_ties_go_to_the_lower_index(device):
    points = torch.tensor([[4.0], [4], [4], [9]], device=device)
    assert bt.nearest_neighbors(points, 1).edge_index[0].tolist() == [1, 0, 0, 0]
    assert bt.nearest_neighbors(points, 1, loop=True).edge_index[0].tolist() == [0, 0, 0, 3]


@pytest.mark.parametrize("k", [0, 1, 31, 32, 33, 64, 120, 700])
@pytest.mark.parametrize("dims", [3, 8])
def test_any_k(device, k, dims):
    check_nearest(device, grid_points(600, dims, 9), k)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
@pytest.mark.parametrize("dims", [0, 1, 2, 3, 4, 6, 7, 65])
def test_dtypes_dims_and_strides(device, dtype, dims):
    points = (grid_points(dims, 403, 200, dtype) - 100).T
    points[::17, :1], points[5::31, -1:] = math.nan, -math.inf
    batch = uneven_batch(403, 7)
    check_nearest(device, points, 9, batch=batch, num_examples=7)
    check_nearest(device, points, 35, batch=batch, queries=points[3:90] + 1, query_batch=batch[:87])


@pytest.mark.parametrize("count", [0, 1, 2, 32, 33, 127, 129, 1024, 1025, 2100])
@pytest.mark.parametrize("dims", [3, 8])
def test_counts_either_side_of_each_threshold(device, count, dims):
    check_nearest(device, grid_points(count, dims), 4)


@pytest.mark.parametrize("dims", [2, 3, 5, 40])
def test_cosine(device, dims):
    points = torch.randn(200, dims, dtype=torch.float64) * 10 ** torch.randn(200, 1)
    points[::50] = 0
    check_nearest(device, points, 120, metric="cosine")
    check_nearest(device, points, 7, queries=torch.randn(9, dims).double(), metric="cosine")


@pytest.mark.parametrize("first", [0, 1])
def test_rows_that_are_read_several_coordinates_at_a_time(device, first):
    """Every fourth row is aligned, and two coordinates are left over."""
    table = grid_points(200, 43)
    table[::9, 6], table[::11, 35], table[4::25, 41] = math.nan, math.nan, math.inf
    found = bt.nearest_neighbors(table.to(device)[:, first : first + 42], 5)
    assert torch.equal(found.edge_index.cpu(), nearest(table[:, first : first + 42], 5)[0])


@pytest.mark.parametrize("dims", [1, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_distances_that_differ_only_in_their_last_bits(device, dims, dtype):
    points = torch.zeros(300, dims, dtype=dtype)
    points[:, 0] = 1 + torch.randperm(300) * torch.finfo(dtype).eps
    check_nearest(device, points, 20, queries=torch.zeros(1, dims, dtype=dtype))


@pytest.mark.parametrize("k", [9, 40])
def test_many_wide_points_in_uneven_examples(cuda, k):
    """Enough for the larger tiles. The CPU searches them by its tree."""
    points, batch = grid_points(12_000, 10, 9), uneven_batch(12_000, 12)
    expected = bt.nearest_neighbors(points, k, batch=batch).edge_index
    found = bt.nearest_neighbors(points.to(cuda), k, batch=batch.to(cuda))
    assert torch.equal(found.edge_index.cpu(), expected)


@pytest.mark.parametrize(("k", "loop"), [(1, False), (31, False), (32, True)])
def test_wide_points_in_examples_that_come_one_after_another(device, k, loop):
    batch = torch.repeat_interleave(torch.tensor([3, 700, 0, 31, 500, 130]))
    check_nearest(device, grid_points(len(batch), 12), k, batch=batch, loop=loop)


def test_cosine_ignores_lengths_that_would_overflow(device):
    points = torch.tensor([[1e30, 0], [0, 1e-30], [1e-30, 1e-31], [1e29, 1e30]], device=device)
    assert bt.nearest_neighbors(points, 1, metric="cosine").edge_index[0].tolist() == [2, 3, 0, 1]


def test_distances_hold_far_from_the_origin(device):
    check_nearest(device, grid_points(500, 16) + 1e6, 5)


def test_halves_do_not_overflow(device):
    points = torch.tensor([[0.0], [700], [300]], dtype=torch.float16, device=device)
    assert bt.nearest_neighbors(points, 1).edge_index[0].tolist() == [2, 2, 0]
