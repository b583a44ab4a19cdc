"""What each rank of test_distributed.py runs. Prints a line for every check that passes."""

import copy
import itertools
import random
import sys
from datetime import timedelta
from functools import partial

import baracuda_torch as bt  # isort: skip  # Before DTensor, whose import must load the rules.
import torch
import torch.distributed as dist
from support.modes import APIS, SAMPLES, Dense, loss_of, make_inputs
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


def add_in_place(api, x, table, ids):
    dst = table * 2
    api.index_add_(dst, 0, ids, x, alpha=3)
    return dst


PROGRAMS = {
    "msort": lambda m, x, t, i: m.msort(x)[0],
    "index_add": lambda m, x, t, i: m.index_add(t, 0, i, x, alpha=0.5),
    "index_add_": add_in_place,
    "segment_mean": lambda m, x, t, i: m.segment_mean(x, i, 5),
    "segment_softmax": lambda m, x, t, i: m.segment_softmax(x, i, 5),
}


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def spread(inputs, mesh, layout):
    """None in `layout` keeps a plain tensor."""
    return [
        x if placements is None else distribute_tensor(x, mesh, placements, src_data_rank=None)
        for x, placements in zip(inputs, layout)
    ]


def value_and_gradients(program, x, table, ids):
    leaves = x.detach().requires_grad_(), table.detach().requires_grad_()
    output = whole(program(*leaves, ids))
    gradients = torch.autograd.grad(loss_of(output), leaves, allow_unused=True)
    return output, [whole(gradient) for gradient in gradients]


def as_dtensor(x, mesh, placements):
    """Differentiably. None keeps integers plain, and a dim that `x` lacks is replicated."""
    if placements is None and not x.is_floating_point():
        return x
    placements = placements or [Replicate()] * mesh.ndim
    if placements == [Partial()]:
        return DTensor.from_local(x / 2, mesh, placements) if x.is_floating_point() else x
    placements = [Replicate() if p.is_shard() and p.dim >= x.dim() else p for p in placements]
    replicas = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)
    return replicas.redistribute(mesh, placements).clone()


def on_dtensors(f, name, mesh, layout):
    """`f` on whole tensors, which it gets as DTensors with the placements in `layout`, in turn."""

    def call(*args, **options):
        turns = itertools.cycle(layout)
        pieces = [as_dtensor(x, mesh, next(turns)) if torch.is_tensor(x) else x for x in args]
        results = f(*pieces, **options)
        if name.endswith("_"):
            return args[0].copy_(whole(pieces[0]))
        return whole(results) if torch.is_tensor(results) else [*map(whole, results)]

    return call


def compare(mesh, layouts_for, ways=slice(1), run=value_and_gradients, samples=SAMPLES, **sizes):
    inputs = make_inputs("cpu", **sizes)
    for sample in samples:
        if sample.name == "propagate-partly" and torch.__version__ < "2.13":
            continue  # Its message calls cumsum, which DTensor cannot yet differentiate.
        expected, record = run(sample.dense, *inputs), sample.record
        for layout, way in itertools.product(layouts_for(sample), list(record.ways)[ways]):
            program = sample.program(on_dtensors(record.ways[way], record.name, mesh, layout))
            case = sample.name, way, layout
            assert_close(run(program, *inputs), expected, msg=lambda m, c=case: f"{c}: {m}")


def tensors_of(sample):
    """The tensor arguments of the sample's call."""
    tensors = []

    def note(*args, **options):
        tensors.extend(filter(torch.is_tensor, args))
        return sample.record.dense(*args, **options)

    sample.call(note, *make_inputs("cpu"))
    return tensors


def every_placement(sample):
    """Each combination for a record's first sample, and a few for the others; 27 at most."""
    choices = [
        [[Replicate()], *([Shard(dim)] for dim in range(min(x.dim(), 2)))]
        + [None] * (not x.is_floating_point())
        for x in tensors_of(sample)
    ]
    layouts = list(itertools.product(*choices))
    is_first = sample.call is next(iter(sample.record.samples.values()))
    return random.Random(0).sample(layouts, min(len(layouts), 27 if is_first else 5))


def alike(*placements):
    return lambda sample: [[placement] for placement in placements]


def check_every_placement(mesh):
    """9 rows, 3 columns and 5 segments all split unevenly."""
    compare(mesh, every_placement)


def check_the_other_ways(mesh):
    def layouts(sample):
        floats = [x.is_floating_point() for x in tensors_of(sample)]
        for dim, ids in itertools.product((0, 1), (None, [Shard(0)])):
            yield [[Shard(dim)] if is_float else ids for is_float in floats]

    compare(mesh, layouts, ways=slice(1, None))


