"""One check for each operator: run it in every way that it can run, and compare with the reference.

`data` lies on the device under test, and `ids` on any. Sums are compared exactly unless the data
is marked `inexact`, so give them `small_integers`.
"""

import torch

import baracuda_torch as bt
from support import reference
from support.compare import accumulator_eps, assert_rounds_to, assert_same_bits, bits


def describe(name, data, **details):
    settings = ", ".join(f"{key}={value}" for key, value in details.items())
    return (
        f"{name} of {data.dtype} {tuple(data.shape)}, strides {data.stride()}, "
        f"offset {data.storage_offset()}, {settings}"
    )


def _assert_fresh(out, like, case, dtype=None):
    assert (out.dtype, out.device) == (dtype or like.dtype, like.device), case
    assert out.is_contiguous(), case


def check_sort(x, dim=-1, descending=False, index_dtype=torch.int64, note=""):
    case = describe("msort", x, dim=dim, descending=descending, indices=index_dtype, keys=note)
    expected_values, expected_indices = reference.sort(x, dim, descending)
    values, indices = bt.msort(x, dim, descending, index_dtype=index_dtype)
    assert_same_bits(indices, expected_indices.to(index_dtype), f"indices of {case}")
    assert_same_bits(values, expected_values, f"values of {case}")
    _assert_fresh(values, x, case)


def check_sort_backward(grad, indices, dim=-1):
    case = describe("msort_backward", grad, dim=dim, indices=indices.dtype)
    source = bits(grad)
    expected = source.new_empty(grad.shape).scatter_(dim, indices.long(), source).view(grad.dtype)
    assert_same_bits(bt.msort_backward(grad, indices, dim), expected, case)


def _ways(name, data, ids, segments, dim, note, has_flag=True):
    """Yields a description, the arguments that stand for the ids and their count, and options."""
    ids = ids.to(data.device)
    case = describe(name, data, dim=dim, segments=segments, ids=f"{note} {ids.dtype}")
    for options in ({"deterministic": False}, {"deterministic": True}) if has_flag else ({},):
        yield f"{case}, {options}", (ids, segments), options
    yield f"{case}, with Segments", (bt.Segments.from_ids(ids, segments),), {}


def _summing_slack(reduce, data, ids, segments, dim):
    """What adding in another order may change: a few roundings of the sum of the magnitudes."""
    magnitude = reduce(data.abs(), ids, segments, dim)
    return 8 * accumulator_eps(data.dtype) * magnitude


def _check_reduction(name, data, ids, segments, dim, note, formula=None, **tolerance):
    expected = (formula or getattr(reference, name))(data, ids, segments, dim)
    for case, grouping, options in _ways(name, data, ids, segments, dim, note):
        out = getattr(bt, name)(data, *grouping, dim=dim, **options)
        _assert_fresh(out, data, case)
        assert_rounds_to(out, expected, case, **tolerance)


def check_record(record, data, ids, segments, dim=0, note=""):
    """For the record of any operator with the arguments and the single result of `segment_sum`."""
    ulps = record.ulps(data, ids, segments, dim) if callable(record.ulps) else record.ulps
    _check_reduction(record.name, data, ids, segments, dim, note, record.reference, ulps=ulps)


def check_sum(data, ids, segments, dim=0, note="", inexact=False):
    slack = _summing_slack(reference.segment_sum, data, ids, segments, dim) if inexact else 0
    _check_reduction("segment_sum", data, ids, segments, dim, note, ulps=inexact / 2, slack=slack)


def check_mean(data, ids, segments, dim=0, note="", inexact=False):
    slack = _summing_slack(reference.segment_mean, data, ids, segments, dim) if inexact else 0
    _check_reduction("segment_mean", data, ids, segments, dim, note, ulps=1, slack=slack)


