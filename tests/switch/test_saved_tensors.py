"""What a plan keeps for the backward pass around the steps that run on real rows."""

import pytest
import torch
from switch.both_ways import assert_unchanged, calls, with_gradients
from torch import nn
from torch_geometric.nn import MessagePassing

import baracuda_torch as bt

pytestmark = [
    pytest.mark.usefixtures("any_size", "fresh_plans"),
    pytest.mark.filterwarnings("ignore"),
]

N, E = 9, 400


class Block(MessagePassing):
    """Two Linears over both ends and the edge's features, with a step between them."""

    def __init__(self, step, aggr, width, device, dtype=torch.float64):
        super().__init__(aggr)
        self.first, self.step, self.last = nn.Linear(24, 8), step, nn.Linear(8, width)
        self.to(device, dtype)
        self.x, self.e = (self.last.bias.new_empty(n, 8).normal_().requires_grad_() for n in (N, E))
        self.edges = torch.randint(1, N, (2, E), device=device)

    @property
    def leaves(self):
        return [self.x, self.e, *self.parameters()]

    def forward(self):
        return self.propagate(self.edges, x=self.x, e=self.e)

    def message(self, x_i, x_j, e):
        return self.last(self.step(self.first(torch.cat([x_i, x_j, e], 1))))

    def to_the_second_derivative(self):
        out, gradients = with_gradients(self().sin(), self.leaves, create_graph=True)
        return out, with_gradients(gradients, self.leaves), with_gradients(self(), self.leaves)


def bytes_kept_for_each_edge(layer):
    """Of floats, apart from the ids."""
    kept = {}

    def note(x):
        if x.is_floating_point() and x.shape[:1] == (E,):
            kept[x.data_ptr()] = x
        return x

    with bt.enable(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        layer()
    return sum(x.nbytes for x in kept.values()) // E


@pytest.mark.parametrize("step", [torch.relu, torch.sigmoid, torch.tanh, torch.exp])
def test_an_activation_that_pytorch_keeps_is_all_that_is_kept(step, device):
    layer = Block(step, "sum", 4, device)
    assert_unchanged(layer.to_the_second_derivative)
    assert calls("fused", "Block") and not calls("declined", "Block")
    assert bytes_kept_for_each_edge(layer) == 2 * 8 * 8  # The features, and the activation.


@pytest.mark.parametrize("aggr", ["max", "min"])
@pytest.mark.parametrize(("width", "mask_bytes"), [(3, 6), (12, 12), (32, 8)])
def test_an_extremum_keeps_only_where_its_rows_won(aggr, width, mask_bytes, device):
    layer = Block(torch.relu, aggr, width, device)
    for x in layer.leaves:  # Ties, also with the zeros that PyTorch starts from.
        x.data.normal_().mul_(0.5).round_()
    assert_unchanged(layer.to_the_second_derivative)
    assert calls("fused", "Block") and not calls("declined", "Block")
    assert bytes_kept_for_each_edge(layer) == 2 * 8 * 8 + mask_bytes
    layer.e.data[5] = torch.nan
    assert_unchanged(lambda: with_gradients(layer(), layer.leaves))


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("casts", [False, True])
def test_a_row_reaches_only_the_weights_of_the_end_that_reads_it(end, casts, device):
    layer = Block(lambda x: x.clamp(-1, 1), "sum", 4, device, torch.float32)
    layer.edges[end, 0], layer.x.data[0, 0] = 0, torch.inf

    def program():
        with torch.autocast(device, torch.bfloat16, enabled=casts):
            out = layer()
        return torch.autograd.grad(out.sum(), layer.first.weight)[0].isnan()

    assert assert_unchanged(program).any(0).sum() == 1
    assert calls("fused", "Block")


def test_a_backward_pass_may_run_under_a_transform(device):
    layer = Block(torch.relu, "max", 4, device)

    def program():
        out = layer()
        grads = torch.stack([torch.ones_like(out), out.detach()])
        batches = torch.autograd.grad(out, layer.leaves, grads, is_grads_batched=True)
        return [x.contiguous() for x in batches]

    assert_unchanged(program)
    assert calls("fused", "Block")
