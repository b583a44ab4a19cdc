"""Neighbors: its graph and its vectors, eager, compiled and captured."""

import io

import pytest
import torch
from torch.testing import assert_close

import baracuda_torch as bt


def crystals(device):
    cell = 3 * torch.eye(3) + torch.rand(2, 3, 3)
    points, batch = torch.randn(11, 3) * 3, torch.randint(-1, 2, (11,))
    return points.double().to(device), cell.double().to(device), batch.to(device)


def energy(points, cell, batch, capacity=None):
    found = bt.radius_neighbors(points, 2.5, batch=batch, cell=cell, capacity=capacity)
    squared = found.vectors(points, cell).square().sum(1)
    return bt.aggregate(points[:, 0], found.graph, weight=squared).sum()


def test_vectors_with_a_cell_for_each_example(device):
    points, cell, batch = crystals(device)
    points[0] = torch.nan  # The row that padding reads.
    found = bt.radius_neighbors(points, 2.5, batch=batch, cell=cell, capacity=300)
    count = int(found.count)
    sources, targets = found.edge_index[:, :count]
    moves = (found.shifts[:count, None].double() @ cell[batch[targets]]).squeeze(1)
    vectors = found.vectors(points, cell)
    assert_close(vectors[:count], points[sources] - points[targets] + moves)
    assert 0 < count < 300 and not vectors[count:].any() and vectors.norm(dim=1).max() < 2.5
    inputs = points.nan_to_num().requires_grad_(), cell.requires_grad_()
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradgradcheck(lambda *x: found.vectors(*x).sin(), inputs, **options)


def test_vectors_refuse_tensors_that_were_not_searched(device):
    points, cell, batch = crystals(device)
    found = bt.radius_neighbors(
        points, 2, batch=batch, cell=cell, queries=points[:4], query_batch=batch[:4]
    )
    for rule, arguments in [
        ("cell must be given", (points, None, points[:4])),
        (r"cell must have shape \[2, 3, 3\]", (points, cell[:1], points[:4])),
        ("queries must have shape", (points, cell)),
        ("points must have shape", (points[1:], cell, points[:4])),
        ("cell must have shape", (points, cell[0, 0], points[:4])),
    ]:
        with pytest.raises(RuntimeError, match=f"Neighbors.vectors: {rule}"):
            found.vectors(*arguments)


def test_the_graph_skips_padding_even_under_strict_ids(device):
    points = torch.tensor([[0.0], [9], [1], [3]], device=device)
    found = bt.nearest_neighbors(points, 2, batch=torch.tensor([0, 1, 0, 0], device=device))
    with bt.strict_ids():
        assert bt.aggregate(points, found.graph).flatten().tolist() == [4, 0, 3, 1]
        assert found.vectors(points).flatten().tolist() == [1, 3, 0, 0, -1, 2, -2, -3]
    assert found.graph is found.graph


def test_it_saves_and_loads(device):
    points, cell, batch = crystals(device)
    found, file = bt.radius_neighbors(points, 2.5, batch=batch, cell=cell), io.BytesIO()
    assert found.graph.num_edges == found.count
    torch.save(found, file)
    file.seek(0)
    assert_close(
        torch.load(file, weights_only=True).vectors(points, cell), found.vectors(points, cell)
    )


@pytest.mark.parametrize("capacity", [None, 300])
def test_a_force_field_compiles_whole(device, capacity):
    def forces(f, points, cell, batch):
        leaves = points.clone().requires_grad_(), cell.clone().requires_grad_()
        return torch.autograd.grad(f(*leaves, batch, capacity), leaves)

    inputs = crystals(device)
    torch.compiler.reset()
    compiled = torch.compile(energy, backend="aot_eager", fullgraph=True)
    assert_close(forces(compiled, *inputs), forces(energy, *inputs))


def test_vmap_needs_a_capacity(device):
    with pytest.raises(RuntimeError, match="radius_neighbors: unsupported: .*capacity"):
        torch.vmap(lambda x: bt.radius_neighbors(x, 1).count)(torch.rand(2, 5, 3, device=device))


def test_vmap_over_no_samples(device):
    search = torch.vmap(lambda x: bt.nearest_neighbors(x, 2).edge_index)
    assert search(torch.rand(0, 5, 3, device=device)).shape == (0, 2, 10)


def test_a_captured_search_replays_and_its_graph_is_never_stale(cuda):
    points, cell, batch = crystals(cuda)
    energy(points, cell, batch, 300)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        total = energy(points, cell, batch, 300)
        found = bt.nearest_neighbors(points, 2, batch=batch)
    for _ in range(2):
        points.normal_()
        captured.replay()
        assert_close(total, energy(points, cell, batch))
        fresh = bt.nearest_neighbors(points, 2, batch=batch)
        assert_close(bt.aggregate(points, found.graph), bt.aggregate(points, fresh.graph))
