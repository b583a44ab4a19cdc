"""The records' samples as programs `(x, table, ids)`, for the tests of every PyTorch mode."""

from typing import NamedTuple

import pytest
import torch

from support.records import Record
from support.registry import ALL_RECORDS, RECORDS

ops = torch.ops.baracuda
WAYS = ("function", "op", "prepared")


class Sample(NamedTuple):
    """A sample as a program on the dense formula, and as one for each way to call the operator."""

    name: str
    record: Record
    call: object

    def program(self, f):
        call = self.call

        def program(x, table, ids):
            output = call(f, x, table, ids)
            if isinstance(output, torch.Tensor):
                return output
            return torch.stack([part.to(output[0].dtype) for part in output])

        return program

    @property
    def dense(self):
        return self.program(self.record.dense)

    @property
    def programs(self):
        return {way: self.program(f) for way, f in self.record.ways.items()}


SAMPLES = [
    Sample(f"{record.name}-{label}", record, call)
    for record in RECORDS
    for label, call in record.samples.items()
]
every_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
every_way = pytest.mark.parametrize(
    "way", [way for way in WAYS if any(way in record.ways for record in RECORDS)]
)


def every_output(way=None, dense=False, wrap=lambda f: f):
    """All samples in one program, for the modes that are slow to start.

    Without a `way`, each operator is called in the first way that it has.
    """
    programs = []
    for sample in SAMPLES:
        ways = sample.record.ways
        if way is None or way in ways:
            f = ways[way] if way else next(iter(ways.values()))
            programs.append(sample.dense if dense else sample.program(wrap(f)))
    if not programs:
        pytest.skip(f"no operator of this family has the way {way!r}")
    return lambda x, table, ids: [program(x, table, ids) for program in programs]


def _by_name(pick):
    return type("Api", (), {record.name: staticmethod(pick(record)) for record in ALL_RECORDS})


# The operators by name, for programs that are written out by hand.
Dense = _by_name(lambda record: record.dense)
APIS = {
    way: _by_name(lambda record, way=way: record.ways.get(way, record.ways.get("function")))
    for way in WAYS
}
every_api = pytest.mark.parametrize("api", APIS.values(), ids=APIS)


def make_inputs(device, rows=9, width=3, segments=5, dtype=torch.float64):
    """Inputs with an empty segment, a crowded one, and ids skipped for being low and high."""
    ids = torch.randint(0, segments - 1, (rows,))
    ids[:6] = torch.tensor([2, -1, 2, segments, 2, 0])
    x, table = torch.randn(rows, width, dtype=dtype), torch.randn(segments, width, dtype=dtype)
    return x.to(device), table.to(device), ids.to(device)


def loss_of(outputs):
    """A scalar in which every element counts differently, and not linearly."""
    outputs = outputs if isinstance(outputs, list) else [outputs]
    flat = torch.cat([output.reshape(-1) for output in outputs])
    return (flat + torch.arange(flat.shape[0], device=flat.device)).sin().sum()


def outputs_and_gradients(program, x, table, ids):
    x, table = x.detach().requires_grad_(), table.detach().requires_grad_()
    outputs = program(x, table, ids)
    return outputs, torch.autograd.grad(loss_of(outputs), (x, table), materialize_grads=True)


def check_each_way(mode, sample, expected, *inputs):
    for way, program in sample.programs.items():
        actual = mode(program, *inputs)
        torch.testing.assert_close(actual, expected, msg=lambda m, way=way: f"{way}: {m}")


def check_mode(mode, sample, *inputs):
    """`mode(program, *inputs)` must give what it gives for the dense formula."""
    check_each_way(mode, sample, mode(sample.dense, *inputs), *inputs)


def check_program(program, way, *inputs):
    """`program` must have the values and gradients of `every_output(way)`."""
    expected = outputs_and_gradients(every_output(way, dense=True), *inputs)
    torch.testing.assert_close(outputs_and_gradients(program, *inputs), expected)
