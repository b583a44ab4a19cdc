"""Bad input is refused before anything is written, naming the operator, the rule and the value."""

import contextlib
import math
import re

import pytest
import torch
from support.records import arguments_of
from support.registry import RECORDS

import baracuda_torch as bt
from baracuda_torch import scatter

REDUCTIONS = ["segment_sum", "segment_mean", "segment_max", "segment_min", "segment_softmax"]


@contextlib.contextmanager
def refused(op, rule, value):
    """Expects `baracuda.<op>: ... <rule> ..., got ... <value>`."""
    pattern = rf"baracuda\.{op}(\.\w+)?: .*{re.escape(rule)}.*got .*{re.escape(str(value))}"
    with pytest.raises(RuntimeError, match=pattern):
        yield


@pytest.fixture
def zeros(device):
    return lambda *shape, dtype=torch.float32: torch.zeros(shape, dtype=dtype, device=device)


@pytest.fixture
def ids(zeros):
    return zeros(4, dtype=torch.int64)


def bad_calls(wanted=lambda bad: True):
    return pytest.mark.parametrize(
        ("record", "bad"),
        [
            pytest.param(record, bad, id=f"{record.name}-{bad.rule}-{bad.value}")
            for record in RECORDS
            for bad in filter(wanted, record.bad_calls)
        ],
    )


def arguments_on(device, bad):
    with torch.device(device):
        return arguments_of(bad.call)


@bad_calls()
def test_a_bad_call_is_refused_and_writes_nothing(record, bad, device):
    args, options = arguments_on(device, bad)
    before = [(x, x.clone()) for x in args if isinstance(x, torch.Tensor) and x.numel() < 1 << 20]
    with refused(bad.name or record.name, bad.rule, bad.value):
        next(iter(record.ways.values()))(*args, **options)
    for x, copy in before:
        torch.testing.assert_close(x, copy, rtol=0, atol=0, equal_nan=True)


@bad_calls(lambda bad: bad.on_meta)
def test_a_bad_call_is_refused_alike_on_meta_tensors(record, bad):
    def error(f, device):
        args, options = arguments_on(device, bad)
        with pytest.raises((RuntimeError, TypeError)) as raised:
            f(*args, **options)
        # PyTorch words the error for an argument that does not fit the schema.
        return raised.type, str(raised.value) if str(raised.value).startswith("baracuda.") else None

    first = next(iter(record.ways.values()))
    for f in first, record.ways.get("op", first):
        assert error(f, "meta") == error(f, "cpu")


def test_segments_of_a_negative_number_of_rows(ids):
    with refused("Segments", "negative", -1):
        bt.Segments.from_offsets(ids, -1)


def test_segments_of_the_wrong_size(zeros, ids):
    segments = bt.Segments.from_ids(ids, 3)
    for name in REDUCTIONS:
        with refused(name, "one id for each", 4):
            getattr(bt, name)(zeros(5), segments)
        with refused(name, "num_segments", 7):
            getattr(bt, name)(zeros(4), segments, 7)
    with refused("index_add_", "size 3", 2):
        bt.index_add_(zeros(2), 0, segments, zeros(4))
    with refused("index_select", "size 3", 2):
        bt.index_select(zeros(2), 0, segments)
    with refused("segment_mean_backward", "size 3", 2):
        bt.segment_mean_backward(zeros(2), segments)


def test_check_ids(device):
    ids = torch.tensor([0, 2, 2**32 + 1, -1], device=device)
    bt.check_ids(ids[:2], 3)
    bt.check_ids(ids[:0], 0)
    with pytest.raises(bt.InvalidProblemError, match=f"{2**32 + 1} at position 2"):
        bt.check_ids(ids, 3)
    with pytest.raises(bt.InvalidProblemError, match="-1 at position 3"):
        bt.check_ids(ids, 2**40)
    for rule, size in ("negative", -1), ("integer", 2.5):
        with refused("check_ids", rule, size):
            bt.check_ids(ids, size)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.float16, -1e9),
        (torch.float16, 70000),
        (torch.bfloat16, 1e39),
        (torch.float32, -1e39),
        (torch.uint8, 300),
        (torch.uint8, -1),
        (torch.uint8, 256.0),
        (torch.int8, 128),
        (torch.int8, -129),
        (torch.int16, 2**15),
        (torch.int32, 2**31),
        (torch.int32, math.inf),
        (torch.int32, math.nan),
        (torch.int64, 2.0**63),
        (torch.int64, 2**63),
        (torch.int64, -(2**63) - 1),
        (torch.int64, 2**70),
        (torch.float64, 10**400),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_value_that_the_dtype_cannot_hold(device, zeros, dtype, value):
    for size in (), (1,), (0,), (100,):
        x = zeros(*size, dtype=dtype)
        with refused("fill_", "value", ""):
            bt.fill_(x, value)
        assert not x.any()
        with refused("full", "value", ""):
            bt.full(size, value, dtype=dtype, device=device)


def test_the_operator_full_refuses_a_negative_size(device):
    with refused("full", "negative", "[2, -1]"):
        torch.ops.baracuda.full((2, -1), 1.0, device=device)


def one_tensor_elsewhere(args, device):
    for place, x in enumerate(args):
        if isinstance(x, torch.Tensor):
            yield [*args[:place], x.to(device), *args[place + 1 :]]


@pytest.fixture
def elsewhere(device):
    """A device that is not the CPU."""
    return "meta" if device == "cpu" else device


@pytest.mark.parametrize("name", ["aggregate", "graph_attention"])
def test_an_operator_made_of_others_takes_the_blame(name, elsewhere):
    x, ids, scores = torch.zeros(3, 2), torch.zeros(4, dtype=torch.int64), torch.zeros(4)
    graph = bt.Graph.from_edges((ids, ids), 3)
    for f, args in (
        (getattr(bt, name), (x, graph, scores)),
        (getattr(torch.ops.baracuda, name), (x, ids, ids, 3, scores)),
    ):
        for mixed in one_tensor_elsewhere(args, elsewhere):
            with refused(name, "same device", elsewhere):
                f(*mixed)
    with refused("Graph", "same device", elsewhere):
        bt.Graph.from_edges((ids, ids.to(elsewhere)), 3)


@pytest.mark.parametrize(
    "name", [name for name in scatter.__all__ if name != "broadcast" and "_add" not in name]
)
def test_the_scatter_functions_take_the_blame(name, elsewhere):
    index = torch.tensor([0, 1, 2, 3, 4] if "csr" in name else [0, 1, 2, 3])
    with refused(name, "same device", elsewhere):
        getattr(scatter, name)(torch.zeros(4, device=elsewhere), index)


def test_mixed_devices(cuda):
    data, ids = torch.zeros(4, 2), torch.zeros(4, dtype=torch.int64)
    for here, there in ("cpu", cuda), (cuda, "cpu"):
        x, index = data.to(here), ids.to(there)
        for name in REDUCTIONS:
            for grouping in index, bt.Segments.from_ids(index, 3):
                with refused(name, "same device", "cuda"):
                    getattr(bt, name)(x, grouping, 3)
        with refused("index_add_", "same device", "cuda"):
            bt.index_add_(x, 0, index, x + 1)
        with refused("index_add_", "same device", "cuda"):
            bt.index_add_(x, 0, ids.to(here), data.to(there) + 1)
        with refused("index_select", "same device", "cuda"):
            bt.index_select(x, 0, index)
        with refused("msort_backward", "same device", "cuda"):
            bt.msort_backward(x[:, 0], index)
        assert not x.any()
