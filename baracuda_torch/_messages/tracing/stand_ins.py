"""The objects that traced code gets in place of the program's. Each use is known, or abandons.

None may be given to ``isinstance``, which would ask it for its ``__class__``.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from enum import EnumMeta
from typing import TYPE_CHECKING, Any, NoReturn

from . import calls
from .trace import Abandon

if TYPE_CHECKING:
    from .tracer import Tracer


class StandIn:
    """For an object that may only be passed on. ``subject`` is its slot, or its traced value."""

    __slots__ = ("kind", "subject", "tracer")

    def __init__(self, tracer: Tracer, subject: Any, kind: type) -> None:
        for name, part in zip(StandIn.__slots__, (kind, subject, tracer)):
            object.__setattr__(self, name, part)

    def __getattribute__(self, name: str) -> Any:
        refuse(self, f".{name}")


def is_stand_in(x: object) -> bool:
    return issubclass(type(x), StandIn)


def tracer_of(x: StandIn) -> Tracer:
    return object.__getattribute__(x, "tracer")


def subject_of(x: StandIn) -> Any:
    return object.__getattribute__(x, "subject")


def kind_of(x: Any) -> type:
    """The type of what ``x`` stands for."""
    return object.__getattribute__(x, "kind") if is_stand_in(x) else type(x)


def refuse(x: Any, use: str) -> NoReturn:
    raise Abandon(f"{kind_of(x).__name__}{use}")


def _refusing(special: str) -> Any:
    return lambda self, *_: refuse(self, f".__{special}__")


# `object` has an answer for each of these, which would not be the real one.
for _name in ("bool", "eq", "ne", "hash", "repr", "str", "format", "dir", "setattr", "delattr"):
    setattr(StandIn, f"__{_name}__", _refusing(_name))


class TensorStandIn(StandIn):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return tracer_of(self).tensors.attribute(self, name)

    def __setitem__(self, mask: Any, number: Any) -> None:
        tracer_of(self).tensors.fill(self, mask, number)

    def __pos__(self) -> Any:
        return self

    def __iter__(self) -> Iterator[Any]:
        count = operator.index(tracer_of(self).tensors.attribute(self, "shape")[0])
        return iter([operator.getitem(self, i) for i in range(count)])

    def __len__(self) -> int:
        return operator.index(tracer_of(self).tensors.attribute(self, "shape")[0])


def _tensor_operator(special: str, form: str = "") -> Any:
    name = calls.OPERATORS[special]
    function = calls.python_operator("i" + special if form == "i" else special)

    def method(self: TensorStandIn, *others: Any) -> Any:
        operands = (*others, self) if form == "r" else (self, *others)
        return tracer_of(self).tensors.call(name, function, operands, {}, in_place=form == "i")

    return method


for _name in calls.OPERATORS:
    setattr(TensorStandIn, f"__{_name}__", _tensor_operator(_name))
    if hasattr(operator, f"__i{_name}__"):
        setattr(TensorStandIn, f"__r{_name}__", _tensor_operator(_name, "r"))
        setattr(TensorStandIn, f"__i{_name}__", _tensor_operator(_name, "i"))


class NumberStandIn(StandIn):
    """For a number that may change from call to call. A branch on it is guarded."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return tracer_of(self).numbers.test(bool, self)

    def __index__(self) -> int:
        raise Abandon("a loop over, or an index by, the number of nodes or edges")


def _number_operator(special: str, is_test: bool, reflected: bool = False) -> Any:
    function = calls.python_operator(special)

    def method(self: NumberStandIn, *others: Any) -> Any:
        if any(type(x) is TensorStandIn for x in others):
            return NotImplemented
        numbers, operands = (
            tracer_of(self).numbers,
            (*others, self) if reflected else (self, *others),
        )
        return (numbers.test if is_test else numbers.compute)(function, *operands)

    return method


for _name in ("eq", "ne", "gt", "ge", "lt", "le"):
    setattr(NumberStandIn, f"__{_name}__", _number_operator(_name, True))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg"):
    setattr(NumberStandIn, f"__{_name}__", _number_operator(_name, False))
    setattr(NumberStandIn, f"__r{_name}__", _number_operator(_name, False, True))


class ContainerStandIn(StandIn):
    """For a list or a dict, which may be read and not changed."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if not issubclass(kind_of(self), dict) or name not in ("get", "keys", "values", "items"):
            refuse(self, f".{name}")
        return {
            "get": lambda key, default=None: self[key] if key in self else default,  # noqa: SIM401
            "keys": lambda: list(self),
            "values": lambda: [self[key] for key in self],
            "items": lambda: [(key, self[key]) for key in self],
        }[name]

    def __len__(self) -> int:
        return tracer_of(self).reading.observe(len, subject_of(self))

    def __iter__(self) -> Iterator[Any]:
        if not issubclass(kind_of(self), dict):
            return iter([self[i] for i in range(len(self))])
        reading, slot = tracer_of(self).reading, subject_of(self)
        if any(type(key) not in (str, int) for key in reading[slot]):
            refuse(self, " with keys that are no strings")
        return iter(reading.observe(tuple, slot))

    def __contains__(self, item: Any) -> bool:
        return item in list(iter(self))

    def __getitem__(self, key: Any) -> Any:
        if type(key) is slice:
            return list(self)[key]
        if type(key) not in (str, int):
            refuse(self, " indexed by neither a string nor an integer")
        tracer = tracer_of(self)
        return tracer.read(tracer.reading.derive(operator.getitem, subject_of(self), key))

    def __bool__(self) -> bool:
        return len(self) > 0


class CallableStandIn(StandIn):
    """For a function or a class."""

    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return tracer_of(self).call(subject_of(self), args, kwargs)

    def __getattribute__(self, name: str) -> Any:
        tracer, slot = tracer_of(self), subject_of(self)
        if kind_of(self) is not EnumMeta or name not in tracer.reading[slot].__members__:
            refuse(self, f".{name}")
        return tracer.read(tracer.reading.derive(operator.getitem, slot, name))


class ObjectStandIn(StandIn):
    """For a module of Python's or PyTorch's kind, or any plain object. Its methods are traced."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return tracer_of(self).objects.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        tracer_of(self).objects.store(self, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return tracer_of(self).objects.call(self, args, kwargs)

    def __eq__(self, other: object) -> bool:
        """For objects that equal only themselves, as the members of an ``Enum`` do."""
        if type(other) is not ObjectStandIn or any(
            kind_of(x).__eq__ is not object.__eq__ for x in (self, other)
        ):
            refuse(self, ".__eq__")
        return tracer_of(self).reading.observe(operator.is_, subject_of(self), subject_of(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        objects = tracer_of(self).objects
        special = next((x for x in ("__bool__", "__len__") if objects.has(self, x)), None)
        return bool(objects.attribute(self, special)()) if special else True


def _traced_method(name: str) -> Any:
    return lambda self, *args: tracer_of(self).objects.attribute(self, name)(*args)


for _name in ("__iter__", "__len__", "__getitem__", "__contains__"):
    setattr(ObjectStandIn, _name, _traced_method(_name))


class SuperStandIn(StandIn):
    """For ``super()``. ``subject`` is the stand-in for ``self``, and ``kind`` the class to skip."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return tracer_of(self).objects.attribute(subject_of(self), name, after=kind_of(self))
