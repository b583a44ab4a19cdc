"""One list of small programs, run by the tests of every PyTorch mode.

A case is ``case(api, x, table, ids)``: ``x`` has a row for each id and ``table`` one for each
segment. It runs on any of ``APIS``, and on ``Dense``, which gives the expected values.
"""

import pytest
import torch

import baracuda_torch as bt
from baracuda_torch._ops.segment_product import segment_prod

ops = torch.ops.baracuda


def membership(ids, size):
    """[size, rows]: whether a row belongs to a segment."""
    return torch.arange(size, device=ids.device).unsqueeze(1) == ids.reshape(-1)


def mix(weights, x, dim):
    return torch.tensordot(weights.to(x.dtype), torch.atleast_1d(x), ([1], [dim])).movedim(0, dim)


def shares(ids, size):
    member = membership(ids, size).double()
    return member / member.sum(1, keepdim=True).clamp(min=1)


def by_segment(data, ids, size, dim, filler):
    """[..., size, rows]: each segment's rows, with ``filler`` for the others; and the mask."""
    member = membership(ids, size)
    return torch.where(
        member, torch.atleast_1d(data).movedim(dim, -1).unsqueeze(-2), filler
    ), member


class Dense:
    """The operators as dense PyTorch formulas, which PyTorch differentiates by itself."""

    @staticmethod
    def msort(x, dim=-1, descending=False, index_dtype=None):
        return torch.sort(x, dim=dim, descending=descending, stable=True)

    @staticmethod
    def msort_backward(grad, indices, dim=-1):
        return grad.gather(dim, indices.argsort(dim))

    @staticmethod
    def index_add(dst, dim, index, src, alpha=1, deterministic=None):
        return dst + alpha * mix(membership(index, dst.shape[dim]), src, dim)

    @staticmethod
    def index_add_(dst, dim, index, src, alpha=1, deterministic=None):
        dst.copy_(Dense.index_add(dst, dim, index, src, alpha))

    @staticmethod
    def index_select(x, dim, index, deterministic=None):
        return mix(membership(index, x.shape[dim]).T, x, dim)

    @staticmethod
    def segment_sum(data, ids, size, dim=0, deterministic=None):
        return mix(membership(ids, size), data, dim)

    @staticmethod
    def segment_mean(data, ids, size, dim=0, deterministic=None):
        return mix(shares(ids, size), data, dim)

    unsorted_segment_mean = segment_mean

    @staticmethod
    def segment_mean_backward(grad, ids, dim=0):
        return mix(shares(ids, grad.shape[dim]).T, grad, dim)

    @staticmethod
    def segment_max(data, ids, size, dim=0):
        padded, member = by_segment(data, ids, size, dim, -torch.inf)
        values, indices = padded.max(-1)
        filled = member.any(1)
        values, indices = torch.where(filled, values, 0), torch.where(filled, indices, -1)
        return values.movedim(-1, dim), indices.movedim(-1, dim)

    @staticmethod
    def segment_min(data, ids, size, dim=0):
        values, indices = Dense.segment_max(-data, ids, size, dim)
        return -values, indices

    @staticmethod
    def segment_softmax(data, ids, size, dim=0, deterministic=None):
        padded, member = by_segment(data, ids, size, dim, -1e4)
        weights = (padded - padded.logsumexp(-1, keepdim=True)).exp() * member
        return weights.sum(-2).movedim(-1, dim).reshape(data.shape)

    @staticmethod
    def segment_prod(data, ids, size, dim):
        first, *factors = by_segment(data, ids, size, dim, 1.0)[0].unbind(-1)
        for factor in factors:
            first = first * factor
        return first.movedim(-1, dim)

    @staticmethod
    def trace(x):
        return x.diagonal(0, -2, -1).sum(-1)

    @staticmethod
    def fill_(x, value):
        x.fill_(value)

    full = staticmethod(torch.full)


class Grouped:
    """The functions, with a ``Segments`` built on the spot in place of the ids."""

    def __getattr__(self, name):
        function = getattr(bt, name)

        def by_table(table, dim, ids, *args, **options):
            segments = bt.Segments.from_ids(ids, table.shape[dim])
            return function(table, dim, segments, *args, **options)

        def backward(grad, ids, dim=0):
            return function(grad, bt.Segments.from_ids(ids, grad.shape[dim]), dim=dim)

        def by_count(data, ids, size, **options):
            return function(data, bt.Segments.from_ids(ids, size), **options)

        if name == "segment_mean_backward":
            return backward
        return by_table if "index" in name else by_count if "segment" in name else function


def both(values_and_indices):
    """One tensor that changes if either output does."""
    values, indices = values_and_indices
    return values + indices


def unsort(api, x, table, ids):
    order = ids.argsort(stable=True).unsqueeze(1).expand_as(x)
    return api.msort_backward(x, order, 0)


def add_in_place(api, x, table, ids):
    dst = table * 2 + ids[0] * x[0, 0]  # Batched whenever any input is.
    api.index_add_(dst, 0, ids, x, alpha=-0.5)
    return dst


