"""Plain, wide-precision statements of each operator.

Segment results come back on the CPU as float64 or int64, whatever went in.
"""

import math

import torch

from support.compare import bits


def widen(x):
    return x.detach().cpu().to(torch.float64 if x.is_floating_point() else torch.int64)


def sort(x, dim=-1, descending=False):
    """What the CPU's stable sort gives, on the device of x."""
    keys = x
    if x.is_cuda and x.numel() <= 1 << 16:
        keys = x.cpu()
    elif x.is_cuda and x.is_floating_point():
        # PyTorch's GPU sort agrees with its CPU sort once there is one NaN and one zero.
        keys = x.double()
        keys = keys.masked_fill(keys.isnan(), math.nan).masked_fill(keys == 0, 0.0)
    elif x.is_cuda:
        keys = x.long()
    indices = torch.sort(keys, dim=dim, descending=descending, stable=True).indices.to(x.device)
    return bits(x).gather(dim, indices).view(x.dtype), indices


def _as_rows(data, dim):
    """A [rows, columns] matrix, and the function that gives a result the dims of `data`."""
    moved = widen(data).movedim(dim, 0)
    rest = moved.shape[1:]
    matrix = moved.reshape(len(moved), math.prod(rest)).contiguous()
    return matrix, lambda result: result.reshape(len(result), *rest).movedim(0, dim)


def _with_spare_segment(ids, num_segments):
    """Sends skipped ids to one more segment, which the caller drops."""
    ids = widen(ids).reshape(-1)
    return ids.masked_fill((ids < 0) | (ids >= num_segments), num_segments)


def _reduce(rows, ids, num_segments, how, start):
    out = rows.new_full((num_segments + 1, rows.shape[1]), start)
    return out.scatter_reduce_(0, ids[:, None].expand_as(rows), rows, how)


def _counts(ids, num_segments):
    return torch.bincount(ids, minlength=num_segments + 1)[:, None]


def segment_sum(data, ids, num_segments, dim=0):
    rows, restore = _as_rows(data, dim)
    ids = _with_spare_segment(ids, num_segments)
    return restore(_reduce(rows, ids, num_segments, "sum", 0)[:-1])


def segment_prod(data, ids, num_segments, dim=0):
    rows, restore = _as_rows(data, dim)
    ids = _with_spare_segment(ids, num_segments)
    return restore(_reduce(rows, ids, num_segments, "prod", 1)[:-1])


def _divide_by_counts(table, ids, dim):
    rows, restore = _as_rows(table, dim)
    counts = _counts(_with_spare_segment(ids, len(rows)), len(rows))
    return restore(rows / counts[:-1].clamp(min=1))


def segment_mean(data, ids, num_segments, dim=0):
    return _divide_by_counts(segment_sum(data, ids, num_segments, dim), ids, dim)


def segment_extremum(data, ids, num_segments, dim=0, *, largest):
    rows, restore = _as_rows(data, dim)
    ids = _with_spare_segment(ids, num_segments)
    floating = rows.is_floating_point()
    scores = rows if largest else -rows if floating else ~rows
    best = _reduce(scores, ids, num_segments, "amax", -math.inf if floating else -(2**63))
    wins = (scores == best[ids]) | scores.isnan()
    none = len(rows)
    candidates = torch.where(wins, torch.arange(none)[:, None], none)
    first = _reduce(candidates, ids, num_segments, "amin", none)[:-1]
    values = torch.cat([rows, rows.new_zeros(1, rows.shape[1])]).gather(0, first)
    return restore(values), restore(first.masked_fill(first == none, -1))


def segment_softmax(data, ids, num_segments, dim=0):
    rows, restore = _as_rows(data, dim)
    ids = _with_spare_segment(ids, num_segments)
    peak = _reduce(rows, ids, num_segments, "amax", -math.inf)[ids]
    weights = (rows - peak).exp()
    # The leading bits add up exactly, so this sum is better than a float64 kernel's.
    leading = (weights * 2**26).round() / 2**26
    totals = sum(_reduce(w, ids, num_segments, "sum", 0) for w in (leading, weights - leading))
    out = weights / totals[ids]
    return restore(out.masked_fill((peak == -math.inf) | (ids == num_segments)[:, None], 0))


def index_add(dst, dim, index, src, alpha=1):
    return widen(dst) + alpha * segment_sum(src, index, dst.shape[dim], dim)


def index_select(x, dim, index):
    rows, restore = _as_rows(x, dim)
    padded = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    return restore(padded[_with_spare_segment(index, len(rows))])


def segment_mean_backward(grad, ids, dim=0):
    return index_select(_divide_by_counts(grad, ids, dim), dim, ids)


def trace(x):
    return widen(x.diagonal(dim1=-2, dim2=-1)).sum(-1)
