"""The torch-scatter layer, against a definition that handles one segment at a time."""

import inspect
import itertools
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import baracuda_torch.scatter as ts
from baracuda_torch import InvalidProblemError

INF, NAN = math.inf, math.nan
SIZE = 5  # Segment 2 stays empty.
REDUCTIONS = ["sum", "mean", "min", "max"]


def std(x, unbiased=True):
    if len(x) == 1:
        return x.sum() * 0
    return ((x - x.mean()).square().sum() / (len(x) - unbiased + 1e-6)).sqrt()


# What each function makes of the elements of one segment that has any.
OF_SEGMENT = {
    "sum": torch.sum,
    "add": torch.sum,
    "mul": torch.prod,
    "mean": torch.mean,
    "min": lambda x: x[x.argmin()],
    "max": lambda x: x[x.argmax()],
    "std": std,
    "logsumexp": lambda x: x.logsumexp(0),
}

# The shape of src, dim, and the shape of the index.
LAYOUTS = {
    "vector": ((11,), 0, (11,)),
    "rows": ((11, 3), 0, (11,)),
    "last dim": ((3, 11), -1, (11,)),
    "middle dim": ((2, 11, 3), -2, (11,)),
    "column": ((11, 3), 0, (11, 1)),
    "one id for all": ((4, 3), 0, (1,)),
    "batched": ((2, 11, 3), 1, (2, 11)),
    "half batched": ((2, 3, 11), 2, (1, 3, 11)),
    "batched across a dim": ((2, 3, 11), 2, (2, 1, 11)),
    "element-wise": ((11, 3), 0, (11, 3)),
    "element-wise inside": ((2, 11, 3, 2), 1, (2, 11, 3)),
    "constant along dim": ((2, 3, 4), 2, (2, 3)),
    "no rows": ((0, 3), 0, (0,)),
    "no rows, element-wise": ((2, 0, 3), 1, (2, 0, 3)),
    "no batch": ((0, 4), 1, (0, 4)),
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
two_layouts = pytest.mark.parametrize(
    "layout", [LAYOUTS["rows"], LAYOUTS["element-wise inside"]], ids=["1-D", "element-wise"]
)


def make(layout, dtype=torch.float64):
    shape, dim, index_shape = layout
    ids = torch.tensor([0, 1, 1, 3, 4, 4, 4, -1, SIZE, 2**62])
    src = torch.randn(shape, dtype=torch.float64) * (1 if dtype.is_floating_point else 3)
    return src.to(dtype), ids[torch.randint(len(ids), index_shape)], dim


def broadcast(index, src, dim):
    if index.dim() == 1:
        index = index[(None,) * (dim % src.dim())]
    return index[(...,) + (None,) * (src.dim() - index.dim())].expand(src.shape)


def segments_of(src, index, dim, size):
    """For each segment with elements: its place in the result, and theirs in src."""
    dim, index = dim % src.dim(), broadcast(index, src, dim)
    for lane in itertools.product(*map(range, src.shape[:dim] + src.shape[dim + 1 :])):
        for k in range(size):
            rows = (index[(*lane[:dim], slice(None), *lane[dim:])] == k).nonzero().flatten()
            if len(rows):
                yield (*lane[:dim], k, *lane[dim:]), (*lane[:dim], rows, *lane[dim:])


def filled(src, dim, size, value):
    shape = list(src.shape)
    shape[dim] = size
    return src.new_full(shape, value)


def reduced(function, src, index, dim, size=SIZE, empty=0):
    result = filled(src, dim, size, empty)
    for place, rows in segments_of(src, index, dim, size):
        result[place] = function(src[rows])
    return result


def definition(name, src, index, dim, size=SIZE):
    if name in OF_SEGMENT:
        return reduced(OF_SEGMENT[name], src, index, dim, size, empty=int(name == "mul"))
    result = torch.zeros_like(src)
    for _, rows in segments_of(src, index, dim, size):
        result[rows] = getattr(torch, name)(src[rows], 0)
    return result


def positions(name, src, index, dim, size=SIZE):
    result = filled(src.long(), dim, size, src.shape[dim])
    for place, rows in segments_of(src, index, dim, size):
        result[place] = rows[dim][getattr(src[rows], f"arg{name}")()]
    return result


def values_of(result):
    return result[0] if isinstance(result, tuple) else result


def call(name, src, index, dim, **options):
    return values_of(getattr(ts, f"scatter_{name}")(src, index, dim, **options))


def assert_agrees(ours, expected, src, device):
    """Compares the values and gradients of two functions of src; ours runs on the device."""
    src = src.clone().requires_grad_()
    got, wanted = ours(src.to(device)).cpu(), expected(src)
    assert_close(got, wanted)
    weights = torch.randn_like(wanted)
    gradient = torch.autograd.grad(wanted + src.sum() * 0, src, weights)
    assert_close(torch.autograd.grad(got, src, weights), gradient)


ALL_FUNCTIONS = [*OF_SEGMENT, "softmax", "log_softmax"]


@every_layout
@pytest.mark.parametrize("name", ALL_FUNCTIONS)
def test_values_and_gradients(name, layout, device):
    src, index, dim = make(layout)
    assert_agrees(
        lambda x: call(name, x, index.to(device), dim, dim_size=SIZE),
        lambda x: definition(name, x, index, dim),
        src,
        device,
    )


@every_layout
@pytest.mark.parametrize("name", ["min", "max"])
def test_positions_are_the_first_of_ties_or_past_the_end(name, layout, device):
    src, index, dim = make(layout, torch.int64)
    _, got = getattr(ts, f"scatter_{name}")(src.to(device), index.to(device), dim, dim_size=SIZE)
    assert_close(got.cpu(), positions(name, src, index, dim))


@pytest.mark.parametrize("reduce", [*REDUCTIONS, "add", "mul"])
def test_defaults_are_the_last_dim_and_the_largest_id(reduce, device):
    src, index = torch.randn(3, 6), torch.tensor([3, 0, 3, 1, 1, 3], dtype=torch.int32)
    got = ts.scatter(src.to(device), index.to(device), reduce=reduce)
    assert_close(got.cpu(), definition(reduce, src, index, -1, 4))
    assert ts.scatter(src[:, :0].to(device), index[:0].to(device), reduce=reduce).shape == (3, 0)


@two_layouts
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("name", [*REDUCTIONS, "mul"])
def test_integers_keep_their_dtype_and_means_round_down(name, dtype, layout, device):
    src, index, dim = make(layout, torch.int64)
    src = src.to(dtype)
    function = (lambda x: x.sum() // len(x)) if name == "mean" else OF_SEGMENT[name]
    expected = reduced(function, src.long(), index, dim, empty=int(name == "mul")).to(dtype)
    assert_close(call(name, src.to(device), index.to(device), dim, dim_size=SIZE).cpu(), expected)


@two_layouts
@pytest.mark.parametrize("name", ["sum", "mean"])
def test_complex_sums(name, layout, device):
    src, index, dim = make(layout)
    assert_agrees(
        lambda x: call(name, x.conj(), index.to(device), dim, dim_size=SIZE),
        lambda x: definition(name, x.conj(), index, dim),
        torch.complex(src, torch.randn_like(src)),
        device,
    )


def test_a_sum_of_booleans_is_their_or(device):
    src = torch.tensor([True, True, False], device=device)
    assert ts.scatter_sum(src, torch.tensor([0, 0, 1], device=device)).tolist() == [True, False]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_floats_are_added_in_float32(dtype, device):
    src = torch.ones(4096, dtype=dtype, device=device)
    index = torch.zeros(4096, dtype=torch.int64, device=device)
    expected = {"sum": 4096, "mean": 1, "std": 0, "logsumexp": 1 + math.log(4096)}
    for name, value in expected.items():
        assert_close(call(name, src, index, 0), src.new_tensor([value]))
    assert ts.scatter_mean(src * 100, index, out=src.new_zeros(1)).item() == 100
    assert_close(ts.scatter_log_softmax(src, index), torch.full_like(src, -math.log(4096)))


def with_start(name, start, src, index, dim):
    """The result when `out` holds `start`."""
    counts = reduced(len, src.detach(), index, dim)
    if name == "mean":
        return (start + definition("sum", src, index, dim)) / counts.clamp(min=1)
    result = definition(name, src, index, dim)
    if name == "std":
        squares = reduced(lambda x: (x - x.mean()).square().sum(), src, index, dim)
        return ((start + squares) / ((counts - 1).clamp(min=1) + 1e-6)).sqrt()
    join = {"sum": "add", "min": "minimum", "max": "maximum", "logsumexp": "logaddexp"}
    return torch.where(counts > 0, getattr(torch, join.get(name, name))(start, result), start)


@two_layouts
@pytest.mark.parametrize("name", [*REDUCTIONS, "mul", "std", "logsumexp"])
def test_out_takes_part_and_is_returned(name, layout, device):
    src, index, dim = make(layout)
    start = filled(src, dim, SIZE, 0).uniform_(0.1, 1)

    def ours(x, start):
        out = start.to(device).mT.clone(memory_format=torch.contiguous_format).mT
        assert call(name, x.to(device), index.to(device), dim, out=out) is out
        return out

    def expected(x, start):
        return with_start(name, start, x, index, dim)

    assert_agrees(lambda x: ours(x, start), lambda x: expected(x, start), src, device)
    assert_agrees(lambda s: ours(src, s), lambda s: expected(src, s), start, device)


@two_layouts
@pytest.mark.parametrize("dtype", [torch.float64, torch.int16])
@pytest.mark.parametrize("name", ["sum", "mean"])
def test_a_sum_or_mean_reaches_the_leading_part_of_a_larger_out(name, dtype, layout, device):
    src, index, dim = make(layout, dtype)
    exact = filled(src, dim, SIZE, 8)
    out = torch.cat([exact, exact], -1).to(device)
    assert ts.scatter(src.to(device), index.to(device), dim, out, reduce=name) is out
    assert_close(out.chunk(2, -1)[0].cpu(), call(name, src, index, dim, out=exact.clone()))
    if index.dim() == 1:
        assert_close(out.chunk(2, -1)[1].cpu(), call(name, src * 0, index, dim, out=exact))


@two_layouts
@pytest.mark.parametrize("name", ALL_FUNCTIONS)
def test_a_result_may_be_edited_in_place(name, layout, device):
    src, index, dim = make(layout)
    assert_agrees(
        lambda x: call(name, x, index.to(device), dim, dim_size=SIZE).mul_(3),
        lambda x: definition(name, x, index, dim) * 3,
        src,
        device,
    )


@pytest.mark.parametrize(
    ("name", "values", "start", "expected"),
    [
        ("std", [1e30, 3e30], None, 2**0.5 * 1e30),
        ("std", [1e-30, 3e-30], None, 2**0.5 * 1e-30),
        ("std", [1e-30, 3e-30], 4.0, 2.0),
        ("mean", [1e38] * 3, 3e38, 2e38),
        ("mul", [0, 1, 1e30, 1e30], None, 0.0),
        ("mul", [1e30, 1e30], 0.0, 0.0),
        ("mul", [1e30, 1e30], 1e-30, 1e30),
    ],
)
def test_a_result_in_range_survives_steps_that_are_not(name, values, start, expected, device):
    src = torch.tensor(values, device=device)
    out = None if start is None else src.new_tensor([start])
    got = call(name, src, torch.zeros_like(src, dtype=torch.int64), 0, out=out)
    assert got.item() == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize("size", [1, 10_000])
def test_a_long_segment_is_as_accurate_in_a_large_table(size, device):
    src = torch.tensor([1000.0, 1002.0], device=device).repeat(50_000)
    index = torch.zeros_like(src, dtype=torch.int64)
    torch.use_deterministic_algorithms(True)  # A GPU's float atomics promise less.
    try:
        for name, expected in {"std": (1e5 / (1e5 - 1)) ** 0.5, "mean": 1001}.items():
            assert call(name, src, index, 0, dim_size=size)[0].item() == pytest.approx(
                expected, 1e-5
            )
    finally:
        torch.use_deterministic_algorithms(False)


def test_positions_are_past_the_end_where_out_wins(device):
    src = torch.tensor([1.0, 5.0, 3.0, NAN, 7.0], device=device)
    out = torch.tensor([2.0, 2.0, 3.0, 0.0, NAN, -4.0], device=device)
    _, where = ts.scatter_max(src, torch.arange(5, device=device), out=out)
    assert_close(out.cpu(), torch.tensor([2, 5, 3, NAN, NAN, -4]), equal_nan=True)
    assert where.tolist() == [5, 1, 5, 3, 5, 5]


def test_biased_std(device):
    src, index, dim = make(LAYOUTS["batched"])
    got = ts.scatter_std(src.to(device), index.to(device), dim, dim_size=SIZE, unbiased=False)
    assert_close(got.cpu(), reduced(lambda x: std(x, unbiased=False), src, index, dim))


def test_logarithms_of_large_and_infinite_values(device):
    src = torch.tensor([900.0, 900.0, -INF, -INF, 0.0, INF], device=device)
    index = torch.tensor([0, 0, 1, 2, 2, 4], device=device)
    half = math.log(0.5)
    assert_close(ts.scatter_logsumexp(src, index).cpu(), torch.tensor([900 - half, 0, 0, 0, INF]))
    got = ts.scatter_log_softmax(src[:5], index[:5])
    assert_close(got.cpu(), torch.tensor([half, half, -INF, -INF, 0]))


@pytest.mark.parametrize("name", ALL_FUNCTIONS)
def test_a_skipped_nan_reaches_nothing(name, device):
    src = torch.tensor([1.0, NAN, 3.0], device=device, requires_grad=True)
    result = call(name, src, torch.tensor([0, -1, 0], device=device), 0)
    (gradient,) = torch.autograd.grad(result.square().sum(), src)
    assert result.isfinite().all() and gradient.isfinite().all() and gradient[1] == 0


# The shape of src, and the leading dims of the index or offsets.
SORTED_LAYOUTS = {
    "vector": ((9,), ()),
    "rows": ((9, 3), ()),
    "broadcast": ((2, 9, 3), (1,)),
    "batched": ((2, 9, 3), (2,)),
    "half batched": ((3, 2, 9), (3, 1)),
    "no rows": ((2, 0), (2,)),
}


@pytest.fixture(params=SORTED_LAYOUTS.values(), ids=SORTED_LAYOUTS)
def sorted_case(request):
    """src, offsets that leave rows out at both ends, the same segments as ids, and dim."""
    shape, batch = request.param
    rows = shape[len(batch)]
    indptr = torch.randint(min(rows, 1), max(rows, 1), (*batch, SIZE + 1)).sort().values
    index = (torch.arange(rows)[:, None] >= indptr[..., None, :]).sum(-1) - 1
    return torch.randn(shape, dtype=torch.float64), indptr, index, len(batch)


@pytest.mark.parametrize("name", [*REDUCTIONS, "add"])
def test_coo_and_csr_reductions(name, sorted_case, device):
    src, indptr, index, dim = sorted_case
    coo, csr = getattr(ts, f"segment_{name}_coo"), getattr(ts, f"segment_{name}_csr")
    ids, offsets = index.to(device), indptr.to(device)
    stale = filled(src, dim, SIZE, NAN).to(device)
    for ours in (
        lambda x: values_of(coo(x, ids, dim_size=SIZE)),
        lambda x: ts.segment_coo(x, ids, None, SIZE, name),
        lambda x: values_of(csr(x, offsets.int())),
        lambda x: values_of(csr(x, offsets, stale.clone())),
        lambda x: ts.segment_csr(x, offsets, stale.clone(), name),
    ):
        assert_agrees(ours, lambda x: definition(name, x, index, dim), src, device)
    if name in ("min", "max"):
        expected = positions(name, src, index, dim)
        assert_close(coo(src.to(device), ids, dim_size=SIZE)[1].cpu(), expected)
        assert_close(csr(src.to(device), offsets)[1].cpu(), expected)


def test_gathers(sorted_case, device):
    src, indptr, index, dim = sorted_case
    ids, offsets, last = index.to(device), indptr.to(device), int(indptr.max())

    def expected(table, outside=0):
        result = torch.full_like(src, outside)
        for place, rows in segments_of(src, index, dim, SIZE):
            result[rows] = table[place]
        return result

    table, sevens = filled(src, dim, SIZE, 0).normal_(), torch.full_like(src, 7).to(device)
    for ours, wanted in (
        (lambda x: ts.gather_coo(x, ids), expected),
        (lambda x: ts.gather_coo(x, ids, sevens.clone()), expected),
        (lambda x: ts.gather_csr(x, offsets), lambda x: expected(x).narrow(dim, 0, last)),
        (lambda x: ts.gather_csr(x, offsets, sevens.clone()), lambda x: expected(x, 7)),
    ):
        assert_agrees(ours, wanted, table, device)


def test_no_offsets_mean_no_segments(device):
    indptr = torch.zeros(0, dtype=torch.int64, device=device)
    assert ts.segment_csr(torch.ones(0, 3, device=device), indptr).shape == (0, 3)
    assert ts.gather_csr(torch.ones(0, 3, device=device), indptr).shape == (0, 3)


@every_layout
def test_the_broadcast_helper(layout):
    src, index, dim = make(layout)
    assert_close(ts.utils.broadcast(index, src, dim), broadcast(index, src, dim))


class KernelLog(TorchDispatchMode):
    """Lists the operators that are not mere views."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args, kwargs):
        if not op.is_view:
            self.names.append(op.name())
        return op(*args, **kwargs)


@pytest.mark.parametrize("name", [*REDUCTIONS, "softmax"])
def test_a_flat_or_expanded_index_runs_one_kernel_and_nothing_else(name, device):
    src, flat = torch.randn(2, 8, 3, device=device), torch.arange(8, device=device) % SIZE
    for index in (flat, flat[None, :, None], flat[None, :, None].expand_as(src)):
        with KernelLog() as log:
            call(name, src, index, 1, dim_size=SIZE)
        assert log.names == [f"baracuda::_segment_{name}"]


def everything(src, index, indptr, size):
    dim, table = index.dim() - 1, ts.segment_csr(src, indptr, reduce="mean")
    return (
        *(call(name, src, index, dim, dim_size=size) for name in ALL_FUNCTIONS),
        *ts.segment_max_coo(src, index, dim_size=size),
        *ts.segment_min_csr(src, indptr),
        ts.scatter_sum(src, index, dim, out=table.clone()),
        ts.scatter_mean(src, index, dim, out=table.clone()),
        ts.gather_coo(table, index),
        ts.gather_csr(table, indptr, out=torch.zeros_like(src)),
    )


def inputs_of_everything(batch, rows, size, device):
    src = torch.randn(*batch, rows, 3, dtype=torch.float64, device=device, requires_grad=True)
    index = torch.randint(-1, size, (*batch, rows), device=device)
    return src, index, torch.randint(rows, (*batch, size + 1), device=device).sort().values, size


def gradient_of(results, src):
    return torch.autograd.grad(sum(each.square().sum() for each in results), src)


@pytest.mark.parametrize(
    ("batch", "backend"),
    [pytest.param((), "inductor", marks=pytest.mark.inductor), ((2,), "aot_eager")],
)
def test_compiles_once_for_every_size(batch, backend, device):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend=backend)
    for stance, rows, size in (("default", 17, 5), ("fail_on_recompile", 23, 8)):
        inputs = inputs_of_everything(batch, rows, size, device)
        with torch.compiler.set_stance(stance):
            got, expected = compiled(*inputs), everything(*inputs)
        assert_close(got, expected)
        assert_close(gradient_of(got, inputs[0]), gradient_of(expected, inputs[0]))


def everything_without_a_size(src, index, indptr):
    dim, table = index.dim() - 1, ts.segment_csr(src, indptr)
    return (
        *everything(src, index, indptr, indptr.size(-1) - 1),
        *(call(name, src, index, dim) for name in ALL_FUNCTIONS),
        *(call(name, src, index, dim, out=table.abs()) for name in ("mul", "max", "std")),
        ts.gather_csr(table, indptr),
    )


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize(("batch", "larger"), [((), ()), ((2,), (3,))])
@pytest.mark.torchscript
def test_a_jit_trace_follows_every_size(batch, larger, device):
    example = inputs_of_everything(batch, 7, 3, device)[:3]
    traced = torch.jit.trace(everything_without_a_size, example, check_trace=False)
    inputs = inputs_of_everything(larger, 23, 8, device)[:3]
    got, expected = traced(*inputs), everything_without_a_size(*inputs)
    assert_close(got, expected)
    assert_close(gradient_of(got, inputs[0]), gradient_of(expected, inputs[0]))


@pytest.mark.parametrize("compiled", [False, True])
def test_numpy_scalars_count_as_numbers(compiled, device):
    def numbers(src, index, dim, size, eps, unbiased):
        return (
            ts.scatter_max(src, index, dim, dim_size=size),
            ts.scatter_mul(src, index, dim, dim_size=size),
            ts.scatter_std(src, index, dim, dim_size=size, unbiased=unbiased),
            ts.scatter_logsumexp(src, index, dim, dim_size=size, eps=eps),
            ts.utils.broadcast(index, src, dim),
        )

    torch.compiler.reset()
    tensors = [each.to(device) for each in make(LAYOUTS["rows"])[:2]]
    function = torch.compile(numbers, backend="aot_eager") if compiled else numbers
    got = function(*tensors, np.int64(0), np.int32(SIZE), np.float32(0.5), np.False_)
    assert_close(got, numbers(*tensors, 0, SIZE, 0.5, False))


class Sum(torch.nn.Module):
    def forward(self, src, index):
        return ts.scatter_sum(src, index, 0, dim_size=SIZE)


@pytest.mark.parametrize(
    "trace", ["compile", "export", pytest.param("jit", marks=pytest.mark.torchscript)]
)
def test_tracing_with_an_expanded_index_does_not_assume_the_next_one_is(trace, device):
    src, index, dim = make(LAYOUTS["element-wise"])
    inputs = src.to(device), index.to(device)
    example = inputs[0], inputs[1][:, :1].expand_as(index)
    if trace == "export":
        traced = torch.export.export(Sum(), example).module()
    elif trace == "jit":
        traced = torch.jit.trace(Sum(), example)
    else:
        traced = torch.compile(Sum(), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(traced(*example).cpu(), definition("sum", src, index[:, 0], dim))
    assert_close(traced(*inputs).cpu(), definition("sum", src, index, dim))


def test_vmap_over_the_index(device):
    src, index, _ = make(LAYOUTS["element-wise inside"])
    mapped = torch.vmap(lambda x, ids: ts.scatter_max(x, ids, 0, dim_size=SIZE))
    values, where = mapped(src.to(device), index.to(device))
    assert_close(values.cpu(), definition("max", src, index, 1))
    assert_close(where.cpu(), positions("max", src, index, 1))


def test_no_synchronisation_when_the_size_is_given(cuda):
    cases = [inputs_of_everything(batch, 17, 5, cuda) for batch in ((), (2,))]
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [everything(*inputs) for inputs in cases]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(each.is_cuda for each in itertools.chain(*results))


BAD_CALLS = {
    "reduce must be one of sum, add, mean, min, max, mul, got 'median'": lambda x, i, out: (
        ts.scatter(x, i, 0, out, reduce="median")
    ),
    "reduce must be one of sum, add, mean, min, max, got 'mul'": lambda x, i, out: ts.segment_coo(
        x, i, out, reduce="mul"
    ),
    r"must broadcast to \[4, 3\], got \[4\]": lambda x, i, out: ts.scatter_sum(x, i, 1),
    "dim must be in": lambda x, i, out: ts.scatter_mean(x, i, 2, out),
    "index must be int32 or int64": lambda x, i, out: ts.scatter_max(x, i.float(), 0, out),
    "src must have at least one dim": lambda x, i, out: ts.scatter_sum(x[0, 0], i[0]),
    "out must be torch.float64": lambda x, i, out: ts.scatter_mul(x.double(), i, 0, out),
    r"out must have shape \[5, 1\]": lambda x, i, out: ts.scatter_min(x[:, :1], i, 0, out),
    r"out must have shape \[3, 3\]": lambda x, i, out: ts.segment_sum_csr(x, i, out),
    r"out must have shape \[4, 3\]": lambda x, i, out: ts.gather_coo(x, i, out),
    r"out must have shape \[5, 6\]": lambda x, i, out: ts.scatter_sum(x.repeat(1, 2), i, 0, out),
    "out must have src's 1 dims": lambda x, i, out: ts.scatter_std(x[:, 0], i, 0, out),
    "indptr must be one longer": lambda x, i, out: ts.gather_csr(x, i, out),
    "indptr must have from 1 to": lambda x, i, out: ts.segment_csr(x, i[None, None], out),
    "src must hold floats": lambda x, i, out: ts.scatter_softmax(x.long(), i, 0),
    r"fewer than 2\*\*63 elements": lambda x, i, out: ts.scatter_sum(
        x, x.long(), 0, dim_size=2**62
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_refused_and_out_is_kept(message, device):
    out = torch.full((SIZE, 3), 7.0, device=device)
    with pytest.raises(InvalidProblemError, match=rf"^baracuda\.\w+: .*{message}"):
        BAD_CALLS[message](torch.ones(4, 3, device=device), torch.arange(4, device=device), out)
    assert (out == 7).all()


def test_a_value_error_of_torch_scatter_stays_one():
    with pytest.raises(ValueError):
        ts.scatter(torch.ones(2), torch.arange(2), reduce="median")
    with pytest.raises(ValueError):
        ts.scatter_logsumexp(torch.arange(2), torch.arange(2))


def test_names_and_arguments_are_those_of_torch_scatter():
    scatter, coo = "src index dim=-1 out=None dim_size=None", "src index out=None dim_size=None"
    csr = "src indptr out=None"
    expected = {
        "scatter": f"{scatter} reduce='sum'",
        "scatter_mul": scatter,
        "scatter_std": f"{scatter} unbiased=True",
        "scatter_logsumexp": f"{scatter} eps=1e-12",
        "scatter_softmax": "src index dim=-1 dim_size=None",
        "scatter_log_softmax": "src index dim=-1 eps=1e-12 dim_size=None",
        "segment_coo": f"{coo} reduce='sum'",
        "segment_csr": f"{csr} reduce='sum'",
        "gather_coo": "src index out=None",
        "gather_csr": csr,
    }
    for name in [*REDUCTIONS, "add"]:
        expected |= {f"scatter_{name}": scatter, f"segment_{name}_coo": coo}
        expected[f"segment_{name}_csr"] = csr

    def arguments(name):
        parameters = inspect.signature(getattr(ts, name)).parameters.values()
        return " ".join(str(each.replace(annotation=each.empty)) for each in parameters)

    assert {name: arguments(name) for name in ts.__all__} == expected


class DirectSums(torch.nn.Module):
    def forward(self, x, indptr, index):
        return ts.segment_csr(x, indptr) + 10 * ts.scatter_sum(x, index, 0, dim_size=2)


CALLS_OF_DIRECT_SUMS = {
    "eager": lambda f, x, *ids: f(x, *ids),
    "vmap": lambda f, x, *ids: torch.vmap(f, (0, None, None))(x[None], *ids)[0],
    "jvp": lambda f, x, *ids: torch.func.jvp(lambda y: f(y, *ids), (x,), (x,))[0],
    "traced": lambda f, x, *ids: torch.jit.trace(f, (x, *ids))(x, *ids),
    "exported": lambda f, x, *ids: torch.export.export(f, (x.detach(), *ids)).module()(x, *ids),
}


@pytest.mark.parametrize("mode", CALLS_OF_DIRECT_SUMS)
def test_the_index_may_be_overwritten_before_the_backward_pass(device, mode):
    if mode == "traced" and not hasattr(torch.jit, "trace"):
        pytest.skip("needs TorchScript")
    x = torch.ones(3, 2, device=device, requires_grad=True)
    indptr = torch.tensor([0, 1, 3], device=device)
    index = torch.tensor([[0, 1], [1, 1], [1, 0]], device=device)
    sums = CALLS_OF_DIRECT_SUMS[mode](DirectSums(), x, indptr, index)
    indptr.zero_()
    index.zero_()
    sums[1].sum().backward()
    assert x.grad.tolist() == [[0, 10], [11, 11], [11, 1]]