def add_into_view(api, x, table, ids):
    base = torch.cat([table, table], 1) + ids[0] * x[0, 0]
    api.index_add_(base[:, ::2].T, 1, ids, x.T)
    return base


def add_into_constant(api, x, table, ids):
    dst = torch.ones_like(table) + ids[0] * x.detach()[0, 0].sign()
    api.index_add_(dst, 0, ids, x, alpha=3)
    return dst


def add_constant_in_place(api, x, table, ids):
    dst = (table * (ids[0] + 2)).clone()  # A product's second tangent is read-only in PyTorch.
    api.index_add_(dst, 0, ids, torch.ones(x.shape, dtype=x.dtype, device=x.device))
    return dst


def fill(api, x, table, ids):
    y = x.clone()
    api.fill_(y, 2)
    return y * x


def fill_view(api, x, table, ids):
    y = x.clone()
    api.fill_(y[:, 1], -1.5)
    return y


def product(api, x, table, ids):
    function = Dense.segment_prod if api is Dense else segment_prod
    return function(x, ids, table.shape[0], 0)


CASES = {
    "msort": lambda m, x, t, i: both(m.msort(x)),
    "msort_dim0": lambda m, x, t, i: both(m.msort(x, 0, True, index_dtype=torch.int32)),
    "msort_backward": unsort,
    "index_add": lambda m, x, t, i: m.index_add(t, 0, i, x),
    "index_add_alpha": lambda m, x, t, i: m.index_add(t.T, -1, i, x.T, alpha=2.5),
    "index_add_": add_in_place,
    "index_add_view": add_into_view,
    "index_add_into_constant": add_into_constant,
    "index_add_of_constant": add_constant_in_place,
    "index_select": lambda m, x, t, i: m.index_select(t, 0, i),
    "index_select_dim1": lambda m, x, t, i: m.index_select(t.T, 1, i.int(), deterministic=True),
    "segment_sum": lambda m, x, t, i: m.segment_sum(x, i, t.shape[0]),
    "segment_mean": lambda m, x, t, i: m.segment_mean(x.T, i.int(), t.shape[0], dim=-1),
    "unsorted_segment_mean": lambda m, x, t, i: m.unsorted_segment_mean(
        x, i, t.shape[0], deterministic=True
    ),
    "segment_mean_backward": lambda m, x, t, i: m.segment_mean_backward(t.T, i, dim=1),
    "segment_max": lambda m, x, t, i: both(m.segment_max(x, i, t.shape[0])),
    "segment_min": lambda m, x, t, i: both(m.segment_min(x.T, i, t.shape[0], dim=1)),
    "segment_softmax": lambda m, x, t, i: m.segment_softmax(x, i, t.shape[0]),
    "segment_prod": product,
    "trace": lambda m, x, t, i: m.trace(x),
    "trace_batched": lambda m, x, t, i: m.trace(x.unsqueeze(1) * t),
    "fill_": fill,
    "fill_view": fill_view,
    "full": lambda m, x, t, i: x * m.full(x.shape, 1.5, dtype=x.dtype, device=x.device),
}

# 0-dim data and ids. They take the inputs of CASES, and use the first element of each.
SCALAR_CASES = {
    "scalar_msort": lambda m, x, t, i: both(m.msort(x[0, 0])),
    "scalar_index_add": lambda m, x, t, i: m.index_add(t[:, 0], 0, i[0], x[0, 0]),
    "scalar_index_select": lambda m, x, t, i: m.index_select(t, 0, i[0]),
    "scalar_segment_sum": lambda m, x, t, i: m.segment_sum(x[0, 0], i[0], 3),
    "scalar_segment_mean": lambda m, x, t, i: m.segment_mean(x[0, 0], i[:1], 3),
    "scalar_segment_max": lambda m, x, t, i: both(m.segment_max(x[0, 0], i[0], 3)),
    "scalar_segment_softmax": lambda m, x, t, i: m.segment_softmax(x[0, 0], i[0], 3),
}

APIS = {"function": bt, "op": ops, "segments": Grouped()}

every_api = pytest.mark.parametrize("api", APIS.values(), ids=APIS)
every_case = pytest.mark.parametrize(
    "case",
    [
        pytest.param(
            lambda *inputs, case=case, api=api, dense=False: case(Dense if dense else api, *inputs),
            id=f"{name}-{api_name}",
        )
        for name, case in (CASES | SCALAR_CASES).items()
        for api_name, api in APIS.items()
        if api_name != "segments" or "segment" in name or "index" in name
    ],
)


def every_output(api, x, table, ids):
    """All cases in one program, for the modes that are slow to start."""
    return [case(api, x, table, ids) for case in CASES.values()]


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


def check_mode(mode, case, *inputs):
    """``mode(program, *inputs)`` must give what it gives for the dense formula."""
    expected = mode(lambda *args: case(*args, dense=True), *inputs)
    torch.testing.assert_close(mode(case, *inputs), expected)


def check_program(program, *inputs):
    """``program`` must have the values and gradients of ``every_output``."""
    expected = outputs_and_gradients(lambda *args: every_output(Dense, *args), *inputs)
    torch.testing.assert_close(outputs_and_gradients(program, *inputs), expected)
