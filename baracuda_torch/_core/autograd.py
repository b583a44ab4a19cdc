"""Attaches an ``autograd.Function`` to an operator, so that the operator itself is differentiable.

``torch.library.register_autograd`` drops forward-mode tangents and fails under ``torch.func``, so
the Function is installed at the operator's Autograd dispatch key instead.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._errors import invalid, raise_if_out_of_memory, unsupported
from . import in_place
from .eager import shortcut
from .native import Call, library, public_name
from .schema import Arguments
from .torch_private import (
    BELOW_AUTOGRAD,
    SingleLevelFunction,
    SkipAutograd,
    allow_single_level,
    any_requires_grad,
    compiled_autograd_key,
    forward_ad_enabled,
    hidden_from_dynamo,
    is_jit_tracing,
    set_forward_ad_enabled,
    set_grad_enabled,
    transforms_active,
    unpack_dual,
)

_PYTHON_KEY = torch.DispatchKey.Python


class EagerFunction(SingleLevelFunction):
    """A Function whose ``apply`` skips the Python that ``torch.func`` needs."""

    if compiled_autograd_key:
        _compiled_autograd_key = staticmethod(compiled_autograd_key)


def bind(op: Any, function: type[Function], out_of_place: Call | None = None) -> Call:
    """Make ``op`` differentiable, and return a callable that equals it but costs less host time.

    ``op`` is the forward of ``function``, which supplies ``setup_context``, ``backward`` and
    ``jvp``. They see the positional arguments only, so every tensor must be one. ``backward``
    takes a gradient for each output and ``jvp`` a tangent for each argument, None where there is
    none. ``backward`` may leave out trailing gradients; asking for one of those then raises.

    Args:
        out_of_place: for an operator that overwrites its first argument, computes the new value.
            ``torch.func`` cannot follow a write that returns nothing, so there the value is
            computed apart and copied in.
    """
    arguments, writes = Arguments(op), out_of_place is not None
    tensors = arguments.tensors
    apply = _make_node(op, function, arguments, writes).apply
    by_copy = in_place.register(op, out_of_place) if out_of_place else None

    def differentiate(keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        transformed = transforms_active()
        records = torch.is_grad_enabled() and any_requires_grad(*args)
        # A tracer or a subclass would see even the look for a tangent, so `apply` does that.
        observed = keys.has(_PYTHON_KEY)
        if not (records or transformed or observed or _has_tangent(args, tensors)):
            with SkipAutograd():
                return op.redispatch(keys & BELOW_AUTOGRAD, *args, **kwargs)
        if by_copy:
            if transformed or (observed and in_place.is_linearized(op, args[0])):
                return by_copy(*args)
            if records:
                in_place.check_history_can_change(op, args[0])
        run = _in_current_modes(partial(op.redispatch, keys & BELOW_AUTOGRAD, **kwargs))
        if transformed:
            with allow_single_level():
                return apply(*args, run)
        output = apply(*args, run)
        return None if writes else output

    @hidden_from_dynamo
    def autograd_kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            # The dispatcher drops trailing arguments that equal their defaults.
            return differentiate(keys, args + arguments.defaults[len(args) :], kwargs)
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise

    library.impl(op, autograd_kernel, "Autograd", with_keyset=True)
    return shortcut(op, arguments, apply, writes)


def primal(x: Tensor) -> Tensor:
    """``x`` without the tangent that a ``jvp`` method is in the middle of propagating."""
    return unpack_dual(x, 0)[0]


def _has_tangent(args: tuple[Any, ...], tensors: tuple[int, ...]) -> bool:
    # Asked of the tensors, since compiled graphs open a dual level behind forward_ad's back.
    for position in tensors:
        x = args[position]
        if x is not None and x.is_floating_point() and unpack_dual(x, 0)[1] is not None:
            return True
    return False


def _in_current_modes(run: Call) -> Call:
    """Let ``run`` keep the caller's grad modes inside a Function's forward, where both are off.

    With them off, outer transforms would miss the call, and ``torch.compile`` would take a write
    to a graph input for one made under ``no_grad``.
    """
    reverse_mode, forward_mode = torch.is_grad_enabled(), forward_ad_enabled()

    def restored(*args: Any) -> Any:
        set_grad_enabled(reverse_mode)
        set_forward_ad_enabled(forward_mode)
        try:
            return run(*args)
        finally:
            set_grad_enabled(False)
            set_forward_ad_enabled(False)

    return restored


def _make_node(op: Any, function: type[Function], arguments: Arguments, writes: bool) -> Any:
    """Wrap ``function`` in a Function that acts on one level of ``torch.func`` at a time.

    Its inputs are the operator's arguments, then a callable that runs the kernel on them.
    """
    setup_context, gradients, tangent = function.setup_context, function.backward, function.jvp
    no_gradients = (None,) * (len(arguments.names) + 1)

    def forward(ctx: Any, *inputs: Any) -> Any:
        args = inputs[:-1]
        with SkipAutograd():
            output = inputs[-1](*args)
        if writes:
            output = args[0]
            ctx.mark_dirty(output)
        ctx.set_materialize_grads(False)
        setup_context(ctx, args, output)
        return output

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        if grads[0] is None and all(grad is None for grad in grads):
            return no_gradients
        if is_jit_tracing():  # The trace would freeze the sizes that `ctx` holds.
            rule = "torch.jit.trace can record the forward pass only"
            raise unsupported(public_name(op), rule, "a backward pass")
        results = gradients(ctx, *grads)
        if True in ctx.needs_input_grad[len(results) :]:
            name = arguments.names[ctx.needs_input_grad.index(True, len(results))]
            rule = f"{name} has no gradient, so it must not require one"
            raise invalid(public_name(op), rule, "requires_grad=True")
        return results + no_gradients  # Autograd ignores surplus Nones.

    def jvp(ctx: Any, *tangents: Any) -> Any:
        previous = forward_ad_enabled()
        set_forward_ad_enabled(True)  # An outer jvp differentiates this one.
        try:
            result = tangent(ctx, *tangents[:-1])
        finally:
            set_forward_ad_enabled(previous)
        return tangents[0].copy_(result) if writes and tangents[0] is not None else result

    methods = (forward, backward, jvp)
    members = {method.__name__: staticmethod(hidden_from_dynamo(method)) for method in methods}
    return type(function.__name__, (EagerFunction,), members)
