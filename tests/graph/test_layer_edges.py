"""The grouping of a layer's edges, which a small graph gets in one launch on a GPU."""

import pytest
import torch

ops = torch.ops.baracuda
WINDOW, LONG, BATCH = 1024, 128, 8
# Sources, targets and edges: each side of a window, and of the most that one launch takes.
SIZES = [
    (1, 1, 0),
    (1, 1, 1),
    (5, 3, 33),
    (1023, 1024, 4100),
    (3000, 1025, 9000),
    (40, 20, 65515),
    (20, 40, 65536),
    (32768, 32768, 32767),
    (32769, 7, 500),
]


def adjacency(sources, targets, count):
    """The layout of csrc/graph/adjacency.h."""
    keys, order = targets.where(targets >= 0, count).sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(count + 1))
    degrees = offsets.diff()
    classes = (LONG - degrees).clamp(min=0) // BATCH
    visits = (torch.arange(count) // WINDOW * WINDOW + classes).argsort(stable=True)
    flags = torch.stack([(order.diff() < 0).any(), (degrees > LONG).any()])
    return torch.cat([keys, order, sources[order], offsets, visits, flags]).int()


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("shape", ["even", "sorted", "one hub", "strays"])
@pytest.mark.parametrize("loops", [False, True])
def test_the_layout_is_the_stored_one(sizes, shape, loops, device):
    *nodes, count = sizes
    spill = 2 * (shape == "strays")
    given = torch.stack([torch.randint(-spill, size + spill, (count,)) for size in nodes])
    if shape == "sorted":
        given[1] = given[1].sort().values
    if shape == "one hub":
        given[1] = nodes[1] - 1
    is_kept = ((given >= 0) & (given < torch.tensor(nodes)[:, None])).all(0)
    ends = given.where(is_kept & ~((given[0] == given[1]) & loops), -1)
    ends = torch.cat([ends, torch.arange(loops * min(nodes)).expand(2, -1)], 1)
    expected = *ends.int(), adjacency(*ends, nodes[1]), adjacency(*ends.flip(0), nodes[0])
    for ids in (given.to(device), given.int().to(device).T.contiguous().T):
        *made, absent = ops._layer_edges(*ids, *nodes, loops, False, not spill)
        made += ops._layer_edges(*ids, *nodes, loops, True, not spill)
        made.append(ops._adjacency(*made[:2], nodes[1]))
        wanted = *expected[:3], *expected, expected[2]
        assert absent is None and all(x.cpu().equal(y) for x, y in zip(made, wanted, strict=True))


def test_bad_calls_are_refused():
    ids, scores = torch.tensor([0, 1, 2]), torch.zeros(3, 2)
    by_target = ops._adjacency(ids, ids, 3)
    for call, words in [
        (lambda: ops._layer_edges(ids, ids, 3, 2, False, False, True), r"in \[0, 2\), got 2"),
        (lambda: ops._layer_edges(ids, ids[1:], 3, 3, False, False, True), "got 3 and 2"),
        (lambda: ops._layer_edges(ids, ids, -1, 3, True, False, False), "negative, got -1"),
        (lambda: ops._mean_weights(ids, ids[:0], torch.float32), "got none"),
        (lambda: ops._normalised_edges(ids, ids, 3, True, torch.int32), "got int"),
        (lambda: ops._hop(scores, None, ids, ids, by_target, 4, False, True), r"shape \[20\]"),
        (lambda: ops._add_own_(scores, scores, torch.ones(1)), "must not overlap x"),
        (lambda: ops._add_own_(scores, scores + 1, torch.ones(2)), r"shape \[1\], got \[2\]"),
        (lambda: ops._attention_shares(scores, scores[:2], by_target, 3, 3, 3, 1), r"got \[2, 2\]"),
        (lambda: ops._spoil_hopeless_(scores, by_target, 4), r"shape \[20\], got \[18\]"),
        (lambda: ops._spoil_hopeless_(scores[:, 0], by_target, 3), "contiguous, got strides"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            call()
