"""Modules and plain objects in a trace: Python's rules for attributes, each step guarded."""

from __future__ import annotations

from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.nn.modules.module import _has_any_global_hook

from .guards import Slot
from .stand_ins import ObjectStandIn, TensorStandIn, kind_of, refuse, subject_of
from .trace import Abandon

if TYPE_CHECKING:
    from .tracer import Tracer

MISSING = object()
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_MODULE_HOOKS = (
    *("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"),
    "_compiled_call_impl",
)


def is_hooked(module: nn.Module) -> bool:
    """Whether calling ``module`` does more than call its ``forward``."""
    return any(map(vars(module).get, _MODULE_HOOKS)) or bool(_has_any_global_hook())


def has_plain_attributes(kind: type) -> bool:
    """Whether reading an attribute of such an object runs no code but that of a property."""
    finder = getattr(kind, "__getattribute__")  # noqa: B009
    if type(finder) is not type(object.__getattribute__) or not kind.__dictoffset__:
        return False
    return _of_class(kind, "__getattr__") in (MISSING, nn.Module.__getattr__)


def _of_class(kind: type, name: str, after: type | None = None) -> Any:
    order = kind.__mro__
    for owner in order[order.index(after) + 1 :] if after else order:
        if name in owner.__dict__:
            return owner.__dict__[name]
    return MISSING


def _is_modules(x: Any, method: str) -> bool:
    """Whether ``x`` has ``nn.Module``'s version of this special method."""
    return _of_class(type(x), method) is getattr(nn.Module, method)


def _own(x: Any, name: str) -> Any:
    """An attribute that is stored in ``x``, and not in its class."""
    names = x.__dict__
    if name in names:
        return names[name]
    for table in _MODULE_TABLES:
        if name in names.get(table, ()):
            return names[table][name]
    return MISSING


def _is_missing(x: object) -> bool:
    return x is MISSING


class Objects:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._reading = tracer, tracer.reading
        self._stored: dict[str, tuple[Slot, Any]] = {}
        self.stores_allowed = True

    def has(self, x: ObjectStandIn, name: str) -> bool:
        return self._find(x, name) is not MISSING

    def attribute(self, x: ObjectStandIn, name: str, after: type | None = None) -> Any:
        if (found := self._find(x, name, after)) is MISSING:
            refuse(x, f" has no attribute {name}")
        return found

    def _find(self, x: ObjectStandIn, name: str, after: type | None = None) -> Any:
        tracer, reading, slot = self._tracer, self._reading, subject_of(x)
        if name in self._stored:
            owner, value = self._stored[name]
            if owner != slot:  # It may be the same object, reached in another way.
                raise Abandon(f"{name} stored in one object and read from another")
            return value
        if name in ("__dict__", "__class__"):
            refuse(x, f".{name}")
        if after is None:
            own = reading.derive(_own, slot, name)
            # Python tries a property, the object's own dict, its class, then a module's tables.
            if reading[own] is not MISSING:
                hidden = _of_class(kind_of(x), name)
                if hidden is MISSING or (
                    name in vars(reading[slot]) and not hasattr(type(hidden), "__set__")
                ):
                    return tracer.read(own)
            reading.observe(_is_missing, own)
        if issubclass(kind_of(x), ModuleType):
            if "__getattr__" in vars(reading[slot]):
                raise Abandon(f"the lazy attribute {name}")
            return MISSING
        inherited = reading.derive(_of_class, reading.derive(type, slot), name, after)
        if reading[inherited] is MISSING:
            reading.observe(_is_missing, inherited)
            return MISSING
        kind = type(reading[inherited])
        if kind is FunctionType:
            method = tracer.read(inherited)
            return lambda *args, **kwargs: method(x, *args, **kwargs)
        if kind in (property, staticmethod):
            reading.observe(type, inherited)
            part = "fget" if kind is property else "__func__"
            function = tracer.read(reading.derive(getattr, inherited, part))
            return function(x) if kind is property else function
        if hasattr(kind, "__get__"):
            reading.observe(type, inherited)
            refuse(x, f".{name}")
        return tracer.read(inherited)

    def store(self, x: ObjectStandIn, name: str, stand_in: Any) -> None:
        """Such as ``self._alpha = alpha``. It happens when the plan runs, with a real tensor."""
        tracer, slot, kind = self._tracer, subject_of(x), kind_of(x)
        is_floats = type(stand_in) is TensorStandIn and stand_in.is_floating_point()
        is_plain = (
            self._reading.observe(_is_modules, slot, "__setattr__")
            and _of_class(kind, name) is MISSING
        )
        if not (self.stores_allowed and is_plain and (is_floats or stand_in is None)):
            refuse(x, f".{name} is assigned")
        arguments = tracer.trace.input(slot), name, tracer.tensors.values_of(stand_in)
        store = tracer.trace.value("store", setattr, arguments, {}, None)
        store.has_effect, store.requires_grad = True, False
        tracer.tensors.add(store)
        self._stored[name] = slot, stand_in

    def call(self, x: ObjectStandIn, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._reading.observe(_is_modules, subject_of(x), "__call__"):
            return self.forward(x, *args, **kwargs)
        return self.attribute(x, "__call__")(*args, **kwargs)

    def forward(self, module: ObjectStandIn, /, *args: Any, **kwargs: Any) -> Any:
        """What ``nn.Module.__call__`` does."""
        if self._reading.observe(is_hooked, subject_of(module)):
            refuse(module, " has hooks, or is compiled")
        return module.forward(*args, **kwargs)