def check_a_rank_with_no_columns(mesh):
    compare(mesh, alike([Shard(1)]), samples=filter(takes_one_column, SAMPLES), width=1)


def takes_one_column(sample):
    try:
        sample.dense(*make_inputs("cpu", width=1))
    except (IndexError, RuntimeError):  # It names a later column, or more elements than that.
        return False
    return True


def check_two_dim_mesh(mesh):
    both, columns = [Shard(0), Shard(1)], [Replicate(), Shard(1)]
    for shape in (1, 2), (2, 1):
        compare(init_device_mesh("cpu", shape), lambda _: [[both], [columns, both, both]])


def check_partial_inputs(mesh):
    samples = [sample for sample in SAMPLES if not sample.record.name.endswith("_")]
    compare(mesh, alike([Partial()]), run=lambda f, *inputs: f(*inputs), samples=samples)
    try:
        bt.fill_(as_dtensor(torch.ones(3), mesh, [Partial()]), 1)
    except bt.InvalidProblemError:
        return
    raise AssertionError("filling a partial sum would multiply the value by the number of ranks")


def check_what_needs_no_communication(mesh):
    x, _, ids = make_inputs("cpu")
    by_row, row_ids, by_column = spread((x, ids, x), mesh, [[Shard(0)], [Shard(0)], [Shard(1)]])
    with CommDebugMode() as communication:
        values, indices = bt.msort(by_row.requires_grad_())
        torch.autograd.grad(values, by_row, values)
        sums = bt.segment_sum(by_row, row_ids, 5)
        largest = bt.segment_max(by_column, ids, 5)
    assert communication.get_total_counts() == 0
    assert values.placements == indices.placements == (Shard(0),)
    assert sums.placements == (Partial(),)
    assert largest.values.placements == (Shard(1),)
    assert torch.equal(whole(indices), x.argsort())
    assert torch.equal(whole(largest.indices), Dense.segment_max(x, ids, 5)[1])


def check_a_graph_with_sharded_edges(mesh):
    weight, x, ids = make_inputs("cpu")
    ends = torch.stack([ids, ids.roll(2)])
    layout = [[Shard(1)], [Replicate()], [Shard(0)]]
    edge_index, nodes, weights = spread((ends, x, weight), mesh, layout)
    with CommDebugMode() as communication:
        graph = bt.Graph.from_edges(edge_index, 5)
        sums = bt.aggregate(nodes.requires_grad_(), graph, weights.requires_grad_())
        gradients = torch.autograd.grad(sums, (nodes, weights), nodes)
        dots = bt.edge_dot(nodes, nodes, graph)
    assert communication.get_total_counts() == 0
    placements = [result.placements[0] for result in (sums, *gradients, dots)]
    assert placements == [Partial(), Partial(), Shard(0), Shard(0)]
    assert_close(whole(sums), Dense.aggregate(x, *ends, 5, weight))
    compiled = torch.compile(bt.aggregate, backend="aot_eager", fullgraph=True)
    assert_close(whole(compiled(nodes, graph, weights)), whole(sums))

    halves = torch.tensor([6e4, 6e4, -6e4, -59968], dtype=torch.float16)
    ends = torch.tensor([[0, 1, 2, 3], [0, 0, 0, 0]])
    edge_index, nodes = spread((ends, halves), mesh, layout)
    assert whole(bt.aggregate(nodes, bt.Graph.from_edges(edge_index, (4, 1)))).item() == 32


def check_a_message_on_sharded_edges(mesh):
    e, x, ids = make_inputs("cpu")
    ends, weight, scale = torch.stack([ids, ids.roll(2)]), torch.randn(3, 3, dtype=x.dtype), 0.5

    def program(edge_index, x, e, weight):
        def message(x_j, x_i, e):
            return (torch.nn.functional.linear(x_j, weight) + e).relu() * x_i * scale

        return bt.propagate(message, bt.Graph.from_edges(edge_index, 5), must_fuse=True, x=x, e=e)

    def outcome(program, edge_index, *floats):
        floats = [x.detach().requires_grad_() for x in floats]
        out = whole(program(edge_index, *floats))
        return out, [*map(whole, torch.autograd.grad(loss_of(out), floats))]

    layout = [[Shard(1)], [Replicate()], [Shard(0)], [Replicate()]]
    pieces, expected = (
        spread((ends, x, e, weight), mesh, layout),
        outcome(program, ends, x, e, weight),
    )
    with CommDebugMode() as communication:
        assert program(*pieces).placements == (Partial(),)
    assert communication.get_total_counts() == 0
    assert_close(outcome(program, *pieces), expected)
    compiled = torch.compile(program, backend="aot_eager", fullgraph=True)
    assert_close(outcome(compiled, *pieces), expected)


