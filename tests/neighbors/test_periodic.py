"""radius_neighbors in periodic cells."""

import itertools

import pytest
import torch
from support.neighbors import check_radius, grid_points, uneven_batch

import baracuda_torch as bt

EVERY_PBC = list(itertools.product([False, True], repeat=3))


def random_cell(size, *examples, dtype=torch.float32):
    return (size * (torch.eye(3) + 0.2 * torch.randn(*examples, 3, 3).clamp(-1.5, 1.5))).to(dtype)


def test_one_atom_meets_its_own_images(device):
    point, cell = torch.zeros(1, 3, device=device), 2 * torch.eye(3, device=device)
    found = bt.radius_neighbors(point, 4.1, cell=cell)
    assert found.edge_index.tolist() == [[0] * 32] * 2
    assert found.shifts.tolist() == sorted(found.shifts.tolist())
    assert bt.radius_neighbors(point, 4.1, cell=cell, loop=True).count == 33


def test_images_are_counted_from_the_heights(device):
    """Both cells make the same lattice, but the second needs shifts of 14 along its first axis."""
    skewed = torch.tensor([[2.0, 0, 0], [14, 2, 0], [0, 0, 2]])
    found = check_radius(device, torch.zeros(1, 3), 4.1, cell=skewed)
    assert (found.count, found.shifts.max()) == (32, 14)


def test_points_may_lie_outside_the_cell(device):
    points = torch.tensor([[0.5, 0, 0], [29.5, 0, 0]], device=device)
    found = bt.radius_neighbors(points, 2, cell=10 * torch.eye(3, device=device))
    assert found.edge_index.tolist() == [[1, 0], [0, 1]]
    assert found.shifts.tolist() == [[-3, 0, 0], [3, 0, 0]]


@pytest.mark.parametrize("pbc", EVERY_PBC, ids=str)
@pytest.mark.parametrize(("atoms", "size"), [(5, 2.0), (1200, 22.0)])
def test_against_ase(device, pbc, atoms, size):
    ase_lists = pytest.importorskip("ase.neighborlist")
    cell = random_cell(size, dtype=torch.float64)
    points = (torch.rand(atoms, 3, dtype=torch.float64) * 1.5 - 0.25) @ cell
    listed = ase_lists.primitive_neighbor_list("ijS", pbc, cell.numpy(), points.numpy(), 3.0)
    expected = sorted(zip(*(part.tolist() for part in listed)))
    found = bt.radius_neighbors(points.to(device), 3.0, cell=cell.to(device), pbc=pbc)
    assert list(zip(*found.edge_index.flip(0).tolist(), found.shifts.tolist())) == expected


@pytest.mark.parametrize("pbc", EVERY_PBC, ids=str)
def test_an_open_axis_may_have_no_vector(device, pbc):
    pbc = torch.tensor(pbc)
    check_radius(device, torch.randn(60, 3) * 4, 3, cell=random_cell(5) * pbc.unsqueeze(1), pbc=pbc)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_cell_and_flags_for_each_example(device, dtype):
    cell, pbc = random_cell(4, 5, dtype=dtype).mT, torch.rand(5, 3) < 0.7
    points, batch = (torch.randn(90, 3) * 9).to(dtype), uneven_batch(90, 5)
    points[7] = torch.nan
    check_radius(device, points, 3.5, batch=batch, cell=cell, pbc=pbc)
    queries = {"queries": points[:20] * 2, "query_batch": batch[-20:]}
    check_radius(device, points, 3.5, batch=batch, cell=cell, pbc=pbc, **queries)


@pytest.mark.parametrize(("size", "offset"), [(1e6, 0), (5, 1e5)], ids=["huge cell", "far points"])
def test_wrapping_rounds_no_edge_away(device, size, offset):
    check_radius(device, torch.randn(200, 3) + offset, 0.5, cell=random_cell(size))


@pytest.mark.parametrize("max_neighbors", [None, 1, 12, 70])
@pytest.mark.parametrize("capacity", [None, 431, 20_000])
def test_caps_and_capacities_in_a_crystal_full_of_ties(device, max_neighbors, capacity):
    cell = torch.tensor([[5.0, 0, 0], [2, 6, 0], [-1, 3, 7]])
    limits = {"max_neighbors": max_neighbors, "capacity": capacity, "allow_overflow": True}
    check_radius(device, grid_points(40, 3, 30), 7, cell=cell, **limits)


def test_keys_of_over_32_bits(device):
    """The last of many points has thousands of images, and the others are skipped."""
    points, batch = (
        torch.zeros(1 << 19, 3, device=device),
        torch.full((1 << 19,), -1, device=device),
    )
    batch[-1] = 0
    cell = torch.diag(torch.tensor([1e-4, 9, 9], device=device))
    found = bt.radius_neighbors(points, 0.50005, batch=batch, cell=cell, max_neighbors=100)
    assert found.shifts[:, 0].tolist() == [*range(-50, 0), *range(1, 51)]
    assert found.edge_index.unique().tolist() == [(1 << 19) - 1]


def test_every_way_to_give_pbc(device):
    points, cell = torch.rand(9, 3, device=device), torch.eye(3, device=device)
    flags = torch.tensor([True, False, True])
    expected = bt.radius_neighbors(points, 1, cell=cell, pbc=flags.to(device)).shifts
    for pbc in (True, False, True), [1, 0, 1], flags.numpy(), [flags.tolist()], [[1, 0, 1]]:
        assert torch.equal(bt.radius_neighbors(points, 1, cell=cell, pbc=pbc).shifts, expected)
    for pbc in False, torch.tensor(False, device=device):
        assert not bt.radius_neighbors(points, 1, cell=cell, pbc=pbc).shifts.any()
    for pbc in (True, False), [[1, 0, 1], [1, 0]]:
        with pytest.raises(bt.InvalidProblemError, match="pbc must be a bool"):
            bt.radius_neighbors(points, 1, cell=cell, pbc=pbc)


@pytest.mark.parametrize("third", [[1.0, 1, 0], [0, 0, torch.nan], [0, 0, 1e35]], ids=str)
def test_a_singular_cell_is_named(device, third):
    cell = torch.eye(3, device=device).repeat(3, 1, 1)
    cell[1, 2] = torch.tensor(third)
    points, batch = torch.zeros(3, 3, device=device), torch.arange(3, device=device)
    with pytest.raises(RuntimeError, match="singular cell for example 1"):
        bt.radius_neighbors(points, 1.2, batch=batch, cell=cell)
    assert bt.radius_neighbors(points, 1.2, batch=batch, cell=cell, pbc=(1, 1, 0)).count == 12
