"""The searches by comparing all pairs in float64, and points that are hard to search.

The formulas take the arguments of the `torch.ops` forms. Those without a cell read no value, so
they also serve the tests of PyTorch's modes.
"""

import math

import torch

import baracuda_torch as bt


def grid_points(count, dims=3, side=64, dtype=torch.float32):
    """Small integers, whose distances are exact in any dtype and often tie."""
    return torch.randint(side, (count, dims)).to(dtype)


def uneven_batch(count, examples):
    """In no order, with sizes that halve, an empty example and skipped ids."""
    batch = (-torch.rand(count).log2()).long().clamp(max=examples)
    batch[batch == 2] = -1
    return batch


def _pairs(points, queries, batch, query_batch, num_examples):
    """The points, the queries, and for each query the points of its example."""
    points = points.detach().double()
    if queries is None:
        queries, query_batch = points, batch
    queries = queries.detach().double()
    allowed = queries.isfinite().all(1).unsqueeze(1) & points.isfinite().all(1)
    if batch is not None:
        limit = math.inf if num_examples is None else num_examples
        allowed = allowed & (query_batch.unsqueeze(1) == batch) & (batch >= 0) & (batch < limit)
    return points, queries, allowed


def _is_own(allowed):
    return torch.eye(*allowed.shape, dtype=torch.bool, device=allowed.device)


def _squared_distances(points, queries):
    total = points.new_zeros(len(queries), len(points))
    for dim in range(points.shape[1]):
        total = total + (points[:, dim] - queries[:, dim, None]).square()
    return total


def _images(points, queries, cell, pbc, r, query_batch):
    """Every shift that could be an edge's, `[Q, N, S, 3]` and ascending, and its cell."""
    examples = torch.zeros(len(queries), dtype=torch.long) if query_batch is None else query_batch
    cell, pbc = cell.detach().double(), pbc.expand(*pbc.shape[:-1], 3)
    cell = (
        cell[examples.clamp(0, len(cell) - 1)]
        if cell.dim() == 3
        else cell.expand(len(queries), 3, 3)
    )
    pbc = pbc[examples.clamp(0, len(pbc) - 1)] if pbc.dim() == 2 else pbc.expand(len(queries), 3)
    cell = cell * pbc.unsqueeze(2)
    duals = torch.linalg.pinv(cell) * pbc.unsqueeze(1)
    nearest = -((points - queries.unsqueeze(1)).nan_to_num(0, 0, 0) @ duals).round()
    reach = (r * duals.norm(dim=1).amax(0) + 0.5).floor().long().tolist()
    steps = torch.cartesian_prod(*(torch.arange(-n, n + 1) for n in reach))
    exists = ((steps == 0) | pbc.unsqueeze(1)).all(2).unsqueeze(1)
    return nearest.unsqueeze(2) + steps, cell.unsqueeze(1), exists


