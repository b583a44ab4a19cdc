"""A tensor of gathered rows that is not made until something needs its values.

The steps of message passing extend its recipe or fuse it. At any other call it turns, in place,
into the ordinary tensor that PyTorch would have made, history included. Where it cannot, because
C++ holds it (as during a custom Function's ``apply``), it stays as a wrapper of those values, and
its own autograd node carries the gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional
from torch.utils import _pytree

from ..._core.torch_private import hidden_from_dynamo
from ..._errors import unsupported
from .. import report
from ..semantics import ID_DTYPES, PLAIN_TYPES, in_plain_eager_mode, repeated_ids
from .recipe import Recipe, Step

NEEDS = (
    "torch:Tensor._make_wrapper_subclass",
    "torch:Tensor._use_count",
    "torch:_C.DisableTorchFunctionSubclass",
    "torch:_C._DisableFuncTorch",
    "torch:_C._autograd._top_saved_tensors_default_hooks",
    "torch:_C._set_throw_on_mutable_data_ptr",
    "torch.utils._pytree:tree_map_only",
)


class _Modes(NamedTuple):
    """What decides how autograd records a call. One that is put off must be recorded the same."""

    grad: bool
    inference: bool
    saving_hooks: Any  # Activation checkpointing counts the tensors that they are given.

    @staticmethod
    def current() -> _Modes:
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        return _Modes(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), hooks)

    def run(self, compute: Callable[[], Tensor]) -> Tensor:
        now = _Modes.current()
        with ExitStack() as stack:
            stack.enter_context(torch._C._DisableFuncTorch())
            if now.inference != self.inference:
                stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            if now.saving_hooks != self.saving_hooks:
                keep = Tensor.detach
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(keep, keep))
            return compute()


class LazyRows(Tensor):
    _recipe: Recipe
    _modes: _Modes
    _held: Tensor | None = None  # The values of one that has to stay a wrapper.
    _bypassed = False  # Whether some gradient that would have passed through it no longer does.

    @classmethod
    @hidden_from_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if (rule := _RULES.get(func)) and (result := rule(*args, **kwargs)) is not None:
            if func not in _SHAPE_ONLY:
                mark_bypassed(result, *args)
            return result
        if func in _WATCHES_GRADIENT:
            _check_gradient_is_whole(func, args, kwargs)
        wrappers = [x for x in _pytree.tree_leaves((args, kwargs)) if not _turn_ordinary(x)]
        if not wrappers:
            return func(*args, **kwargs)
        if func in _READS_MEMORY:
            return func(_held_values(args[0]), *args[1:], **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    @hidden_from_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _pytree.tree_map_only(LazyRows, _held_values, (args, kwargs or {}))
        return func(*args, **kwargs)


class _PutOff(Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *inputs: Tensor) -> Tensor:
        # Not save_for_backward: checkpointing would count tensors for a node that seldom runs.
        ctx.recipe = recipe
        device = recipe.table.device
        rows = Tensor._make_wrapper_subclass(
            LazyRows, recipe.shape, dtype=recipe.dtype, device=device
        )
        torch._C._set_throw_on_mutable_data_ptr(rows)  # An error for C++, not a null pointer.
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        with torch.enable_grad():
            # Fresh views, since one input may have been computed from another.
            inputs = {name: x.view_as(x) for name, x in ctx.recipe.inputs.items()}
            rows = ctx.recipe._replace(**inputs).compute()
        wanted = [x for x in inputs.values() if x.requires_grad]
        found = iter(torch.autograd.grad(rows, wanted, grad, create_graph=torch.is_grad_enabled()))
        return None, *(next(found) if x.requires_grad else None for x in inputs.values())


def put_off(recipe: Recipe) -> Tensor:
    rows = _PutOff.apply(recipe, *recipe.inputs.values())
    rows._recipe, rows._modes = recipe, _Modes.current()
    return rows


def recipe_of(x: object) -> Recipe | None:
    """The formula of a lazy tensor, if that may stand for it in the call being made."""
    if type(x) is not LazyRows or x._held is not None or not in_plain_eager_mode():
        return None
    return x._recipe if x._modes == _Modes.current() else None


def mark_bypassed(result: Tensor, *inputs: object) -> None:
    for x in inputs:
        if type(x) is LazyRows and result.requires_grad and x.requires_grad:
            x._bypassed = True


def _check_gradient_is_whole(func: Any, args: Any, kwargs: Any) -> None:
    is_method = func in (Tensor.register_hook, Tensor.retain_grad)
    watched = (
        args[1] if func is torch.autograd.grad else args[0] if is_method else kwargs.get("inputs")
    )
    if any(type(x) is LazyRows and x._bypassed for x in _pytree.tree_leaves(watched)):
        raise unsupported(
            "enable",
            "a layer's per-edge tensor has no gradient of its own once it is fused: register any "
            "message hook on the layer to keep it unfused",
            f"a call of {func.__name__} on one",
        )


def _held_values(x: LazyRows) -> Tensor:
    if x._held is None:
        x._held = x._modes._replace(grad=False).run(x._recipe.compute)
    return x._held


def _turn_ordinary(x: object) -> bool:
    """Make a lazy tensor an ordinary one if that can be done. False if it stays a wrapper."""
    if type(x) is not LazyRows:
        return True
    if x._held is None and not x._bypassed:
        rows = x._modes.run(x._recipe.compute)
        rows.__dict__ = {k: v for k, v in x.__dict__.items() if k not in ("_recipe", "_modes")}
        try:
            with torch._C.DisableTorchFunctionSubclass():
                torch.utils.swap_tensors(x, rows)
            return True
        except RuntimeError:
            x._held = rows.data
    return False


def _extended(recipe: Recipe | None) -> Tensor | None:
    return None if recipe is None else put_off(recipe)


def _multiply(a: Any = None, b: Any = None, /, **unknown: Any) -> Tensor | None:
    if type(a) is not LazyRows:
        a, b = b, a
    if unknown or (recipe := recipe_of(a)) is None:
        return None
    if other := recipe_of(b):
        if product := recipe.paired(Step.PRODUCT, other):
            return put_off(product)
        # The narrower one, such as a node's norm or gate, is a factor like any other.
        if a.numel() < b.numel():
            a, b, recipe = b, a, other
        if a is b or not _turn_ordinary(b):
            return None
    if type(b) in (int, float):
        return _extended(recipe.times_number(b))
    return _extended(recipe.times(b)) if type(b) in PLAIN_TYPES else None


def _add(a: Any = None, b: Any = None, /, *more: Any, **unknown: Any) -> Tensor | None:
    first, second = recipe_of(a), recipe_of(b)
    if more or unknown or first is None or second is None:
        return None
    return _extended(first.paired(Step.SUM, second))


def _leaky_relu(x: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Tensor | None:
    if inplace or type(negative_slope) not in (int, float) or (recipe := recipe_of(x)) is None:
        return None
    return _extended(recipe.activated(float(negative_slope)))


def _sum(x: Any = None, dim: Any = None, keepdim: Any = False, **unknown: Any) -> Tensor | None:
    if unknown or (recipe := recipe_of(x)) is None or dim not in (-1, len(recipe.shape) - 1):
        return None
    if (fused := recipe.row_sums()) is None:
        return None
    sums, name = fused
    report.count("sum", "fused", name)
    return sums.unsqueeze(-1) if keepdim else sums


def _adding_rows(name: str, in_place: bool) -> Callable[..., Tensor | None]:
    """The rule for a layer's own ``out.index_add_(0, ids, messages)`` or ``scatter_add_``."""

    def rule(*args: Any, **unknown: Any) -> Tensor | None:
        if unknown or len(args) != 4 or (recipe := recipe_of(args[3])) is None:
            return None
        dst, dim, index, shape = *args[:3], recipe.shape
        if type(dst) is not Tensor or type(index) is not Tensor or index.dtype not in ID_DTYPES:
            return None
        if dim not in (0, -len(shape)) or dst.dim() != len(shape) or dst.shape[1:] != shape[1:]:
            return None
        if dst.dtype != recipe.dtype or dst.device != recipe.table.device:
            return None
        if name == "scatter_add":
            index = repeated_ids(index, 0) if index.shape == shape else None
        if index is None or not dst.is_contiguous():
            return None
        sums = recipe.aggregated(index, dst.shape[0], "sum")
        if isinstance(sums, str):
            return None
        report.count(name, "fused", "aggregate")
        return dst.add_(sums) if in_place else dst + sums

    return rule


