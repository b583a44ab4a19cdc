"""Every operator against its reference, over generated shapes, strides, dtypes and values.

`pytest tests/test_properties.py --hypothesis-profile long` searches for much longer.
"""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from support import checks
from support.compare import assert_same_bits
from support.generators import (
    DTYPES,
    FLOATS,
    HALVES,
    ID_KINDS,
    INDEX_DTYPES,
    KEY_KINDS,
    LAYOUTS,
    NUMBERS,
    guards_intact,
    lay_out,
    make_ids,
    make_keys,
    random_bits,
    small_integers,
)

import baracuda_torch as bt

MAX_ELEMENTS = 1 << 16

layouts = st.sampled_from(list(LAYOUTS))
sizes = st.one_of(
    st.integers(1, 9),
    st.integers(0, 300),
    st.builds(lambda k, step: 2**k + step, st.integers(1, 15), st.integers(-1, 1)),
)


@st.composite
def shapes(draw, min_rank=1):
    """Also seeds PyTorch, so that an example's tensors are reproduced with it."""
    torch.manual_seed(draw(st.integers(0, 2**32)))
    shape = draw(st.lists(sizes, min_size=min_rank, max_size=4))
    while math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        shape[shape.index(max(shape))] //= 3
    return tuple(shape)


@st.composite
def shapes_and_dims(draw):
    shape = draw(shapes())
    return shape, draw(st.integers(-len(shape), len(shape) - 1))


@st.composite
def segment_problems(draw):
    """The shape of the rows, that of the table, the dim, and the ids."""
    shape, dim = draw(shapes_and_dims())
    table = list(shape)
    table[dim] = 1
    table[dim] = min(draw(sizes), MAX_ELEMENTS // max(math.prod(table), 1))
    kind, dtype = draw(st.sampled_from(list(ID_KINDS))), draw(st.sampled_from(INDEX_DTYPES))
    return shape, tuple(table), dim, make_ids(kind, shape[dim], table[dim], dtype)


def as_given(data, x, device):
    """x on the device, in any layout, and now and then expanded along a dim."""
    x = lay_out(x.to(device), data.draw(layouts, label="layout"))
    if x.numel() and data.draw(st.integers(0, 5), label="expanded if 5") == 5:
        return x.narrow(data.draw(st.integers(0, x.dim() - 1)), 0, 1).expand(x.shape)
    return x


def any_values(data, shape, dim, dtype):
    if not math.prod(shape):
        return torch.empty(shape, dtype=dtype)
    kind = data.draw(st.sampled_from([*KEY_KINDS, "mixed"]), label="keys")
    moved = torch.empty(shape, device="meta").movedim(dim, -1).shape
    keys = make_keys(kind, math.prod(moved[:-1]), shape[dim], dtype, "cpu")
    return keys.reshape(moved).movedim(-1, dim)


@given(st.data(), shapes_and_dims(), st.sampled_from(DTYPES), st.booleans())
def test_msort(device, data, problem, dtype, descending):
    shape, dim = problem
    x = as_given(data, any_values(data, shape, dim, dtype), device)
    checks.check_sort(x, dim, descending, data.draw(st.sampled_from(INDEX_DTYPES)))


@given(st.data(), shapes_and_dims(), st.sampled_from(FLOATS), st.sampled_from(INDEX_DTYPES))
def test_msort_backward_undoes_msort(device, data, problem, dtype, index_dtype):
    shape, dim = problem
    x = any_values(data, shape, dim, dtype).to(device)
    values, indices = bt.msort(x, dim, index_dtype=index_dtype)
    values, indices = (lay_out(t, data.draw(layouts)) for t in (values, indices))
    assert_same_bits(bt.msort_backward(values, indices, dim), x)


@given(st.data(), segment_problems(), st.sampled_from(NUMBERS))
def test_exact_reductions(device, data, problem, dtype):
    shape, table, dim, ids = problem
    rows = as_given(data, small_integers(shape, dtype), device)
    ids = as_given(data, ids, device)
    checks.check_sum(rows, ids, table[dim], dim)
    checks.check_prod(rows, ids, table[dim], dim)
    if dtype.is_floating_point:
        checks.check_mean(rows, ids, table[dim], dim)


@given(st.data(), segment_problems(), st.sampled_from(FLOATS))
def test_real_reductions(device, data, problem, dtype):
    shape, table, dim, ids = problem
    rows = lay_out(torch.randn(shape, dtype=dtype).to(device), data.draw(layouts))
    checks.check_sum(rows, ids, table[dim], dim, inexact=True)
    checks.check_softmax(rows, ids, table[dim], dim)


@given(st.data(), segment_problems(), st.sampled_from(FLOATS))
def test_a_deterministic_sum_of_a_view_has_the_bits_of_its_copy(device, data, problem, dtype):
    shape, table, dim, ids = problem
    view, ids = as_given(data, torch.randn(shape, dtype=dtype), device), ids.to(device)
    sums = [
        bt.segment_sum(x, ids, table[dim], dim=dim, deterministic=True)
        for x in (view, view.clone(memory_format=torch.contiguous_format))
    ]
    assert_same_bits(*sums)


@given(st.data(), segment_problems(), st.sampled_from(NUMBERS))
def test_extrema(device, data, problem, dtype):
    shape, table, dim, ids = problem
    rows = as_given(data, any_values(data, shape, dim, dtype), device)
    checks.check_extrema(rows, as_given(data, ids, device), table[dim], dim)


@given(st.data(), segment_problems(), st.sampled_from(NUMBERS), st.integers(-2, 2), st.booleans())
def test_index_add(device, data, problem, dtype, alpha, widens):
    shape, table, dim, ids = problem
    dst_dtype = torch.float32 if widens and dtype in HALVES else dtype
    dst = lay_out(small_integers(table, dst_dtype).to(device), data.draw(layouts))
    src = as_given(data, small_integers(shape, dtype), device)
    checks.check_index_add(dst, as_given(data, ids, device), src, dim, alpha=alpha)
    assert guards_intact(dst)


@given(st.data(), segment_problems(), st.sampled_from(NUMBERS))
def test_gathers(device, data, problem, dtype):
    _, table, dim, ids = problem
    ids = as_given(data, ids, device)
    checks.check_select(as_given(data, random_bits(table, dtype), device), ids, dim)
    if dtype.is_floating_point:
        grad = as_given(data, torch.randn(table, dtype=dtype), device)
        checks.check_mean_backward(grad, ids, dim)


@given(st.data(), shapes(min_rank=2), st.sampled_from(NUMBERS))
def test_trace(device, data, shape, dtype):
    checks.check_trace(as_given(data, small_integers(shape, dtype), device))


@given(st.data(), shapes(min_rank=0), st.sampled_from(DTYPES), layouts)
def test_fill(device, data, shape, dtype, layout):
    if dtype.is_floating_point:
        largest = torch.finfo(dtype).max
        values = st.floats(-largest, largest)
    else:
        info = torch.iinfo(torch.int64 if dtype == torch.bool else dtype)
        values = st.integers(info.min, info.max)
    value = data.draw(values)
    x = lay_out(random_bits(shape, dtype, device), layout)
    bt.fill_(x, value)
    assert_same_bits(x, torch.full(shape, value, dtype=dtype))
    assert guards_intact(x)
