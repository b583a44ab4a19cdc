"""The one description of a per-edge tensor, whether it was read from Python or from an FX graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

# Steps that are not arithmetic. Any other is pointwise, has PyTorch's name, and broadcasts.
STORED = "stored"  # A real tensor, however it was made. It has no operands.
GATHER = "gather"  # The rows of a stored table at stored ids.
VIEW = "view"  # Each row of the operand in another shape.
CAST = "cast"  # The operand in the expression's dtype.


@dataclass(frozen=True, eq=False)
class Expression:
    """A tensor, by the last step that makes it.

    A reader makes one object for each tensor, so ``is`` tells whether two gathers share their ids.
    """

    step: str
    operands: tuple[Any, ...]  # Expressions, and Python numbers.
    shape: tuple[Any, ...]  # A size that varies is a symbol, which equals only itself.
    dtype: torch.dtype
    origin: Any  # The reader's own handle on the tensor, for when it is needed in memory.

    @property
    def table(self) -> Expression:
        assert self.step == GATHER
        return self.operands[0]

    @property
    def ids(self) -> Expression:
        assert self.step == GATHER
        return self.operands[1]

    @property
    def key(self) -> Any:
        """Equal for two gathers of one table at the same ids."""
        return self.operands if self.step == GATHER else self

    @property
    def has_gathers(self) -> bool:
        return any(part.step == GATHER for part in self.parts())

    def parts(self) -> Iterator[Expression]:
        """Each expression that this is made of, itself too, down to gathers and stored tensors."""
        seen, waiting = {self}, [self]
        while waiting:
            yield (part := waiting.pop())
            for operand in () if part.step == GATHER else part.operands:
                if isinstance(operand, Expression) and operand not in seen:
                    seen.add(operand)
                    waiting.append(operand)
