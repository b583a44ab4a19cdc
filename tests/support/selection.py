"""References and checks for selection, and for order inside segments. All are read off a sort."""

import math

import torch

import baracuda_torch as bt
from support import reference
from support.checks import describe
from support.compare import accumulator_eps, assert_rounds_to, assert_same_bits, bits

INTERPOLATIONS = ["linear", "lower", "higher", "midpoint", "nearest"]


def _take(x, dim, indices):
    """`x.gather`, which keeps every bit, and gives 0 for index -1."""
    if x.shape[dim] == 0:
        return x.new_zeros(indices.shape)
    return bits(x).gather(dim, indices.clamp(min=0)).masked_fill(indices < 0, 0).view(x.dtype)


def topk(x, k, dim=-1, largest=True, sorted=True, index_dtype=torch.int64):
    values, indices = reference.sort(x, dim, largest)
    return values.narrow(dim, 0, k), indices.narrow(dim, 0, k).to(index_dtype)


def _at_ranks(x, dim, ranks, keepdim):
    indices = reference.sort(x, dim)[1].gather(dim, ranks)
    pair = _take(x, dim, indices), indices
    return pair if keepdim else tuple(part.squeeze(dim) for part in pair)


def _numbers(x, dim):
    return (~x.isnan()).sum(dim, keepdim=True)


def kthvalue(x, k, dim=-1, keepdim=False):
    return _at_ranks(x, dim, torch.full_like(_numbers(x, dim), k - 1), keepdim)


def median(x, dim, keepdim=False):
    numbers = _numbers(x, dim)
    ranks = torch.where(numbers < x.shape[dim], numbers, (numbers - 1) // 2)
    return _at_ranks(x, dim, ranks, keepdim)


def nanmedian(x, dim, keepdim=False):
    return _at_ranks(x, dim, (_numbers(x, dim) - 1).clamp(min=0) // 2, keepdim)


def _between(read, numbers, q, interpolation):
    """The quantile of `numbers` keys, from `read(ranks)`, in float64."""
    place = q * (numbers - 1).clamp(min=0).double()
    rounding = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
    place = rounding.get(interpolation, torch.clone)(place)
    low, high = read(place.floor().long()).double(), read(place.ceil().long()).double()
    weight = place.frac() if interpolation != "midpoint" else place.frac().sign() / 2
    return torch.where((weight == 0) | (low == high), low, low * (1 - weight) + high * weight)


def quantile(x, q, dim=None, keepdim=False, *, interpolation="linear", skips_nan=False):
    if isinstance(q, torch.Tensor):
        options = {"interpolation": interpolation, "skips_nan": skips_nan}
        results = [quantile(x, one, dim, keepdim, **options) for one in q.reshape(-1).tolist()]
        return torch.stack(results) if q.dim() else results[0]
    rows, along = (x.flatten(), 0) if dim is None else (x, dim)
    values, numbers = reference.sort(rows, along)[0], _numbers(rows, along)
    result = _between(lambda ranks: _take(values, along, ranks), numbers, q, interpolation)
    if not skips_nan:
        result = result.masked_fill(numbers < rows.shape[along], math.nan)
    if not keepdim:
        return result.squeeze(along)
    return result.reshape([1] * x.dim()) if dim is None else result


def nanquantile(*args, **options):
    return quantile(*args, **options, skips_nan=True)


def _along(list_, x, dim):
    """A 1-D tensor laid along `dim`, and repeated over the other dims of `x`."""
    shape = list(x.shape)
    shape[dim] = len(list_)
    return list_.reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim())).expand(shape)


def _buckets(ids, size):
    """Each row's segment, with `size` for a skipped one; and each segment's start and length."""
    ids = torch.where((ids >= 0) & (ids < size), ids.long(), size)
    counts = torch.bincount(ids, minlength=size + 1)[:size]
    return ids, counts.cumsum(0) - counts, counts


def segment_sort(data, ids, size, *, dim=0, descending=False):
    ids = _along(_buckets(ids, size)[0], data, dim)
    keys = bits(data).masked_fill(ids == size, 0).view(data.dtype)
    by_key = reference.sort(keys, dim, descending)[1]
    indices = by_key.gather(dim, ids.gather(dim, by_key).sort(dim=dim, stable=True).indices)
    return _take(data, dim, indices), indices


def segment_topk(data, ids, size, *, dim=0, k, largest=True):
    _, starts, counts = _buckets(ids, size)
    ranks = torch.arange(k, device=data.device)
    places = torch.where(ranks < counts[:, None], starts[:, None] + ranks, -1).flatten()
    places = _along(places, data, dim)
    order = segment_sort(data, ids, size, dim=dim, descending=largest)[1]
    indices = _take(order, dim, places).masked_fill(places < 0, -1)
    return _take(data, dim, indices).unflatten(dim, (size, k)), indices.unflatten(dim, (size, k))


