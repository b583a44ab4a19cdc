"""Graphs and tensors of over 2^31 elements, whose results are known by construction."""

import pytest
import torch

import baracuda_torch as bt

pytestmark = pytest.mark.huge

LIMIT = 2**31
DTYPE = torch.bfloat16


@pytest.fixture(autouse=True)
def _empty_cache(cuda):
    torch.cuda.empty_cache()


def digits(*shape):
    return torch.empty(shape, dtype=DTYPE, device="cuda").random_(1, 4)


@pytest.mark.parametrize(("nodes", "width"), [(2**23 + 5, 257), (2**23 + 5, 256), (2, 2**30 + 8)])
def test_tables(cuda, nodes, width):
    """Each node reads the one at the other end, twice."""
    ids = torch.arange(nodes, device=cuda).repeat(2)
    graph, x = bt.Graph.from_edges((nodes - 1 - ids, ids), nodes), digits(nodes, width)
    assert torch.equal(bt.aggregate(x, graph), 2 * x.flip(0))
    x.requires_grad_()
    largest = bt.aggregate(x, graph, reduce="max")
    assert torch.equal(largest, x.flip(0))
    assert torch.equal(torch.autograd.grad(largest, x, largest)[0], x)
    if width < 1000:
        dots = (x.detach() * largest.detach()).sum(1).repeat(2)
        assert torch.equal(bt.edge_dot(x, x, graph), dots)


def test_a_weight_for_each_column(cuda):
    edges, nodes = 2**23 + 2**10, 2**10
    ids = torch.arange(edges, device=cuda) % nodes
    graph, x = bt.Graph.from_edges((ids, ids), nodes), digits(nodes, 256)
    weight = digits(edges, 256).requires_grad_()
    out = bt.aggregate(x, graph, weight)
    assert torch.equal(out, (weight.view(-1, nodes, 256).sum(0, dtype=torch.float32) * x).to(DTYPE))
    (grad,) = torch.autograd.grad(out, weight, x)
    assert (grad.view(-1, nodes, 256) == x * x).all()


def test_nodes(cuda):
    nodes = LIMIT + 9
    ends = torch.tensor([[nodes - 1, 3, LIMIT, nodes], [LIMIT + 1, LIMIT + 1, 0, 0]], device=cuda)
    graph, x = bt.Graph.from_edges(ends, nodes), digits(nodes)
    out = bt.aggregate(x, graph)
    assert out[[LIMIT + 1, 0]].tolist() == [x[-1] + x[3], x[LIMIT]]
    assert (out != 0).count_nonzero() == 2
    assert bt.edge_dot(x, x, graph).tolist() == [*(x[ends[0, :3]] * x[ends[1, :3]]).tolist(), 0]


def test_115_million_edges_train_in_a_tenth_of_their_messages(cuda):
    nodes, edges = 232_965, 115_000_000
    before = torch.cuda.memory_allocated()
    ends = torch.randint(nodes, (2, edges), dtype=torch.int32, device=cuda)
    counts = ends[0].bincount()
    graph = bt.Graph.from_edges(ends, nodes)
    del ends
    torch.cuda.reset_peak_memory_stats()
    x = torch.randn(nodes, 128, device=cuda, requires_grad=True)
    bt.aggregate(x, graph).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < edges * x[0].nbytes / 10
    assert (x.grad == counts.unsqueeze(1)).all()
