"""An id for each element, restated as an id for each row of the flattened data."""

from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.arguments import checked_size
from .._core.ids import needs_int64
from .._core.native import native_op
from .._core.register import fake, sharding_rule, vmap_rule
from .._core.tracing import dispatch

_element_ids = native_op("_element_ids")
sharding_rule(_element_ids, "replicated")


def element_ids(index: Tensor, size: int) -> Tensor:
    """Each element's place in a flat ``[before, size, after]`` table, or -1 if it is skipped.

    ``index`` is ``[before, rows, after]``.
    """
    size = checked_size("scatter", "size", size)
    before, _, after = index.shape
    return dispatch(_element_ids, index, size, needs_int64(0, before * size * after))


@fake(_element_ids)
def _fake(index: Tensor, size: int, wide: bool) -> Tensor:
    checks.check_dtype("scatter", "index", index.dtype, checks.INDICES)
    return index.new_empty((index.numel(),), dtype=torch.int64 if wide else torch.int32)


@vmap_rule(_element_ids)
def _vmap(info: Any, in_dims: Any, index: Tensor, size: int, wide: bool) -> Any:
    index = index.movedim(in_dims[0], 0)
    samples, before, rows, after = index.shape
    ids = _element_ids(index.flatten(0, 1), size, True).view(samples, before * rows * after)
    starts = torch.arange(samples, device=index.device).unsqueeze(1) * (before * size * after)
    return (ids - starts).clamp(min=-1).to(torch.int64 if wide else torch.int32), 0
