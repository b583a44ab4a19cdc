"""Quantiles along a dim, or of a whole tensor."""

from functools import partial
from math import prod
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.autograd import bind
from .._core.batching import batch_first, sample_shape
from .._core.checks import FLOATS
from .._core.dtensor import flattened
from .._core.native import Call, native_op, ops
from .._core.register import define, fake, sharding_rule, vmap_rule
from .._core.shapes import Shape, resized, size_along, wrap_dim
from .._core.tracing import dispatch, plain_number
from .._errors import invalid
from .pairing import Pairing
from .picked import Blended, blend, shares
from .segment import select_rows, sum_rows
from .select import checked_rows

_INTERPOLATIONS = ("linear", "lower", "higher", "midpoint", "nearest")

_quantile_op = native_op("_quantile")
_quantiles_op = native_op("_quantiles")


def quantile(
    x: Tensor,
    q: float | Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """The value at place ``q * (length - 1)`` of ``msort(x, dim)``, or of all of ``x``.

    The place is computed in float64, for rows of any length. Floats keep their dtype, and other
    dtypes give float64. A row that holds NaN gives NaN. Between a number and an infinity lies that
    infinity. Always deterministic.

    Args:
        q: a number in ``[0, 1]``, or a float tensor of at most one dim, which comes first in the
            result. An entry of it outside ``[0, 1]`` gives NaN. It gets no gradient.
        interpolation: what a place between two entries gives: ``"linear"``, ``"lower"``,
            ``"higher"``, ``"midpoint"`` or ``"nearest"`` (the even one of two equally near).

    Example:
        >>> quantile(torch.tensor([4.0, 1.0, 2.0]), torch.tensor([0.25, 1.0]))
        tensor([1.5000, 4.0000])
    """
    return _call("quantile", x, q, dim, keepdim, interpolation)


def nanquantile(
    x: Tensor,
    q: float | Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """:func:`quantile` of the values that are not NaN. A row of only NaN gives NaN.

    Example:
        >>> nanquantile(torch.tensor([4.0, float("nan"), 2.0]), 0.5)
        tensor(3.)
    """
    return _call("nanquantile", x, q, dim, keepdim, interpolation)


def checked_fraction(name: str, q: Any) -> float:
    """A number ``q`` as a float. The kernel checks its range."""
    q = q if type(q) is float else plain_number(q)
    if not isinstance(q, (float, Real, torch.SymFloat)):
        raise invalid(name, "q must be a real number", type(q).__name__)
    return q if isinstance(q, (float, torch.SymFloat)) else float(q)  # type: ignore[return-value]


def interpolation_code(name: str, interpolation: str) -> int:
    if interpolation not in _INTERPOLATIONS:
        rule = f"interpolation must be one of {', '.join(_INTERPOLATIONS)}"
        raise invalid(name, rule, repr(interpolation))
    return _INTERPOLATIONS.index(interpolation)


def empty_blend(name: str, x: Tensor, q: float, dim: int, count: int) -> Any:
    """The outputs of a fake kernel that finds ``count`` quantiles along ``dim``."""
    if not 0 <= q <= 1:
        raise invalid(name, "q must be in [0, 1]", f"{q:g}")
    dtype = x.dtype if x.is_floating_point() else torch.float64
    pairs = resized(name, x.shape, dim, 2 * count)
    values = x.new_empty(resized(name, x.shape, dim, count), dtype=dtype)
    return values, x.new_empty(pairs, dtype=torch.int64), x.new_empty(pairs, dtype=torch.float64)


def _call(name: str, x: Tensor, q: Any, dim: Any, keepdim: bool, interpolation: str) -> Tensor:
    q = q if isinstance(q, Tensor) else checked_fraction(name, q)
    if torch.compiler.is_compiling():
        op = getattr(ops, name).default if isinstance(q, Tensor) else getattr(ops, name).scalar
        return dispatch(op, x, q, dim, keepdim, interpolation=interpolation)
    return _find(
        name,
        _quantiles if isinstance(q, Tensor) else _quantile,
        x,
        q,
        dim,
        keepdim,
        interpolation=interpolation,
    )


def _find(
    name: str,
    call: Call,
    x: Tensor,
    q: float | Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    is_list = isinstance(q, Tensor) and q.dim() == 1
    q = _checked_list(name, q) if isinstance(q, Tensor) else q
    rows = flattened(x) if dim is None or x.dim() == 0 else x
    along = 0 if dim is None else wrap_dim(name, x.shape, dim, "x")
    code = interpolation_code(name, interpolation)
    values = call(rows, q, along, code, name == "nanquantile")[0]
    values = values.movedim(along, 0).contiguous() if is_list else values.squeeze(along)
    for kept in range(x.dim()) if keepdim else ():
        if dim is None or kept == along:
            values = values.unsqueeze(kept + is_list)
    return values


def _checked_list(name: str, q: Tensor) -> Tensor:
    checks.check_dtype(name, "q", q.dtype, FLOATS)
    if q.dim() > 1:
        raise invalid(name, "q must have at most one dim", f"shape {list(q.shape)}")
    if q.requires_grad and torch.is_grad_enabled():
        raise invalid(name, "q has no gradient, so it must not require one", "requires_grad=True")
    return q.flatten().double()


def _name(skips_nan: bool) -> str:
    return "nanquantile" if skips_nan else "quantile"


def _flat_pairing(ctx: Any, positions: Tensor) -> Pairing:
    """Pairs the picked entries with the input's, both flattened with ``dim`` last.

    An unused slot names its row's first entry, since strict ids would refuse -1. Callers mask it.
    """
    positions = positions.transpose(ctx.dim, -1)
    lengths = torch.full_like(positions[..., :1], size_along("quantile", ctx.shape, ctx.dim))
    starts = lengths.flatten().cumsum(0).reshape(lengths.shape) - lengths
    ids = (starts + positions.clamp(min=0)).flatten()
    return Pairing(ids, prod(ctx.shape), 0, None, True)


def _to_flat(ctx: Any, x: Tensor) -> Tensor:
    return x.transpose(ctx.dim, -1).reshape(x.numel())


def _from_flat(ctx: Any, flat: Tensor, shape: Shape) -> Tensor:
    swapped = list(shape)
    swapped[ctx.dim], swapped[-1] = swapped[-1], swapped[ctx.dim]
    return flat.reshape(swapped).transpose(ctx.dim, -1)


class Quantile(Blended):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        Blended.save(ctx, inputs[0], output, dim=inputs[2])
        ctx.skips_nan = inputs[4]


class Quantiles(Quantile):
    """The quantiles of a list may share entries, whose gradients must then be added up."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> Any:
        positions, weights = ctx.saved_tensors
        terms = _to_flat(ctx, shares(grad, weights, ctx.dim).masked_fill(positions < 0, 0))
        return (_from_flat(ctx, sum_rows(terms, *_flat_pairing(ctx, positions)), ctx.shape),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, q_tangent: Tensor | None = None, *_: None) -> Any:
        if q_tangent is not None:
            rule = "q has no derivative, so it must not have a tangent"
            raise invalid(_name(ctx.skips_nan), rule, "a dual tensor")
        positions, weights = ctx.saved_tensors
        picks = select_rows(_to_flat(ctx, tangent), _flat_pairing(ctx, positions))
        picks = _from_flat(ctx, picks, positions.shape).masked_fill(positions < 0, 0)
        return blend(picks, weights, ctx.dim), None, None


_quantile = bind(_quantile_op, Quantile)
_quantiles = bind(_quantiles_op, Quantiles)

sharding_rule(_quantile_op, "whole_along")
sharding_rule(_quantiles_op, "replicated")  # Its backward flattens all rows into one list.


@fake(_quantile_op)
def _quantile_fake(x: Tensor, q: float, dim: int, _: int, skips_nan: bool) -> Any:
    return empty_blend(_name(skips_nan), x, q, checked_rows(_name(skips_nan), x, dim), 1)


@fake(_quantiles_op)
def _quantiles_fake(x: Tensor, q: Tensor, dim: int, _: int, skips_nan: bool) -> Any:
    return empty_blend(_name(skips_nan), x, 0, checked_rows(_name(skips_nan), x, dim), q.numel())


@vmap_rule(_quantile_op)
def _quantile_vmap(info: Any, in_dims: Any, x: Tensor, q: float, dim: int, *options: Any) -> Any:
    dim = wrap_dim(_name(options[1]), sample_shape(x, in_dims[0]), dim)
    return _quantile_op(batch_first(info, x, in_dims[0]), q, dim + 1, *options), (0, 0, 0)


@vmap_rule(_quantiles_op)
def _quantiles_vmap(info: Any, in_dims: Any, x: Tensor, q: Tensor, dim: int, *options: Any) -> Any:
    dim = wrap_dim(_name(options[1]), sample_shape(x, in_dims[0]), dim)
    rows = batch_first(info, x, in_dims[0])
    if in_dims[1] is None:
        return _quantiles_op(rows, q, dim + 1, *options), (0, 0, 0)
    lists = batch_first(info, q, in_dims[1])
    if in_dims[0] is None:  # One call finds the quantiles of all the lists.
        results = _quantiles_op(x, lists.flatten(), dim, *options)
        return tuple(t.unflatten(dim, (info.batch_size, -1)) for t in results), (dim,) * 3
    samples = [_quantiles_op(row, own, dim, *options) for row, own in zip(rows, lists)]
    return tuple(map(torch.stack, zip(*samples))), (0, 0, 0)


for _public in ("quantile", "nanquantile"):
    _rest = 'int? dim=None, bool keepdim=False, *, str interpolation="linear") -> Tensor'
    define(f"{_public}(Tensor x, Tensor q, {_rest}", partial(_find, _public, _quantiles_op))
    define(f"{_public}.scalar(Tensor x, float q, {_rest}", partial(_find, _public, _quantile_op))
