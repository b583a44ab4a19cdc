"""What an operator owes autograd when it writes to a tensor: version bumps, and refusals."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._errors import invalid
from . import reinplacing
from .native import TRANSFORM_KEYS, Call, library, public_name
from .torch_private import (
    BELOW_VERSIONING,
    SkipVersioning,
    hidden_from_dynamo,
    increment_versions,
    is_untrackable_view,
    may_be_in_dual_level,
    view_base,
)

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def register(op: Any, out_of_place: Call) -> Call:
    """Add the kernels of an ``op`` that overwrites its first argument and returns nothing.

    Returns a function that does the same by ``out_of_place`` and a copy.
    """

    @hidden_from_dynamo
    def bump_version(keys: Any, *args: Any) -> None:
        check_not_inference(op, args[0])
        if reinplacing.write_view_at_an_offset(op, by_copy, *args):
            return
        with SkipVersioning():
            op.redispatch(keys & BELOW_VERSIONING, *args)
        increment_versions(args[:1])

    @hidden_from_dynamo
    def by_copy(*args: Any) -> None:
        args[0].copy_(out_of_place(*args))

    reinplacing.rebased_ops.add(op)
    library.impl(op, bump_version, "ADInplaceOrView", with_keyset=True)
    # PyTorch's handling of negated views, as of `z.conj().imag`, also needs a returned tensor.
    for key in (*TRANSFORM_KEYS, "Negative"):
        library.impl(op, by_copy, key)
    return by_copy


def write_untracked(op: Any, outputs: tuple[Tensor, ...], *args: Any) -> None:
    """Call an operator that writes to ``outputs``, with no autograd but their version bump."""
    if is_dynamo_compiling():
        op(*args)
        return
    for output in outputs:
        check_not_inference(op, output)
    with SkipVersioning():
        op(*args)
    increment_versions(outputs)


def check_not_inference(op: Any, target: Tensor) -> None:
    if target.is_inference() and not torch.is_inference_mode_enabled():
        rule = "outside inference mode the tensor written must be a normal one"
        raise invalid(public_name(op), rule, "an inference tensor")


def check_history_can_change(op: Any, target: Tensor) -> None:
    """Raise now what ``mark_dirty`` would raise only after the write."""
    base = view_base(target)
    if base is not None and is_untrackable_view(target):
        found = "a view made under no_grad, by a custom Function or by a call with many outputs"
    elif target.requires_grad and (target if base is None else base).is_leaf:
        found = "a leaf that requires grad, or a view of one"
    else:
        return
    raise invalid(public_name(op), "autograd must be able to record the in-place write", found)


def is_linearized(op: Any, target: Tensor) -> bool:
    """Whether ``torch.func.linearize`` is tracing: it does so on real tensors, in a dual level."""
    if type(target) not in PLAIN_TYPES or not may_be_in_dual_level():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # Slow to import.

    if get_proxy_mode() is None:
        return False
    if view_base(target) is not None:  # Its graph would read the base without the write.
        rule = "under torch.func.linearize the tensor written must not be a view"
        raise invalid(public_name(op), rule, "a view")
    return True
