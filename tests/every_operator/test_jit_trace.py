"""A `torch.jit.trace` follows sizes or raises. It never keeps those that it was recorded with."""

import io

import pytest
import torch
from support.modes import Dense, every_sample, make_inputs, ops, outputs_and_gradients
from torch.testing import assert_close

import baracuda_torch as bt

pytestmark = [
    pytest.mark.torchscript,
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit"),
]


def traced(program, *inputs):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(program, inputs, check_trace=False), file)
    file.seek(0)
    return torch.jit.load(file)


@every_sample
def test_a_trace_follows_sizes(sample, device):
    inputs = make_inputs(device, 14, 4, 7)
    expected = outputs_and_gradients(sample.dense, *inputs)
    for way, program in sample.programs.items():
        try:
            replay = traced(program, *make_inputs(device))
        except bt.UnsupportedError:
            assert way == "op"
        else:
            assert_close(outputs_and_gradients(replay, *inputs), expected)


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("group", [lambda ids: ids, bt.Segments.from_ids], ids=["ids", "Segments"])
def test_a_trace_counts_the_segments_anew(group, rows, device):
    x, ids = torch.tensor([[8, 16, 32, 64], [0, 1, 1, 3]], device=device)
    replay = traced(lambda x, ids: bt.segment_sum(x, group(ids)), x[:rows], ids[:rows])
    assert replay(x, ids).tolist() == [8, 48, 0, 64]


def test_a_trace_passes_its_own_check_and_survives_optimisation(device):
    def program(x, ids, sizes):
        table = bt.full((x.size(0),), 1.0, device=x.device)
        bt.index_add_(table, 0, ids, x)
        return table + bt.segment_sum(x, ids, sizes[-1:])

    x, ids = (
        torch.tensor([8.0, 16, 32, 64], device=device),
        torch.tensor([0, 1, 1, 3], device=device),
    )
    replay = torch.jit.trace(program, (x[:3], ids[:3], torch.tensor([3])))
    for _ in range(3):  # TorchScript optimises a graph after it has run twice.
        assert replay(x, ids, torch.tensor([4])).tolist() == [17, 97, 1, 129]


def test_a_traced_maximum_over_edges_passes_that_check_with_gradients_on(device):
    graph = bt.Graph.from_edges(torch.tensor([[0, 1, 2], [1, 2, 1]], device=device), 3)
    x = torch.tensor([1.0, 2, 4], device=device, requires_grad=True)
    replay = torch.jit.trace(lambda x: bt.aggregate(x, graph, reduce="max"), x)
    assert torch.autograd.grad(replay(x).sum(), x)[0].tolist() == [0, 1, 1]


def test_a_trace_checks_sizes_against_those_of_a_segments(device):
    x, table, ids = make_inputs(device)
    segments = bt.Segments.from_ids(ids, len(table))
    for program in (
        lambda table: bt.index_select(table, 0, segments),
        lambda table: bt.segment_sum(x, segments, table.shape[0]),
    ):
        replay = traced(program, table)
        assert_close(replay(table), program(table))
        with pytest.raises(torch.jit.Error, match="Segments' .*5.*got 4"):
            replay(table[1:])


def test_torch_ops_take_only_sizes_that_must_be_constants(device):
    x, _, ids = make_inputs(device)
    replay = traced(lambda x, ids: ops.segment_sum(x, ids, 5), x[:3], ids[:3])
    assert_close(replay(x, ids), Dense.segment_sum(x, ids, 5))
    for size in (
        lambda x, ids: x.size(0),
        lambda x, ids: x.shape[-2],
        lambda x, ids: x.size(0) * 2,
        lambda x, ids: x.numel(),
        lambda x, ids: ids.max() + 1,
    ):
        with pytest.raises(bt.UnsupportedError, match="segment_sum.*torch.ops"):
            traced(lambda x, ids, size=size: ops.segment_sum(x, ids, size(x, ids)), x, ids)


def test_torch_ops_take_a_constant_size_amid_other_integers(device):
    class Model(torch.nn.BatchNorm1d):  # Which counts its batches in an integer buffer.
        def forward(self, x, ids):
            rows = super().forward(x.view(x.size(0), -1) * 2)
            return ops.segment_sum(rows, ids - 1, 5)

    model = Model(3, device=device, dtype=torch.float64)
    replay = traced(model, *make_inputs(device)[::2])
    x, _, ids = make_inputs(device, rows=14)
    assert_close(replay(x, ids), model(x, ids))


def test_a_backward_pass_cannot_be_traced():
    def forces(table, ids):
        return torch.autograd.grad(bt.index_select(table, 0, ids).sum(), table)[0]

    _, table, ids = make_inputs("cpu")
    with pytest.raises(bt.UnsupportedError, match="index_select.*forward pass only"):
        traced(forces, table.requires_grad_(), ids)