def _new_like(method: Any) -> Callable[..., Tensor | None]:
    def rule(x: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        if type(x) is not LazyRows:
            return None
        return method(torch.empty(0, dtype=x.dtype, device=x.device), *args, **kwargs)

    return rule


_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_cpu", "is_sparse")
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "requires_grad")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
}
_READS_MEMORY = {
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.numpy, Tensor.tolist, Tensor.__array__),
    *(Tensor.__dlpack__, Tensor.__repr__, Tensor.__reduce_ex__, Tensor.__deepcopy__),
}
_WATCHES_GRADIENT = {
    *(Tensor.register_hook, Tensor.retain_grad),
    *(Tensor.backward, torch.autograd.backward, torch.autograd.grad),
}
_SHAPE_ONLY: dict[Any, Callable[..., Tensor | None]] = {
    Tensor.expand_as: lambda x, other: None if type(x) is LazyRows else x.expand(other.shape),
    **{method: _new_like(method) for method in (Tensor.new_zeros, Tensor.new_ones)},
}
# Each takes a call's arguments, and returns its result, or None to have the call made as it is.
_RULES: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys((torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__), _multiply),
    **dict.fromkeys((torch.add, Tensor.add, Tensor.__add__), _add),
    **dict.fromkeys((torch.sum, Tensor.sum), _sum),
    **dict.fromkeys([functional.leaky_relu], _leaky_relu),
    **_SHAPE_ONLY,
    **{
        getattr(owner, name + suffix): _adding_rows(name, bool(suffix))
        for name in ("index_add", "scatter_add")
        for owner, suffix in ((torch, ""), (Tensor, ""), (Tensor, "_"))
    },
}
