"""The hook on PyTorch's operators: a Python kernel at the last dispatch key before the device's.

Autograd, autocast, modes and subclasses have all had their turn by then, so PyTorch's own gradient
formulas stay, and the calls that they make come here too, on any thread.

A route takes the device's name and the operator's arguments. It returns the result, or a string
that says why the call stays with PyTorch.
"""

import threading
from contextlib import ExitStack
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet
from torch.overrides import has_torch_function

from ..._core.native import Call
from ..._core.torch_private import hidden_from_dynamo
from .. import report, settings
from . import indexing, ordering, quantile

NEEDS = (
    "torch:_C.DisableTorchFunction",
    "torch:_C._set_deterministic_algorithms",
    "torch:library.Library._destroy",
    "torch:ops.aten.sort.stable._handle.redispatch_boxed",
    *quantile.NEEDS,
)

# The flag is one for the whole process, so threads take turns to borrow it.
_flag_lock = threading.RLock()


_undo = ExitStack()


def follow() -> None:
    _undo.close()
    if settings.enabled:
        install(_undo)


def install(undo: ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    for name, route in (indexing.ROUTES | ordering.ROUTES).items():
        operator, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, operator, None), overload or "default", None)
        if op is None:
            report.note(f"{name} is not routed: this release of PyTorch has no such operator.")
        else:
            kernel = _kernel(operator, op, route, name in indexing.SUMS)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    quantile.install(library)


def _kernel(name: str, op: Any, route: Call, may_sum: bool) -> Call:
    redispatch = op._handle.redispatch_boxed
    here = DispatchKeySet(DispatchKey.BackendSelect)
    on_device = {"cpu": DispatchKeySet(DispatchKey.CPU), "cuda": DispatchKeySet(DispatchKey.CUDA)}
    dense = {(keys | here).raw_repr(): (device, keys) for device, keys in on_device.items()}
    routed, declined = report.tally(name, "routed"), report.tally(name, "declined")

    @hidden_from_dynamo
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        found = dense.get(keys.raw_repr())
        if found is None:
            if not keys.has(DispatchKey.Meta):  # Tracing is no call.
                declined["sparse, or on other or mixed devices"] += 1
            return redispatch(keys - here, *args, **kwargs)
        device, below = found
        try:
            if has_torch_function(args):  # Subclasses have seen this call, and must not see ours.
                with torch._C.DisableTorchFunction():
                    result = route(device, *args, **kwargs)
            else:
                result = route(device, *args, **kwargs)
        except (RuntimeError, IndexError):
            # Our operators refuse before they write, so PyTorch can raise its own error.
            result = "arguments that our kernel refuses"
        if type(result) is not str:
            routed[""] += 1
            return result
        declined[result] += 1
        # PyTorch's deterministic kernels for the GPU fail on a 0-dim tensor.
        if may_sum and settings.deterministic and result is not indexing.NO_SUM and args[0].dim():
            return _deterministically(redispatch, below, *args, **kwargs)
        return redispatch(below, *args, **kwargs)

    return kernel


def _deterministically(call: Call, *args: Any, **kwargs: Any) -> Any:
    """Make one call take PyTorch's deterministic kernel, or warn that there is none."""
    with _flag_lock:
        if torch.are_deterministic_algorithms_enabled():
            return call(*args, **kwargs)
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        try:
            return call(*args, **kwargs)
        finally:
            torch._C._set_deterministic_algorithms(False, warn_only=warn_only)