def check_strict_ids_excuse_rows_that_were_already_skipped(mesh):
    x, table, ids = make_inputs("cpu")
    layout = [[Shard(0)], [Replicate()], [Shard(0)]]
    rows, nodes, pieces = spread((x, table, ids), mesh, layout)
    segments, graph = bt.Segments.from_ids(pieces, 5), bt.Graph.from_edges((pieces, pieces), 5)

    def program(x, table, ids):
        means = bt.index_add(table, 0, segments, x) + bt.segment_mean(x, segments)
        return bt.index_select(means + bt.aggregate(table, graph, reduce="mean"), 0, segments)

    expected = value_and_gradients(program, rows, nodes, pieces)
    with bt.strict_ids():
        assert_close(value_and_gradients(program, rows, nodes, pieces), expected)


def check_16_bit_and_integer_sums(mesh):
    ids = torch.zeros(4, dtype=torch.int64)
    for dtype, values in [
        (torch.float16, [6e4, 6e4, -6e4, -59968]),
        (torch.int64, [2**60, 1, 1, 1]),
    ]:
        x, start = torch.tensor(values, dtype=dtype), torch.ones(1, dtype=dtype)
        rows, row_ids, table = spread(
            (x, ids, start), mesh, [[Shard(0)], [Shard(0)], [Replicate()]]
        )
        assert whole(bt.segment_sum(rows, row_ids, 1)).item() == sum(values)
        assert whole(bt.index_add(table, 0, row_ids, rows)).item() == sum(values) + 1


def check_inference_mode_and_compile(mesh):
    inputs, layout = make_inputs("cpu"), ([Shard(0)], [Replicate()], [Shard(0)])
    for program in PROGRAMS.values():
        expected = value_and_gradients(partial(program, Dense), *inputs)
        for api in ("function", "op"):
            with torch.inference_mode():
                assert_close(whole(program(APIS[api], *spread(inputs, mesh, layout))), expected[0])
        compiled = torch.compile(program, backend="aot_eager", fullgraph=True)
        assert_close(
            value_and_gradients(partial(compiled, bt), *spread(inputs, mesh, layout)), expected
        )


class Network(torch.nn.Module):
    def __init__(self, api):
        super().__init__()
        self.use_dense = api is Dense
        self.first, self.second = (torch.nn.Linear(3, 3, dtype=torch.float64) for _ in range(2))

    def forward(self, x, table, ids):
        api = Dense if self.use_dense else bt
        x = api.segment_softmax(self.first(x), ids, 5) + api.index_select(table, 0, ids)
        nodes = api.segment_mean(x, ids, 5) + api.segment_max(x, ids, 5)[0]
        api.index_add_(nodes, 0, ids, self.second(x))
        return loss_of([api.msort(nodes)[0], api.trace(nodes)])


def compare_training(parallelise):
    """Each rank trains on its own graph; one process trains on the mean loss of them all."""
    graphs = [make_inputs("cpu", rows=9 + rank) for rank in range(dist.get_world_size())]
    single = Network(Dense)
    model = copy.deepcopy(single)
    model.use_dense = False
    model = parallelise(model)
    optimizer = torch.optim.SGD([*model.parameters(), *single.parameters()], 0.1, foreach=False)
    for _ in range(3):
        optimizer.zero_grad()
        model(*graphs[dist.get_rank()]).backward()
        torch.stack([single(*graph) for graph in graphs]).mean().backward()
        optimizer.step()
        for ours, expected in zip(model.parameters(), single.parameters()):
            assert_close((whole(ours), whole(ours.grad)), (expected, expected.grad))


def check_ddp(mesh):
    compare_training(DistributedDataParallel)


def check_fsdp2(mesh):
    compare_training(lambda model: fully_shard(model, mesh=mesh))


CHECKS = {name[6:]: check for name, check in globals().items() if name.startswith("check_")}

if __name__ == "__main__":
    store, rank = sys.argv[1], int(sys.argv[2])
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank
    )
    # One for all: PyTorch's caches would mix equal meshes, which its compiler cannot take.
    mesh = init_device_mesh("cpu", (2,))
    for name in sys.argv[3:] or CHECKS:
        torch.manual_seed(0)
        CHECKS[name](mesh)
        print("passed", name, flush=True)
    dist.barrier()
    dist.destroy_process_group()
