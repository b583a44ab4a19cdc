"""Keeps a flag for each column of each edge in a bit, as the binary digits of fractions.

The formulas that write or read them take rows in groups of columns, with a fraction for each group.
"""

from math import gcd

import torch
from torch import Tensor

from .program import Place, Result
from .steps import apply
from .terms import Term

_MOST_DIGITS = 16


def digits_for(width: int) -> int:
    """The columns in a group. With part of a vector, the GPU's lanes would idle."""
    return gcd(width, _MOST_DIGITS) if width % 4 == 0 else 1


def grouped(rows: Tensor, digits: int) -> Tensor:
    return rows.reshape(rows.shape[0], -1, digits)


def ungrouped(groups: Tensor, row: tuple[int, ...] = (-1,)) -> Tensor:
    """Not as a view, to which autograd could not add another gradient in place."""
    return torch.ops.aten._unsafe_view.default(groups, (groups.shape[0], *row))


def powers(base: float, digits: int, like: Tensor) -> Tensor:
    """From the first on. Unlike ``pow``, products are sure to be exact."""
    return like.new_full((digits,), base, dtype=torch.float32).cumprod_(0)


def packed(flag: Term, powers_of_a_half: Term, digits: int) -> Result:
    dtype = torch.bfloat16 if digits == 1 else torch.float32
    return Result(flag * powers_of_a_half, Place.EDGE, dtype, row=(-1, 1))


def unpacked(mask: Term, powers_of_2: Term) -> Term:
    return apply("ge", apply("frac", mask * powers_of_2 * 0.5), 0.5)
