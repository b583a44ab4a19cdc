"""What each rank of test_distributed.py runs. Prints a line for every check that passes."""

import copy
import itertools
import sys
from datetime import timedelta

import baracuda_torch as bt  # isort: skip  # Before DTensor, whose import must load the rules.
import torch
import torch.distributed as dist
from support.mode_cases import APIS, Dense, loss_of, make_inputs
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


def fill(api, x, table, ids):
    y = x * 2
    api.fill_(y, 3)
    return y * x


PROGRAMS = {
    "msort": lambda m, x, t, i: m.msort(x)[0],
    "msort_dim0": lambda m, x, t, i: m.msort(x, 0, True, index_dtype=torch.int32)[0],
    "index_add": lambda m, x, t, i: m.index_add(t, 0, i, x, alpha=0.5),
    "index_add_": add_in_place,
    "index_select": lambda m, x, t, i: m.index_select(t, 0, i),
    "segment_sum": lambda m, x, t, i: m.segment_sum(x, i, 5),
    "segment_mean": lambda m, x, t, i: m.segment_mean(x, i, 5),
    "segment_mean_dim1": lambda m, x, t, i: m.segment_mean(x.T, i, 5, dim=-1),
    "segment_mean_backward": lambda m, x, t, i: m.segment_mean_backward(t, i),
    "segment_max": lambda m, x, t, i: m.segment_max(x, i, 5)[0],
    "segment_min": lambda m, x, t, i: m.segment_min(x, i, 5)[0],
    "segment_softmax": lambda m, x, t, i: m.segment_softmax(x, i, 5),
    "trace": lambda m, x, t, i: m.trace(x),
    "trace_batched": lambda m, x, t, i: m.trace(x.unsqueeze(2)),
    "fill_": fill,
}


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def spread(inputs, mesh, layout):
    """None in `layout` keeps a plain tensor."""
    return [
        x if placements is None else distribute_tensor(x, mesh, placements, src_data_rank=None)
        for x, placements in zip(inputs, layout)
    ]


def value_and_gradients(program, api, x, table, ids):
    leaves = x.detach().requires_grad_(), table.detach().requires_grad_()
    output = whole(program(api, *leaves, ids))
    gradients = torch.autograd.grad(loss_of(output), leaves, allow_unused=True)
    return output, [whole(gradient) for gradient in gradients]


def compare(mesh, layouts, apis=("function",), programs=PROGRAMS, **sizes):
    inputs = make_inputs("cpu", **sizes)
    for name, program in programs.items():
        expected = value_and_gradients(program, Dense, *inputs)
        for layout, api in itertools.product(layouts, apis):
            actual = value_and_gradients(program, APIS[api], *spread(inputs, mesh, layout))
            assert_close(actual, expected, msg=lambda m, c=(name, api, layout): f"{c}: {m}")


def check_every_placement(mesh):
    """9 rows, 3 columns and 5 segments all split unevenly."""
    data = [Replicate()], [Shard(0)], [Shard(1)]
    compare(mesh, list(itertools.product(data, data, [None, [Replicate()], [Shard(0)]])))


def check_ops_and_segments(mesh):
    layouts = [([Shard(dim)], [Shard(dim)], ids) for dim in (0, 1) for ids in (None, [Shard(0)])]
    compare(mesh, layouts, apis=("op", "segments"))


def check_a_rank_with_no_columns(mesh):
    compare(mesh, [([Shard(1)], [Shard(1)], [Replicate()])], width=1)


def check_two_dim_mesh(mesh):
    for shape in (1, 2), (2, 1):
        layout = [Shard(0), Shard(1)], [Replicate(), Shard(1)], [Shard(0), Replicate()]
        compare(init_device_mesh("cpu", shape), [layout])


def check_partial_inputs(mesh):
    x, table, ids = make_inputs("cpu")
    halves = [DTensor.from_local(tensor / 2, mesh, [Partial()]) for tensor in (x, table)]
    for name, program in PROGRAMS.items():
        if name not in ("index_add_", "fill_"):
            assert_close(whole(program(bt, *halves, ids)), program(Dense, x, table, ids))
    try:
        bt.fill_(halves[0], 1)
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
    for name in ("msort", "segment_mean", "index_add", "index_add_", "segment_softmax"):
        program = PROGRAMS[name]
        expected = value_and_gradients(program, Dense, *inputs)
        for api in ("function", "op"):
            with torch.inference_mode():
                assert_close(whole(program(APIS[api], *spread(inputs, mesh, layout))), expected[0])
        compiled = torch.compile(program, backend="aot_eager", fullgraph=True)
        assert_close(value_and_gradients(compiled, bt, *spread(inputs, mesh, layout)), expected)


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
    for name in sys.argv[3:] or CHECKS:
        torch.manual_seed(0)
        CHECKS[name](init_device_mesh("cpu", (2,)))
        print("passed", name, flush=True)
    dist.barrier()
    dist.destroy_process_group()
