"""Over 2^31 edges or coordinates, whose results are known by construction."""

import pytest
import torch

import baracuda_torch as bt

pytestmark = [pytest.mark.huge, pytest.mark.usefixtures("empty_cache")]

LIMIT = 2**31


@pytest.fixture
def empty_cache(cuda):
    torch.cuda.empty_cache()


def assert_joins_whole_examples(found, count, size):
    """Each query has all of its example, in the order of their indices."""
    assert found.count == count * size > LIMIT
    queries = torch.arange(count, device=found.count.device).unsqueeze(1)
    sources, targets = found.edge_index.view(2, count, size)
    assert (targets == queries).all()
    sources -= queries // size * size
    assert (sources == queries[:size, 0]).all()


@pytest.mark.parametrize("size", [60, 300], ids=["stashed", "searched again"])
def test_edges_of_a_radius(cuda, size):
    count = (LIMIT // size**2 + 2) * size
    points, batch = torch.rand(count, 3, device=cuda), torch.arange(count, device=cuda) // size
    assert_joins_whole_examples(bt.radius_neighbors(points, 2, batch=batch, loop=True), count, size)


@pytest.mark.parametrize("dims", [3, 8])
def test_edges_to_the_nearest(cuda, dims):
    count = LIMIT // 32 + 64
    points, batch = torch.zeros(1, dims, device=cuda), torch.arange(count, device=cuda) // 32
    found = bt.nearest_neighbors(points.expand(count, dims), 32, batch=batch, loop=True)
    assert_joins_whole_examples(found, count, 32)


def test_shifts(cuda):
    """Each atom has a cell to itself, and meets 32 of its images."""
    count, cell = LIMIT // (32 * 3) + 1000, 2 * torch.eye(3, device=cuda)
    points, batch = torch.ones(count, 3, device=cuda), torch.arange(count, device=cuda)
    found = bt.radius_neighbors(points, 4.1, batch=batch, cell=cell)
    alone = bt.radius_neighbors(points[:1], 4.1, cell=cell)
    assert (found.shifts.view(count, 32, 3) == alone.shifts).all()
    assert (found.edge_index.view(2, count, 32) == batch.unsqueeze(1)).all()


def test_coordinates(cuda):
    """Examples of four points, which lie at 0, 1, 3 and 7 along the last dim."""
    dims, examples = 512, LIMIT // (4 * 512) + 100
    points = torch.zeros(examples, 4, dims, dtype=torch.float16, device=cuda)
    points[..., -1] = torch.tensor([0, 1, 3, 7], device=cuda)
    points, indices = points.flatten(0, 1), torch.arange(4 * examples, device=cuda)
    batch, firsts = indices // 4, indices[::4].unsqueeze(1)
    for found, expected in [
        (bt.nearest_neighbors(points, 1, batch=batch).edge_index[0], [1, 0, 1, 2]),
        (bt.radius_neighbors(points, 2.5, batch=batch).edge_index[0], [1, 0, 2, 1]),
        (bt.farthest_points(points, 4, batch=batch), [0, 3, 2, 1]),
    ]:
        assert (found.view(-1, 4) - firsts == torch.tensor(expected, device=cuda)).all()
