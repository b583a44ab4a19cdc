"""The grouping of a layer's edges, which a small graph gets in one launch on a GPU."""

import pytest
import torch

import baracuda_torch  # noqa: F401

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


def hop_problem(sizes, shape, width, dtype, device):
    *nodes, count = sizes
    sources, targets = (torch.randint(size, (count,), device=device) for size in nodes)
    if shape == "hubs":
        targets = targets.where(
            torch.rand(count, device=device) < 0.3, targets % 3 * 128 % nodes[1]
        )
    x, e = (torch.randn(rows, width, device=device).to(dtype) for rows in (nodes[0], count))
    return x, e, sources, targets


def assert_sums(actual, messages, targets, count, own=0):
    """Each is off by little more than its own rounding, given the sizes of its terms."""
    expected, sizes = (
        m.new_zeros(count, m.shape[1]).index_add_(0, targets, m) for m in (messages, messages.abs())
    )
    rounding = torch.finfo(actual.dtype).eps * (expected + own).abs()
    adding = (1e-13 if actual.dtype == torch.float64 else 1e-5) * (sizes + abs(own)) + 1e-7
    assert ((actual - expected - own).abs() <= rounding + adding).all()


HOPS = [(1, 1, 1), (300, 300, 4000), (50, 16385, 20000), (32768, 32768, 65535), (90, 70, 65536)]
ROWS = [(1, torch.float32), (300, torch.float32), (7, torch.bfloat16), (6, torch.float64)]


@pytest.mark.parametrize("sizes", HOPS, ids=str)
@pytest.mark.parametrize("shape", ["even", "hubs"])
@pytest.mark.parametrize(("width", "dtype"), [*ROWS, (132, torch.float16)])
def test_a_hop(sizes, shape, width, dtype, device):
    if width > 100 and sizes[2] > 20000:
        pytest.skip("no other kernel, and slow")
    x, e, sources, targets = hop_problem(sizes, shape, width, dtype, device)
    weight, count = e[:, 0], sizes[1]
    wide = torch.promote_types(dtype, torch.float32)
    scales = torch.rand(len(x), dtype=wide, device=device)
    ends = sources, targets, None, count
    out, *_ = ops._hop(x, weight, scales, None, *ends, False, True)
    rows = x.double()[sources]
    assert_sums(out, rows * (scales[sources].double() * weight)[:, None], targets, count)
    assert out.equal(ops._hop(x, weight, scales, None, *ends, False, True)[0])

    is_kept = torch.rand(len(e), device=device) < 0.8
    skipping = (ids.where(is_kept, -1).int() for ids in (sources, targets))
    out, _, shares, _ = ops._hop(x, None, None, None, *skipping, None, count, True, False)
    kept = targets[is_kept]
    expected = 1 / kept.bincount(minlength=count).clamp(min=1).double()
    torch.testing.assert_close(shares, expected.to(wide))
    assert_sums(out, rows[is_kept] * expected[kept, None], kept, count)


@pytest.mark.parametrize("sizes", HOPS[:3], ids=str)
@pytest.mark.parametrize("shape", ["even", "hubs"])
@pytest.mark.parametrize(("width", "dtype"), [*ROWS, (132, torch.float16)])
def test_a_rectified_hop(sizes, shape, width, dtype, cuda):
    x, e, sources, targets = hop_problem(sizes, shape, width, dtype, cuda)
    eps = x.new_full([1], 0.5) if sizes[0] == sizes[1] else None
    out, is_off, copy = ops._rectified_hop(x, e, eps, sources, targets, sizes[1], True)
    rows = x.double()[sources] + e
    assert_sums(out, rows.relu(), targets, sizes[1], 0 if eps is None else 1.5 * x.double())
    assert is_off.equal(rows <= 0) and (eps is None or copy.equal(eps))
    grad = torch.randn_like(out)
    by_x, by_e = ops._rectified_hop_backward(grad, is_off, eps, targets, sources, sizes[0], True)
    assert by_e.equal(grad[targets].masked_fill(is_off, 0))
    assert_sums(by_x, by_e.double(), sources, sizes[0], 0 if eps is None else 1.5 * grad.double())


def test_bad_calls_are_refused():
    ids, scores = torch.tensor([0, 1, 2]), torch.zeros(3, 2)
    by_target = ops._adjacency(ids, ids, 3)
    for call, words in [
        (lambda: ops._layer_edges(ids, ids, 3, 2, False, False, True), r"in \[0, 2\), got 2"),
        (lambda: ops._layer_edges(ids, ids[1:], 3, 3, False, False, True), "got 3 and 2"),
        (lambda: ops._layer_edges(ids, ids, -1, 3, True, False, False), "negative, got -1"),
        (lambda: ops._normalised_edges(ids, ids, 3, True, torch.int32), "got int"),
        (
            lambda: ops._hop(scores, None, None, None, ids, ids, by_target, 4, False, True),
            r"shape \[20\]",
        ),
        (lambda: ops._add_own_(scores, scores, torch.ones(1)), "must not overlap x"),
        (lambda: ops._add_own_(scores, scores + 1, torch.ones(2)), r"shape \[1\], got \[2\]"),
        (lambda: ops._attention_shares(scores, scores[:2], by_target, 3, 3, 3, 1), r"got \[2, 2\]"),
        (lambda: ops._spoil_hopeless_(scores, by_target, 4), r"shape \[20\], got \[18\]"),
        (lambda: ops._spoil_hopeless_(scores[:, 0], by_target, 3), "contiguous, got strides"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            call()
