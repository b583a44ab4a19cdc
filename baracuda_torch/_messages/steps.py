"""The pointwise steps and their derivatives. Their values are in ``csrc/formula/steps.h``."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from .._core.checks import FLOATS, check_dtype, dtype_name
from .._errors import invalid, unsupported
from .terms import NUMBER, Term, as_term, number

ZERO = number(0)

_MAX_MULTIPLIED_POWER = 8

# From PyTorch 2.14 on, a clamp to a number has no gradient at the bound, and a clamp to a tensor
# shares it. The steps of that name are the first kind.
_STRICT_CLAMPS = torch.__version__ >= "2.14"
CLAMPS_TO_TENSORS = {"clamp_min": "maximum", "clamp_max": "minimum"} if _STRICT_CLAMPS else {}


class Step(NamedTuple):
    """A step's row.

    Attributes:
        derivatives: takes a gradient or a tangent ``g``, the step's value ``y`` and its arguments.
            Gives ``g`` times the derivative by each argument, as PyTorch computes it, since the
            order of the steps decides where NaN appears. None is for an argument that autograd
            does not follow, and ``ZERO`` for one to which it brings zeros.
        settings: how many of the last arguments must be numbers. They have no derivative.
    """

    derivatives: Callable[..., list[Term | None]]
    settings: int = 0

    @property
    def arity(self) -> int:
        return self.derivatives.__code__.co_argcount - 2


class Composite(NamedTuple):
    """The row of a step that is made of others. The kernels' own take two arguments at most."""

    meaning: Callable[..., Term]
    settings: int = 0

    @property
    def arity(self) -> int:
        return self.meaning.__code__.co_argcount


def apply(step: str, *terms: Term | float) -> Term:
    """The step of this name on terms or numbers. A comparison is 1 or 0."""
    if step not in STEPS:
        raise unsupported("propagate", "a step must be one of those that fuse", repr(step))
    row, arguments = STEPS[step], tuple(map(as_term, terms))
    if len(arguments) != row.arity:
        raise invalid("propagate", f"{step} takes {row.arity} arguments", len(arguments))
    for setting in arguments[row.arity - row.settings :]:
        if setting.step != NUMBER:
            raise unsupported("propagate", f"the settings of {step} must be numbers", setting)
    if isinstance(row, Composite):
        return row.meaning(*arguments)
    if step == "pow":
        return _power(arguments[0], arguments[1].value)
    if step == "div" and arguments[1].step == NUMBER:
        fraction, exponent = math.frexp(arguments[1].value)
        if abs(fraction) == 0.5 and abs(exponent) < 100:  # Its reciprocal is exact.
            return arguments[0] * (1 / arguments[1].value)
    return Term(step, arguments)


def rounded(term: Term, dtype: torch.dtype) -> Term:
    """``term`` after a cast to ``dtype``. One to float64 has the whole formula computed so."""
    check_dtype("propagate", "a cast", dtype, FLOATS)
    return apply(f"to_{dtype_name(dtype)}", term)


