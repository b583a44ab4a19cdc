"""The paths through the searches that their records leave out, for `scripts/sanitize cuda`."""

import pytest
import torch
from support.neighbors import check_farthest, check_nearest, check_radius, grid_points, uneven_batch

F32, F64 = torch.float32, torch.float64


def test_a_tree_of_three_levels_whose_runs_are_merged_twice(device):
    points, queries = grid_points(33_000), grid_points(5)
    check_nearest(device, points, 3, queries=queries)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("count", [50, 100, 200, 300, 600, 1100, 1200, 2100])
def test_each_way_to_order_a_list(device, count, dtype):
    points = grid_points(count, dtype=dtype)
    check_radius(device, points, 200, queries=points[:5])


@pytest.mark.parametrize("dims", [3, 4])
def test_short_lists_that_the_stash_does_not_take(device, dims):
    check_radius(device, grid_points(100, dims), 200)


@pytest.mark.parametrize("max_neighbors", [None, 7])
def test_cells_of_their_own_and_pairs_at_the_radius(device, max_neighbors):
    cell = torch.eye(3) * torch.tensor([6.0, 9, 40]).view(3, 1, 1)
    options = {"batch": uneven_batch(60, 3), "cell": cell, "max_neighbors": max_neighbors}
    check_radius(device, grid_points(60, 3, 20), 5, **options)


@pytest.mark.parametrize(("dims", "dtype"), [(8, F32), (11, F64)], ids=str)
def test_enough_wide_queries_for_large_tiles(device, dims, dtype):
    points, queries = grid_points(40, dims, dtype=dtype), grid_points(7001, dims, dtype=dtype)
    batches = {"batch": torch.arange(40) % 3, "query_batch": torch.arange(7001) % 3}
    check_nearest(device, points, 2, queries=queries, **batches)


@pytest.mark.parametrize("dims", [2, 5, 9])
def test_cosine(device, dims):
    check_nearest(device, torch.randn(70, dims, dtype=F64), 3, metric="cosine")


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_samples_of_more_examples_than_multiprocessors(device, dtype):
    batch = torch.cat([torch.arange(600) // 3, torch.full((1500,), 7)])
    points, start = grid_points(len(batch), dtype=dtype), 3 * torch.arange(200) + 1
    check_farthest(device, points, 4, batch=batch, num_examples=200, start=start)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_samples_of_examples_that_blocks_share(device, dtype):
    points = grid_points(7000, 16, dtype=dtype)
    check_farthest(device, points, 4, batch=torch.arange(7000) // 6998, num_examples=2)
