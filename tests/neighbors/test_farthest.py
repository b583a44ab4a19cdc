"""farthest_points."""

import math

import pytest
import torch
from support.neighbors import check_farthest, grid_points, uneven_batch

import baracuda_torch as bt


def test_copies_of_a_sample_are_taken_last_and_once(device):
    points = torch.tensor([[0.0], [0], [0], [8], [3]], device=device)
    assert bt.farthest_points(points, 5).tolist() == [[0, 3, 4, 1, 2]]
    assert bt.farthest_points(points, 7).tolist() == [[0, 3, 4, 1, 2, -1, -1]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("dims", [0, 1, 3, 4, 20])
def test_dtypes_dims_and_strides(device, dtype, dims):
    points = grid_points(dims, 900, 12, dtype).T
    points[::17, :1], points[5::31, -1:] = math.nan, -math.inf
    check_farthest(device, points, 40, batch=uneven_batch(900, 9).int(), num_examples=9)


@pytest.mark.parametrize("count", [1, 256, 257, 4096, 4097, 8192, 8193, 20_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_counts_either_side_of_each_threshold(device, count, dtype):
    check_farthest(device, grid_points(count, dtype=dtype), 25)


def test_one_large_example_among_many_small_ones(device):
    batch = torch.randint(300, (3000,)) * (torch.rand(3000) < 0.5)
    check_farthest(device, grid_points(3000), 6, batch=batch, num_examples=300)


@pytest.mark.parametrize("dims", [3, 20])
def test_large_examples_beside_ones_that_run_out(device, dims):
    """Example 1 has three points, 2 is empty, and 3 is copies of one point."""
    batch = 3 * (torch.rand(70_000) < 0.3)
    points = grid_points(len(batch), dims) * (batch == 0).unsqueeze(1)
    points[:3, 0], batch[-3:] = math.nan, 1
    start = torch.tensor([0, len(batch) - 2, 5, -1])
    check_farthest(device, points, 8, batch=batch, num_examples=4, start=start)


def test_large_examples_are_sampled_in_a_cuda_graph(cuda):
    points, graph = torch.rand(100_000, 3, device=cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        samples = bt.farthest_points(points, 20)
    points.normal_()
    graph.replay()
    assert torch.equal(samples.cpu(), bt.farthest_points(points.cpu(), 20))


def test_starts(device):
    """Those of the last three examples are in another, out of range, and not finite."""
    points, batch = grid_points(500), torch.arange(500) % 5
    points[9] = math.nan
    start = torch.tensor([495, 6, 3, -1, 9])
    check_farthest(device, points, 9, batch=batch, num_examples=5, start=start)
    check_farthest(device, points, 9, start=start[:1])


def test_empty_results_and_counted_examples(device):
    points = torch.zeros(3, 2, device=device)
    assert bt.farthest_points(points[:0], 2).tolist() == [[-1, -1]]
    assert bt.farthest_points(points, 0).shape == (1, 0)
    batch = torch.tensor([2, 0, 2], device=device)
    assert bt.farthest_points(points, 2, batch=batch).tolist() == [[1, -1], [-1, -1], [0, 2]]
    assert bt.farthest_points(points[:0], 2, batch=batch[:0]).shape == (0, 2)
