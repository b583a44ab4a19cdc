"""Python numbers in a trace: sizes that stay open, and floats that change from call to call."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._core.native import Call
from .guards import Slot
from .stand_ins import NumberStandIn, refuse, subject_of
from .trace import SYMBOLS, Abandon, Value, varies

if TYPE_CHECKING:
    from .tracer import Tracer

COUNTS = Slot(2)  # The numbers of edges, sources and targets.

_NUMBERS = (int, float, bool)


def _symbol_or_size(size: int, counts: tuple[int | None, ...]) -> int:
    """What ``size`` is in a fake tensor, given the numbers of edges, sources and targets."""
    return SYMBOLS[counts.index(size)] if size in counts else size


def _symbol_or_int(number: int, counts: tuple[int, ...]) -> int:
    return _symbol_or_size(number, counts) if number > 1 else number


def _without_edges(counts: tuple[int, ...]) -> tuple[int | None, ...]:
    return None, *counts[1:]


def _symbols_of_counts(counts: tuple[int, ...], node_counts: tuple[int, ...]) -> tuple[int, ...]:
    return SYMBOLS[0], SYMBOLS[node_counts.index(counts[1])], SYMBOLS[node_counts.index(counts[2])]


def _outnumbered(counts: tuple[int, int, int]) -> tuple[bool, bool]:
    edges, sources, targets = counts
    return edges >= sources, edges >= targets


def _exactly(number: float) -> str:
    return float(number).hex()  # Tells the zeros apart, and lets NaN equal itself.


def memory_order(shape: Sequence[int], strides: tuple[int, ...]) -> Any:
    """That of a tensor which is not contiguous."""
    steps = [step for step, size in zip(strides, shape) if step and size > 1]
    return "gapped" if steps == sorted(steps, reverse=True) else strides


def _signature(x: Tensor, counts: tuple[int, ...], is_table: bool) -> tuple[Any, ...] | None:
    if x.layout is not torch.strided or x.is_nested or x.is_quantized:
        return None
    shape = sizes = tuple(x.shape)
    if shape:
        rows = shape[0]
        # That a weight has as many rows as the graph has nodes is chance.
        if rows in (counts if is_table or (type(x) is Tensor and rows > 1) else counts[:1]):
            shape = SYMBOLS[counts.index(rows)], *shape[1:]
        elif rows in SYMBOLS and rows not in counts:
            return None
    order = "contiguous" if x.is_contiguous() else memory_order(sizes, x.stride())
    return shape, x.dtype, x.device, x.requires_grad, order


def as_tensor(number: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A number, or a 0-dim tensor on the CPU, as a kernel's operand."""
    if type(number) in _NUMBERS:
        return torch.full((), number, dtype=dtype, device=device)
    # `full` would drop a tensor's gradient, and pin a symbolic float to its present value.
    return (torch.ones((), dtype=dtype, device=device) * number).to(dtype)


class Numbers:
    """Without ``has_symbols``, a trace is for the present counts alone."""

    def __init__(self, tracer: Tracer, has_symbols: bool, floats_vary: bool) -> None:
        self._tracer, self._reading, self._floats_vary = tracer, tracer.reading, floats_vary
        self._symbols: dict[int, NumberStandIn] = {}
        reading, trace = tracer.reading, tracer.trace
        trace.has_symbols = has_symbols
        slots = [reading.derive(operator.getitem, COUNTS, i) for i in range(3)]
        self._open_counts: Any = COUNTS if has_symbols else ()
        self._node_counts = self._open_counts
        if not has_symbols:
            self.counts = [*map(trace.input, slots, reading.observe(tuple, COUNTS))]
            return
        # A layer gets the count of nodes as a plain int, so there equal counts must be one symbol.
        if trace.is_public:
            self._node_counts = reading.derive(_without_edges, COUNTS)
        symbols = reading.observe(_symbols_of_counts, COUNTS, self._node_counts)
        self.counts = [
            subject_of(self._symbols.setdefault(symbol, self._stand_in(slot, symbol)))
            for slot, symbol in zip(slots, symbols)
        ]

    def _stand_in(self, slot: Slot, fake: Any) -> NumberStandIn:
        return NumberStandIn(self._tracer, self._tracer.trace.input(slot, fake), type(fake))

    def signature(self, slot: Slot, is_table: bool) -> tuple[Any, ...] | None:
        """All that a trace assumes of a tensor, or None for one that it cannot take."""
        counts = self._node_counts if is_table else self._open_counts
        return self._reading.observe(_signature, slot, counts, is_table)

    def outnumbered(self) -> tuple[bool, bool]:
        """Whether the sources, and the targets, are no more than the edges."""
        return self._reading.observe(_outnumbered, COUNTS)

    def check_plannable(self) -> None:
        """Abandon a finished trace whose plan could not follow its sizes."""

    def with_open_sizes(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        """Sizes of a fake's row, as a plan must hold them."""
        return shape

    def read(self, slot: Slot) -> Any:
        """An int or a float of the program's."""
        number = self._reading[slot]
        if type(number) is int:
            if number in SYMBOLS:
                self._reading.observe(int, slot)
                raise Abandon(f"the number {number}")
            size = self._reading.observe(_symbol_or_int, slot, self._open_counts)
            return self._symbols.get(size, size)
        if self._floats_vary:
            return self._stand_in(slot, number)
        self._reading.observe(_exactly, slot)
        return number

    def size(self, size: int) -> Any:
        """A size of a fake tensor, as the traced code may see it."""
        if not self._symbols or not varies(size):
            return size
        for symbol, stand_in in self._symbols.items():
            if size == symbol:
                return stand_in
            if size % symbol == 0:
                return self.compute(operator.mul, stand_in, self.size(size // symbol))
        raise Abandon("a size that is computed from the number of nodes or edges")

    def fixed(self, value: Value) -> float | None:
        """A number that from now on must keep its present value. None for anything else."""
        if (kind := type(value.fake)) not in (int, float):
            return None
        self._reading.observe(_exactly, value.args[0])
        return kind(self._reading[value.args[0]])

    def compute(self, function: Call, *operands: Any) -> NumberStandIn:
        slot = self._reading.derive(function, *map(self._slot, operands))
        fakes = (subject_of(x).fake if type(x) is NumberStandIn else x for x in operands)
        if self._reading.observe(type, slot) not in (int, float, torch.SymInt, torch.SymFloat):
            raise Abandon("a complex number")
        fake = function(*fakes)
        # Such as `size % 4`, which in a shape would pass for a constant.
        if type(fake) is int and not varies(abs(fake)):
            raise Abandon("a size that is computed from the number of nodes or edges")
        return self._stand_in(slot, fake)

    def test(self, function: Call, *operands: Any) -> bool:
        if function in (operator.eq, operator.ne) and any(x is None for x in operands):
            return function is operator.ne
        return bool(self._reading.observe(function, *map(self._slot, operands)))

    def _slot(self, x: Any) -> Any:
        if type(x) is NumberStandIn:
            return subject_of(x).args[0]
        if type(x) not in _NUMBERS:
            refuse(x, " beside a number")
        return x
