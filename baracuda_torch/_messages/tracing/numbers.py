"""Python numbers in a trace: sizes that stay open, and floats that change from call to call."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from ..._core.native import Call
from .guards import Slot
from .stand_ins import NumberStandIn, refuse, subject_of
from .trace import SYMBOLS, Abandon, Value, varies

if TYPE_CHECKING:
    from .tracer import Tracer

_NUMBERS = (int, float, bool)


def symbol_or_size(size: int, counts: tuple[int, ...]) -> int:
    """What ``size`` is in a fake tensor, given the numbers of edges, sources and targets."""
    return SYMBOLS[counts.index(size)] if size in counts else size


def _exactly(number: float) -> str:
    return number.hex()  # Tells the zeros apart, and lets NaN equal itself.


class Numbers:
    def __init__(self, tracer: Tracer, counts: Slot, floats_vary: bool) -> None:
        self._tracer, self._reading, self._floats_vary = tracer, tracer.reading, floats_vary
        self._symbols: dict[int, NumberStandIn] = {}
        if tracer.trace.has_symbols:
            self.open_counts: Any = counts
        else:
            self.open_counts = ()
            self._reading.observe(tuple, counts)
        self.counts = [
            self._count(self._reading.derive(operator.getitem, counts, i)) for i in range(3)
        ]

    def _count(self, slot: Slot) -> Value:
        size = self._reading.observe(symbol_or_size, slot, self.open_counts)
        if self.open_counts == ():
            return self._tracer.trace.input(slot, size)
        return subject_of(self._symbols.setdefault(size, self._stand_in(slot, size)))

    def _stand_in(self, slot: Slot, fake: Any) -> NumberStandIn:
        return NumberStandIn(self._tracer, self._tracer.trace.input(slot, fake), type(fake))

    def read(self, slot: Slot) -> Any:
        """An int or a float of the program's."""
        number = self._reading[slot]
        if type(number) is int:
            if number in SYMBOLS:
                self._reading.observe(int, slot)
                raise Abandon(f"the number {number}")
            size = self._reading.observe(symbol_or_size, slot, self.open_counts)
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
        """A float that from now on must keep its present value. None for a size."""
        if type(value.fake) is not float:
            return None
        self._reading.observe(_exactly, value.args[0])
        return self._reading[value.args[0]]

    def compute(self, function: Call, *operands: Any) -> NumberStandIn:
        slot = self._reading.derive(function, *map(self._slot, operands))
        fakes = (subject_of(x).fake if type(x) is NumberStandIn else x for x in operands)
        if self._reading.observe(type, slot) not in (int, float):
            raise Abandon("a complex number")
        fake = function(*fakes)
        # Such as `size % 4`, which in a shape would pass for a constant.
        if type(fake) is int and not varies(abs(fake)):
            raise Abandon("a size that is computed from the number of nodes or edges")
        return self._stand_in(slot, fake)

    def test(self, function: Call, *operands: Any) -> bool:
        if function in (operator.eq, operator.ne) and any(x is None for x in operands):
            return function is operator.ne
        return self._reading.observe(function, *map(self._slot, operands))

    def _slot(self, x: Any) -> Any:
        if type(x) is NumberStandIn:
            return subject_of(x).args[0]
        if type(x) not in _NUMBERS:
            refuse(x, " beside a number")
        return x
