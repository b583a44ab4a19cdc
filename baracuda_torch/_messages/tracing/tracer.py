"""Runs a message's own code apart from the program, on stand-ins for all that it can reach.

That is its arguments, ``self``, its closure and its globals. A stand-in allows only what is known
to have no effect. Anything else raises ``Abandon``, and the program has not been touched.
"""

from __future__ import annotations

import builtins
import itertools
import math
import operator
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from ..._core.dtensor import is_distributed
from ..._core.native import Call
from . import bytecode, calls
from .guards import Reading, Slot
from .numbers import Numbers
from .objects import MISSING, Objects, has_plain_attributes
from .stand_ins import (
    CallableStandIn,
    ContainerStandIn,
    NumberStandIn,
    ObjectStandIn,
    StandIn,
    SuperStandIn,
    TensorStandIn,
    kind_of,
    refuse,
    subject_of,
)
from .symbolic import SymbolicNumbers
from .tensors import CONSTANTS, Tensors
from .trace import Abandon, Trace, Value

# Functions to answer for and not to enter, by `definition_of`. Each gets the tracer, the
# function's slot, and the arguments of the call.
Known = Mapping[tuple[str, str], Call]

_DEEPEST_CALL = 32
_SETTLED = (type(None), bool, str, torch.dtype, torch.device, type(...))
# These reach a stand-in only through its special methods.
_HARMLESS = {
    *(len, range, enumerate, zip, reversed, iter, next, map, filter, sum, min, max, all, any, abs),
    *(bool, str, list, tuple, dict, slice, operator.index, itertools.islice),
    *(torch.finfo, torch.iinfo),
}
# Modules without state, which messages often build where they call them.
_ACTIVATIONS = {nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SiLU, nn.GELU, nn.Sigmoid, nn.Tanh, nn.Softmax}
_ON_NUMBERS = {int, float, round, *filter(callable, vars(math).values())} - {math.__loader__}
_FALSE_IN_EAGER_MODE = {torch.jit.is_scripting, torch.jit.is_tracing, torch.compiler.is_compiling}


def definition_of(function: Any) -> tuple[str, str] | None:
    """The module and the name that a function was written with. A wrapper cannot copy these."""
    if type(function) is not FunctionType:
        return None
    return function.__globals__.get("__name__", ""), function.__code__.co_name


def _itself(x: Any) -> Any:
    return x


def _typed(x: Any) -> Any:
    """Weakly, since a parametrized module has a class of its own, which holds the module."""
    kind = type(x)
    return (kind, x) if kind in _SETTLED or kind is ModuleType else weakref.ref(kind)


def _is_ufunc(x: Any) -> bool:
    """Whether ``x`` is one of NumPy's own, such as ``np.sqrt``."""
    is_ufunc = (type(x).__module__, type(x).__name__) == ("numpy", "ufunc")
    return is_ufunc and vars(sys.modules["numpy"]).get(x.__name__) is x


def _by_numpy(function: Call, *numbers: float) -> Any:
    return function(*numbers).item()


def _is_bound(function: BuiltinFunctionType) -> bool:
    return not isinstance(function.__self__, (type(None), ModuleType, type))


def _code_and_globals(function: FunctionType) -> tuple[Any, int]:
    """Not the function itself, since a lambda is made anew at each call."""
    return function.__code__, id(function.__globals__)


def _plain_defaults(function: FunctionType) -> tuple[Any, ...] | None:
    """One guard for all the defaults, if none needs a stand-in or could be a count."""
    defaults = function.__defaults__ or ()
    for x in defaults:
        if type(x) not in _SETTLED and not (type(x) is int and x < 2):
            return None
    return defaults, *map(type, defaults)


def _global(function: FunctionType, name: str) -> Any:
    names = function.__globals__
    return names[name] if name in names else vars(builtins).get(name, MISSING)


def _in_closure(function: FunctionType, index: int) -> Any:
    return function.__closure__[index].cell_contents  # type: ignore[index]


class _Globals(dict[str, Any]):
    def __init__(self, find: Call) -> None:
        super().__init__(__builtins__={})
        self._find = find

    def __missing__(self, name: str) -> Any:
        return self._find(name)


