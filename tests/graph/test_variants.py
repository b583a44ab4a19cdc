"""Each path through the graph kernels, forward and backward. The sanitizers run these."""

import pytest
import torch
from support.generators import FLOATS, HALVES, small_integers
from support.graphs import Problem, aggregate, edge_dot, edges_of_degrees

import baracuda_torch as bt

# Either side of a batch of 8 edges, and of one and two items of 128.
DEGREES = [0, 1, 7, 8, 9, 0, 127, 128, 129, 3, 256, 257, 0]
# One vector, padded or not; teams of 8, 16 and 32 lanes; several teams; heads within a cache line,
# across pieces, and of whole pieces.
ROWS = [(), (3,), (8,), (40,), (128,), (300,), (3, 2), (5, 8), (3, 10), (2, 40), (2, 64), (2, 3, 4)]


@pytest.fixture(params=[False, True], ids=["ordered", "shuffled"])
def problem(request, device):
    return Problem(edges_of_degrees(DEGREES, 21, request.param), 21, len(DEGREES), device)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_aggregate(problem, reduce, dtype):
    for row in ROWS if reduce in ("sum", "max") else ROWS[1::4]:
        for weight_dims in (None, *range(len(row) + 1)):
            problem.check_aggregate(row, dtype, weight_dims, reduce)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_extremes_that_need_no_winning_edges(problem, dtype):
    for row in ROWS:
        for weight_dims in range(len(row) + 1):
            problem.check_without_gradients(
                row, dtype, weight_dims, "min" if weight_dims % 2 else "max"
            )


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_float32_weights_beside_16_bits(problem, reduce, dtype):
    for row in (3, 10), (2, 64):
        for weight_dims in range(3):
            problem.check_aggregate(row, dtype, weight_dims, reduce, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_width(device, dtype):
    """The CPU's blocks and lanes overlap or skip columns by a rule of the width."""
    problem = Problem(edges_of_degrees([5, 0, 130, 2], 9), 9, 4, device)
    for width in [*range(1, 35), 47, 48, 49, 63, 65, 95, 96, 97, 129, 193, 513, 1031]:
        for reduce in "sum", "max":
            problem.check_aggregate((width,), dtype, 0, reduce)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("row", "weight_row"),
    [((5,), (1,)), ((1,), (1,)), ((3, 4), (1,)), ((3, 4), (1, 1)), ((3, 4), (3, 1))],
    ids=str,
)
def test_a_weight_broadcasts_its_last_dims(problem, reduce, row, weight_row):
    for dtype in torch.float32, torch.bfloat16:
        problem.check_aggregate(row, dtype, len(weight_row), reduce, torch.float32, weight_row)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dots(problem, dtype):
    for row in [*ROWS, (16,), (192,), (3, 128), (12,), (2, 8), (3, 4), (8, 1), (3, 1), (11, 4)]:
        problem.check_dot(row, dtype)
        problem.check_gatv2(row, dtype)


def test_a_dot_too_long_for_one_pass(device):
    problem = Problem(edges_of_degrees([2, 0, 9], 4), 4, 3, device)
    problem.check_dot((2, 8300), torch.float32)
    problem.check_gatv2((8300,), torch.float32)


@pytest.mark.parametrize("hub", [128 * 256, 128 * 256 + 1, 128 * 513 + 5])
def test_a_hub_merged_over_two_levels(device, hub):
    problem = Problem(edges_of_degrees([5, hub, 0, 300], 50), 50, 4, device)
    for reduce in "sum", "max":
        problem.check_aggregate((5,), torch.float32, 0, reduce)
    problem.check_without_gradients((5,), torch.float32, 0, "min")
    problem.check_aggregate((), torch.float32, 0)
    problem.check_gatv2((8,), torch.float64)


def test_short_targets_taken_in_rounds(device):
    nodes = 2**19 + 777 if device == "cuda" else 20_000
    problem = Problem(edges_of_degrees(torch.randint(5, (nodes,)), nodes), nodes, nodes, device)
    problem.check_aggregate((4,), torch.float32, 0)
    problem.check_dot((8,), torch.float32)


def test_lanes_that_span_several_pieces(device):
    targets = 80_000 if device == "cuda" else 2100
    problem = Problem(edges_of_degrees([*[1] * targets, 9, 300], 50), 50, targets + 2, device)
    problem.check_aggregate((128,), torch.float32, 0)
    problem.check_dot((2, 128), torch.float32)


def test_a_graph_with_no_long_target(device):
    problem = Problem(edges_of_degrees([128, 0, 128, 100], 50), 50, 4, device)
    problem.check_aggregate((8,), torch.float32, 0)


@pytest.mark.parametrize("row", [(105,), (128,), (3, 32), (6, 16)], ids=str)
def test_a_table_swept_in_slabs(device, row):
    """One 128-byte piece of each row fills about half of L2."""
    nodes = torch.cuda.get_device_properties().L2_cache_size // 256 if device == "cuda" else 512
    problem = Problem(edges_of_degrees([12 * nodes // 500 + 1] * 500, nodes), nodes, 500, device)
    x, b = (small_integers((count, *row), torch.float32).to(device) for count in problem.sizes)
    weight = small_integers((problem.graph.num_edges, *row[:-1]), torch.float32).to(device)
    ends = [end.to(device) for end in problem.ends]
    assert torch.equal(bt.aggregate(x, problem.graph, weight), aggregate(x, *ends, 500, weight))
    assert torch.equal(bt.edge_dot(x, b, problem.graph), edge_dot(x, b, *ends))


def test_int64_groupings(problem):
    """An exported program with dynamic sizes has them, whatever the size."""
    ends = [end.to(problem.device) for end in problem.ends]
    ends = torch.ops.baracuda._valid_edges(*ends, *problem.sizes, True)
    by_target = torch.ops.baracuda._adjacency(*ends, problem.sizes[1])
    problem.graph = bt.Graph(*ends, by_target, *problem.sizes)
    for row in (3,), (2, 8):
        for reduce in "sum", "max":
            problem.check_aggregate(row, torch.float32, 1, reduce)
        problem.check_gatv2(row, torch.float32)


@pytest.mark.parametrize("largest", [20, 2000, 2**31 - 1])
def test_a_grouping_of_nonsense_is_read_within_bounds(problem, largest):
    graph = problem.graph
    noise = torch.randint_like(graph._by_target, -3, largest)
    graph = bt.Graph(graph._sources, graph._targets, noise, *problem.sizes)
    a, b = (torch.ones(count, 2, 8, device=problem.device) for count in problem.sizes)
    for weight_dims in range(3):
        weight = a.new_ones(graph.num_edges, *a.shape[1 : 1 + weight_dims])
        for reduce in "sum", "max":
            assert bt.aggregate(a, graph, weight, reduce=reduce).shape == b.shape
    assert bt.edge_dot(a, b, graph).shape == (graph.num_edges, 2)
    # The results may have unwritten rows, so only the inputs are read, which awaits the kernels.
    assert a.eq(1).all() and b.eq(1).all()