def _sorted_segments(data, ids, size, dim):
    """A reader of each segment's ranks, and its counts of rows and of numbers."""
    buckets, starts, counts = _buckets(ids, size)
    values = segment_sort(data, ids, size, dim=dim)[0]
    starts, counts = _along(starts, data, dim), _along(counts, data, dim)
    numbers = _along(buckets.new_zeros(size + 1), data, dim).clone()
    numbers = numbers.index_add_(dim, buckets, (~data.isnan()).long()).narrow(dim, 0, size)
    return lambda r: _take(values, dim, torch.where(counts > 0, starts + r, -1)), counts, numbers


def segment_median(data, ids, size, *, dim=0):
    read, counts, numbers = _sorted_segments(data, ids, size, dim)
    return read(torch.where(numbers < counts, numbers, (counts - 1) // 2))


def segment_quantile(data, ids, size, *, dim=0, q, interpolation="linear"):
    read, counts, numbers = _sorted_segments(data, ids, size, dim)
    return _between(read, counts, q, interpolation).masked_fill(numbers < counts, math.nan)


def segment_cumsum(data, ids, size, *, dim=0, exclusive=False, reverse=False):
    """In float64 or int64, by doubling: no sum ever holds a term of another segment."""
    ids, order = _buckets(ids, size)[0].sort(stable=True)
    ids, order = (ids.flip(0), order.flip(0)) if reverse else (ids, order)
    wide = torch.float64 if data.is_floating_point() else torch.int64
    sums = data.movedim(dim, -1).to(wide)[..., order]

    def shifted(step):
        earlier = torch.zeros_like(sums)
        earlier[..., step:] = torch.where(ids[step:] == ids[:-step], sums[..., :-step], 0)
        return earlier

    sums = shifted(1) if exclusive else sums
    for level in range(max(len(ids) - 1, 0).bit_length()):
        sums = sums + shifted(2**level)
    return sums.masked_fill(ids == size, 0)[..., order.argsort()].movedim(-1, dim)


def _case(name, x, args, options):
    shown = [tuple(a.shape) if isinstance(a, torch.Tensor) else a for a in args]
    return describe(name, x, arguments=shown, **options)


def check(name, x, *args, **options):
    """An operator that only picks entries gives the bits of its reference."""
    actual, expected = getattr(bt, name)(x, *args, **options), globals()[name](x, *args, **options)
    case = _case(name, x, args, options)
    if isinstance(expected, tuple):
        assert_same_bits(actual.indices, expected[1], f"indices of {case}")
        actual, expected = actual.values, expected[0]
    assert_same_bits(actual, expected, f"values of {case}")


def check_blend(name, x, *args, **options):
    """A quantile is within a rounding of its reference, or of the two entries that make it."""
    call = globals()[name]
    actual, expected = getattr(bt, name)(x, *args, **options), call(x, *args, **options)
    ends = [call(x, *args, **{**options, "interpolation": end}) for end in ("lower", "higher")]
    slack = 2 * accumulator_eps(torch.float64) * torch.maximum(*map(torch.abs, ends))
    assert actual.dtype == (x.dtype if x.is_floating_point() else torch.float64)
    case = _case(name, x, args, options)
    assert_rounds_to(actual, expected.cpu(), case, ulps=1, slack=slack.nan_to_num(0, 0).cpu())


def check_cumsum(data, *args, **options):
    """For data whose sums are exact in float32."""
    actual, expected = (
        bt.segment_cumsum(data, *args, **options),
        segment_cumsum(data, *args, **options),
    )
    assert actual.dtype == data.dtype
    assert_rounds_to(actual, expected.cpu(), _case("segment_cumsum", data, args, options))


def ids_of_lengths(lengths, shuffled=True, skipped=0):
    """Ids that give the segments these lengths, and `skipped` more that are out of range."""
    ids = torch.repeat_interleave(torch.tensor([*lengths, skipped]))
    ids = torch.where(ids < len(lengths), ids, -1)
    return ids[torch.randperm(len(ids))] if shuffled else ids


def variant(shape, dtype, device, first=0, count=0):
    """The kernel that takes `count` ranks along dim 1 of a 3-D shape; a count of 0 is a median."""
    index = torch.cuda.current_device() if device == "cuda" else -1
    plan = torch.ops.baracuda._select_plan([*shape, first, count], dtype, index, False, None, None)
    return torch.ops.baracuda._variant_names().split(",")[plan[0]]