def radius(
    points,
    r,
    queries=None,
    batch=None,
    query_batch=None,
    num_examples=None,
    loop=False,
    cell=None,
    pbc=None,
    max_neighbors=None,
    capacity=None,
    allow_overflow=False,
):
    skips_own = queries is None and not loop
    examples = batch if queries is None else query_batch
    if cell is not None and cell.dim() == 3:
        num_examples = len(cell)
    points, queries, allowed = _pairs(points, queries, batch, query_batch, num_examples)
    own = (_is_own(allowed) & skips_own).unsqueeze(2)
    if cell is None:
        squared, allowed = _squared_distances(points, queries).unsqueeze(2), allowed.unsqueeze(2)
    else:
        pbc = torch.ones(3, dtype=torch.bool) if pbc is None else pbc
        shifts, cells, exists = _images(points, queries, cell, pbc, r, examples)
        vectors = (points - queries.unsqueeze(1)).unsqueeze(2) + shifts @ cells
        squared, allowed = vectors.square().sum(3), allowed.unsqueeze(2) & exists
        own = own & (shifts == 0).all(3)
    images = squared.shape[2]
    near = (allowed & ~own & (squared < r * r)).flatten(1)
    if max_neighbors is not None:
        order = torch.where(near, squared.flatten(1), math.inf).argsort(dim=1, stable=True)
        near = near & (order.argsort(1) < max_neighbors)
    count, columns = near.sum(), max(near.shape[1], 1)
    if capacity is None:
        pairs = near.flatten().nonzero().squeeze(1)
    else:
        padded = torch.cat([near.flatten(), near.new_zeros(capacity)])
        pairs = (~padded).long().argsort(stable=True)[:capacity]
    kept = torch.arange(len(pairs), device=pairs.device) < count
    edges = torch.where(kept, torch.stack([pairs % columns // images, pairs // columns]), -1)
    if cell is None:
        return edges, edges.new_zeros(0, 3, dtype=torch.int32), count
    found = torch.zeros(len(pairs), 3, dtype=torch.int32)
    found[kept] = shifts.flatten(0, 2)[pairs[kept]].int()
    return edges, found, count


def nearest(
    points,
    k,
    queries=None,
    batch=None,
    query_batch=None,
    num_examples=None,
    loop=False,
    metric="euclidean",
):
    skips_own = queries is None and not loop
    points, queries, allowed = _pairs(points, queries, batch, query_batch, num_examples)
    allowed = allowed & ~(_is_own(allowed) & skips_own)
    if metric == "cosine":
        unit = torch.nn.functional.normalize
        distances = 1 - unit(queries, eps=1e-300) @ unit(points, eps=1e-300).T
    else:
        distances = _squared_distances(points, queries)
    padding = distances.new_full((len(queries), k), math.inf)
    distances = torch.cat([torch.where(allowed, distances, math.inf), padding], 1)
    sources = distances.argsort(dim=1, stable=True)[:, :k]
    targets = torch.arange(len(queries), device=points.device).unsqueeze(1).expand_as(sources)
    kept = distances.gather(1, sources) < math.inf
    return torch.where(kept, torch.stack([sources, targets]), -1).flatten(1), kept.sum()


def farthest(points, count, batch=None, num_examples=None, start=None):
    points, device = points.detach().double(), points.device
    examples = torch.arange(1 if num_examples is None else num_examples, device=device)
    members = (examples.unsqueeze(1) == (0 if batch is None else batch)) & points.isfinite().all(1)
    indices = torch.arange(len(points), device=device)
    distances = torch.where(members, math.inf, -1).double()
    samples = []
    for turn in range(count):
        sample = distances.argmax(1)
        if turn == 0 and start is not None:
            sample = torch.where((members & (indices == start.unsqueeze(1))).any(1), start, sample)
        samples.append(torch.where(distances.amax(1) < 0, -1, sample))
        nearer = distances.fmin(_squared_distances(points, points.index_select(0, sample)))
        distances = torch.where(indices == sample.unsqueeze(1), -1, nearer)
    return torch.stack(samples, 1)


def _on(device, options):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}


def check_radius(device, points, r, **options):
    edges, shifts, count = radius(points, r, **options)
    found = bt.radius_neighbors(points.to(device), r, **_on(device, options))
    assert found.count.item() == count.item()
    assert torch.equal(found.edge_index.cpu(), edges)
    if "cell" in options:
        assert torch.equal(found.shifts.cpu(), shifts)
    return found


def check_nearest(device, points, k, **options):
    edges, count = nearest(points, k, **options)
    found = bt.nearest_neighbors(points.to(device), k, **_on(device, options))
    assert found.count.item() == count.item()
    assert torch.equal(found.edge_index.cpu(), edges)
    return found


def check_farthest(device, points, count, **options):
    found = bt.farthest_points(points.to(device), count, **_on(device, options))
    assert torch.equal(found.cpu(), farthest(points, count, **options))
