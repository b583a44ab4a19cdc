"""On the GPU: side streams, CUDA graphs, and no synchronisation with the host."""

from contextlib import contextmanager

import pytest
import torch
from support.modes import every_output, make_inputs, outputs_and_gradients
from torch.testing import assert_close

import baracuda_torch as bt

# Small inputs; then rows too long for one block to sort, and ids that are grouped by radix.
every_size = pytest.mark.parametrize("sizes", [(9, 3, 5), (40000, 24, 7)], ids=["small", "large"])
every_path = pytest.mark.parametrize(
    ("way", "deterministic"), [("function", False), ("op", True), ("prepared", False)]
)


def forward_and_backward(way, *inputs, dense=False):
    outputs, gradients = outputs_and_gradients(every_output(way, dense), *inputs)
    return [output.detach() for output in outputs] + list(gradients)


def assert_right(results, way, inputs):
    """Inputs too large for the dense formulas are compared with the CPU's kernels."""
    expected = forward_and_backward(way, *(x.cpu() for x in inputs), dense=len(inputs[0]) < 100)
    assert_close(results, expected, rtol=1e-6, atol=1e-6, check_device=False)


@contextmanager
def determinism(flag):
    torch.use_deterministic_algorithms(flag, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def overwrite(buffers, values):
    for buffer, value in zip(buffers, values):
        buffer.copy_(value)


@every_path
@every_size
def test_kernels_wait_their_turn_on_a_side_stream(way, deterministic, sizes, cuda):
    buffers, inputs = make_inputs(cuda, *sizes), make_inputs(cuda, *sizes)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), determinism(deterministic):
        forward_and_backward(way, *buffers)  # Loading a kernel would wait for the sleep.
        torch.cuda._sleep(200_000_000)  # A kernel on any other stream would read the old data.
        overwrite(buffers, inputs)
        results = forward_and_backward(way, *buffers)
    torch.cuda.synchronize()
    assert_right(results, way, inputs)


@every_path
@every_size
def test_a_captured_graph_replays_with_new_data(way, deterministic, sizes, cuda):
    """A capture also fails on any synchronisation, including one that PyTorch cannot see."""
    buffers, graph = make_inputs(cuda, *sizes), torch.cuda.CUDAGraph()
    with determinism(deterministic):
        forward_and_backward(way, *buffers)
        with torch.cuda.graph(graph):
            results = forward_and_backward(way, *buffers)
    for _ in range(2):
        inputs = make_inputs(cuda, *sizes)
        overwrite(buffers, inputs)
        graph.replay()
        assert_right(results, way, inputs)


@every_path
@every_size
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nothing_synchronises_with_the_host(way, deterministic, sizes, cuda):
    inputs = make_inputs(cuda, *sizes)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with determinism(deterministic):
            results = forward_and_backward(way, *inputs)
        bt.Segments.from_offsets(torch.arange(4, device=cuda), 5)
        with pytest.raises(RuntimeError, match="synchronizing"):  # The documented exception.
            bt.segment_sum(inputs[0], inputs[2])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_right(results, way, inputs)


@pytest.mark.inductor
def test_reduce_overhead_forward_and_backward(cuda):
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters["inductor"]
    skips = counters["cudagraph_skips"]
    compiled = torch.compile(every_output(), mode="reduce-overhead", fullgraph=True)

    def program(*inputs):
        # In this mode Inductor's own kernels crash on a gradient that is an unaligned view.
        return [output * 1 for output in compiled(*inputs)]

    for _ in range(4):  # Warm-up, recording, then replays.
        torch.compiler.cudagraph_mark_step_begin()
        inputs = make_inputs(cuda)
        expected = outputs_and_gradients(every_output(dense=True), *inputs)
        assert_close(outputs_and_gradients(program, *inputs), expected)
    assert counters["cudagraph_skips"] == skips