def softmax_ulps(data, ids, segments, dim=0):
    """For each element: a few roundings, those of its exponent, and those of its segment's sum."""
    if data.element_size() == 2:
        return 1
    exponent = -reference.segment_softmax(data, ids, segments, dim).log()
    lengths = reference.segment_sum(torch.ones(data.shape), ids, segments, dim)
    # A running sum of n equal terms drifts by up to n / 4 ulps. Kernels add 2048 in a row at most.
    drift = reference.index_select(lengths, dim, ids).clamp(max=2048) / 4
    return 6 + 2 * exponent.nan_to_num(0, 0, 0) + drift


def check_softmax(data, ids, segments, dim=0, note=""):
    ulps = softmax_ulps(data, ids, segments, dim)
    _check_reduction("segment_softmax", data, ids, segments, dim, note, ulps=ulps)


def check_prod(data, ids, segments, dim=0, note=""):
    """Takes the signs of `data`, with a few doubled, so that products are exact and finite."""
    factors = data.sign()
    factors.narrow(dim, 0, min(data.shape[dim], 12)).mul_(2)
    expected = reference.segment_prod(factors, ids, segments, dim)
    ids = ids.to(data.device)
    grouping = torch.ops.baracuda._group(ids, segments, False)
    for grouped, deterministic in (None, False), (None, True), (grouping, True):
        case = describe("_segment_prod", factors, dim=dim, segments=segments, ids=note)
        out = torch.ops.baracuda._segment_prod(factors, ids, segments, dim, grouped, deterministic)
        assert_rounds_to(out, expected, f"{case}, {deterministic=}, grouped={grouped is not None}")


def check_extrema(data, ids, segments, dim=0, note=""):
    for name, largest in ("segment_max", True), ("segment_min", False):
        expected = reference.segment_extremum(data, ids, segments, dim, largest=largest)
        for case, grouping, _ in _ways(name, data, ids, segments, dim, note, has_flag=False):
            values, indices = getattr(bt, name)(data, *grouping, dim=dim)
            _assert_fresh(values, data, case)
            assert_same_bits(indices, expected[1], f"indices of {case}")
            assert_rounds_to(values, expected[0], f"values of {case}")
            alone = getattr(bt, name)(data, *grouping, dim=dim, return_indices=False)
            assert_same_bits(alone, values, f"values alone of {case}")


def check_mean_backward(grad, ids, dim=0, note=""):
    expected = reference.segment_mean_backward(grad, ids, dim)
    ways = _ways("segment_mean_backward", grad, ids, grad.shape[dim], dim, note, has_flag=False)
    for case, grouping, _ in ways:
        out = bt.segment_mean_backward(grad, grouping[0], dim=dim)
        _assert_fresh(out, grad, case)
        assert_rounds_to(out, expected, case, ulps=1)


def check_select(table, ids, dim=0, note=""):
    expected = reference.index_select(bits(table), dim, ids)
    expected = expected.to(bits(table).dtype).view(table.dtype)
    ways = _ways("index_select", table, ids, table.shape[dim], dim, note, has_flag=False)
    for case, grouping, _ in ways:
        out = bt.index_select(table, dim, grouping[0])
        _assert_fresh(out, table, case)
        assert_same_bits(out, expected, case)


def check_index_add(dst, ids, src, dim=0, note="", alpha=1):
    """Out of place and then in place, which leaves the result in `dst`."""
    before = dst.clone()
    expected = reference.index_add(dst, dim, ids, src, alpha)
    name = f"index_add(alpha={alpha}) into {dst.dtype} with strides {dst.stride()}"
    for case, grouping, options in _ways(name, src, ids, dst.shape[dim], dim, note):
        dst.copy_(before)
        out = bt.index_add(dst, dim, grouping[0], src, alpha=alpha, **options)
        _assert_fresh(out, dst, case)
        assert_rounds_to(out, expected, case)
        assert_same_bits(dst, before, f"dst after {case}")
        assert bt.index_add_(dst, dim, grouping[0], src, alpha=alpha, **options) is dst
        assert_rounds_to(dst, expected, f"in-place {case}")


def check_trace(x):
    case = describe("trace", x)
    out = bt.trace(x)
    _assert_fresh(out, x, case, x.dtype if x.is_floating_point() else torch.int64)
    assert_rounds_to(out, reference.trace(x), case)
