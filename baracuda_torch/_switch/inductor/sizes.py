"""Answers questions about sizes that may vary, so that the answer holds wherever the code runs."""

from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint

from .reader import symbolic, value

_UNKNOWN_SIZE = 2**20


class Sizes:
    """An answer that depends on a dynamic size becomes a guard, which Inductor's caches keep too.

    The function then compiles once more when its sizes cross that line. A size that cannot be
    guarded counts as the largest that it may be.
    """

    def __init__(self, graph: Graph, may_guard: bool) -> None:
        results = (value(x) for x in graph.nodes if x.op == "call_function")
        self._env = next(x.fake_mode.shape_env for x in results if hasattr(x, "fake_mode"))
        self._may_guard = may_guard
        self._promised = self._symbols_with_a_promised_range() if self._env else set()
        self._masked: dict[Any, Any] = {}  # A count of True, and the size of its mask.
        for node in graph.nodes:
            inputs = map(value, node.all_input_nodes)
            masks = [x for x in inputs if isinstance(x, torch.Tensor) and x.dtype == torch.bool]
            for symbol in node.meta.get("unbacked_bindings", ()) if masks else ():
                size = self._guardable(symbolic(masks[0].numel()))
                self._masked[self._env.replace(symbol)] = size

    def at_least(self, size: Any, least: Any) -> bool:
        condition = self._guardable(size) >= self._guardable(least)
        return bool(self._env.evaluate_expr(condition) if condition.free_symbols else condition)

    def _guardable(self, size: Any) -> Any:
        size = sympy.sympify(size)
        return size.xreplace({symbol: self._stand_in(symbol) for symbol in size.free_symbols})

    def _stand_in(self, symbol: Any) -> Any:
        if symbol in self._masked:
            return self._masked[symbol]
        if self._may_guard and not (
            symbol in self._promised or self._env.is_unbacked_symint(symbol)
        ):
            return symbol
        largest = self._env.var_to_range[symbol].upper
        return largest if largest < 2**62 else sympy.Integer(_UNKNOWN_SIZE)

    def _symbols_with_a_promised_range(self) -> set[Any]:
        """After ``mark_dynamic(min=, max=)``, a guard that narrows the range is an error."""
        return {
            symbolic(size)
            for tracked in self._env.tracked_fakes or ()
            for size, constraint in zip(
                getattr(tracked.fake, "shape", ()),
                getattr(tracked.symbolic_context, "constraint_sizes", None) or (),
            )
            if isinstance(constraint, StrictMinMaxConstraint)
        }
