"""Attaches an ``autograd.Function`` to an operator, so that the operator itself is differentiable.

``torch.library.register_autograd`` drops forward-mode tangents and fails under ``torch.func``, so
the Function is installed at the operator's Autograd dispatch key instead. That takes private
PyTorch names. Every one that the package uses is looked up in this file, on import.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from .._errors import invalid


def _private(path: str, owner: object = torch) -> Any:
    try:
        return reduce(getattr, path.split("."), owner)
    except AttributeError as error:
        raise ImportError(
            f"baracuda_torch supports PyTorch 2.11 to 2.14. PyTorch {torch.__version__} lacks "
            f"{path}: install a supported PyTorch, or a newer baracuda_torch."
        ) from error


require = _private("_check")  # An assertion that also works on symbolic sizes.
register_namedtuple = _private("utils._pytree._register_namedtuple")
_SingleLevelFunction = _private("autograd.function._SingleLevelFunction")
_compiled_autograd_key = _private("autograd.Function._compiled_autograd_key")
_allow_single_level = _private("_functorch.utils.enable_single_level_autograd_function")
_transforms_active = _private("_C._are_functorch_transforms_active")
_is_transform_wrapper = _private("_C._functorch.is_functorch_wrapped_tensor")
_any_requires_grad = _private("_C._any_requires_grad")
_set_grad_enabled = _private("_C._set_grad_enabled")
_forward_ad_enabled = _private("_C._is_fwd_grad_enabled")
_set_forward_ad_enabled = _private("_C._set_fwd_grad_enabled")
_unpack_dual = _private("_unpack_dual")
_increment_versions = _private("_C._increment_version")
_view_origin = _private("_C._autograd._get_creation_meta")
_ORDINARY_VIEW = _private("_C._autograd.CreationMeta.DEFAULT")
_SkipAutograd = _private("_C._AutoDispatchBelowAutograd")
_SkipVersioning = _private("_C._AutoDispatchBelowADInplaceOrView")
_BELOW_AUTOGRAD = _private("_C._after_autograd_keyset")
_BELOW_VERSIONING = _private("_C._after_ADInplaceOrView_keyset")
_thread_keys = _private("_C._dispatch_tls_local_include_set")
_key_bits = _private("DispatchKeySet.raw_repr")
_PYTHON_KEY = _private("DispatchKey.Python")
_active_mode = _private("_C._get_dispatch_mode")
_TRACER = _private("_C._TorchDispatchModeKey.PROXY")
_set_frame_strategy = _private("_C._dynamo.eval_frame.set_code_exec_strategy")
_SKIP_FRAME = _private("_C._dynamo.eval_frame._FrameAction.SKIP")
_SKIP_WITH_CALLEES = _private("_C._dynamo.eval_frame._FrameExecStrategy")(_SKIP_FRAME, _SKIP_FRAME)
# These two are read where they are used.
_private("autograd.forward_ad._current_level")
_private("Tensor._base")

# A thread has these two keys on by default. Every mode, tracer and transform adds one.
_MODE_BITS = ~_key_bits(
    torch.DispatchKeySet(_private("DispatchKey.BackendSelect")).add(
        _private("DispatchKey.ADInplaceOrView")
    )
)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# Keys at which torch.func, and the older vmap behind `is_grads_batched`, meet an operator.
TRANSFORM_KEYS = ("FuncTorchDynamicLayerFrontMode", "FuncTorchBatched", "Batched")

library = torch.library.Library("baracuda", "FRAGMENT")

Call = Callable[..., Any]


def hidden_from_dynamo(function: Call) -> Call:
    """Mark a function that the dispatcher or the autograd engine calls.

    After a graph break, ``torch.compile`` would try to compile it as if it were the user's.
    Unlike ``torch.compiler.disable``, this costs nothing at the call or at import.
    """
    _set_frame_strategy(function.__code__, _SKIP_WITH_CALLEES)
    return function


def primal(x: Tensor) -> Tensor:
    """``x`` without the tangent that a ``jvp`` method is in the middle of propagating."""
    return _unpack_dual(x, 0)[0]


def write_untracked(op: Any, outputs: tuple[Tensor, ...], *args: Any) -> None:
    """Call an operator that writes to ``outputs``, with no autograd but their version bump."""
    if is_dynamo_compiling():
        op(*args)
        return
    for output in outputs:
        _check_not_inference(op, output)
    with _SkipVersioning():
        op(*args)
    _increment_versions(outputs)


def public_name(op: Any) -> str:
    """The name that errors give for an operator: ``segment_sum`` for ``_segment_sum``."""
    return op.name().removeprefix("baracuda::").removeprefix("_").removesuffix("_run")


def _check_not_inference(op: Any, target: Tensor) -> None:
    if target.is_inference() and not torch.is_inference_mode_enabled():
        rule = "outside inference mode the tensor written must be a normal one"
        raise invalid(public_name(op), rule, "an inference tensor")


def _check_history_can_change(op: Any, target: Tensor) -> None:
    """Raise now what ``mark_dirty`` would raise only after the write."""
    base = target._base
    if base is not None and _view_origin(target) != _ORDINARY_VIEW:
        found = "a view made under no_grad, by a custom Function or by a call with many outputs"
    elif target.requires_grad and (target if base is None else base).is_leaf:
        found = "a leaf that requires grad, or a view of one"
    else:
        return
    raise invalid(public_name(op), "autograd must be able to record the in-place write", found)


def _in_linearize(x: Tensor) -> bool:
    """``torch.func.linearize`` traces real tensors, inside a dual level."""
    tracing = _active_mode(_TRACER) is not None
    return tracing and type(x) in _PLAIN_TYPES and forward_ad._current_level >= 0


def _has_tangent(args: tuple[Any, ...], positions: tuple[int, ...]) -> bool:
    # Asked of the tensors, since compiled graphs open a dual level behind forward_ad's back.
    return any(_unpack_dual(args[position], 0)[1] is not None for position in positions)


def _in_current_modes(run: Call) -> Call:
    """Let ``run`` keep the caller's grad modes inside a Function's forward, where both are off.

    With them off, outer transforms would miss the call, and ``torch.compile`` would take a write
    to a graph input for one made under ``no_grad``.
    """
    reverse_mode, forward_mode = torch.is_grad_enabled(), _forward_ad_enabled()

    def restored(*args: Any) -> Any:
        _set_grad_enabled(reverse_mode)
        _set_forward_ad_enabled(forward_mode)
        try:
            return run(*args)
        finally:
            _set_grad_enabled(False)
            _set_forward_ad_enabled(False)

    return restored


def _make_node(op: Any, function: type[Function], in_place: bool) -> Any:
    """Wrap ``function`` in a Function that acts on one level of ``torch.func`` at a time.

    Its inputs are the operator's arguments, then a callable that runs the kernel on them.
    """
    setup_context, gradients, tangent = function.setup_context, function.backward, function.jvp
    no_gradients = (None,) * (len(_private("_schema.arguments", op)) + 1)

    def forward(ctx: Any, *inputs: Any) -> Any:
        args = inputs[:-1]
        with _SkipAutograd():
            output = inputs[-1](*args)
        if in_place:
            output = args[0]
            ctx.mark_dirty(output)
        ctx.set_materialize_grads(False)
        setup_context(ctx, args, output)
        return output

    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Any, ...]:
        # Autograd ignores surplus Nones.
        return no_gradients if grad is None else gradients(ctx, grad) + no_gradients

    def jvp(ctx: Any, *tangents: Any) -> Any:
        previous = _forward_ad_enabled()
        _set_forward_ad_enabled(True)  # An outer jvp differentiates this one.
        try:
            result = tangent(ctx, *tangents[:-1])
        finally:
            _set_forward_ad_enabled(previous)
        return tangents[0].copy_(result) if in_place and tangents[0] is not None else result

    methods = (forward, backward, jvp)
    members = {method.__name__: staticmethod(hidden_from_dynamo(method)) for method in methods}
    members["_compiled_autograd_key"] = staticmethod(_compiled_autograd_key)
    return type(function.__name__, (_SingleLevelFunction,), members)


def _install_in_place_kernels(op: Any, by_copy: Call) -> None:
    @hidden_from_dynamo
    def bump_version(keys: Any, *args: Any) -> None:
        _check_not_inference(op, args[0])
        with _SkipVersioning():
            op.redispatch(keys & _BELOW_VERSIONING, *args)
        _increment_versions(args[:1])

    library.impl(op, bump_version, "ADInplaceOrView", with_keyset=True)
    # PyTorch's handling of negated views, as of `z.conj().imag`, also needs a returned tensor.
    for key in (*TRANSFORM_KEYS, "Negative"):
        library.impl(op, by_copy, key)


def bind(
    op: Any,
    function: type[Function],
    differentiable: tuple[int, ...] = (0,),
    out_of_place: Call | None = None,
) -> Call:
    """Make ``op`` differentiable, and return a callable that equals it but costs less host time.

    ``op`` is the forward of ``function``, which supplies ``setup_context``, ``backward`` and
    ``jvp``. Only its first output has a gradient. ``backward`` may leave out trailing Nones, and
    an absent tangent reaches ``jvp`` as None.

    Args:
        differentiable: positions of the arguments that can have a gradient.
        out_of_place: for an operator that overwrites its first argument, computes the new value.
            ``torch.func`` cannot follow a write that returns nothing, so there the value is
            computed apart and copied in.
    """
    in_place = out_of_place is not None
    apply = _make_node(op, function, in_place).apply
    run_directly = _private("_op", op)
    defaults = tuple(a.default_value for a in op._schema.arguments if not a.kwarg_only)

    @hidden_from_dynamo
    def by_copy(*args: Any) -> None:
        assert out_of_place is not None
        args[0].copy_(out_of_place(*args))

    @hidden_from_dynamo
    def autograd_kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        reverse_mode, transformed = torch.is_grad_enabled(), _transforms_active()
        records = reverse_mode and _any_requires_grad(*args)
        # A tracer or a subclass would see even the look for a tangent, so `apply` does that.
        observed = keys.has(_PYTHON_KEY)
        if not (records or transformed or observed or _has_tangent(args, differentiable)):
            with _SkipAutograd():
                return op.redispatch(keys & _BELOW_AUTOGRAD, *args, **kwargs)
        if in_place:
            if transformed:
                return by_copy(*args)
            if observed and _in_linearize(args[0]):
                if args[0]._base is not None:  # Its graph would read the base without the write.
                    rule = "under torch.func.linearize the tensor written must not be a view"
                    raise invalid(public_name(op), rule, "a view")
                return by_copy(*args)
            if records:
                _check_history_can_change(op, args[0])
        run = _in_current_modes(partial(op.redispatch, keys & _BELOW_AUTOGRAD, **kwargs))
        # The dispatcher drops trailing arguments that equal their defaults.
        inputs = (*args, *defaults[len(args) :], run)
        if transformed:
            with _allow_single_level():
                return apply(*inputs)
        output = apply(*inputs)
        return None if in_place else output

    def call(*args: Any, **kwargs: Any) -> Any:
        # In plain eager mode this does the Autograd key's work itself, and so saves the round
        # trips through the dispatcher, which take longer than a small kernel's launch.
        if (
            is_dynamo_compiling()
            or _key_bits(_thread_keys()) & _MODE_BITS
            or forward_ad._current_level >= 0
            or has_torch_function(args)
        ):
            return op(*args, **kwargs)
        records = False
        for position in differentiable:
            x = args[position]
            if type(x) not in _PLAIN_TYPES or _is_transform_wrapper(x):
                return op(*args, **kwargs)
            records = records or x.requires_grad
        if records and torch.is_grad_enabled():
            if in_place:
                return op(*args)
            return apply(*args, partial(run_directly, **kwargs) if kwargs else run_directly)
        if in_place and args[0].is_inference():
            _check_not_inference(op, args[0])
        with _SkipVersioning():
            output = run_directly(*args, **kwargs)
        if in_place:
            _increment_versions(args[:1])
        return output

    library.impl(op, autograd_kernel, "Autograd", with_keyset=True)
    if in_place:
        _install_in_place_kernels(op, by_copy)
    return call