def _power(x: Term, exponent: float) -> Term:
    """The usual exponents are cheaper steps, as they are in PyTorch."""
    if exponent in (0.5, -0.5, -1):
        return apply({0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[exponent], x)
    if exponent == 1:
        return x
    if exponent in range(2, _MAX_MULTIPLIED_POWER + 1):
        square = apply("square", _power(x, exponent // 2))
        return square * x if exponent % 2 else square
    return Term("pow", (x, number(exponent)))


def _if(test: str, a: Term, b: Term | float, then: Term | float, otherwise: Term | float) -> Term:
    return apply("where", apply(test, a, b), then, otherwise)


def _shares(loses: str, g: Term, a: Term, b: Term) -> list[Term | None]:
    share = _if("eq", a, b, g * 0.5, g)
    return [_if(loses, a, b, 0, share), _if(loses, b, a, 0, share)]


def _clamped(g: Term, low: Term, high: Term) -> list[Term | None]:
    """For a value and its bound, which lets it pass while ``low`` is below ``high``."""
    return [_if("lt" if _STRICT_CLAMPS else "le", low, high, g, 0), _if("gt", low, high, g, 0)]


def _density(x: Term) -> Term:
    return apply("exp", apply("square", x) * -0.5) * (2 * math.pi) ** -0.5


def _elu(g: Term, x: Term, alpha: Term) -> Term:
    # An exp that overflowed on the side not taken would make the next derivative NaN.
    return _if("le", x, 0, g * alpha * apply("exp", _if("lt", x, 0, x, 0)), g)


def _gated(g: Term, gate: Term, factor: Term) -> Term:
    """For ``x * gate``, where the gate is a sigmoid, and ``factor`` is x times its inner slope."""
    return g * gate * ((1 - gate) * factor + 1)


def _gelu_tanh(g: Term, x: Term) -> Term:
    scaled, cubic = x * (8 / math.pi) ** 0.5, apply("square", x) * 0.044715
    return _gated(g, apply("sigmoid", scaled * (cubic + 1)), scaled * (cubic * 3 + 1))


def _softplus(x: Term, beta: Term, threshold: Term) -> Term:
    if beta.value == 1:
        return apply("unit_softplus", x, threshold)
    return apply("div", apply("unit_softplus", x * beta, threshold), beta)


def _where(condition: Term, a: Term, b: Term) -> Term:
    first, second = apply("if_true", condition, a), apply("if_false", condition, b)
    return first if b is ZERO else second if a is ZERO else apply("either", first, second)


_COMPARISON = Step(lambda g, y, a, b: [None, None])
_CAST = Step(lambda g, y, x: [g])

KERNEL_STEPS: dict[str, Step] = {
    "detach": Step(lambda g, y, x: [None]),
    "add": Step(lambda g, y, a, b: [g, g]),
    "sub": Step(lambda g, y, a, b: [g, -g]),
    "mul": Step(lambda g, y, a, b: [g * b, g * a]),
    "div": Step(lambda g, y, a, b: [g / b, -g * (y / b)]),
    "neg": Step(lambda g, y, x: [-g]),
    "reciprocal": Step(lambda g, y, x: [-g * apply("square", y)]),
    "square": Step(lambda g, y, x: [g * (x * 2)]),
    "pow": Step(lambda g, y, x, n: [g * (_power(x, n.value - 1) * n) if n.value else ZERO], 1),
    "abs": Step(lambda g, y, x: [g * apply("sign", x)]),
    "sign": Step(lambda g, y, x: [ZERO]),
    "frac": Step(lambda g, y, x: [g]),
    "exp": Step(lambda g, y, x: [g * y]),
    "log": Step(lambda g, y, x: [g / x]),
    "sqrt": Step(lambda g, y, x: [g / (y * 2)]),
    "rsqrt": Step(lambda g, y, x: [g * -0.5 * _power(y, 3)]),
    "sin": Step(lambda g, y, x: [g * apply("cos", x)]),
    "cos": Step(lambda g, y, x: [g * -apply("sin", x)]),
    "tanh": Step(lambda g, y, x: [apply("tanh_backward", y, g)]),
    "sigmoid": Step(lambda g, y, x: [apply("sigmoid_backward", y, g)]),
    "normal_cdf": Step(lambda g, y, x: [g * _density(x)]),
    "relu": Step(lambda g, y, x: [apply("relu_backward", y, g)]),
    "leaky_relu": Step(lambda g, y, x, slope: [g * apply("leaky_relu_slope", x, slope)], 1),
    "elu": Step(lambda g, y, x, alpha: [_elu(g, x, alpha)], 1),
    "silu": Step(lambda g, y, x: [_gated(g, apply("sigmoid", x), x)]),
    "gelu": Step(lambda g, y, x: [g * (apply("normal_cdf", x) + x * _density(x))]),
    "gelu_tanh": Step(lambda g, y, x: [_gelu_tanh(g, x)]),
    "unit_softplus": Step(lambda g, y, x, top: [g * apply("softplus_slope", x, top)], 1),
    "clamp_min": Step(lambda g, y, x, low: _clamped(g, low, x)),
    "clamp_max": Step(lambda g, y, x, top: _clamped(g, x, top)),
    "minimum": Step(lambda g, y, a, b: _shares("gt", g, a, b)),
    "maximum": Step(lambda g, y, a, b: _shares("lt", g, a, b)),
    **dict.fromkeys(("gt", "ge", "lt", "le", "eq", "ne", "eq_or_nan"), _COMPARISON),
    # `x` or 0, by the condition. At least one of the arguments of `either` is such a 0.
    "if_true": Step(lambda g, y, condition, x: [None, apply("if_true", condition, g)]),
    "if_false": Step(lambda g, y, condition, x: [None, apply("if_false", condition, g)]),
    "either": Step(lambda g, y, a, b: [g, g]),
    **dict.fromkeys(("to_float16", "to_bfloat16", "to_float32", "to_float64"), _CAST),
    # One step each for the commonest derivatives. `h` is the gradient that they pass on.
    "relu_backward": Step(lambda g, y, x, h: [ZERO, apply("relu_backward", x, g)]),
    "leaky_relu_slope": Step(lambda g, y, x, slope: [ZERO], 1),
    "sigmoid_backward": Step(
        lambda g, y, s, h: [g * (1 - s * 2) * h, apply("sigmoid_backward", s, g)]
    ),
    "softplus_slope": Step(
        lambda g, y, x, top: [apply("sigmoid_backward", y, g) * apply("lt", x, top)], 1
    ),
    "tanh_backward": Step(lambda g, y, t, h: [g * t * -2 * h, apply("tanh_backward", t, g)]),
}
STEPS: dict[str, Step | Composite] = {
    **KERNEL_STEPS,
    "where": Composite(_where),
    "softplus": Composite(_softplus, 2),
}
