"""Clouds too large to compare all pairs of: a search that did would not end."""

import pytest
import torch
from support import neighbors as dense

import baracuda_torch as bt

COUNT = 150_000


def with_outliers():
    points = torch.rand(COUNT, 3) * 30
    points[:3] = torch.tensor([[9e5, 9e5, 9e5], [-1e15, 0, 3], [1, 1e15, -1e9]])
    return points


def clusters():
    """Each has its own scale, and the smallest are all copies of a few points."""
    members = torch.randint(40, (COUNT,))
    scales = torch.logspace(-7, 2, 40).unsqueeze(1)
    return (torch.randn(40, 3) * 1e3)[members] + torch.randn(COUNT, 3) * scales[members]


CLOUDS = {
    "outliers": with_outliers,
    "clusters": clusters,
    "copies": lambda: torch.ones(COUNT, 3),
    "line": lambda: torch.rand(COUNT, 1) * torch.tensor([0, -3e4, 0]),
}
every_cloud = pytest.mark.parametrize("make", CLOUDS.values(), ids=CLOUDS)


def edges_of(queries, edge_index):
    """The edges of some ascending queries, which are numbered again from 0."""
    sources, targets = edge_index[:, torch.isin(edge_index[1], queries)]
    return torch.stack([sources, torch.searchsorted(queries, targets)])


@every_cloud
def test_nearest_and_capped_searches(device, make):
    points, some = make().double(), torch.arange(12) ** 4 * 10
    expected = dense.nearest(points, 5, points[some])[0]
    found = bt.nearest_neighbors(points.to(device), 5, loop=True)
    assert torch.equal(edges_of(some, found.edge_index.cpu()), expected)
    capped = bt.radius_neighbors(points.to(device), torch.inf, loop=True, max_neighbors=5)
    in_order = found.edge_index.view(2, -1, 5).sort().values
    assert torch.equal(capped.edge_index, in_order.flatten(1))


def test_a_radius_among_outliers(device):
    points, some = with_outliers(), torch.arange(12) ** 4 * 10
    found = bt.radius_neighbors(points.to(device), 1, loop=True)
    assert torch.equal(
        edges_of(some, found.edge_index.cpu()), dense.radius(points, 1, points[some])[0]
    )


@pytest.mark.parametrize("count", [9000, 40_000, 1_100_000])
def test_both_devices_agree_where_rounding_decides(cuda, count):
    points = torch.rand(count, 3) * (count / 3) ** (1 / 3)
    cell, wide = torch.eye(3) * points.max(), torch.randn(3000, 24).round(decimals=1)
    batch = (torch.rand(count) ** 8 * 500).long()

    def results(device):
        x, ids, box = points.to(device), batch.to(device), cell.to(device)
        periodic = bt.radius_neighbors(x, 1, cell=box)
        return [
            periodic.edge_index,
            periodic.shifts,
            bt.radius_neighbors(x, 1.5, cell=box, max_neighbors=12).edge_index,
            bt.radius_neighbors(x, 1, batch=ids).edge_index,
            bt.nearest_neighbors(x.round(decimals=1), 8, batch=ids).edge_index,
            bt.nearest_neighbors(x[:5000], 8, queries=x, metric="cosine").edge_index,
            bt.nearest_neighbors(wide.to(device), 40).edge_index,
            bt.farthest_points(x.round(decimals=1), 30, batch=ids),
        ]

    torch.testing.assert_close(results(cuda), results("cpu"), check_device=False)


def test_the_number_of_threads_changes_nothing():
    points, before = clusters()[:20_000], torch.get_num_threads()
    results = []
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            found = bt.radius_neighbors(points, 1, max_neighbors=4), bt.nearest_neighbors(points, 4)
            results.append([each.edge_index for each in found])
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results)
