"""Registers public operators, fake kernels and batching rules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._errors import BaracudaError, blame, invalid, raise_if_out_of_memory
from .native import TRANSFORM_KEYS, Call, library, native_op, public_name
from .torch_private import hidden_from_dynamo, schema_of
from .tracing import refuse_frozen_sizes

_COMPILES = torch.Tag.pt2_compliant_tag

# Held here until DTensor is imported.
sharding_rules: list[tuple[Any, str, dict[str, Any]]] = []


def define(schema: str, composite: Call) -> Any:
    """Define a public operator as a Python function of other operators, and return it.

    Autograd and ``torch.func`` see the operators inside; ``torch.export`` records the public one.
    """

    @hidden_from_dynamo
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return composite(*args, **kwargs)
        except RuntimeError as error:
            blame(public_name(op), error)
            raise_if_out_of_memory(error)
            raise

    library.define(schema, tags=(_COMPILES,))
    op = native_op(schema.partition("(")[0])
    for key in ("CompositeImplicitAutograd", *TRANSFORM_KEYS):
        library.impl(op, run, key)
    refuse_frozen_sizes(op)
    return op


def fake(op: Any, name: str | None = None) -> Callable[[Call], Call]:
    """Decorator for the kernel that gives ``op``'s outputs on fake and meta tensors.

    It should refuse what the native kernel refuses, in the same words: see ``checks``. ``name``
    is the one that the native kernel's errors give, if that is not the operator's own.
    """

    def register(kernel: Call) -> Call:
        def checked(*args: Any, **kwargs: Any) -> Any:
            # One meta tensor among real ones also lands here, and must not pass for a real call.
            devices = {str(arg.device) for arg in args if isinstance(arg, Tensor)}
            if len(devices) > 1:
                found = " and ".join(sorted(devices))
                raise invalid(
                    name or public_name(op), "all tensors must be on the same device", found
                )
            try:
                return kernel(*args, **kwargs)
            except BaracudaError as error:  # A native kernel can only raise the base class.
                raise RuntimeError(str(error)) from None

        torch.library.register_fake(op, checked, lib=library)
        op.tags.append(_COMPILES)  # The stable ABI of PyTorch 2.11 cannot set tags.
        if "ScalarType" in str(schema_of(op)):
            # To pin the strides of a call, Inductor fills in its defaults, a dtype as a bare
            # number, and AOTInductor cannot load that. The kernels take any strides.
            op.tags.append(torch.Tag.flexible_layout)
        refuse_frozen_sizes(op)
        return kernel

    return register


def vmap_rule(op: Any) -> Callable[[Call], Call]:
    """Decorator for ``op``'s batching rule, as in ``torch.library.register_vmap``."""

    def register(rule: Call) -> Call:
        torch.library.register_vmap(op, rule, lib=library)
        return rule

    return register


def sharding_rule(op: Any, kind: str, **options: Any) -> None:
    """Have ``op`` run on DTensors by the function ``kind`` of ``_distributed/rules.py``."""
    sharding_rules.append((op, kind, options))
