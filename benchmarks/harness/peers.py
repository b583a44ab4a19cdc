"""The ways to do a segment operation in plain PyTorch. All work along dim 0."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


def along_rows(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.dim() - 1))


def spread(ids: Tensor, data: Tensor) -> Tensor:
    return along_rows(ids, data).expand_as(data)


def index_add_(dst: Tensor, ids: Tensor, data: Tensor) -> Tensor:
    return dst.index_add_(0, ids, data)


def scatter_add_(dst: Tensor, ids: Tensor, data: Tensor) -> Tensor:
    return dst.scatter_add_(0, spread(ids, data), data)


def scatter_reduce_(dst: Tensor, ids: Tensor, data: Tensor) -> Tensor:
    return dst.scatter_reduce_(0, spread(ids, data), data, "sum")


def zeros_for(data: Tensor, segments: int) -> Tensor:
    return data.new_zeros(segments, *data.shape[1:])


def scatter_sum(data: Tensor, ids: Tensor, segments: int) -> Tensor:
    return scatter_add_(zeros_for(data, segments), ids, data)


def index_add_sum(data: Tensor, ids: Tensor, segments: int) -> Tensor:
    return index_add_(zeros_for(data, segments), ids, data)


def counts(data: Tensor, ids: Tensor, segments: int) -> Tensor:
    """Rows per segment, at least 1, as PyTorch Geometric counts them: in the dtype of `data`."""
    count = data.new_zeros(segments).scatter_add_(0, ids, data.new_ones(ids.shape))
    return along_rows(count.clamp(min=1), data)


def scatter_mean(data: Tensor, ids: Tensor, segments: int) -> Tensor:
    return scatter_sum(data, ids, segments) / counts(data, ids, segments)


def index_add_mean(data: Tensor, ids: Tensor, segments: int) -> Tensor:
    return index_add_sum(data, ids, segments) / counts(data, ids, segments)


def reduce_mean(data: Tensor, ids: Tensor, segments: int) -> Tensor:
    out = zeros_for(data, segments)
    return out.scatter_reduce_(0, spread(ids, data), data, "mean", include_self=False)


def reduce_amax(data: Tensor, ids: Tensor, segments: int) -> Tensor:
    out = zeros_for(data, segments)
    return out.scatter_reduce_(0, spread(ids, data), data, "amax", include_self=False)


def index_select(table: Tensor, ids: Tensor) -> Tensor:
    return table.index_select(0, ids)


def subscript(table: Tensor, ids: Tensor) -> Tensor:
    return table[ids]


def mean_backward(grad: Tensor, ids: Tensor) -> Tensor:
    return (grad / counts(grad, ids, len(grad))).index_select(0, ids)


def softmax_recipe(data: Tensor, ids: Tensor, segments: int) -> Tensor:
    exp = (data - reduce_amax(data.detach(), ids, segments).index_select(0, ids)).exp()
    return exp / scatter_sum(exp, ids, segments).index_select(0, ids)


def deterministically(function: Callable[..., Tensor], *args: Any) -> Tensor:
    # That mode also fills every new tensor with NaN, which is no part of the peer's job.
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.use_deterministic_algorithms(True)
    try:
        return function(*args)
    finally:
        torch.use_deterministic_algorithms(False)


def call_compiled(function: Callable[..., Tensor], *args: Any) -> Tensor:
    return _compile(function)(*args)


@cache
def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Specialised for each shape. With fullgraph, too many shapes raise instead of going eager."""
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    dynamo.recompile_limit = 64
    inductor.compile_threads = 1  # a pool's start-up would compete with the timings
    inductor.autotune_local_cache = False  # tune on an idle GPU, not while compiling ahead
    return torch.compile(function, fullgraph=True, dynamic=False)
