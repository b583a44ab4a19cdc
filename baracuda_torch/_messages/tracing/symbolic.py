"""Sizes and numbers under PyTorch's own tracers, where any of them may be symbolic.

Such a trace is used once, so its guards are never checked. It must only not pin a size that the
compiled program should leave open.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import SymFloat, SymInt, Tensor

from . import calls
from .guards import Slot
from .numbers import COUNTS, Numbers, memory_order
from .stand_ins import NumberStandIn, subject_of
from .trace import SYMBOLS, Abandon, Value, map_values

if TYPE_CHECKING:
    from .tracer import Tracer

# A width is a symbolic size that counts neither nodes nor edges. In fake tensors it is one of these
# primes, and any size computed from it is larger than a fixed one may be.
_WIDTHS = (10007, 20023, 40037, 80071)
_LARGEST_FIXED_WIDTH = 5000


def _hint(size: Any) -> Any:
    """The value in the example, or None for one that comes from the data."""
    return size.node.hint if isinstance(size, (SymInt, SymFloat)) else size


def _is_known_equal(a: Any, b: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Slow to import.

    return statically_known_true(a == b)


def _position(size: Any, among: dict[int, Any]) -> int | None:
    """The key of the size that ``size`` equals. Symbols that agree in the example are made one."""
    for key, other in among.items():
        if _is_known_equal(size, other):
            return key
    if isinstance(size, SymInt) and _hint(size) is not None:
        for key, other in among.items():
            if _hint(size) == _hint(other) and size == other:
                return key
    return None


class SymbolicNumbers(Numbers):
    """Without ``opens_widths``, the compiled program serves the example's widths only."""

    def __init__(self, tracer: Tracer, opens_widths: bool) -> None:
        self._tracer, self._reading, self._symbols = tracer, tracer.reading, {}
        self._opens_widths = opens_widths
        self._widths: dict[int, SymInt] = {}
        edges, sources, targets = self._reading[COUNTS]
        sizes = (edges, sources, sources if _is_known_equal(sources, targets) else targets)
        symbols = (*SYMBOLS[:2], SYMBOLS[1 if sizes[2] is sources else 2])
        # Compiled code has a fixed count as a literal. One edge would pass for a broadcast dim.
        fakes = [
            symbol if isinstance(size, SymInt) or (symbol == SYMBOLS[0] and size == 1) else size
            for symbol, size in zip(symbols, sizes)
        ]
        self._edges, self._nodes = {fakes[0]: edges}, dict(zip(fakes[1:], sizes[1:]))
        stand_ins = [self._open(fake, size) for fake, size in zip(fakes, sizes)]
        self.counts = [*map(subject_of, stand_ins)]
        tracer.trace.has_symbols = bool(self._symbols)

    def _open(self, fake: int, size: Any) -> NumberStandIn:
        stand_in = self._stand_in(self._reading.constant(size), fake)
        is_symbol = fake in SYMBOLS or isinstance(size, SymInt)
        return self._symbols.setdefault(fake, stand_in) if is_symbol else stand_in

    def _width(self, size: Any) -> int:
        if not self._opens_widths or not isinstance(size, SymInt) or size.node.expr.is_number:
            return int(size)
        if (fake := _position(size, self._widths)) is None:
            if len(self._widths) == len(_WIDTHS):
                raise Abandon("too many symbolic sizes")
            fake = _WIDTHS[len(self._widths)]
            self._widths[fake] = size
            self._open(fake, size)
        return fake

    def signature(self, slot: Slot, is_table: bool) -> tuple[Any, ...] | None:
        x: Tensor = self._reading[slot]
        if x.layout is not torch.strided or x.is_nested or x.is_quantized:
            return None
        shape = [*map(self._width, x.shape[1:])]
        if x.dim():
            rows = _position(x.shape[0], self._nodes if is_table else self._edges)
            if rows is None and x.dim() > 1 and isinstance(x.shape[0], SymInt):
                nodes = (key for key, n in self._nodes.items() if _is_known_equal(x.shape[0], n))
                rows = next(nodes, None)
            shape.insert(0, self._width(x.shape[0]) if rows is None else rows)
        order: Any = "contiguous"
        if not x.is_contiguous():
            strides = tuple(_hint(stride) for stride in x.stride())
            order = "gapped" if None in strides else memory_order(shape, strides)
        return tuple(shape), x.dtype, x.device, x.requires_grad, order

    def read(self, slot: Slot) -> Any:
        number = self._reading[slot]
        if isinstance(number, (float, SymFloat)):
            return self._stand_in(slot, 1.0 if _hint(number) is None else float(_hint(number)))
        if isinstance(number, SymInt):
            for fake, count in (*self._edges.items(), *self._nodes.items()):
                if _is_known_equal(number, count):
                    return self.size(fake)
            return self.size(self._width(number))
        return number

    def size(self, size: int) -> Any:
        if size in self._symbols:
            return self._symbols[size]
        is_computed = any(size % symbol == 0 for symbol in self._symbols)
        return super().size(size) if is_computed and size else size

    def outnumbered(self) -> tuple[bool, bool]:
        """As in the example. The plan is right for any counts."""
        edges, *nodes = map(_hint, self._reading[COUNTS])
        sources, targets = (None in (edges, count) or edges >= count for count in nodes)
        return sources, targets

    def check_plannable(self) -> None:
        """A plan may hold a width only as it is, since ``with_open_sizes`` must find it again."""
        for value in self._tracer.trace.values if self._widths else ():
            before = {n for x in value.inputs for n in _sizes(x)}
            reads_widths = any(type(x.fake) is int and x.fake in _WIDTHS for x in value.inputs)
            if not (reads_widths or before & self._widths.keys()):
                continue
            after = _sizes(value)
            is_new = any(n > _LARGEST_FIXED_WIDTH for n in after - before - self._symbols.keys())
            counts_elements = value.name == "mean" or _is_cut(value)
            if is_new or counts_elements or (value.has_effect and not after <= before | {1}):
                raise Abandon(f"{value.name} of a symbolic size")

    def with_open_sizes(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(
            subject_of(self._symbols[n]) if type(n) is int and n in self._widths else n
            for n in shape
        )


def _sizes(value: Value) -> set[int]:
    results = value.fake if isinstance(value.fake, (tuple, list)) else [value.fake]
    return {n for x in results if isinstance(x, Tensor) for n in x.shape}


def _is_cut(value: Value) -> bool:
    """Not so ``x[:, None]``."""
    numbers = [x for x in value.inputs if not x.is_tensor]
    map_values(numbers.append, value.args, int)
    return value.name in calls.CUTS and (value.name != "getitem" or bool(numbers))
