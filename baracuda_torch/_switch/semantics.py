"""PyTorch's rules where ours differ, for the hooks that need them."""

import torch
from torch import Tensor

from .._core.ids import needs_int64
from .._core.native import ops
from .._ops.segments import Segments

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
