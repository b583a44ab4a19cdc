"""Formulas on tensors of over 2^31 elements, whose results are known by construction."""

import pytest
import torch
from support.formulas import EDGE, SHARED, SOURCE, TARGET

import baracuda_torch as bt
from baracuda_torch._messages.terms import operand
from baracuda_torch._ops.formula import Formula
from baracuda_torch._ops.graph import edges_for

pytestmark = pytest.mark.huge

DTYPE = torch.bfloat16
a, b, c = map(operand, range(3))


@pytest.fixture(autouse=True)
def _empty_cache(cuda):
    torch.cuda.empty_cache()


def digits(*shape):
    return torch.empty(shape, dtype=DTYPE, device="cuda").random_(1, 4)


def edges_of(sources, targets, nodes):
    return edges_for("propagate", bt.Graph.from_edges((sources, targets), nodes))


@pytest.mark.parametrize(("nodes", "width"), [(2**23 + 5, 257), (2**23 + 5, 256), (3, 2**30 + 8)])
def test_tables(cuda, nodes, width):
    """Each node reads the one at the other end, twice."""
    ids = torch.arange(nodes, device=cuda).repeat(2)
    edges, x = edges_of(nodes - 1 - ids, ids, nodes), digits(nodes, width)
    difference = Formula(a - b, [SOURCE, TARGET], TARGET, dtype=DTYPE)
    assert torch.equal(difference(edges, x, x), 2 * (x.flip(0) - x))
    largest = Formula(a, [SOURCE], TARGET, "max", dtype=DTYPE)(edges, x.requires_grad_())
    assert torch.equal(largest, x.flip(0))
    assert torch.equal(torch.autograd.grad(largest, x, largest)[0], x)


@pytest.mark.parametrize("width", [256, 257])
def test_a_row_for_each_edge(cuda, width):
    count, nodes = 2**23 + 2**10, 2**10
    ids = torch.arange(count, device=cuda) % nodes
    x, e, w = digits(nodes, width), digits(count, width), digits(width).float()
    formula = Formula(a * b * c, [SOURCE, EDGE, SHARED], TARGET, dtype=torch.float32)
    out = formula(edges_of(ids, ids, nodes), x, e.requires_grad_(), w.requires_grad_())
    sums = e.detach().view(-1, nodes, width).sum(0, dtype=torch.float32) * x
    assert torch.equal(out, sums * w)
    e_grad, w_grad = torch.autograd.grad(out, (e, w), torch.ones_like(out))
    assert (e_grad.view(-1, nodes, width) == (x * w).to(DTYPE)).all()
    assert torch.equal(w_grad, sums.double().sum(0).float())


def test_nodes(cuda):
    limit = 2**31
    nodes = limit + 9
    ends = torch.tensor([[nodes - 1, 3, limit, nodes], [limit + 1, limit + 1, 0, 0]], device=cuda)
    x = digits(nodes)
    out = Formula(a * b, [SOURCE, TARGET], TARGET, dtype=DTYPE)(edges_of(*ends, nodes), x, x)
    assert out[[limit + 1, 0]].tolist() == [(x[-1] + x[3]) * x[limit + 1], x[limit] * x[0]]
    assert (out != 0).count_nonzero() == 2
