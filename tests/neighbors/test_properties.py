"""Random combinations of every option, against the comparison of all pairs."""

import random

import pytest
import torch
from support.neighbors import check_nearest, check_radius, grid_points, uneven_batch


def random_inputs(draw, dims, most):
    """Coordinates are small integers, so distances are exact and ties are everywhere."""
    dtype, side = draw.choice([torch.float32, torch.float64]), draw.choice([2, 7, 40])
    points = grid_points(draw.randrange(1, most), dims, side, dtype) - side // 2
    points[torch.rand(len(points)) < 0.03] = torch.nan
    options = {"loop": draw.random() < 0.5}
    if draw.random() < 0.5:
        options["queries"] = grid_points(draw.randrange(1, 40), dims, side, dtype)
    if draw.random() < 0.5:
        options |= {"batch": uneven_batch(len(points), 4), "num_examples": 4}
        if "queries" in options:
            options["query_batch"] = uneven_batch(len(options["queries"]), 4)
    return points, options


@pytest.mark.parametrize("seed", range(8))
def test_radius(device, seed):
    draw = random.Random(seed)
    for periodic in [False, True] * 3:
        points, options = random_inputs(
            draw, *((3, 70) if periodic else (draw.randrange(1, 6), 500))
        )
        if periodic:
            options["cell"] = torch.randint(-2, 3, (3, 3)).tril(-1) + draw.choice(
                [5, 30]
            ) * torch.eye(3)
            options["pbc"] = torch.rand(3) < 0.7
        options["max_neighbors"] = draw.choice([None, None, 3, 40, 280])
        options["capacity"] = draw.choice([None, draw.randrange(4000)])
        check_radius(device, points, draw.choice([1, 3, 7.5]), allow_overflow=True, **options)


@pytest.mark.parametrize("seed", range(8))
def test_nearest(device, seed):
    draw = random.Random(seed)
    for _ in range(5):
        points, options = random_inputs(draw, draw.randrange(1, 12), 400)
        check_nearest(device, points, draw.randrange(1, 80), **options)
