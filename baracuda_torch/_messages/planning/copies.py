"""Copies of tensors that a backward pass needs, and that the program may overwrite before it."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.utils.weak import WeakIdKeyDictionary

from ..._core.torch_private import hidden_from_dynamo

# Comparing waits for the GPU, which only a large tensor repays.
_LEAST_SHARED_BYTES = 2**26
_AS_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}

# The memory of each tensor's last copy, while something else keeps that, and its stream.
_last_copies = WeakIdKeyDictionary()


class _InPlaceOf(Function):
    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, x: Tensor, equal: Tensor) -> Tensor:
        return equal.detach()

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


def no_view(x: Tensor) -> Tensor:
    """``x``, without autograd's rules for views, which refuse ``detach_`` and some writes."""
    return _InPlaceOf.apply(x, x.detach())


def copy_of(x: Tensor) -> Tensor:
    """A copy that nothing writes to. Layers that are given the same edge features share one."""
    if (x.is_cuda and x.nbytes < _LEAST_SHARED_BYTES) or not x.is_contiguous():
        return x.clone()
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return x.clone()
    stream = x.is_cuda and torch.cuda.current_stream(x.device)
    memory, its_stream = _last_copies.get(x, (lambda: None, None))
    if (storage := memory()) is not None and its_stream == stream and storage.nbytes() == x.nbytes:
        earlier = x.new_empty(0).set_(storage, 0, x.shape, x.stride())
        bits = _AS_INTEGERS[x.itemsize]
        # A version counter would miss a write through `.data`.
        if torch.equal(earlier.view(bits), x.detach().view(bits)):
            return _InPlaceOf.apply(x, earlier)
    copy = x.clone()
    _last_copies[x] = weakref.ref(copy.untyped_storage()), stream
    return copy
