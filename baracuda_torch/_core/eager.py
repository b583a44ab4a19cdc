"""The shortcut past the dispatcher, whose round trips take longer than a small kernel's launch."""

from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from .._errors import raise_if_out_of_memory
from .in_place import PLAIN_TYPES, check_not_inference
from .native import Call
from .schema import Arguments
from .torch_private import (
    HAS_DUAL_LEVEL,
    SkipVersioning,
    increment_versions,
    is_transform_wrapper,
    key_bits,
    thread_keys,
)
from .tracing import dispatch

# A thread has these two keys on by default. Every mode, tracer and transform adds one.
_DEFAULT_KEYS = torch.DispatchKeySet(torch.DispatchKey.BackendSelect).add(
    torch.DispatchKey.ADInplaceOrView
)


def shortcut(op: Any, arguments: Arguments, apply: Call, writes: bool) -> Call:
    """A callable that equals ``op``, and in plain eager mode does the Autograd key's work itself.

    ``apply`` records a call for the backward pass. ``writes`` says that ``op`` overwrites its
    first argument.
    """
    run = getattr(op, "_op", None)
    if not (run and thread_keys and key_bits and is_transform_wrapper and HAS_DUAL_LEVEL):
        return partial(dispatch, op)
    mode_bits = ~key_bits(_DEFAULT_KEYS)
    tensors, count = arguments.tensors, len(arguments.names)

    def call(*args: Any, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling()
            or key_bits(thread_keys()) & mode_bits
            or forward_ad._current_level >= 0
            or has_torch_function_unary(None)  # True under a torch function mode.
            or len(args) < count
        ):
            return dispatch(op, *args, **kwargs)
        records = False
        for position in tensors:
            x = args[position]
            if x is not None:
                if type(x) not in PLAIN_TYPES or is_transform_wrapper(x):
                    return op(*args, **kwargs)
                records = records or x.requires_grad
        try:
            if records and torch.is_grad_enabled():
                if writes:
                    return op(*args)
                return apply(*args, partial(run, **kwargs) if kwargs else run)
            if writes and args[0].is_inference():
                check_not_inference(op, args[0])
            with SkipVersioning():
                output = run(*args, **kwargs)
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise
        if writes:
            increment_versions(args[:1])
        return output

    return call
