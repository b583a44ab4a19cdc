"""A record of calls on fake tensors, in which the numbers of nodes and edges stay open."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from ..._core.native import Call
from . import calls
from .guards import Slot

# In fake tensors a size that varies is one of these primes, so any multiple of it shows too.
SYMBOLS = (1000003, 999983, 999979)
INPUT = "input"


class Abandon(BaseException):
    """The code does something that cannot be traced. Nothing has happened to the program."""


@dataclass(eq=False)
class Value:
    """A call's result, or with the name ``INPUT`` the object in the slot ``args[0]``."""

    name: str
    function: Call | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    fake: Any  # A fake tensor, several, a number, or None.
    requires_grad: bool = False
    has_effect: bool = False
    inputs: list[Value] = field(init=False)

    def __post_init__(self) -> None:
        self.inputs = []
        map_values(self.inputs.append, (self.args, self.kwargs))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.fake.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.fake.dtype

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.fake, Tensor)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def aliased(self) -> Iterator[Value]:
        """This value, and each earlier one whose memory it may share."""
        yield self
        if self.name in calls.ALIASES:
            if self.name not in calls.CASTS or self.dtype == self.inputs[0].dtype:
                yield from self.inputs[0].aliased()
        elif self.has_effect and self.fake is not None:
            results = [self.fake] if self.is_tensor else self.fake
            for x in self.inputs:
                if x.is_tensor and any(
                    x.fake.untyped_storage() is y.untyped_storage() for y in results
                ):
                    yield from x.aliased()


def map_values(function: Call, tree: Any, leaf: type = Value) -> Any:
    """``tree`` with ``function`` of each value in its place."""
    kind = type(tree)
    if kind is leaf:
        return function(tree)
    if kind is tuple or kind is list:
        return kind([map_values(function, x, leaf) for x in tree])
    if kind is dict:
        return {key: map_values(function, x, leaf) for key, x in tree.items()}
    if kind is slice:
        return slice(*map_values(function, (tree.start, tree.stop, tree.step), leaf))
    return tree


def varies(size: int) -> bool:
    """Whether a size in a fake tensor may follow from the number of nodes or edges."""
    return size > min(SYMBOLS) // 2


class _FakesOfRealDevices(FakeTensorMode):
    # To fake a missing GPU, PyTorch 2.11 registers an object that dies with the tracing thread.
    avoid_device_init = False


class Trace:
    """The calls so far, in order. ``sources`` and ``targets`` are the ids at the edges' ends."""

    sources: Value
    targets: Value
    edge_count: Value
    node_counts: dict[Value, Value]  # For the ids of each end.

    def __init__(self, device: torch.device, is_public: bool = False) -> None:
        self.device = device
        # For `propagate`, which fuses all that it can, and in every mode of PyTorch's.
        self.is_public = is_public
        self.values: list[Value] = []
        self.has_symbols = True  # Otherwise every size is the present one.
        self.select: Call = Tensor.index_select  # What gathers real rows.
        # The slot of a function from the ids of an end to their `Segments`, if those are at hand.
        self.segments: Slot | None = None
        self.offsets: Value | None = None  # Where each target's edges start, if they are sorted.
        self.totals: set[Value] = set()  # What a softmax divides by, which is never 0.
        self.checked_ends: set[Value] = set()  # Ids that the code itself refuses if out of range.
        self._mode = _FakesOfRealDevices()

    def input(self, slot: Slot, fake: Any = None, requires_grad: bool = False) -> Value:
        return Value(INPUT, None, (slot,), {}, fake, requires_grad)

    def empty(
        self, shape: Any, dtype: torch.dtype, device: Any = None, contiguous: bool = True
    ) -> Tensor:
        strides = torch.empty(shape, device="meta").stride()
        gapped = [stride * (1 if contiguous else 2) for stride in strides]
        with self._mode:
            return torch.empty_strided(shape, gapped, dtype=dtype, device=device or self.device)

    def result_of(self, function: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_values(lambda value: value.fake, (args, kwargs))
        with self._mode:
            return function(*args, **kwargs)

    def call(self, name: str, function: Call, /, *args: Any, **kwargs: Any) -> Value:
        """A call of PyTorch's, which is not added to ``values``."""
        return self.value(name, function, args, kwargs, self.result_of(function, args, kwargs))

    def value(
        self, name: str, function: Call, args: tuple[Any, ...], kwargs: dict[str, Any], fake: Any
    ) -> Value:
        """The same for any function, with a fake of its result."""
        value = Value(name, function, args, kwargs, fake)
        has_gradient = name != "detach" and (not value.is_tensor or fake.is_floating_point())
        value.requires_grad = has_gradient and any(x.requires_grad for x in value.inputs)
        return value

    def gather(self, table: Value, ids: Value) -> Value:
        self.checked_ends.add(ids)
        fake = self.result_of(Tensor.index_select, (table, 0, ids), {})
        return self.value("index_select", self.select, (table, 0, ids), self.grouping(), fake)

    def grouping(self) -> dict[str, Value]:
        """The keyword that spares a call on the ids of an end from grouping them again."""
        return {"segments_of": self.input(self.segments)} if self.segments else {}

    def is_per_edge(self, x: Any) -> bool:
        """Whether ``x`` is a tensor with a row of fixed shape for each edge."""
        if type(x) is not Value or not x.is_tensor or x.shape[:1] != (self.edge_count.fake,):
            return False
        return x.fake.device == self.device and not any(map(varies, x.shape[1:]))
