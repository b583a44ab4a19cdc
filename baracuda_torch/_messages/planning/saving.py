"""What the backward pass of a fused expression has to do with each of its tensors."""

from functools import cache, partial
from typing import Any

from ..._core.checks import FLOATS
from ..expression import CAST, GATHER, STORED, VIEW, Expression

_LINEAR = {"add", "sub", "neg", "detach", CAST, VIEW}


def gradient_receivers(root: Any, found: dict[Any, frozenset[Any]] | None = None) -> frozenset[Any]:
    """The gathers and stored tensors that a gradient of ``root`` reaches, by ``Expression.key``."""
    found = {} if found is None else found
    if not isinstance(root, Expression) or root.step == "detach" or root.dtype not in FLOATS:
        return frozenset()
    if root.step in (GATHER, STORED):
        tensor = root.table if root.step == GATHER else root
        return frozenset([root.key] * tensor.origin.requires_grad)
    if root not in found:
        found[root] = frozenset().union(*(gradient_receivers(x, found) for x in root.operands))
    return found[root]


def saved_operands(root: Expression, recomputed: bool = False) -> tuple[set[Any], set[Any]]:
    """Those that it keeps, and of these the ones that PyTorch's calls would not keep.

    A program may overwrite the latter. ``recomputed`` says that backward needs ``root`` itself.
    """
    has_gradient = partial(gradient_receivers, found={})
    ours: set[Any] = set()
    pytorchs: set[Any] = set()

    @cache
    def visit(x: Any, needed: bool, is_reached: bool) -> None:
        """A gradient does not reach a step behind a comparison or a ``detach``."""
        if not isinstance(x, Expression):
            return
        if x.step in (GATHER, STORED):
            ours.update([x.key] * needed)
            return
        for position, operand in enumerate(x.operands):
            if x.step == "mul" or (x.step, position) == ("div", 0):
                is_read = bool(has_gradient(x.operands[1 - position]))
                if is_read and is_reached and (factor := stored_behind_views(operand)):
                    pytorchs.add(factor)
            elif x.step == "where":
                is_read = position == 0 and bool(has_gradient(x))
            else:
                is_read = x.step not in _LINEAR and bool(has_gradient(x))
            visit(operand, needed or is_read, is_reached and bool(has_gradient(x)))

    visit(root, recomputed and bool(has_gradient(root)), True)
    return ours, ours - pytorchs


def stored_behind_views(x: Any) -> Expression | None:
    while isinstance(x, Expression) and x.step in (VIEW, "detach"):
        x = x.operands[0]
    return x if isinstance(x, Expression) and x.step == STORED else None
