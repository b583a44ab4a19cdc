"""PyTorch's rules where ours differ, for the hooks that need them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.native import ops
from .._ops.segments import Segments, needs_int64

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
ID_DTYPES = (torch.int64, torch.int32)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# What the graph operators do with an id out of range: refuse it, or first count a negative one
# from the end, as `x[ids]` does.
STRICT, WRAP = 1, 2

# For `in_plain_eager_mode`.
NEEDS = ("torch:_C._dispatch_tls_local_include_set", "torch:autograd.forward_ad._current_level")


def in_plain_eager_mode() -> bool:
    """Whether no tracer, dispatch mode, ``torch.func`` transform or forward AD is at work."""
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    return not keys & _MODE_BITS and torch.autograd.forward_ad._current_level < 0


_MODE_BITS = ~(
    torch.DispatchKeySet(torch.DispatchKey.BackendSelect).add(torch.DispatchKey.ADInplaceOrView)
).raw_repr()


def known_to_be_bad(ids: Tensor, size: int) -> bool:
    """Whether PyTorch would raise at once for these ids. On a GPU our kernels assert, as its do."""
    if ids.is_cuda or not ids.numel():
        return False
    least, most = ids.aminmax()
    return int(least) < 0 or int(most) >= size


def strict_segments(ids: Tensor, size: int) -> Segments:
    """``ids`` grouped, with a bad one refused. The result holds no copy of them."""
    grouping = ops._checked_group(ids, size, needs_int64(ids.shape[0], size), False)
    return Segments(ids, grouping, size)


def repeated_ids(index: Tensor, dim: int) -> Tensor | None:
    """The 1-D ids, if ``index`` only repeats them along every dim but ``dim``."""
    shape, strides = index.shape, index.stride()
    for other, stride in enumerate(strides):
        if stride and other != dim and shape[other] != 1:
            return None
    return index if len(shape) == 1 else index.as_strided((shape[dim],), (strides[dim],))


def weight_dims(factor: Sequence[object], rows: Sequence[object]) -> int | None:
    """How many leading dims ``factor`` shares with ``rows``, if it has 1s for all the others."""
    if len(factor) != len(rows):
        return None
    dims = len(factor)
    while dims > 1 and factor[dims - 1] == 1:
        dims -= 1
    return dims if tuple(factor[:dims]) == tuple(rows[:dims]) else None


def autocast_sum_dtype(x: Tensor, dtype: torch.dtype) -> torch.dtype:
    """On a GPU, autocast runs ``sum`` and ``exp`` in float32."""
    widens = x.is_cuda and torch.is_autocast_enabled("cuda")
    return torch.promote_types(dtype, torch.float32) if widens else dtype