class Tracer:
    """``roots`` are the program's objects that all others are reached from. They begin with the
    ids of the sources, those of the targets, and a tuple that counts edges, sources and targets.
    """

    def __init__(
        self,
        roots: Sequence[Any],
        known: Known,
        numbers: Callable[[Tracer], Numbers],
        is_public: bool,
        is_transformed: bool,
    ) -> None:
        self.reading, self.trace = Reading(roots), Trace(roots[0].device, is_public)
        self._known = {**_KNOWN, **known}
        self._stand_ins: dict[Slot, Any] = {}
        self._tables: dict[Slot, Any] = {}
        self._depth = 0
        self.numbers = numbers(self)
        self.tensors, self.objects = Tensors(self, is_transformed), Objects(self)
        trace = self.trace
        trace.edge_count, *node_counts = self.numbers.counts
        dtypes = (self.reading.observe(getattr, Slot(end), "dtype") for end in (0, 1))
        fakes = (trace.empty([trace.edge_count.fake], dtype) for dtype in dtypes)
        trace.sources, trace.targets = (trace.input(Slot(end), x) for end, x in enumerate(fakes))
        trace.node_counts = dict(zip((trace.sources, trace.targets), node_counts))

    def close(self) -> None:
        """Let go of the program's objects now. The tracer itself waits for the cycle collector."""
        self.reading.forget()

    def read(self, slot: Slot) -> Any:
        """What traced code gets for the object in ``slot``."""
        if slot not in self._stand_ins:
            self._stand_ins[slot] = self._read(slot)
        return self._stand_ins[slot]

    def _read(self, slot: Slot) -> Any:
        x, kind = self.reading[slot], type(self.reading[slot])
        self.reading.observe(_typed, slot)
        if kind in _SETTLED:
            return x
        if kind in (*CONSTANTS, torch.SymInt, torch.SymFloat):
            return self.numbers.read(slot)
        if kind.__module__ == "numpy" and issubclass(kind, float):
            return self.read(self.reading.derive(float, slot))
        if kind.__module__ == "numpy" and issubclass(kind, Integral):
            return self.read(self.reading.derive(int, slot))
        if _is_ufunc(x):
            return CallableStandIn(self, slot, kind)
        if self._is_tensor(kind) and (value := self.tensors.read(slot)):
            return self.tensors.stand_in(value, kind)
        if kind in (tuple, torch.Size):
            count = self.reading.observe(len, slot)
            return tuple(
                self.read(self.reading.derive(operator.getitem, slot, i)) for i in range(count)
            )
        if kind in (list, dict, OrderedDict):
            return ContainerStandIn(self, slot, kind)
        if kind in (FunctionType, BuiltinFunctionType, MethodType, partial) or issubclass(
            kind, type
        ):
            return CallableStandIn(self, slot, kind)
        is_plain = has_plain_attributes(kind) and not issubclass(kind, (Tensor, list, dict, tuple))
        return (ObjectStandIn if is_plain else StandIn)(self, slot, kind)

    def _is_tensor(self, kind: type) -> bool:
        """Whether every call means the same for this type as for a plain tensor."""
        if kind in (FakeTensor, FunctionalTensor):
            return isinstance(self.numbers, SymbolicNumbers)
        is_sharded = issubclass(kind, Tensor) and is_distributed(kind)
        return kind in (Tensor, nn.Parameter) or (is_sharded and self.trace.is_public)

    def read_table(self, slot: Slot) -> Any:
        """The same for a tensor that has a row for each node, or for None."""
        kind = self.reading.observe(type, slot)
        if kind is type(None):
            return None
        # Most layers gather one table at both ends, and then one copy of it is enough.
        for earlier, stand_in in self._tables.items():
            if self.reading.observe(operator.is_, earlier, slot):
                return stand_in
        value = self.tensors.read(slot, True) if self._is_tensor(kind) else None
        if value is None or value.fake.device != self.trace.device:
            raise Abandon("a tensor subclass, or a tensor that is sparse or on another device")
        return self._tables.setdefault(slot, self.tensors.stand_in(value, kind))

    def gather(self, table: TensorStandIn, ids: Value) -> TensorStandIn:
        return self.tensors.stand_in(self.tensors.add(self.trace.gather(subject_of(table), ids)))

    def call(self, slot: Slot, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, reading = self.reading[slot], self.reading

        def part(name: str) -> Any:
            return self.read(reading.derive(getattr, slot, name))

        if type(function) is MethodType:
            return part("__func__")(part("__self__"), *args, **kwargs)
        if type(function) is partial:
            return part("func")(
                *part("args"), *args, **{**dict(part("keywords").items()), **kwargs}
            )
        known = calls.known_function(function)
        if type(function) is FunctionType and not known and function not in _FALSE_IN_EAGER_MODE:
            reading.observe(_code_and_globals, slot)
            if answer := self._known.get(definition_of(function)):  # type: ignore[arg-type]
                return answer(self, slot, *args, **kwargs)
            return self.enter(slot, args, kwargs)
        # A guard on such a method would keep its object alive.
        if type(function) is BuiltinFunctionType and reading.observe(_is_bound, slot):
            raise Abandon("a built-in method that was looked up outside the message")
        reading.observe(_itself, slot)
        if known and function not in (torch.is_floating_point, torch.numel):
            return self.tensors.call(known[0], function, args, kwargs, known[1])
        return self._builtin(function, args, kwargs)

    def _builtin(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is len and type(args[0]) is TensorStandIn:
            return args[0].size(0)
        if function in _HARMLESS:
            return function(*args, **kwargs)
        if function is torch.Size:
            return tuple(*args)
        if function in _ACTIVATIONS and all(
            type(x) in CONSTANTS for x in (*args, *kwargs.values())
        ):
            return self.read(self.reading.constant(function(*args, **kwargs)))
        if _is_ufunc(function) and not kwargs and all(type(x) in (int, float) for x in args):
            return _by_numpy(function, *args)
        if _is_ufunc(function) and not kwargs:
            return self.numbers.compute(partial(_by_numpy, function), *args)
        if function in _ON_NUMBERS:
            if not any(type(x) is NumberStandIn for x in args):
                return function(*args, **kwargs)
            if not kwargs:
                return self.numbers.compute(function, *args)
        if function in _FALSE_IN_EAGER_MODE:
            return False
        if function is isinstance:
            return self._is_instance(*args)
        if function in (hasattr, getattr) and type(args[0]) is ObjectStandIn:
            has = self.objects.has(*args[:2])
            if function is hasattr:
                return has
            return self.objects.attribute(*args[:2]) if has or len(args) == 2 else args[2]
        if function in (torch.is_floating_point, torch.numel):
            return getattr(args[0], function.__name__)()
        # A trace holds this as `detach`, which would drop forward mode's tangents too.
        if function is torch.no_grad and not args and not self.trace.is_public:
            return self.tensors.no_grad()
        raise Abandon(f"a call of {getattr(function, '__name__', type(function).__name__)}")

    def _is_instance(self, x: Any, kinds: Any) -> bool:
        if type(kinds) is tuple:
            return any(self._is_instance(x, kind) for kind in kinds)
        if type(kinds) is not CallableStandIn:
            refuse(kinds, " as a class")
        kind = self.reading.observe(_itself, subject_of(kinds))
        # Shapes are plain tuples here, and methods are plain functions.
        if kind is torch.Size or type(x) is FunctionType:
            raise Abandon(f"isinstance of {kind.__name__}")
        return issubclass(kind_of(x), kind)

    def enter(self, slot: Slot, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a Python function's code, in a copy of the function that sees only stand-ins."""
        reading, code = self.reading, self.reading[slot].__code__
        if reason := bytecode.objection(code):
            raise Abandon(f"{reason} in {code.co_name}")
        if self._depth == _DEEPEST_CALL:
            raise Abandon("deep recursion")
        names = _Globals(lambda name: self.read(reading.derive(_global, slot, name)))
        cells = []
        for index, name in enumerate(code.co_freevars):
            held = reading.derive(_in_closure, slot, index)
            cells.append(CellType(self.read(held)))
            if name == "__class__":
                names["super"] = partial(self._super, reading.observe(_itself, held), args[0])
        twin = FunctionType(code, names, closure=tuple(cells))
        if reading[slot].__defaults__ and (plain := reading.observe(_plain_defaults, slot)):
            twin.__defaults__ = plain[0]
        elif reading[slot].__defaults__:
            twin.__defaults__ = self.read(reading.derive(getattr, slot, "__defaults__"))
        if reading[slot].__kwdefaults__:
            defaults = self.read(reading.derive(getattr, slot, "__kwdefaults__"))
            twin.__kwdefaults__ = dict(defaults.items())
        self._depth += 1
        result = twin(*args, **kwargs)
        self._depth -= 1
        return result

    def _super(self, owner: type, x: Any, *given: Any) -> SuperStandIn:
        if given:
            owner, x = self.reading.observe(_itself, subject_of(given[0])), given[1]
        return SuperStandIn(self, x, owner)


def _batch_norm(tracer: Tracer, slot: Slot, module: Any, x: Any) -> Any:
    """It updates its statistics, so the plan calls it as it is, once, on real rows."""
    if kind_of(module) is not nn.BatchNorm1d:
        refuse(module, ".forward")
    rows = tracer.tensors.values_of(x)
    fake = tracer.trace.result_of(torch.empty_like, (rows,), {})
    arguments = tracer.trace.input(subject_of(module)), rows
    value = tracer.trace.value("batch_norm", tracer.reading[slot], arguments, {}, fake)
    value.has_effect = True
    parameters = tracer.tensors.values_of([module.weight, module.bias])
    value.requires_grad |= any(x and x.requires_grad for x in parameters)
    return tracer.tensors.stand_in(tracer.tensors.add(value))


def _module_call(tracer: Tracer, slot: Slot, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return tracer.objects.forward(module, *args, **kwargs)


_KNOWN: Known = {
    ("torch.nn.modules.batchnorm", "forward"): _batch_norm,
    ("torch.nn.modules.module", "_wrapped_call_impl"): _module_call,
}
