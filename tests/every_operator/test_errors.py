"""Bad input is refused before anything is written, naming the operator, the rule and the value."""

import contextlib
import math
import re

import pytest
import torch

import baracuda_torch as bt

REDUCTIONS = ["segment_sum", "segment_mean", "segment_max", "segment_min", "segment_softmax"]
additions = pytest.mark.parametrize("name", ["index_add", "index_add_"])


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


def test_msort(zeros):
    for dim in 2, -3:
        with refused("msort", "dim", dim):
            bt.msort(zeros(3, 4), dim)
    with refused("msort", "dim", 1):
        bt.msort(zeros(), 1)
    with refused("msort", "dtype", "complex64"):
        bt.msort(zeros(3, dtype=torch.complex64))
    with refused("msort", "int32 or int64", "int16"):
        bt.msort(zeros(3), index_dtype=torch.int16)


def test_int32_indices_that_cannot_hold_a_position(zeros):
    length = 2**31 + 1
    row = zeros(1).expand(length)
    with refused("msort", "int32", length):
        bt.msort(row, index_dtype=torch.int32)
    with refused("msort_backward", "int32", length):
        bt.msort_backward(row, zeros(1, dtype=torch.int32).expand(length))


def test_msort_backward(zeros, ids):
    with refused("msort_backward", "shape", "[4]"):
        bt.msort_backward(zeros(5), ids)
    with refused("msort_backward", "int32 or int64", "float32"):
        bt.msort_backward(zeros(4), zeros(4))
    with refused("msort_backward", "dtype", "int64"):
        bt.msort_backward(ids, ids)
    with refused("msort_backward", "dim", 1):
        bt.msort_backward(zeros(4), ids, 1)


@additions
def test_index_add(name, zeros, ids):
    function, dst, src = getattr(bt, name), zeros(3, 2), zeros(4, 2) + 1
    for rule, value, arguments in [
        ("dim", 2, (2, ids, src)),
        ("1-D", "[2, 2]", (0, ids.view(2, 2), src)),
        ("int32 or int64", "int16", (0, ids.short(), src)),
        ("int32 or int64", "bool", (0, ids.bool(), src)),
        ("one id for each", 3, (0, ids[:3], src)),
        ("shape", "[4, 1]", (0, ids, src[:, :1])),
        ("shape", "[4, 2, 1]", (0, ids, src[..., None])),
        ("dtype", "float64", (0, ids, src.double())),
        ("dtype", "int32", (0, ids, src.int())),
    ]:
        with refused(name, rule, value):
            function(dst, *arguments)
    assert not dst.any()


@additions
def test_index_add_dtypes_and_alpha(name, zeros, ids):
    function = getattr(bt, name)
    for dst_dtype, src_dtype in (torch.float16, torch.float32), (torch.float64, torch.float16):
        with refused(name, "dtype", str(src_dtype).removeprefix("torch.")):
            function(zeros(3, dtype=dst_dtype), 0, ids, zeros(4, dtype=src_dtype))
    with refused(name, "dtype", "uint8"):
        function(zeros(3, dtype=torch.uint8), 0, ids, zeros(4, dtype=torch.uint8))
    dst = zeros(3, dtype=torch.int32)
    for alpha in 0.5, 2**31, math.inf, math.nan:
        with refused(name, "alpha", alpha):
            function(dst, 0, ids, ids.int() + 1, alpha=alpha)
    for dtype in torch.float16, torch.float32:
        with refused(name, "alpha must be one that float32", -1e39):
            function(zeros(3, dtype=dtype), 0, ids, zeros(4, dtype=dtype), alpha=-1e39)
    with refused(name, "alpha", "complex"):
        function(zeros(3), 0, ids, zeros(4), alpha=1j)
    assert not dst.any()


def test_index_select(zeros, ids):
    with refused("index_select", "dim", -2):
        bt.index_select(zeros(3), -2, ids)
    with refused("index_select", "1-D", "[4, 1]"):
        bt.index_select(zeros(3), 0, ids[:, None])
    with refused("index_select", "int32 or int64", "float32"):
        bt.index_select(zeros(3), 0, zeros(4))
    with refused("index_select", "dtype", "bool"):
        bt.index_select(zeros(3, dtype=torch.bool), 0, ids)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_segment_reductions(name, zeros, ids):
    function, data = getattr(bt, name), zeros(4, 2)
    with refused(name, "dim", 2):
        function(data, ids, 3, dim=2)
    with refused(name, "one id for each", 4):
        function(data, ids, 3, dim=1)
    with refused(name, "1-D", "[4, 1]"):
        function(data, ids[:, None], 3)
    with refused(name, "int32 or int64", "uint8"):
        function(data, ids.byte(), 3)
    with refused(name, "int32 or int64", "float32"):
        function(data, ids.float(), None)
    with refused(name, "negative", -1):
        function(data, ids, -1)
    with refused(name, "dtype", "int8"):
        function(data.char(), ids, 3)


@pytest.mark.parametrize("name", ["segment_mean", "segment_softmax"])
def test_reductions_that_divide_refuse_integers(name, ids):
    with refused(name, "dtype", "int64"):
        getattr(bt, name)(ids, ids, 3)


def test_segment_mean_backward(zeros, ids):
    with refused("segment_mean_backward", "dim", 1):
        bt.segment_mean_backward(zeros(3), ids, dim=1)
    with refused("segment_mean_backward", "1-D", "[1, 4]"):
        bt.segment_mean_backward(zeros(3), ids[None])
    with refused("segment_mean_backward", "dtype", "int64"):
        bt.segment_mean_backward(ids, ids)


def test_building_segments(zeros, ids):
    with refused("Segments", "negative", -2):
        bt.Segments.from_ids(ids, -2)
    with refused("Segments", "int32 or int64", "float32"):
        bt.Segments.from_ids(zeros(4), 2)
    with refused("Segments", "1-D", "[2, 2]"):
        bt.Segments.from_ids(ids.view(2, 2), 2)
    with refused("Segments", "negative", -1):
        bt.Segments.from_offsets(ids, -1)
    with refused("Segments", "offsets", ""):
        bt.Segments.from_offsets(ids[:0], 4)
    with refused("Segments", "1-D", "[2, 2]"):
        bt.Segments.from_offsets(ids.view(2, 2), 4)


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


def test_trace(zeros):
    with refused("trace", "2 dims", "[3]"):
        bt.trace(zeros(3))
    with refused("trace", "dtype", "bool"):
        bt.trace(zeros(3, 3, dtype=torch.bool))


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


def test_fill_and_full(device, zeros):
    with refused("fill_", "uint8", 300):
        bt.fill_(zeros(3, dtype=torch.uint8), 300)
    with refused("fill_", "dtype", "complex64"):
        bt.fill_(zeros(3, dtype=torch.complex64), 1)
    with refused("fill_", "value", "complex"):
        bt.fill_(zeros(3), 2j)
    for rule, length in ("negative", -1), ("over 2**63", 2**64), ("integer", 2.5):
        with refused("full", rule, length):
            bt.full((2, length), 1.0, device=device)
    with refused("full", "negative", "[2, -1]"):
        torch.ops.baracuda.full((2, -1), 1.0, device=device)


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
