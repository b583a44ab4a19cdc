"""Registers public operators, fake kernels and batching rules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._errors import invalid
from .autograd import TRANSFORM_KEYS, Call, hidden_from_dynamo, library, public_name


def define(schema: str, composite: Call) -> None:
    """Define a public operator as a Python function of other operators.

    Autograd and ``torch.func`` see the operators inside; ``torch.export`` records the public one.
    """

    @hidden_from_dynamo
    def run(*args: Any, **kwargs: Any) -> Any:
        return composite(*args, **kwargs)

    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("CompositeImplicitAutograd", *TRANSFORM_KEYS):
        library.impl(name, run, key)


def fake(op: Any) -> Callable[[Call], Call]:
    """Decorator for the kernel that gives ``op``'s outputs on fake and meta tensors."""

    def register(kernel: Call) -> Call:
        def checked(*args: Any, **kwargs: Any) -> Any:
            # One meta tensor among real ones also lands here, and must not pass for a real call.
            devices = {str(arg.device) for arg in args if isinstance(arg, Tensor)}
            if len(devices) > 1:
                found = " and ".join(sorted(devices))
                raise invalid(public_name(op), "all tensors must be on the same device", found)
            return kernel(*args, **kwargs)

        torch.library.register_fake(op, checked, lib=library)
        return kernel

    return register


def vmap_rule(op: Any) -> Callable[[Call], Call]:
    """Decorator for ``op``'s batching rule, as in ``torch.library.register_vmap``."""

    def register(rule: Call) -> Call:
        torch.library.register_vmap(op, rule, lib=library)
        return rule

    return register
